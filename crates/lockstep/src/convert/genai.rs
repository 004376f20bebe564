//! `genai_config.json`, with which onnxruntime-genai runs a decoder that has a cache.

use std::fs;
use std::path::Path;

use lockstep_checkpoint::Json;
use lockstep_convert::Options;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{CONFIG, GENERATION_CONFIG};
use lockstep_interface::{Interface, Meaning, Stage, Task, names};
use serde_json::{Value, json};

use crate::companions::config_in;

const FILE: &str = "genai_config.json";
/// The settings of a generation config that it reads too. Sampling stays the caller's choice.
const SEARCH_SETTINGS: [&str; 7] =
    ["length_penalty", "min_length", "no_repeat_ngram_size", "repetition_penalty", "temperature", "top_k", "top_p"];

/// Into `folder`, which has the export's configs already. `graph` is the ONNX file's path from there.
pub fn write(interface: &Interface, options: &Options, graph: &Path, folder: &Path) -> Result<()> {
    let (Task::TextGenerationWithPast, Some(context_length)) = (interface.task, interface.facts.positions) else {
        return Ok(());
    };
    let (config, generation) = (config_in(folder, CONFIG)?, config_in(folder, GENERATION_CONFIG)?);
    let setting =
        |key: &str| [&generation, &config].into_iter().find_map(|each| each.get(key).filter(|value| !value.is_null()));
    let Some(decoder) = decoder(interface, options, graph, &config) else { return Ok(()) };

    let mut model = json!({
        "type": "decoder", "decoder": decoder,
        "vocab_size": interface.facts.vocabulary, "context_length": context_length,
    });
    let eos = setting("eos_token_id");
    let first_eos = eos.map(|ids| ids.get(0).unwrap_or(ids));
    let tokens = [
        ("bos_token_id", setting("bos_token_id")),
        ("eos_token_id", eos),
        ("pad_token_id", setting("pad_token_id").or(first_eos)),
    ];
    for (key, id) in tokens {
        if let Some(id) = id {
            model[key] = id.clone();
        }
    }
    // The graph gives a longer cache than it takes.
    let mut search = json!({"past_present_share_buffer": false, "do_sample": false, "max_length": context_length});
    for key in SEARCH_SETTINGS {
        if let Some(value) = generation.get(key).filter(|value| value.is_number()) {
            search[key] = value.clone();
        }
    }
    let path = folder.join(FILE);
    fs::write(&path, format!("{:#}\n", json!({"model": model, "search": search})))
        .map_err(|cause| Error::writing(&path, cause))
}

/// Nothing if onnxruntime-genai could not feed the graph.
fn decoder(interface: &Interface, options: &Options, graph: &Path, config: &Json) -> Option<Value> {
    let ports = interface.stages.get(&Stage::Whole)?;
    let is_cache = |name: &String| name.starts_with(names::PAST) || name.starts_with(names::PRESENT);
    if options.renames.keys().any(is_cache) || ports.input(names::TOKEN_TYPE_IDS).is_some() {
        return None;
    }
    let caches: Vec<_> = ports.inputs.iter().filter(|port| matches!(port.meaning, Meaning::Past(_))).collect();
    let (kv_heads, head_size) = (caches.first()?.fixed(1)?, caches.first()?.fixed(3)?);
    // GPT-2 has other names for these, and a head of keys for each head.
    let size = |key: &str| config.get(key).and_then(Value::as_u64).map(|size| size as usize);
    let heads = size("num_attention_heads").unwrap_or(kv_heads);
    Some(json!({
        "filename": graph.to_string_lossy().replace('\\', "/"),
        "session_options": {"provider_options": []},
        "num_hidden_layers": caches.len() / 2,
        "hidden_size": size("hidden_size").unwrap_or(heads * head_size),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_size": head_size,
        "inputs": {
            "input_ids": options.rename(names::INPUT_IDS),
            "attention_mask": options.rename(names::ATTENTION_MASK),
            "position_ids": options.rename(names::POSITION_IDS),
            "past_key_names": format!("{}%d.key", names::PAST),
            "past_value_names": format!("{}%d.value", names::PAST),
        },
        "outputs": {
            "logits": options.rename(names::LOGITS),
            "present_key_names": format!("{}%d.key", names::PRESENT),
            "present_value_names": format!("{}%d.value", names::PRESENT),
        },
    }))
}
