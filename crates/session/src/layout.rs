//! Which ONNX files of a folder run together.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::names_in;
use lockstep_interface::names::MODEL_FILE;

use crate::SUBFOLDER;

/// How the names of an encoder-decoder's files start. A suffix such as `_quantized.onnx` follows.
const ENCODER: &str = "encoder_model";
const MERGED_DECODER: &str = "decoder_model_merged";
const DECODER: &str = "decoder_model";
const DECODER_WITH_PAST: &str = "decoder_with_past_model";
const NO_SUFFIX: &str = ".onnx";

/// The names of the ONNX files directly inside.
pub fn onnx_files(folder: &Path) -> Vec<String> {
    names_in(folder).into_iter().filter(|name| is_onnx(name) && !folder.join(name).is_dir()).collect()
}

fn is_onnx(name: &str) -> bool {
    // macOS leaves a `._` file of attributes beside each file that it copies to another system.
    name.to_lowercase().ends_with(NO_SUFFIX) && !name.starts_with("._")
}

/// Groups a folder's ONNX files into exports, so that each file is in at least one. An export is one file, or an
/// encoder and then its decoder's one or two files. The one that consumers load by default comes first.
pub fn group(files: &[String]) -> Vec<Vec<String>> {
    let mut suffixes: Vec<&str> = files.iter().filter_map(|file| Some(split(file)?.1)).collect();
    suffixes.sort_by_key(|suffix| (*suffix != NO_SUFFIX, *suffix));
    suffixes.dedup();

    let mut exports: Vec<Vec<String>> = Vec::new();
    for suffix in suffixes {
        let with_suffix = |role: &str, suffix: &str| files.iter().find(|file| split(file) == Some((role, suffix)));
        // People quantize one half and keep the other, so a file may run with the plain form of its partner.
        let find = |role: &str| with_suffix(role, suffix).or_else(|| with_suffix(role, NO_SUFFIX)).cloned();
        let Some(encoder) = find(ENCODER) else { continue };
        let merged = find(MERGED_DECODER).map(|merged| vec![merged]);
        let separate = find(DECODER).map(|first| [first].into_iter().chain(find(DECODER_WITH_PAST)).collect());
        for decoder in merged.into_iter().chain(separate) {
            let export = [vec![encoder.clone()], decoder].concat();
            if export.iter().any(|file| !exports.iter().flatten().any(|known| known == file)) {
                exports.push(export);
            }
        }
    }
    for file in files {
        if !exports.iter().flatten().any(|known| known == file) {
            exports.push(vec![file.clone()]);
        }
    }
    exports.sort_by_key(|export| !is_default(export));
    exports
}

/// The same among any files' paths from a folder: first those directly in it, then those in [`SUBFOLDER`].
pub fn exports_among(paths: &[String]) -> Vec<Vec<String>> {
    let mut exports = Vec::new();
    for folder in [String::new(), format!("{SUBFOLDER}/")] {
        let names = paths.iter().filter_map(|path| path.strip_prefix(&folder)).filter(|name| !name.contains('/'));
        let files: Vec<_> = names.filter(|name| is_onnx(name)).map(String::from).collect();
        let paths = |names: Vec<String>| names.iter().map(|name| format!("{folder}{name}")).collect();
        exports.extend(group(&files).into_iter().map(paths));
    }
    exports
}

/// The only one of `exports`, or else the one that consumers load by default.
pub fn default_export<P: AsRef<Path>>(exports: &[Vec<P>]) -> Result<&[P]> {
    let names = |files: &[P]| -> Vec<String> {
        files.iter().filter_map(|file| file.as_ref().file_name()).map(|name| name.to_string_lossy().into()).collect()
    };
    match (exports.iter().find(|files| is_default(&names(files))), exports) {
        (Some(files), _) | (None, [files]) => Ok(files),
        (None, _) => {
            let all: Vec<_> = exports.iter().flat_map(|files| names(files)).collect();
            Err(Error::input(format!("it is not clear which of {} to run", all.join(", "))))
        }
    }
}

/// Whether consumers load this export unless they are told otherwise.
fn is_default(export: &[String]) -> bool {
    match export {
        [only] => only == MODEL_FILE || split(only) == Some((MERGED_DECODER, NO_SUFFIX)),
        several => several.iter().all(|file| split(file).is_some_and(|(_, suffix)| suffix == NO_SUFFIX)),
    }
}

/// Whether a file cannot run without an encoder, if there is one beside it.
pub fn is_decoder(file: &str) -> bool {
    split(file).is_some_and(|(role, _)| role != ENCODER)
}

/// The start of a name that gives its role in an encoder-decoder, and the suffix.
fn split(file: &str) -> Option<(&'static str, &str)> {
    let roles = [ENCODER, MERGED_DECODER, DECODER_WITH_PAST, DECODER];
    roles.into_iter().find_map(|role| Some((role, file.strip_prefix(role)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grouped(stems: &str) -> Vec<String> {
        let files: Vec<_> = stems.split(' ').map(|stem| format!("{stem}.onnx")).collect();
        group(&files).iter().map(|export| export.join(" ").replace(".onnx", "")).collect()
    }

    #[test]
    fn each_lone_file_is_an_export_and_the_default_comes_first() {
        assert_eq!(grouped("a model model_O1"), ["model", "a", "model_O1"]);
        assert_eq!(grouped("encoder_model"), ["encoder_model"]);
    }

    #[test]
    fn an_encoder_runs_with_each_form_of_its_decoder() {
        assert_eq!(
            grouped("decoder_model decoder_model_merged decoder_with_past_model encoder_model"),
            ["encoder_model decoder_model_merged", "encoder_model decoder_model decoder_with_past_model"]
        );
        assert_eq!(grouped("decoder_model encoder_model"), ["encoder_model decoder_model"]);
    }

    #[test]
    fn files_pair_up_by_suffix_or_else_with_the_plain_one() {
        assert_eq!(grouped("decoder_model_merged_q encoder_model_q"), ["encoder_model_q decoder_model_merged_q"]);
        assert_eq!(
            grouped("decoder_model_merged decoder_model_merged_q encoder_model"),
            ["encoder_model decoder_model_merged", "encoder_model decoder_model_merged_q"]
        );
    }
}
