//! Holds an export's `config.json` and `generation_config.json` to the model's.

use std::path::Path;

use lockstep_checkpoint::{Json, setting};
use lockstep_error::Result;
use lockstep_files::file_names::{CONFIG, GENERATION_CONFIG};
use lockstep_interface::{Interface, Task};
use lockstep_models::labels;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ModelFiles;
use super::write::exported_config;
use super::{Findings, config_in, differs};

/// What consumers read of any model's config. Each is compared where both configs state it.
const LIMIT_KEYS: [&str; 3] = ["max_position_embeddings", "n_positions", "pad_token_id"];
/// What they read of a model that generates, to start, to stop and to lay out the cache.
const DECODER_KEYS: [&str; 20] = [
    "model_type",
    "sliding_window",
    "bos_token_id",
    "eos_token_id",
    "decoder_start_token_id",
    "is_encoder_decoder",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_size",
    "head_dim",
    "n_layer",
    "n_head",
    "n_embd",
    "decoder_layers",
    "decoder_attention_heads",
    "num_decoder_layers",
    "num_heads",
    "d_model",
    "d_kv",
];
/// The settings that change what is generated, with the value that each has when nothing is said.
const GENERATION_DEFAULTS: &str = r#"{
    "bos_token_id": null, "eos_token_id": null, "pad_token_id": null, "decoder_start_token_id": null,
    "forced_bos_token_id": null, "forced_eos_token_id": null, "suppress_tokens": null, "begin_suppress_tokens": null,
    "bad_words_ids": null, "force_words_ids": null, "sequence_bias": null, "stop_strings": null,
    "max_length": 20, "min_length": 0, "max_new_tokens": null, "min_new_tokens": null,
    "do_sample": false, "temperature": 1, "top_k": 50, "top_p": 1, "min_p": null, "typical_p": 1,
    "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": null, "guidance_scale": null,
    "num_beams": 1, "num_beam_groups": 1, "early_stopping": false, "length_penalty": 1, "diversity_penalty": 0,
    "repetition_penalty": 1, "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null, "num_return_sequences": 1
}"#;

#[derive(Serialize, Deserialize)]
pub struct ExpectedConfig {
    /// The model's values of the keys above.
    stated: Json,
    /// Those of them that the model's own config states, and that a consumer would otherwise work out wrongly.
    indispensable: Vec<String>,
    /// Whether consumers get the labels from the model's own config.
    names_labels: bool,
    /// The model's `label2id`, if it is out of step with its labels, as it often is.
    stale_label2id: Option<Value>,
    /// What consumers apply to a classifier's logits.
    activation: String,
    /// The settings that the model's `generation_config.json` states, if it has one.
    generation_file: Option<Json>,
    /// The generation settings that its `config.json` states.
    generation_in_config: Json,
}

impl ExpectedConfig {
    pub fn of(model: &ModelFiles<'_>) -> Result<Self> {
        let (description, interface) = (model.description, model.interface);
        let config = exported_config(&description.config, model.definition);
        let decoder_keys: &[&str] = if interface.task.generates() { &DECODER_KEYS } else { &[] };
        let mut stated = config.clone();
        stated.retain(|key, _| LIMIT_KEYS.contains(&key.as_str()) || decoder_keys.contains(&key.as_str()));

        let labels = &interface.facts.labels;
        let label2id = description.config.get("label2id");
        let mut generation_file = None;
        if interface.task.generates() && description.files.contains_key(GENERATION_CONFIG) {
            generation_file = Some(generation_settings(&description.settings(GENERATION_CONFIG)?)?);
        }
        Ok(Self {
            stated,
            indispensable: if interface.task.generates() { unusual_sizes(&description.config) } else { Vec::new() },
            names_labels: labels_for_consumers(&description.config) == *labels,
            stale_label2id: label2id.filter(|label2id| !labels.is_empty() && !inverts(label2id, labels)).cloned(),
            activation: activation(&config, labels.len()),
            generation_file,
            generation_in_config: generation_settings(&config)?,
        })
    }

    pub fn compare(&self, folder: &Path, interface: &Interface, findings: &mut Findings) -> Result<()> {
        let mut config = config_in(folder, CONFIG)?;
        // An application's own config.json may lie beside a lone graph.
        let is_a_models =
            ["model_type", "architectures", "id2label", "vocab_size"].iter().any(|key| config.contains_key(*key));
        if is_a_models {
            self.compare_labels(&config, interface, findings);
            for key in self.indispensable.iter().filter(|key| setting(&config, key).is_null()) {
                findings.problems.push(differs(key, CONFIG, "missing", setting(&self.stated, key)));
            }
        } else {
            config.clear();
        }
        for (key, expected) in &self.stated {
            let found = setting(&config, key);
            if !found.is_null() && !expected.is_null() && !is_same_setting(key, found, expected) {
                findings.problems.push(differs(key, CONFIG, found, expected));
            }
        }
        if interface.task.generates() {
            self.compare_generation(folder, &config, findings)?;
        }
        Ok(())
    }

    fn compare_labels(&self, config: &Json, interface: &Interface, findings: &mut Findings) {
        let labels = &interface.facts.labels;
        if labels.is_empty() {
            return;
        }
        if !setting(config, "id2label").is_null() {
            compare_stated_labels(config, interface, findings);
        } else if self.names_labels && labels_for_consumers(config) != *labels {
            findings.problems.push(differs("id2label", CONFIG, "missing", format!("{labels:?}")));
        }
        let label2id = setting(config, "label2id");
        let is_sources_own = self.stale_label2id.as_ref() == Some(label2id);
        if !label2id.is_null() && !is_sources_own && !inverts(label2id, labels) {
            let problem =
                format!("label2id in the export's {CONFIG} is {label2id}, and the model's labels are {labels:?}");
            findings.problems.push(problem);
        }
        let found = activation(config, labels.len());
        if interface.task == Task::TextClassification && found != self.activation {
            findings.problems.push(format!(
                "by problem_type or the activation in the export's {CONFIG}, its logits go through {found}, and the \
                 model's go through {}",
                self.activation
            ));
        }
    }

