//! What the files beside a vocabulary say about it, over the defaults of transformers' tokenizer class.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lockstep_error::Result;
use lockstep_files::read_json;
use serde_json::{Map, Value, json};
use tokenizers::AddedToken;

pub type Json = Map<String, Value>;

pub const SPECIAL_KEYS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// transformers writes 1e30 for no limit.
const NO_LIMIT: u64 = 1 << 32;

/// A tokenizer class, or several that work alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Bert,
    Mpnet,
    Gpt2,
    Qwen2,
    Roberta,
    XlmRoberta,
    Camembert,
    Albert,
    Xlnet,
    Deberta,
    T5,
    Llama,
}

impl Scheme {
    /// From a class's name or a `model_type`.
    fn named(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().replace('-', "").trim_end_matches("fast").trim_end_matches("tokenizer") {
            "bert" | "distilbert" | "electra" | "modernbert" => Self::Bert,
            "mpnet" => Self::Mpnet,
            "gpt2" => Self::Gpt2,
            "qwen2" | "qwen3" => Self::Qwen2,
            "roberta" | "bart" => Self::Roberta,
            "xlmroberta" => Self::XlmRoberta,
            "camembert" => Self::Camembert,
            "albert" => Self::Albert,
            "xlnet" => Self::Xlnet,
            "debertav2" => Self::Deberta,
            "t5" | "mt5" => Self::T5,
            "llama" | "mistral" => Self::Llama,
            _ => return None,
        })
    }

    /// In the order of [`SPECIAL_KEYS`].
    fn special_tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Mpnet => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::Qwen2 => ["", END, END, "", END, "", ""],
            Self::Roberta | Self::XlmRoberta | Self::Camembert => {
                ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"]
            }
            Self::Albert => ["[CLS]", "[SEP]", "<unk>", "[SEP]", "<pad>", "[CLS]", "[MASK]"],
            Self::Xlnet => ["<s>", "</s>", "<unk>", "<sep>", "<pad>", "<cls>", "<mask>"],
            Self::Deberta => ["[CLS]", "[SEP]", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::T5 => ["", "</s>", "<unk>", "", "<pad>", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
        }
    }
}

pub struct Settings {
    pub scheme: Scheme,
    /// The class that the files name, if it is one that is not known.
    pub unknown_class: Option<String>,
    /// The contents of `tokenizer_config.json`, with what was learned since.
    pub stored: Json,
    /// Whether `stored` says more than the file does.
    pub changed: bool,
    defaults: Json,
}

impl Settings {
    pub fn read(files: &BTreeMap<String, PathBuf>, config: &Json) -> Result<Self> {
        let read = |name: &str| files.get(name).map_or_else(|| Ok(Json::new()), |path| read_json::<Json>(path));
        let mut stored = read("tokenizer_config.json")?;
        if !stored.contains_key("added_tokens_decoder") {
            stored.extend(read("special_tokens_map.json")?);
        }
        let class = stored.get("tokenizer_class").or(config.get("tokenizer_class")).and_then(Value::as_str);
        let by_model = config.get("model_type").and_then(Value::as_str).and_then(Scheme::named);
        let scheme = class.and_then(Scheme::named).or(by_model).unwrap_or(Scheme::Bert);
        let is_generic = |class: &str| class.starts_with("PreTrained") || class == "TokenizersBackend";
        let unknown_class =
            class.filter(|class| Scheme::named(class).is_none() && !is_generic(class)).map(String::from);

        let mut defaults = Json::new();
        for (key, token) in SPECIAL_KEYS.iter().zip(scheme.special_tokens()).filter(|(_, token)| !token.is_empty()) {
            let swallows_space =
                *key == "mask_token" && !matches!(scheme, Scheme::Bert | Scheme::Deberta | Scheme::Roberta);
            defaults.insert(key.to_string(), json!({"content": token, "lstrip": swallows_space}));
        }
        if matches!(scheme, Scheme::Xlnet | Scheme::Llama) && !class.is_some_and(is_generic) {
            defaults.insert("padding_side".into(), "left".into());
        }
        Ok(Self { scheme, unknown_class, stored, changed: false, defaults })
    }

    pub fn get(&self, key: &str) -> &Value {
        self.stored.get(key).or(self.defaults.get(key)).unwrap_or(&Value::Null)
    }

    pub fn flag(&self, key: &str, default: bool) -> bool {
        self.get(key).as_bool().unwrap_or(default)
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        self.changed |= self.stored.insert(key.into(), value.clone()) != Some(value);
    }

    pub fn max_length(&self) -> Option<usize> {
        let stated = self.get("model_max_length").as_u64().or(self.get("max_len").as_u64());
        stated.filter(|length| (1..NO_LIMIT).contains(length)).map(|length| length as usize)
    }

    pub fn special(&self, key: &str) -> Option<AddedToken> {
        added_token(self.get(key), true)
    }

    /// The text of a special token, or nothing.
    pub fn text(&self, key: &str) -> String {
        self.special(key).map(|token| token.content).unwrap_or_default()
    }

    /// The named special tokens, then the further ones.
    pub fn all_special(&self) -> Vec<AddedToken> {
        let listed = ["additional_special_tokens", "extra_special_tokens"].map(|key| self.get(key).as_array());
        let further = listed.into_iter().flatten().flatten().filter_map(|token| added_token(token, true));
        SPECIAL_KEYS.iter().filter_map(|key| self.special(key)).chain(further).collect()
    }
}

/// A token as transformers stores it: a string, or an object with its switches.
pub fn added_token(value: &Value, special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str())?;
    let special = special || value["special"] == true;
    let token = AddedToken::from(content, special).lstrip(value["lstrip"] == true).rstrip(value["rstrip"] == true);
    Some(token.single_word(value["single_word"] == true).normalized(value["normalized"].as_bool().unwrap_or(!special)))
}
