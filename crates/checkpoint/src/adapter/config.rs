//! `adapter_config.json`. Every field of PEFT's `LoraConfig` is in one of the three lists below.

use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_files::read_json;
use regex::Regex;
use serde_json::Value;

use super::{MERGE_FIRST, MISMATCHED_FILES};
use crate::json::{Json, is_truthy, setting, version};

/// The release whose fields these are. It ignores a key that it does not know, but a later release may not.
const AUDITED_PEFT: [u32; 2] = [0, 22];

const IMPLEMENTED: &[&str] = &[
    // Which adapter it is, and on what.
    "peft_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "task_type",
    "auto_mapping",
    "init_lora_weights",
    // The update's scale.
    "r",
    "rank_pattern",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    // What is changed.
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
];
/// When set, each makes the update something other than a scaled product.
const REFUSED: &[&str] = &[
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "target_parameters",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
];
const HARMLESS: &[&str] = &[
    // They matter only in training. The biases that were trained are in the adapter's file.
    "bias",
    "inference_mode",
    "lora_dropout",
    "runtime_config",
    // PEFT overrules it with each layer's own layout.
    "fan_in_fan_out",
    // They are for Megatron's layers, which transformers' models do not have.
    "megatron_config",
    "megatron_core",
    // They count only with `use_qalora`, or with their value of `init_lora_weights`.
    "qalora_group_size",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
];
/// The values of `init_lora_weights`, beside true and false, that leave the base as it is. PiSSA and others do not.
const PLAIN_INITIALIZATIONS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// For both `r` and `lora_alpha`.
const DEFAULT_RANK_AND_ALPHA: f64 = 8.0;

pub struct LoraConfig {
    values: Json,
    pub path: PathBuf,
}

impl LoraConfig {
    pub fn read(path: PathBuf) -> Result<Self> {
        let config = Self { values: read_json(&path)?, path };
        match config.unsupported_key() {
            Some(key) => Err(config.refuse(key, "is not implemented, and only plain LoRA can be merged")),
            None => Ok(config),
        }
    }

    fn unsupported_key(&self) -> Option<&str> {
        if self.get("peft_type") != "LORA" {
            return Some("peft_type");
        }
        if self.get("init_lora_weights").as_str().is_some_and(|name| !PLAIN_INITIALIZATIONS.contains(&name)) {
            return Some("init_lora_weights");
        }
        let is_from_later_release = version(self.get("peft_version")).is_some_and(|saved| saved > AUDITED_PEFT);
        self.values.iter().map(|(key, value)| (key.as_str(), value)).find_map(|(key, value)| {
            // An empty object turns a variant on with its default settings.
            let turns_variant_on = REFUSED.contains(&key) && (is_truthy(value) || value.is_object());
            let is_known = [IMPLEMENTED, REFUSED, HARMLESS].iter().any(|keys| keys.contains(&key));
            (turns_variant_on || (is_from_later_release && !is_known && is_truthy(value))).then_some(key)
        })
    }

    pub fn get(&self, key: &str) -> &Value {
        setting(&self.values, key)
    }

    pub fn refuse(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::input(format!("{key} = {} {problem}", self.get(key))).within(self.path.display()).with_hint(MERGE_FIRST)
    }

    /// The name of the transformers class that the adapter was trained in, or how that name ends.
    pub fn class_ending(&self) -> Option<&str> {
        Some(match self.get("task_type").as_str() {
            Some("SEQ_CLS") => "ForSequenceClassification",
            Some("TOKEN_CLS") => "ForTokenClassification",
            Some("QUESTION_ANS") => "ForQuestionAnswering",
            Some("CAUSAL_LM") => "ForCausalLM",
            Some("SEQ_2_SEQ_LM") => "ForConditionalGeneration",
            Some("FEATURE_EXTRACTION") => "Model",
            _ => self.get("auto_mapping")["base_model_class"].as_str()?,
        })
    }

