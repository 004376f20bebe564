//! A sample as the rows that a model is given, and what is kept of the model's outputs for each.

use std::ops::Range;

use lockstep_error::Result;
use lockstep_text::{Encoded, Sample, Text, Tokenizer, Windows};
use ndarray::{ArrayViewD, Axis};

use crate::{Goal, top};

/// In tokens.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub longest: usize,
    pub window_overlap: usize,
    pub question: usize,
}

pub struct Item {
    /// One, or one for each window or choice.
    pub rows: Vec<Encoded>,
    pub(crate) sample: Sample,
    /// For a question, the piece of its context in each row.
    pub(crate) windows: Vec<ContextWindow>,
    /// If words have tags, the first token of each word that was not cut off.
    pub(crate) word_starts: Vec<Option<usize>>,
}

pub(crate) struct ContextWindow {
    /// Where in the row the context starts.
    pub start: usize,
    /// The bytes of the context that each of its tokens stands for.
    pub spans: Vec<Range<usize>>,
}

impl Item {
    pub fn new(goal: Goal, mut sample: Sample, tokenizer: &Tokenizer, lengths: Lengths) -> Result<Self> {
        let (text, longest) = (&sample.text, Some(lengths.longest));
        let (mut rows, mut windows, mut word_starts) = (Vec::new(), Vec::new(), Vec::new());
        match (goal, &text.second) {
            (Goal::Answer, Some(context)) => {
                let sizes =
                    Windows { length: lengths.longest, overlap: lengths.window_overlap, question: lengths.question };
                for window in tokenizer.windows(&text.first, context, sizes)? {
                    rows.push(window.row);
                    windows.push(ContextWindow { start: window.start, spans: window.spans });
                }
            }
            (Goal::Choice, _) if !sample.choices.is_empty() => {
                for choice in &sample.choices {
                    rows.push(tokenizer.encode(&Text::pair(&text.first, choice), longest)?);
                }
            }
            (Goal::Tags, _) if !sample.label.is_null() => {
                if sample.words.is_empty() {
                    sample.words = text.first.split_whitespace().map(String::from).collect();
                }
                let (row, starts) = tokenizer.encode_words(&sample.words, longest)?;
                rows.push(row);
                word_starts = starts;
            }
            _ => rows.push(tokenizer.encode(text, longest)?),
        }
        Ok(Self { rows, sample, windows, word_starts })
    }

    pub fn text(&self) -> &Text {
        &self.sample.text
    }
}

/// What is kept of one row's outputs.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Logits of classes, start logits or an embedding.
    pub(crate) values: Vec<f32>,
    pub(crate) end_logits: Vec<f32>,
    /// The best class for each token.
    pub(crate) top_classes: Vec<usize>,
}

impl Reading {
    /// From the outputs that decide the goal, for one row's real tokens.
    pub fn new(goal: Goal, outputs: &[ArrayViewD<'_, f32>]) -> Self {
        let mut reading = Self::default();
        match (goal, outputs) {
            (Goal::Tags | Goal::Tokens, [logits, ..]) if logits.ndim() == 2 => {
                reading.top_classes = logits.outer_iter().map(|token| top(token.iter().copied())).collect();
            }
            // A cosine does not tell the sum of the tokens from their mean.
            (Goal::Embedding, [tokens, ..]) if tokens.ndim() == 2 => reading.values.extend(tokens.sum_axis(Axis(0))),
            (Goal::Answer, [start_logits, end_logits, ..]) => {
                reading.values.extend(start_logits);
                reading.end_logits.extend(end_logits);
            }
            (_, [values, ..]) => reading.values.extend(values),
            (_, []) => {}
        }
        reading
    }
}
