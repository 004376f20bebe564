//! Which model, and what its export computes.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_interface::Task;
use lockstep_models::{Extra, ExtraInput, Head, Request};
use lockstep_reference::python::Connection;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use strum::VariantArray;

/// Where a model's files are.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Source {
    /// A Hub id, a folder, or a weights file with its config and tokenizer beside it. To check an export, also
    /// `FILE.py:FUNCTION` or a `.pt2` file.
    #[serde(rename = "model")]
    pub name: String,
    /// A branch, tag or commit on the Hub.
    pub revision: Option<String>,
    /// The config: a file, a folder or a Hub id.
    pub config: Option<String>,
    /// The tokenizer: a file, a folder or a Hub id.
    pub tokenizer: Option<String>,
    /// Overrides of keys of the config. A value is JSON, or else a string.
    pub set: Vec<(String, String)>,
    /// The model to merge a LoRA adapter into, in place of the one that it names.
    pub base: Option<String>,
    /// How the names of the trunk's tensors start, where a file has several trunks.
    pub prefix: Option<String>,
    /// Whether the tokenizer lowers the case, where its files do not say or are wrong.
    pub lowercase: Option<bool>,
    /// Shows the progress of downloads and samples, through [`set_progress_display`](crate::set_progress_display).
    #[serde(skip)]
    pub progress: bool,
    /// The Python that started this program, if its module is the reference.
    #[doc(hidden)]
    #[serde(skip)]
    pub live: Option<Connection>,
}

/// A checkpoint, and what its export computes.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Model {
    /// Where its files are.
    pub source: Source,
    /// What the export computes. Unless given, it comes from the model.
    #[serde(deserialize_with = "task_by_any_name")]
    pub task: Option<Task>,
    /// Further outputs.
    pub outputs: Vec<Extra>,
    /// Further inputs, which XLNet has.
    pub inputs: Vec<ExtraInput>,
    /// Keeps only so many of an embedding's first dimensions.
    pub truncate_dim: Option<u32>,
    /// Home-made heads, whose outputs take the place of a task's.
    #[serde(rename = "head", deserialize_with = "heads_from_text")]
    pub heads: Vec<Head>,
    /// The modules, or single tensors, whose trained weights the export is meant to do without.
    pub leave_out: Vec<String>,
    /// From the conventional name of an input or output to the export's.
    #[serde(rename = "rename")]
    pub renames: Vec<(String, String)>,
    /// Computes a decoder's logits for the last position only.
    pub last_logits: bool,
}

impl Source {
    pub(crate) fn files(&self) -> lockstep_checkpoint::Source {
        let Self { name: model, revision, config, tokenizer, set, base, progress, .. } = self.clone();
        let infer_model_type = Some(lockstep_models::infer_model_type as _);
        lockstep_checkpoint::Source { model, revision, config, tokenizer, base, set, progress, infer_model_type }
    }
}

impl Model {
    /// A Hub id, a folder, a weights file, or for [`verify`](crate::verify) a recording.
    pub fn new(name: impl AsRef<Path>) -> Self {
        let source = Source { name: name.as_ref().to_string_lossy().into(), ..Source::default() };
        Self { source, ..Self::default() }
    }

    /// Refuses the options that only a checkpoint has a use for. `what` is the model instead.
    pub(crate) fn refuse_checkpoint_options(&self, what: &str) -> Result<()> {
        let source = &self.source;
        let flags = [
            ("--revision", source.revision.is_some()),
            ("--config", source.config.is_some()),
            ("--set", !source.set.is_empty()),
            ("--base", source.base.is_some()),
            ("--prefix", source.prefix.is_some()),
            ("--outputs", !self.outputs.is_empty()),
            ("--inputs", !self.inputs.is_empty()),
            ("--truncate-dim", self.truncate_dim.is_some()),
            ("--head", !self.heads.is_empty()),
            ("--leave-out", !self.leave_out.is_empty()),
        ];
        match flags.into_iter().find(|(_, is_given)| *is_given) {
            Some((flag, _)) => Err(Error::input(format!("{flag} is for a checkpoint, and {} is {what}", source.name))),
            None => Ok(()),
        }
    }

    /// Refuses options that contradict each other.
    pub(crate) fn check_combination(&self) -> Result<()> {
        if self.task.is_some() && !self.heads.is_empty() {
            return Err(Error::input("--head cannot be used with --task, since its outputs replace the task's"));
        }
        Ok(())
    }

    pub(crate) fn request(&self) -> Request {
        Request {
            task: self.task,
            outputs: self.outputs.clone(),
            inputs: self.inputs.clone(),
            truncate_dim: self.truncate_dim,
            heads: self.heads.clone(),
            prefix: self.source.prefix.clone(),
            leave_out: self.leave_out.clone(),
            last_logits: self.last_logits,
            ..Request::default()
        }
    }
}

/// Reads a task by its own name or by one of optimum's.
pub fn parse_task(name: &str) -> Result<Task> {
    name.parse().map_err(|_| {
        let tasks: Vec<_> = Task::VARIANTS.iter().map(Task::to_string).collect();
        Error::input(format!("the tasks are {}", tasks.join(", ")))
    })
}

fn task_by_any_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Task>, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?;
    name.map(|name| parse_task(&name).map_err(D::Error::custom)).transpose()
}

fn heads_from_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Head>, D::Error> {
    let texts = Vec::<String>::deserialize(deserializer)?;
    texts.iter().map(|text| text.parse().map_err(D::Error::custom)).collect()
}
