//! An export's files, and the stage that each computes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{CONFIG, SENTENCEPIECE, TOKENIZER_JSON};
use lockstep_files::folder_of;
use lockstep_interface::{Arrays, Backend, Precision, Stage, names};
use ort::session::Session;
use rayon::prelude::*;

use crate::provider::PlacementLog;
use crate::{Part, Placement, Runtime, layout, naming, onnx_files};

/// The subfolder in which transformers.js and sentence-transformers look for ONNX files.
pub const SUBFOLDER: &str = "onnx";

#[derive(Clone)]
pub struct Export {
    /// Where its config and tokenizer are.
    pub folder: PathBuf,
    /// Where there are more of those, if both `onnx/` and the folder around it have some.
    second_folder: Option<PathBuf>,
    /// One; or an encoder and a decoder; or an encoder, a first step and the next steps.
    pub parts: Vec<Part>,
}

impl Export {
    /// The export at `path`: an ONNX file, or the one of a folder that consumers load by default.
    pub fn open(path: &Path) -> Result<Self> {
        let exports = Self::list(path)?;
        let files = layout::default_export(&exports)
            .map_err(|error| error.within(path.display()).with_hint("pass the path of one"))?;
        Self::read(path, files)
    }

    /// The files of each export at `path`, which is an ONNX file, or a folder that has some, directly or in `onnx/`.
    pub fn list(path: &Path) -> Result<Vec<Vec<PathBuf>>> {
        path.metadata().map_err(|cause| Error::reading(path, cause))?;
        let exports_in = |folder: &Path| -> Vec<Vec<PathBuf>> {
            let paths = |names: Vec<String>| names.iter().map(|name| folder.join(name)).collect();
            layout::group(&onnx_files(folder)).into_iter().map(paths).collect()
        };
        if path.is_dir() {
            let exports = [exports_in(path), exports_in(&path.join(SUBFOLDER))].concat();
            if exports.is_empty() {
                return Err(Error::input("there is no ONNX file")
                    .within(path.display())
                    .with_hint("EXPORT is an .onnx file, or the folder that `lockstep convert` wrote"));
            }
            return Ok(exports);
        }
        let name = path.file_name().unwrap_or_default();
        if layout::is_decoder(&name.to_string_lossy()) {
            let has_it = |files: &Vec<PathBuf>| files.iter().any(|file| file.file_name() == Some(name));
            if let Some(files) = exports_in(folder_of(path)).into_iter().find(has_it) {
                return Ok(vec![files]);
            }
        }
        Ok(vec![vec![path.to_owned()]])
    }

    /// One of those that [`Self::list`] gives for `path`.
    pub fn read(path: &Path, files: &[PathBuf]) -> Result<Self> {
        let home = folder_of(files.first().ok_or_else(|| Error::input("an export needs an ONNX file"))?);
        let parts = files.iter().map(|file| Part::read(file)).collect::<Result<_>>()?;
        let absolute = std::path::absolute(home).map_err(|cause| Error::reading(home, cause))?;
        let (folder, second_folder) = if !absolute.ends_with(SUBFOLDER) {
            (home, None)
        } else if home.join(CONFIG).is_file() {
            // A whole export may be called `onnx`. The folder around it counts only if the user named that.
            (home, Some(path).filter(|path| path.is_dir() && *path != home))
        } else {
            (folder_of(&absolute), Some(home))
        };
        let second_folder = second_folder.filter(|folder| describes_model(folder)).map(Path::to_owned);
        Ok(Self { folder: folder.to_owned(), second_folder, parts })
    }

    /// Takes the config and the tokenizer to be those in another `folder`, and in its subfolder for ONNX files.
    pub fn use_companions_in(&mut self, folder: PathBuf) {
        self.second_folder = Some(folder.join(SUBFOLDER)).filter(|inner| describes_model(inner));
        self.folder = folder;
    }

    /// Every folder from which a consumer may take its config and tokenizer.
    pub fn folders(&self) -> impl Iterator<Item = &Path> {
        [&self.folder].into_iter().chain(&self.second_folder).map(PathBuf::as_path)
    }

    /// The part that takes a text.
    pub fn first(&self) -> &Part {
        &self.parts[0]
    }

    pub fn part(&self, stage: Stage) -> &Part {
        &self.parts[self.place(stage)]
    }

    pub(crate) fn place(&self, stage: Stage) -> usize {
        match stage {
            Stage::Whole | Stage::Encoder => 0,
            Stage::FirstStep => 1.min(self.parts.len() - 1),
            Stage::NextStep => self.parts.len() - 1,
        }
    }

    pub fn has_encoder(&self) -> bool {
        self.parts.len() > 1
    }

