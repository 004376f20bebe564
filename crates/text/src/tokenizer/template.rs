//! Where a tokenizer puts its special tokens.

use lockstep_error::{Error, Result};
use tokenizers::{Encoding, Token};

use super::{Encoded, guarded};

/// A row in outline, such as `[CLS] first [SEP] second [SEP]`.
///
/// The library keeps truncation as state of a tokenizer. With an outline, threads share one and cut as they like.
pub(super) struct Template {
    /// An id, or [`FIRST`] or [`SECOND`] in place of a text, and its segment.
    slots: Vec<(u32, u32)>,
}

const FIRST: u32 = u32::MAX;
const SECOND: u32 = u32::MAX - 1;

impl Template {
    /// Learns the outline by passing stand-ins for the texts through the post-processor.
    pub fn of(tokenizer: &tokenizers::Tokenizer, pair: bool) -> Result<Self> {
        let stand_in = |id, segment| Encoding::from_tokens(vec![Token::new(id, "x".into(), (0, 1))], segment);
        let row = guarded(|| tokenizer.post_process(stand_in(FIRST, 0), pair.then(|| stand_in(SECOND, 1)), true))?;
        Ok(Self { slots: row.get_ids().iter().copied().zip(row.get_type_ids().iter().copied()).collect() })
    }

    /// How many tokens of text fit in a row of `max_length`.
    pub fn room(&self, max_length: Option<usize>) -> Result<usize> {
        let Some(max_length) = max_length else { return Ok(usize::MAX) };
        let special = self.slots.iter().filter(|(id, _)| *id < SECOND).count();
        max_length.checked_sub(special).ok_or_else(|| {
            Error::input(format!("a length of {max_length} cannot hold the tokenizer's {special} special tokens"))
                .with_hint("raise --max-length")
        })
    }

    pub fn fill(&self, first: &[u32], second: &[u32]) -> Encoded {
        let mut row = Encoded::default();
        for &(id, segment) in &self.slots {
            match id {
                FIRST => row.ids.extend(first),
                SECOND => row.ids.extend(second),
                _ => row.ids.push(id),
            }
            row.type_ids.resize(row.ids.len(), segment);
            row.special.resize(row.ids.len(), id < SECOND);
        }
        row
    }
}
