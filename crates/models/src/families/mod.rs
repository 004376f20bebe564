//! One file for each family, and the table of them all.

mod albert;
mod bart;
mod bert;
mod deberta;
mod distilbert;
mod electra;
mod gpt2;
mod llama;
mod modernbert;
mod mpnet;
mod roberta;
mod t5;
mod xlnet;

use lockstep_checkpoint::Description;
use lockstep_error::{Error, Result};
use lockstep_graph::Tensor;
use lockstep_interface::Task;

use crate::config::Config;
use crate::pass::Pass;
use crate::scope::Scope;

pub const FAMILIES: &[Family] = &[
    bert::BERT,
    distilbert::DISTILBERT,
    roberta::ROBERTA,
    roberta::XLM_ROBERTA,
    roberta::CAMEMBERT,
    albert::ALBERT,
    electra::ELECTRA,
    mpnet::MPNET,
    deberta::DEBERTA,
    modernbert::MODERNBERT,
    xlnet::XLNET,
    gpt2::GPT2,
    llama::LLAMA,
    llama::MISTRAL,
    llama::QWEN2,
    llama::QWEN3,
    bart::BART,
    t5::T5,
    t5::MT5,
];

/// An architecture.
pub struct Family {
    pub name: &'static str,
    /// The config's `model_type`.
    pub model_type: &'static str,
    /// transformers' tokenizer class for it, where the checkpoint names none.
    pub tokenizer_class: &'static str,
    /// transformers' defaults for the config's keys, as JSON.
    pub(crate) defaults: &'static str,
    /// Other spellings of keys, and the key that each stands for.
    pub(crate) aliases: &'static [(&'static str, &'static str)],
    /// What transformers calls the trunk inside a model with a head.
    pub(crate) base: &'static str,
    /// A tensor that every trunk has, by which it is found.
    pub(crate) anchor: &'static str,
    /// The modules in the trunk that share the token embeddings.
    pub(crate) tables: &'static [&'static str],
    /// The trunk's linear layer that makes `pooler_output`.
    pub(crate) pooler: Option<&'static str>,
    /// Parts of the names of tensors that checkpoints hold and the model never reads.
    pub(crate) unused: &'static [&'static str],
    /// Modules beside the trunk that nobody misses when another head is exported.
    pub(crate) pretraining_heads: &'static [&'static str],
    /// Each task beyond features, and how the names of its head's tensors start.
    pub(crate) heads: &'static [(Task, &'static str)],
    pub(crate) kind: Kind,
    /// Whether `token_type_ids` is an input.
    pub(crate) takes_segments: fn(&Config<'_>) -> bool,
    /// Tokens to `last_hidden_state`.
    pub(crate) trunk: Trunk,
    /// From the whole model's scope and the trunk's output, a task's logits.
    pub(crate) head: for<'g> fn(&Scope<'g>, &Pass<'g>, Tensor<'g>, Task) -> Tensor<'g>,
}

pub(crate) type Trunk = for<'g> fn(&Scope<'g>, &Pass<'g>) -> Tensor<'g>;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Encoder,
    Decoder,
    EncoderDecoder { encoder: Trunk, decoder: Trunk },
}

impl Family {
    pub fn of(description: &Description) -> Result<&'static Self> {
        let refusal = |problem| Error::input(problem).within(description.config_path.display());
        let setting = |key| description.config.get(key).unwrap_or(&serde_json::Value::Null);
        if setting("auto_map").as_object().is_some_and(|map| map.keys().any(|key| key.starts_with("AutoModel"))) {
            return Err(refusal("auto_map says that the model is defined by code of its own".into())
                .with_hint("if that code computes what transformers' own does, pass --set auto_map=null"));
        }
        FAMILIES.iter().find(|family| setting("model_type") == family.model_type).ok_or_else(|| {
            let supported: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            match setting("model_type").as_str() {
                Some(name) => refusal(format!("the model_type {name:?} is not supported")),
                None => refusal("there is no model_type; pass --set model_type=NAME".into()),
            }
            .with_hint(format!("the supported ones are {}", supported.join(", ")))
        })
    }

    /// Its tasks, apart from `sentence-embedding`, which works over any trunk.
    pub fn tasks(&self) -> impl Iterator<Item = Task> {
        [Task::FeatureExtraction].into_iter().chain(self.heads.iter().map(|(task, _)| *task))
    }

    pub(crate) fn caches(&self) -> bool {
        !matches!(self.kind, Kind::Encoder)
    }
}

/// Whether a layer sees only a window: as `layer_types` says, or else `by_default`.
fn slides(config: &Config<'_>, layer: usize, by_default: bool) -> bool {
    match config.get("layer_types")[layer].as_str() {
        _ if !config.has("layer_types") => by_default,
        Some("sliding_attention") => true,
        Some("full_attention") => false,
        _ => config.refuse("layer_types", "does not give full_attention or sliding_attention for each layer", false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_familys_defaults_are_json() {
        for family in FAMILIES {
            assert!(serde_json::from_str::<lockstep_checkpoint::Json>(family.defaults).is_ok(), "{}", family.name);
        }
    }
}
