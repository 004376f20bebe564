//! Texts to rows of tokens.

use lockstep_error::{Error, Result};
use serde::{Deserialize, Serialize};
use tokenizers::{Encoding, PostProcessor, Token, TruncationDirection, TruncationParams, truncate_encodings};

use super::chat::{ChatTemplate, render_conversation};
use super::{Tokenizer, guarded};

/// The longest text that is encoded. The library needs up to 600 bytes for each byte of it.
const MAX_TEXT_BYTES: usize = 1 << 19;

/// One text, or a pair such as a premise and a hypothesis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Text {
    pub first: String,
    pub second: Option<String>,
}

impl Text {
    pub fn single(text: impl Into<String>) -> Self {
        Self { first: text.into(), second: None }
    }

    pub fn pair(first: impl Into<String>, second: impl Into<String>) -> Self {
        Self { first: first.into(), second: Some(second.into()) }
    }
}

/// A row of tokens, without padding. Only what scoring needs of it is serialized.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Encoded {
    pub ids: Vec<u32>,
    #[serde(skip)]
    pub type_ids: Vec<u32>,
    /// Marks the tokens that the tokenizer put around the text, such as `[CLS]`.
    #[serde(skip)]
    pub special: Vec<bool>,
    pub truncated: bool,
}

impl Encoded {
    fn new(encoding: &Encoding, truncated: bool) -> Self {
        Self {
            ids: encoding.get_ids().to_vec(),
            type_ids: encoding.get_type_ids().to_vec(),
            special: encoding.get_special_tokens_mask().iter().map(|&mark| mark != 0).collect(),
            truncated,
        }
    }
}

impl Tokenizer {
    /// The row that the model is given for `text`: with special tokens, or else put through the chat template of a
    /// sentence-transformers model. To fit `max_length`, the longer text of a pair is cut first.
    ///
    /// A pair for which the chat template has no place is encoded without it. See [`Self::check_pair`].
    pub fn encode(&self, text: &Text, max_length: Option<usize>) -> Result<Encoded> {
        self.encode_prompted(text, None, max_length)
    }

    /// The same after a prompt of sentence-transformers, which a chat template takes as the system message.
    pub fn encode_prompted(&self, text: &Text, prompt: Option<&str>, max_length: Option<usize>) -> Result<Encoded> {
        match (&self.chat, prompt) {
            (Some(chat), _) if text.second.is_none() || chat.carries_pairs => {
                self.encode_chat(chat, text, prompt, max_length)
            }
            (_, Some(prompt)) => {
                self.encode_plain(&Text { first: format!("{prompt}{}", text.first), ..text.clone() }, max_length)
            }
            (_, None) => self.encode_plain(text, max_length),
        }
    }

    /// How many tokens at the start of a row are taken for the prompt. The special ones before it count.
    pub fn prompt_length(&self, prompt: &str) -> Result<usize> {
        let row = self.encode_plain(&Text::single(prompt), self.max_length())?;
        let added = self.inner.get_added_tokens_decoder();
        let ends_in_special = row.ids.last().and_then(|id| added.get(id)).is_some_and(|token| token.special);
        Ok(row.ids.len() - usize::from(ends_in_special))
    }

    /// The prompt for a chat model's answer to the `user`.
    pub fn encode_conversation(&self, system: Option<&str>, user: &str) -> Result<Vec<u32>> {
        let source = self.chat_template().ok_or_else(|| {
            Error::input("the model has no chat template")
                .with_hint("leave out --chat, or put its chat_template.jinja beside the tokenizer")
        })?;
        Ok(self.split(&render_conversation(source, &self.config, system, user)?)?.get_ids().to_vec())
    }

    /// Refuses a pair that sentence-transformers would refuse.
    pub fn check_pair(&self, text: &Text) -> Result<()> {
        if text.second.is_some() && self.chat.as_ref().is_some_and(|chat| !chat.carries_pairs) {
            return Err(Error::input("the model's chat template has no place for a query and a document")
                .with_hint("pass the two texts one by one"));
        }
        Ok(())
    }

    /// As the `tokenizer.json` alone encodes `text`, whether or not the model uses a chat template.
    pub(super) fn encode_plain(&self, text: &Text, max_length: Option<usize>) -> Result<Encoded> {
        let room = self.room_for_text(max_length, text.second.is_some())?;
        let mut first = self.split(&text.first)?;
        let mut second = text.second.as_deref().map(|second| self.split(second)).transpose()?;
        let is_too_long = |room: &usize| first.len() + second.as_ref().map_or(0, Encoding::len) > *room;
        let Some(room) = room.filter(is_too_long) else {
            return self.add_special_tokens(first, second, false);
        };
        if let Some(second) = second.as_mut().filter(|_| self.config.class.has_separate_ids()) {
            // transformers' Python tokenizers give an odd token to the first text, and the library to the longer one.
            first.truncate(room.div_ceil(2).max(room.saturating_sub(second.len())), 0, self.truncation_side());
            second.truncate(room - first.len(), 0, self.truncation_side());
        }
        let truncation = TruncationParams { max_length: room, direction: self.truncation_side(), ..Default::default() };
        let (first, second) = guarded(|| truncate_encodings(first, second, &truncation))?;
        self.add_special_tokens(first, second, true)
    }

