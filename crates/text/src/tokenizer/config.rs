//! What `tokenizer_config.json` and `special_tokens_map.json` say, over the defaults of the tokenizer's class.
//!
//! Every key that transformers reads is applied somewhere in this module's siblings, or is in [`REFUSED_KEYS`], or
//! changes no id. `docs/checkpoints.md` lists all three kinds.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::TOKENIZER_CONFIG;
use lockstep_files::is_truthy;
use lockstep_files::read_json;
use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::Class;

pub type Json = Map<String, Value>;
/// A model's files, by their conventional names.
pub type Files = BTreeMap<String, PathBuf>;

pub const SPECIAL_TOKENS_MAP: &str = "special_tokens_map.json";

/// In the order in which transformers gives ids to those that the vocabulary lacks.
pub const SPECIAL_TOKEN_KEYS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// These put other data in the place of the tokenizer's files.
const REFUSED_KEYS: [&str; 7] =
    ["vocab", "merges", "post_processor", "tokenizer_object", "gguf_file", "init_inputs", "fast_tokenizer_files"];
/// transformers writes 1e30 for no limit.
const NO_LIMIT: f64 = u32::MAX as f64;

/// The version of transformers whose reading of the files is followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// Takes a `tokenizer.json` nearly as it stands.
    Four,
    /// Takes only the vocabulary from a `tokenizer.json`, and has the class build the rest.
    Five,
    /// The files do not say. A `tokenizer.json` is read as by version 4, and a bare vocabulary is built as by version 5.
    Unstated,
}

#[derive(Clone, Debug)]
pub struct TokenizerConfig {
    pub class: Class,
    pub version: Version,
    /// Whether the class adds further special tokens of its own where the files list none.
    pub adds_class_tokens: bool,
    /// Whether the generic class is imposed on a bare SentencePiece model. It then treats spaces as that model says.
    pub follows_sentencepiece_model: bool,
    /// Whether the model has a `tokenizer_config.json`, or sentence-transformers' arguments in its place.
    pub has_file: bool,
    /// That file's contents, with whatever was [set](Self::set) since.
    pub contents: Json,
    /// Whether `contents` differs from the file.
    pub is_modified: bool,
    /// The limit that the file itself states.
    pub max_length_in_file: Option<usize>,
    /// `special_tokens_map.json`, which wins over `contents` in folders that are older than `added_tokens_decoder`.
    special_tokens_map: Json,
}

impl TokenizerConfig {
    pub fn empty() -> Self {
        Self {
            class: Class::Generic,
            version: Version::Unstated,
            adds_class_tokens: true,
            follows_sentencepiece_model: false,
            has_file: false,
            contents: Json::new(),
            is_modified: false,
            max_length_in_file: None,
            special_tokens_map: Json::new(),
        }
    }

    /// The class and the version are left for the caller to decide.
    pub fn read(files: &Files) -> Result<Self> {
        let contents = read_optional(files, TOKENIZER_CONFIG)?;
        let special_tokens_map = if contents.contains_key("added_tokens_decoder") {
            Json::new()
        } else {
            read_optional(files, SPECIAL_TOKENS_MAP)?
        };
        let config =
            Self { has_file: files.contains_key(TOKENIZER_CONFIG), contents, special_tokens_map, ..Self::empty() };
        Ok(Self { max_length_in_file: config.max_length(), ..config })
    }

    pub fn refuse_unimplemented(&self) -> Result<()> {
        for key in REFUSED_KEYS {
            if is_truthy(self.get(key)) {
                return Err(unimplemented_key(key));
            }
        }
        // SentencePiece alone would split them, and here they are among the pieces.
        if self.class.has_separate_ids() && self.flag("split_special_tokens", false) {
            return Err(unimplemented_key("split_special_tokens"));
        }
        for key in ["padding_side", "truncation_side"] {
            let side = self.get(key);
            if !side.is_null() && side != "left" && side != "right" {
                return Err(Error::input(format!("{key} in {TOKENIZER_CONFIG} is {side}, and must be left or right")));
            }
        }
        Ok(())
    }

