//! The tokens that the files beside a vocabulary add to it, or protect from being split.

use std::collections::BTreeMap;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::TOKENIZER_CONFIG;
use lockstep_files::read_json;
use serde_json::Value;
use tokenizers::{AddedToken, AddedVocabulary};

use super::class::Class;
use super::config::{Files, SPECIAL_TOKEN_KEYS, TokenizerConfig, Version, parse_token};
use super::guarded;

const MAX_SENTINELS: u64 = 1 << 12;

pub struct AddedTokens {
    /// Those whose ids are stated.
    numbered: BTreeMap<u32, AddedToken>,
    /// The special tokens, which get the next free ids unless they have one.
    special: Vec<AddedToken>,
}

impl AddedTokens {
    /// `tokenizer` has the added tokens of the model's `tokenizer.json`, if there is one.
    pub fn read(files: &Files, config: &TokenizerConfig, tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let mut special: Vec<_> = named_special_tokens(config).into_iter().map(|(_, token)| token).collect();
        let named_count = special.len();
        special.extend(listed_special_tokens(config));
        let is_among = |tokens: &[AddedToken], content: &str| tokens.iter().any(|token| token.content == content);

        let mut numbered = BTreeMap::new();
        if let Some(decoder) = config.get("added_tokens_decoder").as_object() {
            // Of the tokens that are numbered here, version 5 makes special only those with a role.
            let made_special = if config.version == Version::Five { &special[..named_count] } else { &special[..] };
            for (id, value) in decoder {
                let content = value["content"].as_str().unwrap_or_default();
                let (Ok(id), Some(token)) = (id.parse(), parse_token(value, is_among(made_special, content))) else {
                    let problem = format!("added_tokens_decoder has {id:?}: {value}, which is not an id and a token");
                    return Err(Error::input(problem).within(TOKENIZER_CONFIG));
                };
                numbered.insert(id, token);
            }
        } else {
            if let Some(path) = files.get("added_tokens.json") {
                for (content, id) in read_json::<BTreeMap<String, u32>>(path)? {
                    let is_special = is_among(&special, &content);
                    numbered.insert(id, AddedToken::from(content, is_special));
                }
            }
            numbered.extend(tokenizer.get_added_tokens_decoder());
        }
        // Version 5's Qwen2 adds every special token once more, without its switches.
        if config.class == Class::Qwen2 && config.version == Version::Five {
            for token in &mut special {
                *token = AddedToken::from(&token.content, true);
            }
            for token in numbered.values_mut().filter(|token| is_among(&special, &token.content)) {
                *token = AddedToken::from(&token.content, true);
            }
        }
        Ok(Self { numbered, special })
    }

    /// Adds the special tokens that the class lists where the files list none.
    pub fn with_class_defaults(mut self, config: &TokenizerConfig) -> Self {
        let listed = listed_special_tokens(config);
        let plain = |texts: &[&str]| texts.iter().map(|text| AddedToken::from(*text, true)).collect();
        let lists_sentinels = listed.iter().any(|token| token.content.contains("<extra_id_"));
        let defaults = match config.class {
            _ if !config.adds_class_tokens => Vec::new(),
            Class::T5 if config.version != Version::Five && !lists_sentinels => sentinels(config),
            _ if !listed.is_empty() => Vec::new(),
            Class::T5 => sentinels(config),
            Class::Camembert => plain(&["<s>NOTUSED", "</s>NOTUSED", "<unk>NOTUSED"]),
            Class::Xlnet => plain(&["<eop>", "<eod>"]),
            _ => Vec::new(),
        };
        self.special.extend(defaults);
        self
    }

    /// Version 4 reads a vocabulary with the class's Python twin. DeBERTa's matches its unknown token after normalizing.
    pub fn with_slow_class_switches(mut self, config: &TokenizerConfig) -> Self {
        if config.class == Class::DebertaV2 && !config.get("unk_token").is_object() {
            let unknown = config.special_text("unk_token");
            for token in self.special.iter_mut().filter(|token| Some(&token.content) == unknown.as_ref()) {
                token.normalized = true;
            }
        }
        self
    }

    /// Numbered tokens go first, in their order, since a new token gets the next free id. `reserved` ones go last.
    pub fn add_to(&self, tokenizer: &mut tokenizers::Tokenizer, reserved: Vec<AddedToken>) -> Result<()> {
        let mut tokens: Vec<AddedToken> = self.numbered.values().cloned().collect();
        for token in self.special.iter().cloned().chain(reserved) {
            let is_in_file = tokenizer.get_added_vocabulary().get_vocab().contains_key(&token.content);
            if !is_in_file && tokens.iter().all(|known| known.content != token.content) {
                tokens.push(token);
            }
        }
        guarded(|| tokenizer.add_tokens(tokens))?;
        Ok(())
    }

    /// Like [`Self::add_to`], but drops the added tokens that the tokenizer has and these do not include.
    pub fn replace_in(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        tokenizer.with_added_vocabulary(AddedVocabulary::new());
        self.add_to(tokenizer, Vec::new())
    }

    pub fn check_ids(&self, tokenizer: &tokenizers::Tokenizer) -> Result<()> {
        for (id, token) in &self.numbered {
            if tokenizer.token_to_id(&token.content) != Some(*id) {
                return Err(Error::input(format!(
                    "the added token {:?} has the id {id}, which does not follow on from the vocabulary",
                    token.content
                )));
            }
        }
        Ok(())
    }
}

/// The special tokens that have a role, each with its key: the usual seven, and then the model's own.
pub fn named_special_tokens(config: &TokenizerConfig) -> Vec<(String, AddedToken)> {
    let mut named = Vec::new();
    for key in SPECIAL_TOKEN_KEYS {
        named.extend(config.special_token(key).map(|token| (key.to_owned(), token)));
    }
    let mut own: Vec<(&String, &Value)> = Vec::new();
    if config.version == Version::Five {
        let is_own_role = |key: &str| key.ends_with("_token") && !SPECIAL_TOKEN_KEYS.contains(&key);
        own.extend(config.entries().filter(|(key, _)| is_own_role(key)));
        own.extend(config.get("model_specific_special_tokens").as_object().into_iter().flatten());
    }
    own.extend(config.get("extra_special_tokens").as_object().into_iter().flatten());
    for (key, value) in own {
        named.extend(parse_token(value, true).map(|token| (key.clone(), token)));
    }
    named
}

/// The special tokens that have no role.
pub fn listed_special_tokens(config: &TokenizerConfig) -> Vec<AddedToken> {
    let list = |key| config.list(key).filter_map(|value| parse_token(value, true)).collect::<Vec<_>>();
    let (additional, extra) = (list("additional_special_tokens"), list("extra_special_tokens"));
    if config.version == Version::Five && !extra.is_empty() { extra } else { [additional, extra].concat() }
}

/// T5's `<extra_id_N>`.
pub fn sentinels(config: &TokenizerConfig) -> Vec<AddedToken> {
    let count = config.get("extra_ids").as_u64().unwrap_or(100).min(MAX_SENTINELS);
    (0..count).map(|number| AddedToken::from(format!("<extra_id_{number}>"), true)).collect()
}