    /// The template writes the special tokens itself.
    fn encode_chat(
        &self,
        chat: &ChatTemplate,
        text: &Text,
        prompt: Option<&str>,
        max_length: Option<usize>,
    ) -> Result<Encoded> {
        let mut encoding = self.split(&chat.render(text, prompt)?)?;
        let Some(max_length) = max_length.filter(|&max_length| encoding.len() > max_length) else {
            return Ok(Encoded::new(&encoding, false));
        };
        encoding.truncate(max_length, 0, self.truncation_side());
        let mut row = Encoded::new(&encoding, true);
        if chat.restores_suffix {
            let suffix = self.chat_suffix(chat, text.second.is_some())?;
            for (id, closing_id) in row.ids.iter_mut().rev().zip(suffix.into_iter().rev()) {
                *id = closing_id;
            }
        }
        Ok(row)
    }

    /// The tokens with which the template ends whatever the text: those that two unlike texts have in common.
    fn chat_suffix(&self, chat: &ChatTemplate, is_pair: bool) -> Result<Vec<u32>> {
        let ids_with = |filler: &str| -> Result<Vec<u32>> {
            let text = Text { first: filler.into(), second: is_pair.then(|| filler.into()) };
            Ok(self.split(&chat.render(&text, None)?)?.get_ids().to_vec())
        };
        let (short, long) = (ids_with("0")?, ids_with("1 2 3 4")?);
        let shared = short.iter().rev().zip(long.iter().rev()).take_while(|(one, other)| one == other).count();
        let is_all_shared = shared == short.len().min(long.len());
        Ok(if is_all_shared { Vec::new() } else { short[short.len() - shared..].to_vec() })
    }

    /// Encodes words that are already split. Also gives the place of each word's first token, unless that was cut.
    pub fn encode_words(&self, words: &[String], max_length: Option<usize>) -> Result<(Encoded, Vec<Option<usize>>)> {
        let room = self.room_for_text(max_length, false)?.unwrap_or(usize::MAX);
        let (mut ids, mut starts) = (Vec::new(), vec![None; words.len()]);
        for (word, start) in words.iter().zip(&mut starts) {
            if ids.len() > room {
                break;
            }
            // Byte-level tokenizers know a word by the space before it, and the others drop that space.
            let pieces = self.split(&format!(" {word}"))?;
            if !pieces.is_empty() && ids.len() < room {
                *start = Some(ids.len());
            }
            ids.extend_from_slice(pieces.get_ids());
        }
        let tokens = ids.iter().take(room).map(|&id| Token::new(id, String::new(), (0, 0))).collect();
        let row = self.add_special_tokens(Encoding::from_tokens(tokens, 0), None, ids.len() > room)?;
        let leading = row.special.iter().take_while(|&&is_special| is_special).count();
        for start in starts.iter_mut().flatten() {
            *start += leading;
        }
        Ok((row, starts))
    }

    /// How many tokens of text fit in a row of `max_length`, beside the special ones.
    pub(super) fn room_for_text(&self, max_length: Option<usize>, is_pair: bool) -> Result<Option<usize>> {
        let Some(max_length) = max_length else { return Ok(None) };
        let special = self.inner.get_post_processor().map_or(0, |processor| processor.added_tokens(is_pair));
        if max_length < special {
            let problem = format!("a length of {max_length} cannot hold the tokenizer's {special} special tokens");
            return Err(Error::input(problem).with_hint("raise --max-length"));
        }
        Ok(Some(max_length - special))
    }

    /// The tokens of `text`, without special ones.
    pub(super) fn split(&self, text: &str) -> Result<Encoding> {
        check_length(text)?;
        guarded(|| self.inner.encode_fast(text, false))
    }

    pub(super) fn add_special_tokens(
        &self,
        mut first: Encoding,
        mut second: Option<Encoding>,
        truncated: bool,
    ) -> Result<Encoded> {
        // Truncation keeps what it cuts off, and the post-processor would join every piece of a pair with every other.
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        Ok(Encoded::new(&guarded(|| self.inner.post_process(first, second, true))?, truncated))
    }

    pub(super) fn truncation_side(&self) -> TruncationDirection {
        if self.truncates_left() { TruncationDirection::Left } else { TruncationDirection::Right }
    }
}

pub(super) fn check_length(text: &str) -> Result<()> {
    if text.len() <= MAX_TEXT_BYTES {
        return Ok(());
    }
    let problem = format!("a text of {} bytes is over the limit of {} KiB", text.len(), MAX_TEXT_BYTES >> 10);
    Err(Error::input(problem).with_hint("split it into several texts"))
}
