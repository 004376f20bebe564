//! The settings of the first module, which holds transformers' model.

use lockstep_checkpoint::Module;
use lockstep_checkpoint::sentence::DOWNLOAD_ARGUMENTS;
use lockstep_error::Result;
use serde_json::{Value, json};

use super::file::{SettingsFile, unknown_module};

const TRANSFORMER_KEYS: &[&str] = &[
    // Implemented or refused here.
    "transformer_task",
    "modality_config",
    "module_output_name",
    "model_args",
    "model_kwargs",
    // `lockstep-checkpoint` applies them to the config.
    "config_args",
    "config_kwargs",
    // `lockstep-text` applies or refuses them.
    "max_seq_length",
    "do_lower_case",
    "tokenizer_args",
    "processor_kwargs",
    "processing_kwargs",
    "tokenizer_name_or_path",
    // Harmless: how and where it runs.
    "backend",
    "cache_dir",
    "unpad_inputs",
    // Harmless: `encode` does not use them. They are carried over for a consumer's `encode_query` and `encode_document`.
    "query_expansion",
    "query_length",
    "document_length",
];
/// The `model_kwargs` that choose only how and where the same weights run.
const HARMLESS_MODEL_ARGUMENTS: &[&str] =
    &["add_pooling_layer", "attn_implementation", "device_map", "dtype", "low_cpu_mem_usage", "torch_dtype"];

/// The first module must be transformers' model for the `wanted` task.
pub fn check_trunk(trunk: &Module, transformer: &SettingsFile<'_>, wanted: &str) -> Result<()> {
    let default = match trunk.kind.as_str() {
        "Transformer" => "feature-extraction",
        "MLMTransformer" => "fill-mask",
        _ => return Err(unknown_module(trunk)),
    };
    let task = transformer.values.get("transformer_task").map_or(Some(default), Value::as_str);
    if task == Some(wanted) {
        return check_transformer(trunk, transformer);
    }
    let refusal = transformer.refuse("transformer_task", "is not implemented with these modules");
    let hint = |task: &str| format!("pass --task {task}, and apply the modules after the first to its logits");
    Err(match task {
        Some(task @ ("fill-mask" | "text-generation")) => refusal.with_hint(hint(task)),
        Some("sequence-classification") => refusal.with_hint(hint("text-classification")),
        _ => refusal,
    })
}

fn check_transformer(trunk: &Module, transformer: &SettingsFile<'_>) -> Result<()> {
    transformer.allow_only(|key| TRANSFORMER_KEYS.contains(&key))?;
    if let Some((key, arguments)) = trunk.arguments(["model_args", "model_kwargs"]) {
        let is_harmless = |name: &String| [HARMLESS_MODEL_ARGUMENTS, DOWNLOAD_ARGUMENTS].concat().contains(&&name[..]);
        if !arguments.as_object().is_some_and(|arguments| arguments.keys().all(is_harmless)) {
            let harmless = HARMLESS_MODEL_ARGUMENTS.join(", ");
            return Err(transformer.refuse(key, format!("is not implemented (only {harmless})")));
        }
    }
    Ok(())
}

/// Which of the trunk's outputs `modality_config` takes for the tokens' embeddings.
pub fn hidden_state(transformer: &SettingsFile<'_>) -> Result<Option<i64>> {
    // Without it, the output and its name are the defaults, whatever else the file says.
    let Some(modalities) = transformer.values.get("modality_config") else { return Ok(None) };
    if transformer.get("module_output_name") != "token_embeddings" {
        return Err(transformer.refuse("module_output_name", "is not implemented (only token_embeddings)"));
    }
    // With a chat template, every text is a message.
    let modality = modalities.get("message").unwrap_or(&modalities["text"]);
    let output = &modality["method_output_name"];
    if modality["method"] == "forward" {
        if output == "last_hidden_state" || *output == json!(["last_hidden_state"]) {
            return Ok(None);
        }
        if let Some(index) = output[1].as_i64().filter(|index| *output == json!(["hidden_states", index])) {
            return Ok(Some(index));
        }
    }
    let problem = "is not implemented (only forward's last_hidden_state, or one of its hidden_states)";
    Err(transformer.refuse("modality_config", problem))
}
