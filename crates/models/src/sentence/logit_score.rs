//! Cross-encoders that score a pair by what a decoder would write next.

use lockstep_checkpoint::Description;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODULES, TRANSFORMER_SETTINGS};
use lockstep_graph::Tensor;
use lockstep_interface::Task;

use super::file::{SettingsFile, unknown_module};
use super::transformer::check_trunk;
use crate::context::Context;
use crate::family::Kind;
use crate::forward::Forward;
use crate::heads;
use crate::scope::Scope;

/// Whether the model is a cross-encoder whose score is a decoder's logits.
pub fn scores_by_logits(context: &Context<'_>) -> bool {
    context.description.modules.get(1).is_some_and(|module| module.kind == "LogitScore")
}

/// A cross-encoder's score: a decoder's logit for one token, less that for another.
pub struct LogitScore {
    true_token: usize,
    false_token: Option<usize>,
}

impl LogitScore {
    pub fn read(description: &Description) -> Result<Self> {
        let [trunk, score, rest @ ..] = &description.modules[..] else {
            return Err(Error::input("there is no LogitScore module").within(MODULES));
        };
        if let Some(module) = rest.first() {
            return Err(unknown_module(module));
        }
        let transformer = SettingsFile { values: &trunk.config, path: description.path_of(TRANSFORMER_SETTINGS) };
        check_trunk(trunk, &transformer, "text-generation")?;
        let settings = SettingsFile::of(description, score);
        settings.allow_only(|key| ["true_token_id", "false_token_id", "module_input_name"].contains(&key))?;
        if settings.values.get("module_input_name").is_some_and(|name| name != "causal_logits") {
            return Err(settings.refuse("module_input_name", "is not implemented (only causal_logits)"));
        }
        let token = |key: &str| {
            let id = settings.get(key).as_u64().and_then(|id| u32::try_from(id).ok());
            id.map(|id| id as usize).ok_or_else(|| settings.refuse(key, "is not a token's id"))
        };
        let false_token = (!settings.get("false_token_id").is_null()).then(|| token("false_token_id")).transpose()?;
        Ok(Self { true_token: token("true_token_id")?, false_token })
    }

    /// `[rows, 1]`. sentence-transformers pads on the left and reads the last token, which is the last real one.
    pub fn of<'g>(&self, w: &Scope<'g>, forward: &Forward<'g>, hidden: Tensor<'g>) -> Result<Tensor<'g>> {
        let (family, vocabulary) = (w.context.family, w.context.vocabulary());
        if !matches!(family.kind, Kind::Decoder) {
            return Err(Error::input(format!("LogitScore reads a decoder's logits, and {} is none", family.name)));
        }
        if self.true_token.max(self.false_token.unwrap_or(0)) >= vocabulary {
            return Err(Error::input(format!("LogitScore names a token beyond the model's {vocabulary}")));
        }
        let last = hidden.pick(heads::last(forward.real_tokens()));
        let logits = (family.head)(&w.root(), forward, last, Task::TextGeneration);
        let score = logits.narrow(1, self.true_token, 1);
        Ok(self.false_token.map_or(score, |token| score - logits.narrow(1, token, 1)))
    }
}