    /// transformers reads `generation_config.json`, and only without one the same keys of `config.json`.
    fn compare_generation(&self, folder: &Path, config: &Json, findings: &mut Findings) -> Result<()> {
        let has_file = folder.join(GENERATION_CONFIG).is_file();
        if !has_file && config.is_empty() {
            return Ok(());
        }
        let (file, exported) = if has_file {
            (GENERATION_CONFIG, generation_settings(&config_in(folder, GENERATION_CONFIG)?)?)
        } else {
            (CONFIG, generation_settings(config)?)
        };
        let source = self.generation_file.as_ref().unwrap_or(&self.generation_in_config);
        for (key, default) in generation_defaults()? {
            let found = exported.get(&key).unwrap_or(&default);
            let expected = source.get(&key).unwrap_or(&default);
            let is_token = key.ends_with("_token_id");
            // transformers fills these in as it saves, from the model's config or from its class.
            let is_filled_in = !source.contains_key(&key)
                && match self.generation_in_config.get(&key) {
                    Some(in_config) => is_same_setting(&key, found, in_config),
                    None => key == "pad_token_id" || (is_token && self.generation_file.is_none()),
                };
            if is_same_setting(&key, found, expected) || is_filled_in {
                continue;
            }
            // Without the file, a consumer chooses how to sample. It still has to start and stop at the right tokens.
            let is_start_or_end = ["eos_token_id", "decoder_start_token_id"].contains(&key.as_str());
            let is_left_to_consumer = !has_file && self.generation_file.is_some() && !is_start_or_end;
            let list = if is_left_to_consumer { &mut findings.notes } else { &mut findings.problems };
            list.push(differs(&key, file, found, expected));
        }
        Ok(())
    }
}

/// The keys for the cache's sizes that do not follow from the number of heads and the model's width.
fn unusual_sizes(config: &Json) -> Vec<String> {
    let size = |key: &str| setting(config, key).as_u64();
    let heads = size("num_attention_heads");
    let usual_head_dim = size("hidden_size").zip(heads).and_then(|(width, heads)| width.checked_div(heads));
    let usual = [("num_key_value_heads", heads), ("head_dim", usual_head_dim)].into_iter();
    usual.filter(|(key, usual)| size(key).is_some() && size(key) != *usual).map(|(key, _)| key.into()).collect()
}

/// Compares `id2label`, if the config has it.
pub fn compare_stated_labels(config: &Json, interface: &Interface, findings: &mut Findings) {
    let expected = &interface.facts.labels;
    if let Some(found) = labels::from_config(config)
        && !expected.is_empty()
        && found != *expected
    {
        findings.problems.push(differs("id2label", CONFIG, format!("{found:?}"), format!("{expected:?}")));
    }
}

/// Consumers take no names from `label2id`, and a config that says nothing else of its labels has two.
pub fn labels_for_consumers(config: &Json) -> Vec<String> {
    let mut config = config.clone();
    config.remove("label2id");
    labels::from_config(&config).unwrap_or_else(|| vec!["LABEL_0".into(), "LABEL_1".into()])
}

/// Whether `label2id` leads from each of the labels to an id that has it. Ids may be written as strings.
fn inverts(label2id: &Value, labels: &[String]) -> bool {
    labels.iter().all(|label| {
        let id = &label2id[label];
        let id = id.as_u64().or_else(|| id.as_str()?.parse().ok());
        id.and_then(|id| labels.get(id as usize)) == Some(label)
    })
}

/// As transformers' pipeline chooses it, unless the config names one for sentence-transformers' cross-encoder.
fn activation(config: &Json, label_count: usize) -> String {
    let by_problem_type = match setting(config, "problem_type").as_str() {
        Some("regression") => "no function",
        Some("multi_label_classification") => "a sigmoid",
        _ if label_count == 1 => "a sigmoid",
        _ => "a softmax",
    };
    let named = setting(config, "sentence_transformers")["activation_fn"].as_str();
    match named.or(setting(config, "sbert_ce_default_activation_function").as_str()) {
        Some(named) => format!("{by_problem_type} ({named} in a cross-encoder)"),
        None => by_problem_type.into(),
    }
}

fn generation_defaults() -> Result<Json> {
    serde_json::from_str(GENERATION_DEFAULTS).map_err(lockstep_error::Error::environment)
}

/// The generation settings that `file` states.
fn generation_settings(file: &Json) -> Result<Json> {
    let (known, mut settings) = (generation_defaults()?, file.clone());
    settings.retain(|key, value| known.contains_key(key) && !value.is_null());
    Ok(settings)
}

/// 1 is 1.0, and the end tokens are a set, of which one may be written alone.
fn is_same_setting(key: &str, one: &Value, other: &Value) -> bool {
    let normalized = |value: &Value| match value {
        Value::Array(ids) if key.ends_with("eos_token_id") => {
            json!(ids.iter().map(Value::as_i64).collect::<std::collections::BTreeSet<_>>())
        }
        Value::Number(_) if key.ends_with("eos_token_id") => json!([value]),
        Value::Number(number) => json!(number.as_f64()),
        _ => value.clone(),
    };
    normalized(one) == normalized(other)
}
