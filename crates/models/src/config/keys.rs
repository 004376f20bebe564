//! What becomes of each config key that transformers reads: it is implemented, refused or harmless.
//!
//! A family lists its keys in one or more [`Keys`], and has [`COMMON`] too. The definition sees the implemented keys
//! only, so a key that is on no list can neither change a graph nor refuse one.

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use serde_json::Value;

pub struct Keys {
    /// The keys that the definition reads, as a JSON object of transformers' defaults. A later list's default wins.
    pub implemented: &'static str,
    pub aliases: &'static [Alias],
    /// The implemented keys that transformers 5 always writes and 4 never reads. They show whom a config is for.
    pub new_in_5: &'static [&'static str],
    pub refused: &'static [Refused],
    /// Keys that transformers reads, and that change nothing that an export computes.
    pub harmless: &'static [&'static str],
}

/// An entry of transformers' `attribute_map`. Where a config has both spellings, the alias wins.
pub struct Alias {
    pub alias: &'static str,
    pub key: &'static str,
}

/// A key that is refused by name, unless it is absent or has a value that switches it off.
pub struct Refused {
    pub key: &'static str,
    /// A JSON array of the values that are accepted.
    pub unless: &'static str,
    /// Whether it is accepted in a config that transformers 5 saved, since that version ignores it.
    pub ignored_by_5: bool,
}

/// The list that a key is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    Implemented,
    Refused,
    Harmless,
}

/// What `PreTrainedConfig`, `from_pretrained`, the caches and the shared heads read of any family's config.
pub const COMMON: Keys = Keys {
    // `Family::of` refuses an `auto_map`. Opening the checkpoint follows `transformers_weights`, and refuses a
    // `quantization_config`.
    implemented: r#"{"model_type": null, "transformers_version": null, "architectures": null, "auto_map": null,
        "quantization_config": null, "id2label": null, "label2id": null, "num_labels": null, "problem_type": null,
        "transformers_weights": null, "pad_token_id": null, "tie_word_embeddings": true}"#,
    refused: &[
        // Other settings for some of the layers.
        refuse("per_layer_config", "[null, {}]"),
        // Another file in place of this config.
        refuse("configuration_files", "[null]"),
        refuse_before_5("pruned_heads", "[null, {}]"),
    ],
    harmless: &[
        // The embedding table decides it.
        "vocab_size",
        // How transformers computes, and what it returns.
        "attn_implementation",
        "chunk_size_feed_forward",
        "dtype",
        "fusion_config",
        "is_encoder_decoder",
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "torch_dtype",
        "torchscript",
        "use_cache",
        // Unless the family implements them, only transformers' cache reads these, to forget keys. An export's cache
        // keeps every key, and so gives what one pass over the whole text gives.
        "attention_chunk_size",
        "kv_sharing_modes",
        "layer_types",
        "num_kv_shared_layers",
        "sliding_window",
        // Training.
        "gradient_checkpointing",
        "initializer_range",
        // For tokenizers and generation, which get them from the export's config.
        "bos_token_id",
        "eos_token_id",
        "sep_token_id",
        "tokenizer_class",
    ],
    ..Keys::NONE
};

/// For an encoder that hands `is_causal` on to its attention. transformers 5 then masks only the batches that have no
/// padding, and only on some kernels, so there is no one result to implement.
pub const NOT_CAUSAL: Refused = refuse("is_causal", OFF);
/// The values with which a switch is off.
pub const OFF: &str = "[false, null]";

pub const fn alias(alias: &'static str, key: &'static str) -> Alias {
    Alias { alias, key }
}

pub const fn refuse(key: &'static str, unless: &'static str) -> Refused {
    Refused { key, unless, ignored_by_5: false }
}

pub const fn refuse_before_5(key: &'static str, unless: &'static str) -> Refused {
    Refused { key, unless, ignored_by_5: true }
}

impl Keys {
    pub const NONE: Self = Self { implemented: "{}", aliases: &[], new_in_5: &[], refused: &[], harmless: &[] };

    pub fn defaults(&self) -> Result<Json> {
        serde_json::from_str(self.implemented).map_err(broken_list)
    }

    pub fn treatment(&self, key: &str) -> Result<Option<Treatment>> {
        Ok(if self.defaults()?.contains_key(key) || self.aliases.iter().any(|entry| entry.alias == key) {
            Some(Treatment::Implemented)
        } else if self.refused.iter().any(|refused| refused.key == key) {
            Some(Treatment::Refused)
        } else {
            self.harmless.contains(&key).then_some(Treatment::Harmless)
        })
    }
}

impl Refused {
    pub fn accepted(&self) -> Result<Vec<Value>> {
        serde_json::from_str(self.unless).map_err(broken_list)
    }
}

fn broken_list(cause: serde_json::Error) -> Error {
    Error::environment(format!("a family's list of config keys is not valid JSON: {cause}"))
}
