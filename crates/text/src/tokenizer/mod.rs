//! A model's tokenizer: text to ids and back.
//!
//! `load` decides how the files are read. A bare vocabulary is built by `vocabulary` and `sentencepiece`, and a
//! `tokenizer.json` is adjusted by `overrides`. Both take each `class`'s steps from `pipeline`.

mod added_tokens;
mod chat;
mod class;
mod config;
mod encode;
mod fingerprint;
mod guard;
mod jinja;
mod languages;
mod load;
mod overrides;
mod pipeline;
mod sentence;
mod sentencepiece;
mod spelling;
mod stream;
mod vocabulary;
mod windows;
mod write;

use std::fmt::{self, Display};
use std::sync::OnceLock;

use lockstep_error::{Error, Result};
use tokenizers::{PaddingDirection, PaddingParams, PaddingStrategy, TruncationDirection, TruncationParams};

use chat::ChatTemplate;
use class::Class;
use config::{TokenizerConfig, Version};
pub use encode::{Encoded, Text};
pub use fingerprint::{Fingerprint, Relevance, probe_texts};
use guard::guarded;
pub use guard::silence_guarded_panics;
pub use languages::TargetLanguage;
pub use load::{Loaded, OtherReadings, TokenizerSource};
pub use stream::TextStream;
pub use windows::{Window, Windows};

/// Turns text into the ids that transformers gives, and back. It pads and truncates only when asked.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    config: TokenizerConfig,
    /// What was taken off `inner` when it was read with [`Self::from_file`].
    baked: Baked,
    differs_from_file: bool,
    unknown_class: Option<String>,
    prompts: sentence::Prompts,
    chat_source: Option<String>,
    /// Set if every text goes through the chat template.
    chat: Option<ChatTemplate>,
    /// Each of these takes a pass over the whole vocabulary, and may be asked for more than once.
    serialized: OnceLock<Result<String>>,
    digests: OnceLock<Result<fingerprint::Digests>>,
}

/// The truncation and padding that a `tokenizer.json` applies to every text.
#[derive(Clone, Debug, Default)]
struct Baked {
    truncation: Option<TruncationParams>,
    padding: Option<PaddingParams>,
}

/// The truncation that is stored in a `tokenizer.json`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct BakedTruncation {
    pub max_length: usize,
    pub on_left: bool,
}

/// The padding that is stored in a `tokenizer.json`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct BakedPadding {
    /// Nothing if a batch is padded to its longest row.
    pub length: Option<usize>,
    pub on_left: bool,
    pub id: u32,
}

