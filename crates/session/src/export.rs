//! An export's files, and the stage that each computes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::{folder_of, names_in};
use lockstep_graph::names::{ENCODER_FILE, MERGED_DECODER_FILE, MODEL_FILE};
use lockstep_graph::{Arrays, Backend, Stage};
use ort::session::Session;
use rayon::prelude::*;

use crate::{Part, Runtime};

/// optimum's decoder as two files, where it was not merged.
const DECODER_PAIR: [&str; 2] = ["decoder_model.onnx", "decoder_with_past_model.onnx"];

pub struct Export {
    /// Where its config and tokenizer are.
    pub folder: PathBuf,
    /// One; or an encoder and a merged decoder; or an encoder, a first step and the next steps.
    pub parts: Vec<Part>,
    /// Other ONNX files in the folder, which are not run.
    pub ignored: Vec<String>,
}

impl Export {
    /// `path` is an ONNX file, or a folder that has some, directly or in `onnx/`.
    pub fn open(path: &Path) -> Result<Self> {
        path.metadata().map_err(|cause| Error::reading(path, cause))?;
        let (home, chosen, ignored) = if path.is_dir() {
            let home = if onnx_files(path).is_empty() { path.join("onnx") } else { path.to_owned() };
            let all = onnx_files(&home);
            let chosen = choose(&all).map_err(|problem| problem.within(path.display()))?;
            let ignored = all.into_iter().filter(|name| !chosen.contains(name)).collect();
            (home, chosen, ignored)
        } else {
            let home = folder_of(path).to_owned();
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            // A decoder cannot run without the encoder beside it, which has the same ending.
            let encoder = name.strip_prefix("decoder_model_merged").map(|ending| format!("encoder_model{ending}"));
            let chosen = encoder.filter(|encoder| home.join(encoder).is_file()).into_iter().chain([name]).collect();
            (home, chosen, Vec::new())
        };
        let parts = chosen.iter().map(|name| Part::read(&home.join(name))).collect::<Result<_>>()?;
        let is_subfolder = home.ends_with("onnx") && !home.join("config.json").is_file();
        Ok(Self { folder: if is_subfolder { home.join("..") } else { home }, parts, ignored })
    }

    /// The part that takes a text.
    pub fn first(&self) -> &Part {
        &self.parts[0]
    }

    pub fn part(&self, stage: Stage) -> &Part {
        &self.parts[self.place(stage)]
    }

    pub fn part_mut(&mut self, stage: Stage) -> &mut Part {
        let place = self.place(stage);
        &mut self.parts[place]
    }

    fn place(&self, stage: Stage) -> usize {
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
        self.part(Stage::NextStep).caches().next().is_some()
    }

    /// Finds each input's conventional name, or refuses. `renames` lead from conventional names to the export's.
    pub fn match_names(&mut self, renames: &BTreeMap<String, String>) -> Result<()> {
        for part in &mut self.parts {
            part.match_names(renames);
            for (at, (name, value)) in part.inputs.iter().zip(&part.signature.inputs).enumerate() {
                if name.is_none() || part.inputs[..at].contains(name) {
                    let (file, own) = (part.file_name(), &value.name);
                    return Err(Error::input(format!("{file} has an input {own:?}, which matches no known name of its own")).with_hint(
                        format!("say what it is with --rename, as in --rename attention_mask={own} (or input_ids, token_type_ids, position_ids)"),
                    ));
                }
            }
        }
        Ok(())
    }

    /// An error is ONNX Runtime's verdict on a graph.
    pub fn load(&self, runtime: &Runtime) -> Result<Loaded<'_>> {
        let load = |part: &Part| part.load(runtime);
        let sessions: Vec<_> = if runtime.loads_quickly {
            self.parts.par_iter().map(load).collect()
        } else {
            self.parts.iter().map(load).collect()
        };
        Ok(Loaded { export: self, sessions: sessions.into_iter().collect::<Result<_>>()? })
    }
}

/// An export with its sessions.
pub struct Loaded<'e> {
    export: &'e Export,
    sessions: Vec<Session>,
}

impl Backend for Loaded<'_> {
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays> {
        let place = self.export.place(stage);
        self.export.parts[place].run(&mut self.sessions[place], inputs)
    }
}

/// The names of those directly inside.
pub fn onnx_files(folder: &Path) -> Vec<String> {
    names_in(folder).into_iter().filter(|name| name.to_lowercase().ends_with(".onnx")).collect()
}

fn choose(all: &[String]) -> Result<Vec<String>> {
    let has = |names: &&[&str]| names.iter().all(|name| all.iter().any(|each| each == name));
    let layouts: [&[&str]; 4] = [
        &[ENCODER_FILE, MERGED_DECODER_FILE],
        &[ENCODER_FILE, DECODER_PAIR[0], DECODER_PAIR[1]],
        &[MODEL_FILE],
        &[MERGED_DECODER_FILE],
    ];
    let is_mixed = has(&&[MODEL_FILE, ENCODER_FILE][..]);
    match (layouts.into_iter().find(has).filter(|_| !is_mixed), all) {
        (Some(names), _) => Ok(names.iter().map(|name| name.to_string()).collect()),
        (None, [only]) => Ok(vec![only.clone()]),
        (None, []) => Err(Error::input("there is no ONNX file")
            .with_hint("EXPORT is an .onnx file, or the folder that `lockstep convert` wrote")),
        (None, _) => Err(Error::input(format!("it is not clear which of {} to run", all.join(", ")))
            .with_hint("pass the path of one")),
    }
}
