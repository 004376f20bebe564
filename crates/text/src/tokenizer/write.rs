//! From a tokenizer to an export's files.

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{TOKENIZER_CONFIG, TOKENIZER_JSON};
use tokenizers::AddedVocabulary;

use super::config::{Files, Json, SPECIAL_TOKEN_KEYS, SPECIAL_TOKENS_MAP, unimplemented_key};
use super::{Tokenizer, guarded};

impl Tokenizer {
    /// The files that an export needs in addition to, or in place of, the model's own `files`.
    pub fn files_to_write(&self, files: &Files) -> Result<Vec<(&'static str, String)>> {
        let pretty = |json: &Json| serde_json::to_string_pretty(json).map_err(Error::input);
        let mut written = Vec::new();
        if self.differs_from_file {
            written.push((TOKENIZER_JSON, self.serialized.get_or_init(|| self.serialize()).clone()?));
        }
        if self.config.is_modified {
            written.push((TOKENIZER_CONFIG, pretty(&self.config.contents)?));
        }
        if !files.contains_key(SPECIAL_TOKENS_MAP) {
            let mut map = Json::new();
            for key in SPECIAL_TOKEN_KEYS {
                if let Some(text) = self.config.special_text(key).filter(|_| self.special_id(key).is_some()) {
                    map.insert(key.into(), text.into());
                }
            }
            written.push((SPECIAL_TOKENS_MAP, pretty(&map)?));
        }
        Ok(written)
    }

    /// A `tokenizer.json` that gives this tokenizer's ids by itself.
    fn serialize(&self) -> Result<String> {
        if !self.inner.get_encode_special_tokens() {
            return guarded(|| self.inner.to_string(false));
        }
        // The format has no switch for splitting special tokens, so they are left out of its added tokens. That only
        // works if they are in the vocabulary proper too.
        let mut added: Vec<_> = self.inner.get_added_tokens_decoder().into_iter().collect();
        added.sort_by_key(|(id, _)| *id);
        let ordinary = added.iter().filter(|(_, token)| !token.special).map(|(_, token)| token.clone());
        let mut copy = self.inner.clone();
        copy.with_added_vocabulary(AddedVocabulary::new());
        guarded(|| copy.add_tokens(ordinary))?;
        if added.iter().any(|(id, token)| copy.token_to_id(&token.content) != Some(*id)) {
            return Err(unimplemented_key("split_special_tokens").within("with special tokens past the vocabulary"));
        }
        guarded(|| copy.to_string(false))
    }
}