impl Tokenizer {
    fn new(inner: tokenizers::Tokenizer, config: TokenizerConfig) -> Result<Self> {
        if inner.get_vocab_size(false) == 0 {
            return Err(invalid("it has no tokens"));
        }
        Ok(Self {
            inner,
            config,
            baked: Baked::default(),
            differs_from_file: false,
            unknown_class: None,
            prompts: sentence::Prompts::default(),
            chat_source: None,
            chat: None,
            serialized: OnceLock::new(),
            digests: OnceLock::new(),
        })
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, true))
    }

    /// Decodes, a token at a time, what follows `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream::new(self, prompt)
    }

    /// The most tokens in a row, if the tokenizer's files or the model state a limit.
    pub fn max_length(&self) -> Option<usize> {
        self.config.max_length()
    }

    /// The limit in `tokenizer_config.json`, which is all that a consumer without sentence-transformers reads.
    pub fn max_length_in_config(&self) -> Option<usize> {
        self.config.max_length_in_file
    }

    /// Whether the model's `tokenizer.json` alone would behave otherwise, or there is none.
    pub fn differs_from_file(&self) -> bool {
        self.differs_from_file
    }

    pub fn pad_id(&self) -> Option<u32> {
        self.special_id("pad_token")
    }

    /// The id of the token that ends a text.
    pub fn end_id(&self) -> Option<u32> {
        self.special_id("eos_token")
    }

    /// The id of the token for a role such as `mask_token`.
    pub fn special_id(&self, key: &str) -> Option<u32> {
        self.inner.token_to_id(&self.config.special_text(key)?)
    }

    pub fn pads_left(&self) -> bool {
        self.config.pads_left()
    }

    pub fn truncates_left(&self) -> bool {
        self.config.truncates_left()
    }

    /// The segment of padding.
    pub fn pad_segment(&self) -> u32 {
        let has_own_segment = self.config.class == Class::Xlnet && self.config.version != Version::Five;
        if has_own_segment { 3 } else { 0 }
    }

    /// Whether transformers hands the model `token_type_ids`, if the files or the class settle that.
    pub fn gives_segments(&self) -> Option<bool> {
        match self.config.get("model_input_names").as_array() {
            Some(names) => Some(names.iter().any(|name| name == "token_type_ids")),
            None => matches!(self.config.class, Class::Bert | Class::DebertaV2).then_some(true),
        }
    }

    /// The ids of the special and added tokens, in order.
    pub fn added_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    /// The highest id, plus one.
    pub fn vocabulary_size(&self) -> usize {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().keys();
        added.map(|&id| id as usize + 1).fold(self.inner.get_vocab_size(false), usize::max)
    }

    /// The source of the default chat template, whether or not [`Self::encode`] applies it.
    pub fn chat_template(&self) -> Option<&str> {
        self.chat_source.as_deref()
    }

    /// What sentence-transformers puts before every text. [`Self::encode`] leaves that to its caller.
    pub fn default_prompt(&self) -> Option<&str> {
        self.prompts.default_text()
    }

    /// The model's prompt of that name, or else its default one.
    pub fn prompt(&self, name: Option<&str>) -> Result<Option<&str>> {
        let prompt = name.map_or(Ok(self.default_prompt()), |name| self.prompts.named(name))?;
        for marker in self.prompts.markers.iter().filter(|marker| prompt.is_some_and(|text| text.starts_with(*marker)))
        {
            if self.inner.token_to_id(marker).is_some() && self.split(marker)?.len() > 1 {
                return Err(Error::input(format!(
                    "the marker {marker} is one token, and the tokenizer would split it"
                ))
                .with_hint("load the model with sentence-transformers, which adds that token, and save it again"));
            }
        }
        Ok(prompt)
    }

    pub fn applies_chat_template(&self) -> bool {
        self.chat.is_some()
    }

    /// The class that the files name, if it is not known and their `tokenizer.json` was taken in its place.
    pub fn unknown_class(&self) -> Option<&str> {
        self.unknown_class.as_deref()
    }

    pub fn baked_truncation(&self) -> Option<BakedTruncation> {
        let truncation = self.baked.truncation.as_ref()?;
        let on_left = truncation.direction == TruncationDirection::Left;
        Some(BakedTruncation { max_length: truncation.max_length, on_left })
    }

    pub fn baked_padding(&self) -> Option<BakedPadding> {
        let padding = self.baked.padding.as_ref()?;
        let length = match padding.strategy {
            PaddingStrategy::Fixed(length) => Some(length),
            PaddingStrategy::BatchLongest => None,
        };
        Some(BakedPadding { length, on_left: matches!(padding.direction, PaddingDirection::Left), id: padding.pad_id })
    }

    /// Refuses an id that an embedding table of `table_size` rows does not have.
    pub fn check_ids(&self, ids: &[u32], table_size: usize) -> Result<()> {
        let Some(&id) = ids.iter().find(|&&id| id as usize >= table_size) else { return Ok(()) };
        let token = self.inner.id_to_token(id).unwrap_or_default();
        Err(Error::input(format!("the token {token:?} has id {id}, but the embedding table has {table_size} rows"))
            .with_hint("pass the tokenizer that the model was trained with, with --tokenizer"))
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

fn invalid(cause: impl Display) -> Error {
    Error::input(format!("the tokenizer is not valid: {cause}"))
}