    /// What the product of a module's two matrices, which have the rank `rank`, is multiplied by.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let (rank_key, stated_rank) = self.number_for(module, "r", "rank_pattern")?;
        if stated_rank != rank as f64 {
            let problem = format!("gives {module} the rank {stated_rank}, and its tensors have the rank {rank}");
            return Err(self.refuse(rank_key, problem).with_hint(MISMATCHED_FILES));
        }
        let (_, alpha) = self.number_for(module, "lora_alpha", "alpha_pattern")?;
        let divisor = if is_truthy(self.get("use_rslora")) { stated_rank.sqrt() } else { stated_rank };
        Ok((alpha / divisor) as f32)
    }

    /// A module's number and the key that gives it: from the first pattern that matches its path's end, or else `key`.
    fn number_for<'k>(&self, module: &str, key: &'k str, patterns_key: &'k str) -> Result<(&'k str, f64)> {
        let number = |key: &'k str, value: &Value| match value.as_f64() {
            Some(number) if (number as f32).is_finite() => Ok((key, number)),
            _ => Err(self.refuse(key, format!("does not give {module} a finite number"))),
        };
        for (pattern, value) in self.get(patterns_key).as_object().into_iter().flatten() {
            if self.regex(patterns_key, &format!(r"^(.*\.)?({pattern})$"))?.is_match(module) {
                return number(patterns_key, value);
            }
        }
        match self.values.get(key) {
            Some(value) => number(key, value),
            None => Ok((key, DEFAULT_RANK_AND_ALPHA)),
        }
    }

    /// Refuses an update to a module that the config does not target, since PEFT would drop its tensors in silence.
    pub fn check_targeted(&self, module: &str) -> Result<()> {
        let targets = self.get("target_modules");
        // PEFT replaces these two with a list of names before it saves.
        let targets_any = targets.is_null() || targets == "all-linear";
        // Layers are chosen only among the modules that a list names by the end of their path.
        let layers_count = targets.is_array() && !strings(targets).contains(&module);

        let key = if self.selects("exclude_modules", module)? {
            "exclude_modules"
        } else if self.is_saved_whole(module) {
            "modules_to_save"
        } else if !targets_any && !self.selects("target_modules", module)? {
            "target_modules"
        } else if layers_count && !self.is_in_chosen_layer(module)? {
            if is_truthy(self.get("layers_pattern")) { "layers_pattern" } else { "layers_to_transform" }
        } else {
            return Ok(());
        };
        Err(self.refuse(key, format!("leaves out {module}, which the adapter updates")).with_hint(MISMATCHED_FILES))
    }

    /// Whether `key`, which is a regular expression or a list of the ends of paths, selects a module.
    fn selects(&self, key: &str, module: &str) -> Result<bool> {
        match self.get(key) {
            Value::String(pattern) => matches_whole(pattern, module).map_err(|cause| self.unreadable(key, &cause)),
            names => Ok(strings(names).iter().any(|name| ends_with(module, name))),
        }
    }

    fn is_in_chosen_layer(&self, module: &str) -> Result<bool> {
        let chosen = match self.get("layers_to_transform") {
            Value::Array(layers) if !layers.is_empty() => &layers[..],
            layer @ Value::Number(_) => std::slice::from_ref(layer),
            _ => return Ok(true),
        };
        let lists = strings(self.get("layers_pattern"));
        let mut patterns: Vec<_> = lists.iter().map(|list| format!(r"^(?:|.*?\.){list}\.(?<layer>\d+)\.")).collect();
        if patterns.is_empty() {
            patterns.push(r"\.[^.]*\.(?<layer>\d+)\.".into());
        }
        for pattern in patterns {
            if let Some(layer) =
                self.regex("layers_pattern", &pattern)?.captures(module).and_then(|found| found.name("layer"))
            {
                return Ok(layer.as_str().parse::<u64>().is_ok_and(|layer| chosen.contains(&layer.into())));
            }
        }
        Ok(false)
    }

    /// Whether `path` is, or is inside, a module of which PEFT trains a copy.
    pub fn is_saved_whole(&self, path: &str) -> bool {
        strings(self.get("modules_to_save")).iter().any(|module| format!(".{path}.").contains(&format!(".{module}.")))
    }

    /// Whether the head shares the trained copy of the embeddings. PEFT sees to that only under these two names.
    pub fn ties_saved_embeddings(&self) -> bool {
        let is_embedding = |module: &&str| ends_with(module, "embed_tokens") || ends_with(module, "lm_head");
        is_truthy(self.get("ensure_weight_tying")) && strings(self.get("modules_to_save")).iter().any(is_embedding)
    }

    /// The rows of `module` that `trainable_token_indices` replaces.
    pub fn token_indices(&self, module: &str) -> Result<Vec<usize>> {
        let key = "trainable_token_indices";
        let indices = match self.get(key) {
            Value::Object(by_module) => {
                by_module.iter().find(|(name, _)| ends_with(module, name)).map(|(_, list)| list)
            }
            list => Some(list),
        };
        let indices = indices.and_then(|list| serde_json::from_value(list.clone()).ok());
        indices.ok_or_else(|| self.refuse(key, format!("gives no tokens for {module}")).with_hint(MISMATCHED_FILES))
    }

    fn regex(&self, key: &str, pattern: &str) -> Result<Regex> {
        Regex::new(pattern).map_err(|cause| self.unreadable(key, &cause))
    }

    fn unreadable(&self, key: &str, cause: &regex::Error) -> Error {
        self.refuse(key, format!("has a pattern that cannot be read: {cause}"))
    }
}

/// Python's `re.fullmatch`. Of the look-arounds that `regex` lacks, it reads the one that adapters use: `(?!X)` at the
/// start, to leave modules out.
fn matches_whole(pattern: &str, text: &str) -> Result<bool, regex::Error> {
    if let Some(rest) = pattern.trim_start_matches('^').strip_prefix("(?!") {
        // The look-ahead ends at the first parenthesis before which it is a whole expression.
        for (end, _) in rest.match_indices(')') {
            if let Ok(left_out) = Regex::new(&format!("^(?:{})", &rest[..end])) {
                let remainder = Regex::new(&format!("^(?:{})$", &rest[end + 1..]))?;
                return Ok(remainder.is_match(text) && !left_out.is_match(text));
            }
        }
    }
    Ok(Regex::new(&format!("^(?:{pattern})$"))?.is_match(text))
}

fn ends_with(module: &str, ending: &str) -> bool {
    format!(".{module}").ends_with(&format!(".{ending}"))
}

/// The strings of a list, or a string on its own.
fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().filter_map(Value::as_str).collect(),
        other => other.as_str().filter(|text| !text.is_empty()).into_iter().collect(),
    }
}