    pub fn has_cache(&self) -> bool {
        self.part(Stage::NextStep).inputs.iter().flatten().any(|name| name.starts_with(names::PAST))
    }

    /// Whether it gives a decoder's keys and values and takes none, as `decoder_model.onnx` does for the file beside it.
    pub fn only_starts_cache(&self) -> bool {
        !self.has_cache() && self.first().output(&format!("{}0.key", names::PRESENT)).is_some()
    }

    /// The smallest type that any part's products compute in.
    pub fn computes_in(&self) -> Precision {
        self.parts.iter().map(Part::computes_in).max().unwrap_or_default()
    }

    /// Finds each input's conventional name, or refuses. `renames` lead from conventional names to the export's.
    pub fn match_names(&mut self, renames: &BTreeMap<String, String>) -> Result<()> {
        for part in &mut self.parts {
            part.match_names(renames);
            for (at, (name, value)) in part.inputs.iter().zip(&part.signature.inputs).enumerate() {
                if name.is_none() || part.inputs[..at].contains(name) {
                    let (file, own) = (part.file_name(), &value.name);
                    let problem = format!("{file} has an input {own:?}, which matches no known name of its own");
                    return Err(Error::input(problem).with_hint(format!(
                        "say what it is with --rename, as in --rename attention_mask={own} \
                         (or input_ids, token_type_ids, position_ids)"
                    )));
                }
            }
        }
        Ok(())
    }

    /// For a model that Lockstep does not define: the renames by which each input and output that has no conventional
    /// name keeps its own, added to `renames`. Where there is no text, no input's name is taken for a convention.
    pub fn with_own_names(&self, mut renames: BTreeMap<String, String>) -> BTreeMap<String, String> {
        for mut part in self.parts.iter().cloned() {
            part.match_names(&renames);
            let has_text = part.takes_tokens();
            let inputs = part.inputs.iter().zip(&part.signature.inputs);
            let outputs = part.outputs.iter().zip(&part.signature.outputs);
            let unknown_inputs = inputs.filter(|(known, _)| known.is_none() || !has_text);
            for (_, value) in unknown_inputs.chain(outputs.filter(|(known, _)| known.is_none())) {
                if !renames.values().any(|renamed| *renamed == value.name) {
                    renames.insert(value.name.clone(), value.name.clone());
                }
            }
        }
        renames
    }

    /// The renames by which [`Self::match_names`] gives each input and output the name that it has now.
    pub fn matched_names(&self) -> BTreeMap<String, String> {
        let mut renames = BTreeMap::new();
        for part in &self.parts {
            let named =
                part.inputs.iter().zip(&part.signature.inputs).chain(part.outputs.iter().zip(&part.signature.outputs));
            for (name, value) in named {
                // An encoder and its decoder may have two conventional names for one port, which need no rename.
                let is_conventional = |name: &&String| {
                    [naming::input, naming::output]
                        .iter()
                        .any(|find| find(&value.name, &BTreeMap::new()).as_ref() == Some(name))
                };
                renames.extend(
                    name.as_ref().filter(|name| !is_conventional(name)).map(|name| (name.clone(), value.name.clone())),
                );
            }
        }
        renames
    }

    /// An error of the input is ONNX Runtime's verdict on a graph. One of the environment is the provider's.
    pub fn load(&self, runtime: &Runtime) -> Result<Loaded> {
        let export = self.clone();
        if !runtime.is_on_cpu() {
            let log = PlacementLog::new(runtime.provider);
            let sessions = self.parts.iter().map(|part| part.load_on_provider(runtime, &log)).collect::<Result<_>>()?;
            return Ok(Loaded { export, sessions, placement: Some(log.finish()?) });
        }
        let load = |part: &Part| part.load(runtime);
        let sessions: Vec<_> = if runtime.loads_quickly {
            self.parts.par_iter().map(load).collect()
        } else {
            self.parts.iter().map(load).collect()
        };
        Ok(Loaded { export, sessions: sessions.into_iter().collect::<Result<_>>()?, placement: None })
    }
}

/// An export with its sessions.
pub struct Loaded {
    export: Export,
    sessions: Vec<Session>,
    /// Nothing on the CPU.
    pub placement: Option<Placement>,
}

impl Backend for Loaded {
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays> {
        let place = self.export.place(stage);
        self.export.parts[place].run(&mut self.sessions[place], inputs)
    }
}

/// Whether it has a config or a tokenizer.
pub fn describes_model(folder: &Path) -> bool {
    [CONFIG, TOKENIZER_JSON, "vocab.txt", "vocab.json"]
        .iter()
        .chain(&SENTENCEPIECE)
        .any(|name| folder.join(name).is_file())
}
