//! The reference for a model that Lockstep does not define: transformers, the user's module, or another export.

use std::collections::BTreeMap;
use std::path::Path;

use lockstep_checkpoint::{Checkpoint, Description};
use lockstep_error::Result;
use lockstep_interface::{Interface, Task, names};
use lockstep_reference::OtherExport;
use lockstep_reference::python::{Connection, LoadedModel, ModelSource};
use lockstep_session::{Export, Runtime};
use lockstep_text::Tokenizer;
use lockstep_verify::Settings;

use super::draft::Draft;
use super::{LazyPython, Started, from_config, transformers};
use crate::companions::ModelFiles;
use crate::metadata::Metadata;
use crate::{CheckOptions, Model, Source};

/// Such a model, with its files.
pub struct Undefined {
    pub started: Started,
    pub tokenizer: Option<Tokenizer>,
    /// What was assumed.
    pub notes: Vec<String>,
    pub files: Files,
}

/// The files that describe the model or, where it has none, only its tokenizer.
pub struct Files {
    pub(super) description: Description,
    lowercase: Option<bool>,
    has_config: bool,
}

impl Files {
    pub fn for_interface<'a>(&'a self, interface: &'a Interface) -> ModelFiles<'a> {
        ModelFiles {
            description: &self.description,
            interface,
            definition: None,
            lowercase: self.lowercase,
            has_config: self.has_config,
        }
    }
}

impl Undefined {
    /// Matches the names of `export`, as do the others.
    pub fn transformers(
        model: &Model,
        checkpoint: &Checkpoint,
        export: &mut Export,
        options: &CheckOptions,
        settings: &Settings,
        python: &mut LazyPython,
    ) -> Result<Self> {
        transformers::refuse_heads(&model.heads)?;
        let connection = python.connect(options)?;
        let renames = match_names(export, model.renames.iter().cloned().collect())?;
        let description = checkpoint.description.clone();
        let task = model.task.or(export.evident_task()).or(trunk_task(export));
        let files = Files { description, lowercase: model.source.lowercase, has_config: true };
        let draft =
            Draft::new(export, renames, task.or(from_config::task(&files.description.config)), files, &model.source)?;

        let loaded = transformers::load(
            connection.clone(),
            &model.source,
            checkpoint,
            &draft.interface,
            task,
            model.truncate_dim,
            options,
        )?;
        let left_out = [&loaded.described.unexpected[..], &checkpoint.unread_files].concat();
        let mut undefined = draft.with_python(loaded, model.last_logits, settings)?;
        (undefined.started.left_out, undefined.started.transformers) = (left_out, Some(connection));
        Ok(undefined)
    }

    pub fn module(
        model: &Model,
        source: &ModelSource,
        export: &mut Export,
        options: &CheckOptions,
        settings: &Settings,
        python: &mut LazyPython,
    ) -> Result<Self> {
        model.refuse_checkpoint_options("a module")?;
        let connection: Connection = model.source.live.clone().map_or_else(|| python.connect(options), Ok)?;
        let stored = Metadata::of(export.first())?;
        let stored_renames = stored.iter().flat_map(|stored| stored.options.renames.clone());
        let renames = match_names(export, stored_renames.chain(model.renames.clone()).collect())?;
        let files = Files { has_config: false, ..files_beside(export, &model.source)? };
        let last_logits = model.last_logits || stored.as_ref().is_some_and(|stored| stored.request.last_logits);
        let task = model.task.or(stored.and_then(|stored| stored.request.task)).or(export.evident_task());
        let loaded = LoadedModel::load(connection, source, &model.source.name, options.runtime.checked_threads()?)?;
        let task = task.or(from_config::task(&loaded.described.config));
        Draft::new(export, renames, task, files, &model.source)?.with_python(loaded, last_logits, settings)
    }

    /// `old` is the reference, and runs on `runtime`. `new`, if any, is to be held to it.
    pub fn export(
        model: &Model,
        mut old: Export,
        new: Option<&mut Export>,
        runtime: Runtime,
        settings: &Settings,
    ) -> Result<Self> {
        model.refuse_checkpoint_options("an export")?;
        let stored = Metadata::of(old.first())?;
        let has_name = |name: &String| {
            old.parts
                .iter()
                .flat_map(|part| part.signature.inputs.iter().chain(&part.signature.outputs))
                .any(|value| value.name == *name)
        };
        let for_old = model.renames.iter().filter(|(_, name)| has_name(name)).cloned();
        let renames = stored.iter().flat_map(|stored| stored.options.renames.clone()).chain(for_old).collect();
        let renames = match_names(&mut old, renames)?;
        let files = files_beside(&old, &model.source)?;
        let task = model.task.or(stored.and_then(|stored| stored.request.task)).or(old.evident_task());
        let task = task.or(from_config::task(&files.description.config).filter(|task| !task.has_cache()));

        let mut draft = Draft::new(&old, renames, task, files, &model.source)?;
        if let Some(new) = new {
            let own = Metadata::of(new.first())?.map(|stored| stored.options.renames).unwrap_or_default();
            let renames = draft.renames.clone().into_iter().chain(own).chain(model.renames.clone()).collect();
            new.match_names(&renames).map_err(|error| {
                let inputs: Vec<_> = draft.declared.inputs.iter().map(|input| input.name.as_str()).take(4).collect();
                error.with_hint(format!("pass --rename OLD=NEW, where OLD is one of {}", inputs.join(", ")))
            })?;
            draft.fit_to(new)?;
        }
        let config = draft.files.description.config.clone();
        draft.add_facts(&config, Vec::new())?;
        let reference = OtherExport::load(old.clone(), model.source.name.clone(), runtime)?;
        draft.finish(Box::new(reference), &config, settings)
    }
}

fn match_names(export: &mut Export, renames: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let renames = export.with_own_names(renames);
    export.match_names(&renames)?;
    Ok(renames)
}

/// The files beside an export, with the tokenizer that the user names in place of its own.
fn files_beside(export: &Export, source: &Source) -> Result<Files> {
    let describe =
        |model: String, tokenizer| lockstep_checkpoint::Source { model, tokenizer, ..source.files() }.describe();
    // A graph may lie among any files, such as the checkpoints of a training run.
    let is_described = lockstep_session::describes_model(&export.folder);
    let description = match &source.tokenizer {
        tokenizer if is_described => describe(export.folder.display().to_string(), tokenizer.clone())?,
        Some(tokenizer) if Path::new(tokenizer).is_file() => describe(tokenizer.clone(), Some(tokenizer.clone()))?,
        Some(tokenizer) => describe(tokenizer.clone(), None)?,
        None => Description::default(),
    };
    Ok(Files { has_config: is_described && !description.config.is_empty(), description, lowercase: source.lowercase })
}

/// An export that gives only the trunk's outputs was made without the checkpoint's head, whatever it takes.
fn trunk_task(export: &Export) -> Option<Task> {
    let is_trunks = |name: &String| [names::LAST_HIDDEN_STATE, names::POOLER_OUTPUT].contains(&name.as_str());
    export.first().outputs.iter().flatten().all(is_trunks).then_some(Task::FeatureExtraction)
}
