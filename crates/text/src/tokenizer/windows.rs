//! Splits a question's context into overlapping windows.

use std::ops::Range;

use lockstep_error::{Error, Result};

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
    pub spans: Vec<Range<usize>>,
}

impl Tokenizer {
    pub fn windows(&self, question: &str, context: &str, sizes: Windows) -> Result<Vec<Window>> {
        let mut question = self.ids(question.trim_start())?;
        let truncated = question.len() > sizes.question;
        question.truncate(sizes.question);
        let context = guarded(|| self.inner.encode(context, false))?;
        let room = self.pair.room(Some(sizes.length))?.saturating_sub(question.len());
        if room <= sizes.overlap && context.len() > room {
            return Err(Error::input(format!(
                "a window of {} tokens has room for {room} of context, and the overlap is {}",
                sizes.length, sizes.overlap
            ))
            .with_hint("lower --window-overlap or --question-length"));
        }

        let (mut windows, mut first) = (Vec::new(), 0);
        loop {
            let end = context.len().min(first + room);
            let row = Encoded { truncated, ..self.pair.fill(&question, &context.get_ids()[first..end]) };
            let start = row
                .special
                .iter()
                .enumerate()
                .filter(|(_, special)| !**special)
                .nth(question.len())
                .map_or(0, |(at, _)| at);
            windows.push(Window {
                row,
                start,
                spans: context.get_offsets()[first..end].iter().map(|&(from, to)| from..to).collect(),
            });
            if end == context.len() {
                return Ok(windows);
            }
            first = end - sizes.overlap;
        }
    }
}
