//! Configs that are older than the key `model_type`.

use lockstep_checkpoint::{Json, setting};

/// Recognises the config of Google's own BERT releases. ALBERT's and ELECTRA's have an `embedding_size` too.
pub fn infer_model_type(config: &Json) -> Option<&'static str> {
    let has_berts_keys =
        ["hidden_act", "intermediate_size", "type_vocab_size"].iter().all(|key| config.contains_key(*key));
    let names_other_class =
        setting(config, "architectures")[0].as_str().is_some_and(|class| !class.starts_with("Bert"));
    (has_berts_keys && !names_other_class && !config.contains_key("embedding_size")).then_some("bert")
}
