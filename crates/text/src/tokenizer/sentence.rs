//! What sentence-transformers does to a tokenizer, and to a text before it is encoded.

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, TRANSFORMER_SETTINGS};
use lockstep_files::is_truthy;
use serde_json::Value;
use tokenizers::normalizers::{Lowercase, NormalizerWrapper, Sequence};

use super::config::{Files, Json, TokenizerConfig, read_optional};
use super::invalid;

/// Arguments of a tokenizer that only say where its files are fetched from.
const HUB_ARGUMENTS: [&str; 6] =
    ["subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code"];

#[derive(Default)]
pub struct SentenceConfig {
    /// Whether the model is a sentence-transformers folder at all.
    pub exists: bool,
    max_length: Option<u64>,
    lowercases: bool,
    tokenizer_arguments: Json,
    pub prompts: Prompts,
    /// Set if every text goes through the chat template.
    pub chat: Option<ChatOptions>,
}

#[derive(Clone)]
pub struct ChatOptions {
    /// `flat`, `structured` or `auto`: whether a message's content is a string or a list of parts.
    pub format: String,
    /// Whether the template's closing tokens are put back on a row that was truncated.
    pub restores_suffix: bool,
    pub variables: Json,
}

impl SentenceConfig {
    pub fn read(files: &Files) -> Result<Self> {
        let stored = Value::Object(read_optional(files, TRANSFORMER_SETTINGS)?);
        let arguments = stored.get("tokenizer_args").unwrap_or(&stored["processor_kwargs"]);
        let mut tokenizer_arguments = arguments.as_object().cloned().unwrap_or_default();
        tokenizer_arguments.retain(|key, _| !HUB_ARGUMENTS.contains(&key.as_str()));
        if is_truthy(&stored["tokenizer_name_or_path"]) {
            return Err(
                unimplemented("tokenizer_name_or_path").with_hint("remove it, and pass that name with --tokenizer")
            );
        }

        let mut max_length = arguments["model_max_length"].as_u64().or(stored["max_seq_length"].as_u64());
        let (mut variables, mut restores_suffix) = (Json::new(), true);
        for group in ["common", "text", "chat_template"] {
            for (key, value) in stored["processing_kwargs"][group].as_object().into_iter().flatten() {
                let is_usual_truncation = *value == true || *value == "longest_first";
                match key.as_str() {
                    "max_length" => max_length = value.as_u64().or(max_length),
                    "truncation" if is_usual_truncation => {}
                    "add_special_tokens" if *value == true => {}
                    "padding" | "pad_to_multiple_of" | "return_tensors" => {}
                    "restore_suffix" => restores_suffix = is_truthy(value),
                    _ if group == "chat_template"
                        && !["truncation", "continue_final_message"].contains(&key.as_str()) =>
                    {
                        variables.insert(key.clone(), value.clone());
                    }
                    _ => return Err(unimplemented(&format!("processing_kwargs.{group}.{key} = {value}"))),
                }
            }
        }
        let chat = stored["modality_config"].get("message").map(|message| ChatOptions {
            format: message["format"].as_str().unwrap_or("auto").into(),
            restores_suffix,
            variables,
        });
        Ok(Self {
            exists: files.contains_key(TRANSFORMER_SETTINGS),
            max_length,
            lowercases: is_truthy(&stored["do_lower_case"]),
            tokenizer_arguments,
            prompts: Prompts::read(files)?,
            chat,
        })
    }

    /// Applies what sentence-transformers passes to the tokenizer as it loads it.
    pub fn override_config(&self, config: &mut TokenizerConfig, positions: Option<usize>) {
        config.has_file |= !self.tokenizer_arguments.is_empty();
        for (key, value) in &self.tokenizer_arguments {
            config.set(key, value.clone());
        }
        if let Some(length) = self.max_length {
            config.set("model_max_length", length);
        } else if let (true, Some(stated), Some(positions)) = (self.exists, config.max_length(), positions) {
            config.set("model_max_length", stated.min(positions));
        }
    }

    pub fn add_lowercasing(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        if !self.lowercases || tokenizer.get_normalizer().is_some_and(lowercases) {
            return Ok(());
        }
        let mut steps = vec![Lowercase.into()];
        steps.extend(tokenizer.get_normalizer().cloned());
        tokenizer.with_normalizer(Some(Sequence::new(steps))).map_err(invalid)?;
        Ok(())
    }
}

/// What may be put before a text, by name.
#[derive(Clone, Default)]
pub struct Prompts {
    by_name: Json,
    pub markers: Vec<String>,
    default_name: Option<String>,
}

impl Prompts {
    fn read(files: &Files) -> Result<Self> {
        let settings = Value::Object(read_optional(files, MODEL_SETTINGS)?);
        let mut by_name = settings["prompts"].as_object().cloned().unwrap_or_default();
        // PyLate's markers go before the prompts of their names.
        let mut markers = Vec::new();
        for name in ["query", "document"] {
            if let Some(marker) = settings[format!("{name}_prefix")].as_str() {
                let prompt = settings["prompts"][name].as_str().unwrap_or_default();
                by_name
                    .insert(name.into(), format!("{marker}{}", prompt.strip_prefix(marker).unwrap_or(prompt)).into());
                markers.push(marker.trim().into());
            }
        }
        Ok(Self { by_name, markers, default_name: settings["default_prompt_name"].as_str().map(String::from) })
    }

    pub fn default_text(&self) -> Option<&str> {
        self.text(self.default_name.as_ref()?)
    }

    /// Nothing if that prompt is empty.
    pub fn named(&self, name: &str) -> Result<Option<&str>> {
        if self.by_name.contains_key(name) {
            return Ok(self.text(name));
        }
        let names: Vec<_> = self.by_name.keys().map(String::as_str).collect();
        let hint = if names.is_empty() { "it has none".into() } else { format!("it has {}", names.join(", ")) };
        Err(Error::input(format!("the model has no prompt called {name:?}")).with_hint(hint))
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.by_name.get(name)?.as_str().filter(|prompt| !prompt.is_empty())
    }
}

fn lowercases(normalizer: &NormalizerWrapper) -> bool {
    match normalizer {
        NormalizerWrapper::Lowercase(_) => true,
        NormalizerWrapper::BertNormalizer(bert) => bert.lowercase,
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().any(lowercases),
        _ => false,
    }
}

fn unimplemented(setting: &str) -> Error {
    Error::input(format!("{setting} in {TRANSFORMER_SETTINGS} is not implemented"))
        .with_hint("remove it from a copy of the folder, and apply it where you tokenize")
}
