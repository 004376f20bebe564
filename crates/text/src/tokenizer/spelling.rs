//! From tokens back to the text that they stand for.

use std::ops::Range;

use lockstep_error::Result;
use tokenizers::{Decoder, ModelWrapper};

use super::encode::check_length;
use super::{Tokenizer, guarded};

impl Tokenizer {
    /// As the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The text of `ids`, with special tokens.
    pub fn decode_all(&self, ids: &[u32]) -> Result<String> {
        guarded(|| self.inner.decode(ids, false))
    }

    /// The text of tokens, as transformers' `convert_tokens_to_string` gives it.
    pub fn join_tokens(&self, tokens: Vec<String>) -> Result<String> {
        match self.inner.get_decoder() {
            Some(decoder) => guarded(|| decoder.decode(tokens)),
            None => Ok(tokens.join(" ")),
        }
    }

    /// Whether a token that continues a word has a mark, such as `##`.
    pub fn marks_subwords(&self) -> bool {
        match self.inner.get_model() {
            ModelWrapper::WordPiece(model) => !model.continuing_subword_prefix.is_empty(),
            ModelWrapper::BPE(model) => model.continuing_subword_prefix.as_ref().is_some_and(|mark| !mark.is_empty()),
            ModelWrapper::WordLevel(_) | ModelWrapper::Unigram(_) => false,
        }
    }

    /// The characters that each token of `text` stands for, where a row has room for `count` of them.
    pub fn character_spans(&self, text: &str, count: usize) -> Result<Vec<Range<usize>>> {
        check_length(text)?;
        let mut encoding = guarded(|| self.inner.encode_char_offsets(text, false))?;
        encoding.truncate(count, 0, self.truncation_side());
        Ok(encoding.get_offsets().iter().map(|&(start, end)| start..end).collect())
    }
}
