//! From a model's files to a tokenizer, and from that to an export's files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_files::{read_json, read_text};
use serde_json::Value;
use tokenizers::normalizers::{Lowercase, NormalizerWrapper, Sequence};
use tokenizers::pre_tokenizers::PreTokenizerWrapper;

use super::settings::{Json, SPECIAL_KEYS, Settings};
use super::{Tokenizer, build, failure, guarded};

impl Tokenizer {
    /// Reads a model's tokenizer from its `files`, by their conventional names. Nothing if they hold no vocabulary.
    pub fn load(files: &BTreeMap<String, PathBuf>, config: &Json, lowercase: Option<bool>) -> Result<Option<Self>> {
        let mut settings = Settings::read(files, config)?;
        lowercase.into_iter().for_each(|lowercase| settings.set("do_lower_case", lowercase));
        let (mut inner, mut is_new) = match files.get("tokenizer.json") {
            Some(path) => {
                let text = read_text(path)?;
                let mut inner = guarded(|| text.parse()).map_err(|error| error.within(path.display()))?;
                let adjusted = adjust(&mut inner, &settings, lowercase.is_some())?;
                (inner, adjusted)
            }
            None => match build::from_vocabulary(files, &mut settings)? {
                Some(inner) => (inner, true),
                None => return Ok(None),
            },
        };

        let sentence = files
            .get("sentence_bert_config.json")
            .map(|path| read_json::<Value>(path))
            .transpose()?
            .unwrap_or_default();
        sentence["max_seq_length"].as_u64().into_iter().for_each(|length| settings.set("model_max_length", length));
        if sentence["do_lower_case"] == true {
            let steps = [Lowercase.into()].into_iter().chain(inner.get_normalizer().cloned());
            inner.with_normalizer(Some(Sequence::new(steps.collect()))).map_err(failure)?;
            is_new = true;
        }
        // Some consumers need these stated, where transformers would take its class's defaults.
        if !files.contains_key("tokenizer_config.json") || !settings.stored.contains_key("pad_token") {
            for key in SPECIAL_KEYS {
                if !settings.stored.contains_key(key) && inner.token_to_id(&settings.text(key)).is_some() {
                    settings.set(key, settings.text(key));
                }
            }
        }
        let positions = config.get("max_position_embeddings").and_then(Value::as_u64);
        if let Some(positions) = positions.filter(|_| !settings.stored.contains_key("model_max_length")) {
            // These have two rows more than they have positions.
            let is_offset = ["roberta", "xlm-roberta", "camembert", "mpnet"]
                .iter()
                .any(|name| config.get("model_type") == Some(&(*name).into()));
            let limit = settings
                .max_length()
                .map_or(positions.saturating_sub(2 * u64::from(is_offset)), |stated| stated as u64);
            settings.set("model_max_length", limit);
        }
        Self::new(inner, settings, is_new).map(Some)
    }

    /// The files that an export needs in addition to, or in place of, the model's own `files`.
    pub fn files_to_write(&self, files: &BTreeMap<String, PathBuf>) -> Result<Vec<(&'static str, String)>> {
        let pretty = |json: &Json| serde_json::to_string_pretty(json).map_err(Error::input);
        let mut written = Vec::new();
        if self.is_new {
            written.push(("tokenizer.json", self.inner.to_string(false).map_err(failure)?));
        }
        if self.settings.changed {
            written.push(("tokenizer_config.json", pretty(&self.settings.stored)?));
        }
        if !files.contains_key("special_tokens_map.json") {
            let known = SPECIAL_KEYS.iter().filter(|key| self.special_id(key).is_some());
            let tokens = known.map(|key| (key.to_string(), self.settings.text(key).into()));
            written.push(("special_tokens_map.json", pretty(&tokens.collect())?));
        }
        Ok(written)
    }
}

/// Applies the settings with which transformers overrides a `tokenizer.json`, and says whether that changed it.
fn adjust(inner: &mut tokenizers::Tokenizer, settings: &Settings, casing_is_forced: bool) -> Result<bool> {
    let mut changed = false;
    match inner.get_normalizer().cloned() {
        Some(NormalizerWrapper::BertNormalizer(mut normalizer)) => {
            let lowercase = settings.flag("do_lower_case", normalizer.lowercase);
            if std::mem::replace(&mut normalizer.lowercase, lowercase) != lowercase {
                inner.with_normalizer(Some(normalizer)).map_err(failure)?;
                changed = true;
            }
        }
        _ if casing_is_forced => {
            return Err(Error::input("--lowercase cannot change this tokenizer.json, which is not BERT's"));
        }
        _ => {}
    }
    if let Some(PreTokenizerWrapper::ByteLevel(bytes)) = inner.get_pre_tokenizer().cloned() {
        let space = settings.flag("add_prefix_space", bytes.add_prefix_space);
        if space != bytes.add_prefix_space {
            inner.with_pre_tokenizer(Some(bytes.add_prefix_space(space)));
            changed = true;
        }
    }
    Ok(changed)
}
