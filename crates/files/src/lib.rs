//! Reads users' folders, and their text and JSON files, the same way in every crate.

pub mod file_names;
mod python_json;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Component, Path};

use encoding_rs_io::DecodeReaderBytesBuilder;
use lockstep_error::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use python_json::PythonJson;

/// The largest file that is read whole. The largest `tokenizer.json` in common use has about 35 MB.
const MAX_BYTES: u64 = 256 << 20;

/// How a file starts when Git has checked out a pointer in its place.
pub const LFS_POINTER: &str = "version https://git-lfs";

/// Opens a text file as UTF-8 without a byte order mark, from UTF-8 or marked UTF-16.
pub fn open_text(path: &Path) -> Result<impl Read + Send + use<>> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file))
}

pub fn read_text(path: &Path) -> Result<String> {
    if path.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
        return Err(Error::input(format!("{} is over the limit of {} MiB", path.display(), MAX_BYTES >> 20)));
    }
    let mut text = String::new();
    open_text(path)?.read_to_string(&mut text).map_err(|cause| Error::reading(path, cause))?;
    if text.starts_with(LFS_POINTER) { Err(lfs_pointer(path)) } else { Ok(text) }
}

/// Reads a JSON file, which may have Python's `NaN` and `Infinity`: see [`PythonJson`].
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?)
        .map_err(|cause| Error::input(format!("cannot read {} as JSON: {cause}", path.display())))
}

/// Parses JSON that may have Python's `NaN` and `Infinity`: see [`PythonJson`].
pub fn parse_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    // Parsing from memory is several times faster than from a reader.
    if text.contains("NaN") || text.contains("Infinity") {
        serde_json::from_reader(BufReader::new(PythonJson::new(text.as_bytes())))
    } else {
        serde_json::from_str(text)
    }
}

pub fn lfs_pointer(path: &Path) -> Error {
    Error::input(format!("{} is a Git LFS pointer, not the file itself", path.display()))
        .with_hint("run `git lfs pull` in its repository")
}

/// The folder that holds `file`, which is `.` for a bare name.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// The names directly inside. There are none if `folder` cannot be listed.
pub fn names_in(folder: &Path) -> BTreeSet<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
}

/// Refuses a path, named in the file `source`, that could lead out of that file's folder.
pub fn check_inside(relative: &str, source: &Path) -> Result<()> {
    if Path::new(relative).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Ok(());
    }
    Err(Error::input(format!("{} names {relative:?}, which is outside its folder", source.display())))
}

/// Python's `bool(value)`, which is how the libraries test their switches.
pub fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_make_no_difference() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for bytes in [&b"[1]"[..], b"\xef\xbb\xbf[1]", b"\xff\xfe[\x001\x00]\x00"] {
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(read_json::<Vec<u8>>(file.path()).unwrap(), [1]);
        }
    }

    #[test]
    fn pythons_numbers_are_read() {
        let numbers: Vec<Option<f32>> = parse_json("[NaN, Infinity, -Infinity, 2]").unwrap();
        assert_eq!(numbers, [None, Some(f32::INFINITY), Some(f32::NEG_INFINITY), Some(2.0)]);
    }

    #[test]
    fn only_paths_that_stay_inside_pass() {
        let stays = |path| check_inside(path, Path::new("index.json")).is_ok();
        assert_eq!(["a.bin", "./b/a.bin", "../a.bin", "b/../../a", "/a"].map(stays), [true, true, false, false, false]);
    }
}