    /// Null if the files do not have the key.
    pub fn get(&self, key: &str) -> &Value {
        self.special_tokens_map.get(key).or(self.contents.get(key)).unwrap_or(&Value::Null)
    }

    pub fn has(&self, key: &str) -> bool {
        self.special_tokens_map.contains_key(key) || self.contents.contains_key(key)
    }

    /// The keys of both files with their values, in the order in which transformers meets them.
    pub fn entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        let only_in_map = self.special_tokens_map.keys().filter(|key| !self.contents.contains_key(*key));
        self.contents.keys().chain(only_in_map).map(|key| (key, self.get(key)))
    }

    /// What each of the two files lists under `key`. transformers joins such lists.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &Value> {
        let lists = [self.contents.get(key), self.special_tokens_map.get(key)];
        lists.into_iter().flatten().filter_map(Value::as_array).flatten()
    }

    /// A switch as Python would test it, or nothing if it is absent or null.
    pub fn optional_flag(&self, key: &str) -> Option<bool> {
        let value = self.get(key);
        (!value.is_null()).then(|| is_truthy(value))
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        self.optional_flag(key).unwrap_or(default)
    }

    /// Changes a setting, here and in the export's `tokenizer_config.json`.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        self.special_tokens_map.remove(key);
        if self.contents.get(key) != Some(&value) {
            self.contents.insert(key.into(), value);
            self.is_modified = true;
        }
    }

    pub fn set_if_absent(&mut self, key: &str, value: impl Into<Value>) {
        if !self.has(key) {
            self.set(key, value);
        }
    }

    pub fn max_length(&self) -> Option<usize> {
        let key = if self.has("model_max_length") { "model_max_length" } else { "max_len" };
        let length = self.get(key).as_f64()?;
        (1.0..NO_LIMIT).contains(&length).then_some(length as usize)
    }

    pub fn pads_left(&self) -> bool {
        self.get("padding_side").as_str().map_or(self.class.pads_left(), |side| side == "left")
    }

    pub fn truncates_left(&self) -> bool {
        self.get("truncation_side") == "left"
    }

    /// The token for a role such as `pad_token`. A null in the files takes away the class's default.
    pub fn special_token(&self, key: &str) -> Option<AddedToken> {
        let stated = self.get(key);
        if stated.is_object() {
            return parse_token(stated, true);
        }
        let content = if self.has(key) { stated.as_str() } else { self.class.default_token(key) }?;
        let strips_left = key == "mask_token" && self.class.mask_strips_left(self.version);
        Some(AddedToken::from(content, true).lstrip(strips_left))
    }

    pub fn special_text(&self, key: &str) -> Option<String> {
        self.special_token(key).map(|token| token.content)
    }

    pub fn required_text(&self, key: &str) -> Result<String> {
        self.special_text(key).ok_or_else(|| {
            Error::input(format!("the tokenizer has no {key}")).with_hint(format!("set it in {TOKENIZER_CONFIG}"))
        })
    }
}

/// A token as transformers stores it: a string, or an object with its switches.
pub fn parse_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str())?;
    let is_special = is_special || value["special"] == true;
    let token = AddedToken::from(content, is_special)
        .lstrip(value["lstrip"] == true)
        .rstrip(value["rstrip"] == true)
        .single_word(value["single_word"] == true)
        .normalized(value["normalized"].as_bool().unwrap_or(!is_special));
    Some(token)
}

/// A JSON object, which is empty if the model has no such file.
pub fn read_optional(files: &Files, name: &str) -> Result<Json> {
    files.get(name).map_or_else(|| Ok(Json::new()), |path| read_json(path))
}

pub fn unimplemented_key(key: &str) -> Error {
    Error::input(format!("{key} in {TOKENIZER_CONFIG} is not implemented")).with_hint(format!(
        "pass --tokenizer with a folder that has the tokenizer.json that the model uses, and no {key} in its config"
    ))
}
