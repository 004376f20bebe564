//! A sample as the rows that a model is given.

use lockstep_error::Result;
use lockstep_text::{Encoded, Sample, Text, Tokenizer, Windows};
use serde::{Deserialize, Serialize};

use crate::{Goal, labels};

/// In tokens.
#[derive(Clone, Copy, Debug)]
pub struct Lengths {
    pub longest: usize,
    pub window_overlap: usize,
    pub question: usize,
}

/// Recordings store it, so that they need no tokenizer.
#[derive(Serialize, Deserialize)]
pub struct Item {
    pub sample: Sample,
    /// One; or one for each window, choice, or text of a pair of embeddings.
    pub rows: Vec<Encoded>,
    /// For a question, the piece of its context in each row.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<ContextWindow>,
    /// If words have tags, the first token of each word that was not cut off.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) word_starts: Vec<Option<usize>>,
    /// The tokens that an encoder-decoder should write, if the label gives a text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub target: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct ContextWindow {
    /// Where in the row the context starts.
    pub start: usize,
    /// The bytes of the context that each of its tokens stands for.
    pub spans: Vec<(usize, usize)>,
    /// The number of the word that each is part of. No metric needs them.
    #[serde(skip)]
    pub words: Vec<Option<u32>>,
}

impl Item {
    /// A `prompt` is for the models of sentence-transformers, which embed or score.
    pub fn new(
        goal: Goal,
        sample: Sample,
        tokenizer: &Tokenizer,
        prompt: Option<&str>,
        lengths: Lengths,
    ) -> Result<Self> {
        let mut item = Self::without_rows(sample);
        let Self { sample, rows, windows, .. } = &mut item;
        let (text, longest) = (&sample.text, Some(lengths.longest));
        match (goal, &text.second) {
            (Goal::Answer, Some(context)) => {
                let sizes =
                    Windows { length: lengths.longest, overlap: lengths.window_overlap, question: lengths.question };
                for window in tokenizer.windows(&text.first, context, sizes)? {
                    rows.push(window.row);
                    windows.push(ContextWindow { start: window.start, spans: window.spans, words: window.words });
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
                item.word_starts = starts;
            }
            (Goal::Embedding, second) => {
                for text in [&text.first].into_iter().chain(second.iter().filter(|second| !second.is_empty())) {
                    rows.push(tokenizer.encode_prompted(&Text::single(text), prompt, longest)?);
                }
            }
            (Goal::Score | Goal::Label | Goal::Labels, _) => {
                rows.push(tokenizer.encode_prompted(text, prompt, longest)?)
            }
            _ => rows.push(tokenizer.encode(text, longest)?),
        }
        if let Some(target) = labels::target(&item.sample.label).filter(|_| goal == Goal::TargetTokens) {
            item.target = tokenizer.encode(&Text::single(target), longest)?.ids;
        }
        Ok(item)
    }

    pub(crate) fn without_rows(sample: Sample) -> Self {
        Self { sample, rows: Vec::new(), windows: Vec::new(), word_starts: Vec::new(), target: Vec::new() }
    }

    pub fn text(&self) -> &Text {
        &self.sample.text
    }

    /// A question's.
    pub fn context(&self) -> &str {
        self.sample.text.second.as_deref().unwrap_or_default()
    }

    /// The tokens that the logits of a model that generates are for, in order.
    pub(crate) fn predicted_tokens(&self, goal: Goal) -> &[u32] {
        match (goal, self.rows.first()) {
            (Goal::NextTokens, Some(row)) => row.ids.get(1..).unwrap_or_default(),
            _ => &self.target,
        }
    }
}
