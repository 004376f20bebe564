//! A model's tokenizer: text to ids and back.

mod build;
mod fingerprint;
mod guard;
mod load;
mod sentencepiece;
mod settings;
mod stream;
mod template;
mod windows;

use std::fmt::{self, Display};

use lockstep_error::{Error, Result};
use serde::{Deserialize, Serialize};

pub use fingerprint::Fingerprint;
use guard::guarded;
pub use guard::silence_guarded_panics;
use settings::Settings;
pub use stream::TextStream;
use template::Template;
pub use windows::{Window, Windows};

/// Turns text into the ids that transformers gives, and back. It pads and truncates only when asked.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    settings: Settings,
    /// Whether it differs from the model's `tokenizer.json`, or there is none.
    is_new: bool,
    single: Template,
    pair: Template,
}

/// One text, or a pair such as a premise and a hypothesis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Text {
    pub first: String,
    pub second: Option<String>,
}

/// A row of tokens, without padding.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoded {
    pub ids: Vec<u32>,
    pub type_ids: Vec<u32>,
    /// Marks the tokens that the tokenizer put around the text, such as `[CLS]`.
    pub special: Vec<bool>,
    pub truncated: bool,
}

impl Tokenizer {
    fn new(mut inner: tokenizers::Tokenizer, settings: Settings, is_new: bool) -> Result<Self> {
        if inner.get_vocab_size(false) == 0 {
            return Err(failure("it has no tokens"));
        }
        inner.with_padding(None).with_truncation(None).map_err(failure)?;
        Ok(Self { single: Template::of(&inner, false)?, pair: Template::of(&inner, true)?, inner, settings, is_new })
    }

    /// Encodes with special tokens. To fit `max_length`, the longer text of a pair is cut first.
    pub fn encode(&self, text: &Text, max_length: Option<usize>) -> Result<Encoded> {
        let first = self.ids(&text.first)?;
        let second = text.second.as_deref().map(|second| self.ids(second)).transpose()?;
        let template = if second.is_some() { &self.pair } else { &self.single };
        let second = second.unwrap_or_default();
        let (keep_first, keep_second) = longest_first(first.len(), second.len(), template.room(max_length)?);
        let truncated = keep_first + keep_second < first.len() + second.len();
        Ok(Encoded { truncated, ..template.fill(self.cut(&first, keep_first), self.cut(&second, keep_second)) })
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, true))
    }

    /// Decodes, a token at a time, what follows `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream::new(self, prompt)
    }

    /// The most tokens in a row, if the tokenizer's files state a limit.
    pub fn max_length(&self) -> Option<usize> {
        self.settings.max_length()
    }

    pub fn pad_id(&self) -> Option<u32> {
        self.special_id("pad_token")
    }

    /// The id of the token that ends a text.
    pub fn end_id(&self) -> Option<u32> {
        self.special_id("eos_token")
    }

    pub fn pads_left(&self) -> bool {
        self.settings.get("padding_side") == "left"
    }

    /// The segment of padding.
    pub fn pad_segment(&self) -> u32 {
        if self.settings.scheme == settings::Scheme::Xlnet { 3 } else { 0 }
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

    /// Encodes words that are already split. Also gives the place of each word's first token, unless that was cut.
    pub fn encode_words(&self, words: &[String], max_length: Option<usize>) -> Result<(Encoded, Vec<Option<usize>>)> {
        let (mut ids, mut starts) = (Vec::new(), Vec::new());
        for word in words {
            // Byte-level tokenizers know a word by the space before it, and the others drop that space.
            let own = self.ids(&format!(" {word}"))?;
            starts.push((!own.is_empty()).then_some(ids.len()));
            ids.extend(own);
        }
        let kept = ids.len().min(self.single.room(max_length)?);
        let row = Encoded { truncated: kept < ids.len(), ..self.single.fill(&ids[..kept], &[]) };
        let before = row.special.iter().take_while(|&&special| special).count();
        Ok((row, starts.into_iter().map(|start| Some(start.filter(|&start| start < kept)? + before)).collect()))
    }

    fn special_id(&self, key: &str) -> Option<u32> {
        self.inner.token_to_id(&self.settings.special(key)?.content)
    }

    /// Refuses an id that an embedding table of `table_size` rows does not have.
    pub fn check_ids(&self, ids: &[u32], table_size: usize) -> Result<()> {
        let Some(&id) = ids.iter().find(|&&id| id as usize >= table_size) else { return Ok(()) };
        let token = self.inner.id_to_token(id).unwrap_or_default();
        Err(Error::input(format!("the token {token:?} has id {id}, but the embedding table has {table_size} rows"))
            .with_hint("pass the tokenizer that the model was trained with, with --tokenizer"))
    }

    pub(crate) fn is_special(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id).is_some_and(|token| token.special)
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(guarded(|| self.inner.encode_fast(text, false))?.get_ids().to_vec())
    }

    fn cut<'a>(&self, ids: &'a [u32], keep: usize) -> &'a [u32] {
        if self.settings.get("truncation_side") == "left" { &ids[ids.len() - keep..] } else { &ids[..keep] }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

impl Text {
    pub fn single(text: impl Into<String>) -> Self {
        Self { first: text.into(), second: None }
    }

    pub fn pair(first: impl Into<String>, second: impl Into<String>) -> Self {
        Self { first: first.into(), second: Some(second.into()) }
    }
}

/// How many tokens of each text stay. The shorter one keeps up to half of the room.
fn longest_first(first: usize, second: usize, room: usize) -> (usize, usize) {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { (longer, shorter) } else { (shorter, longer) }
}

fn failure(cause: impl Display) -> Error {
    Error::input(format!("the tokenizer is not valid: {cause}"))
}
