//! Splits a question's context into overlapping windows.

use lockstep_error::{Error, Result};
use tokenizers::TruncationDirection;

use super::encode::check_length;
use super::{Encoded, Tokenizer, guarded};

/// In tokens.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    /// Of a whole row.
    pub length: usize,
    pub overlap: usize,
    /// A longer question is cut.
    pub question: usize,
}

/// A question, with a piece of its context.
pub struct Window {
    pub row: Encoded,
    /// Where in the row the context starts.
    pub start: usize,
    /// The bytes of the context that each of its tokens here stands for.
    pub spans: Vec<(usize, usize)>,
    /// The number of the word that each is part of.
    pub words: Vec<Option<u32>>,
}

impl Tokenizer {
    pub fn windows(&self, question: &str, context: &str, sizes: Windows) -> Result<Vec<Window>> {
        let mut question = self.split(question.trim_start())?;
        let truncated = question.len() > sizes.question;
        question.truncate(sizes.question, 0, TruncationDirection::Right);
        question.take_overflowing();

        check_length(context)?;
        let mut context = guarded(|| self.inner.encode(context, false))?;
        let room = self.room_for_text(Some(sizes.length), true)?.map_or(0, |room| room.saturating_sub(question.len()));
        if room <= sizes.overlap && context.len() > room {
            return Err(Error::input(format!(
                "a window of {} tokens has room for {room} of context, and the overlap is {}",
                sizes.length, sizes.overlap
            ))
            .with_hint("lower --window-overlap or --question-length"));
        }
        context.truncate(room, sizes.overlap, TruncationDirection::Right);
        let later_pieces = context.take_overflowing();

        let mut windows = Vec::new();
        for piece in [context].into_iter().chain(later_pieces) {
            let (spans, words) = (piece.get_offsets().to_vec(), piece.get_word_ids().to_vec());
            let row = self.add_special_tokens(question.clone(), Some(piece), truncated)?;
            let mut text_positions = (0..row.ids.len()).filter(|&position| !row.special[position]);
            // An empty context has no start, and no span to find there.
            let start = text_positions.nth(question.len()).unwrap_or(row.ids.len());
            windows.push(Window { row, start, spans, words });
        }
        Ok(windows)
    }
}
