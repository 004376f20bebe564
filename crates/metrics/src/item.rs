//! A sample as the rows that a model is given, and what is kept of the model's outputs for each.

use std::ops::Range;

use lockstep_error::{Error, Result};
use lockstep_text::{Encoded, Sample, Text, Tokenizer, Windows};
use ndarray::{ArrayViewD, Axis};
use serde_json::Value;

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
    /// For each window, where its context starts and the bytes that its tokens stand for.
    pub(crate) windows: Vec<(usize, Vec<Range<usize>>)>,
    /// Where each word starts, if words have tags.
    pub(crate) words: Vec<Option<usize>>,
}

impl Item {
    pub fn new(goal: Goal, mut sample: Sample, tokenizer: &Tokenizer, lengths: Lengths) -> Result<Self> {
        let (text, longest) = (&sample.text, Some(lengths.longest));
        let (mut windows, mut words) = (Vec::new(), Vec::new());
        let rows = match (goal, &text.second) {
            (Goal::Answer, Some(context)) => {
                let sizes =
                    Windows { length: lengths.longest, overlap: lengths.window_overlap, question: lengths.question };
                let all = tokenizer.windows(&text.first, context, sizes)?;
                let rows;
                (rows, windows) = all.into_iter().map(|window| (window.row, (window.start, window.spans))).unzip();
                rows
            }
            (Goal::Choice, _) if !sample.choices.is_empty() => {
                let pair = |choice| tokenizer.encode(&Text::pair(&text.first, choice), longest);
                sample.choices.iter().map(pair).collect::<Result<_>>()?
            }
            (Goal::Tags, _) if !sample.label.is_null() => {
                if sample.words.is_empty() {
                    sample.words = text.first.split_whitespace().map(String::from).collect();
                }
                let row;
                (row, words) = tokenizer.encode_words(&sample.words, longest)?;
                vec![row]
            }
            _ => vec![tokenizer.encode(text, longest)?],
        };
        Ok(Self { rows, sample, windows, words })
    }

    pub fn text(&self) -> &Text {
        &self.sample.text
    }

    /// The items of the label: those of a list, or of a text with commas, semicolons, bars or spaces between them.
    pub(crate) fn label_parts(&self) -> Vec<String> {
        match &self.sample.label {
            Value::Array(parts) => parts.iter().map(plain).collect(),
            other => {
                let text = plain(other);
                let parts = text.split(|each: char| ",;|[]'\"".contains(each) || each.is_whitespace());
                parts.filter(|part| !part.is_empty()).map(String::from).collect()
            }
        }
    }
}

pub(crate) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// A label's id, from its name in any letter case or its number.
pub(crate) fn class(label: &str, names: &[String], count: usize) -> Result<usize> {
    let by_name = names.iter().position(|name| name.eq_ignore_ascii_case(label));
    let truth = || label.to_lowercase().parse::<bool>().ok().map(f64::from);
    let number =
        label.parse::<f64>().ok().or_else(truth).filter(|id| id.fract() == 0.0 && (0.0..count as f64).contains(id));
    by_name.or(number.map(|id| id as usize)).ok_or_else(|| {
        Error::input(format!("the label {label:?} is neither a number below {count} nor one of {names:?}"))
            .with_hint("check --label-column")
    })
}

/// What is kept of one row's outputs.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Logits of classes, start logits or an embedding.
    pub(crate) values: Vec<f32>,
    pub(crate) ends: Vec<f32>,
    /// The best class for each token.
    pub(crate) tops: Vec<usize>,
}

impl Reading {
    /// From the outputs that decide the goal, for one row's real tokens.
    pub fn new(goal: Goal, outputs: &[ArrayViewD<'_, f32>]) -> Self {
        let flat = |at: usize| outputs.get(at).map(|values| values.iter().copied().collect()).unwrap_or_default();
        match (goal, outputs.first()) {
            (Goal::Tags | Goal::Tokens, Some(logits)) if logits.ndim() == 2 => {
                Self { tops: logits.outer_iter().map(|token| top(token.iter().copied())).collect(), ..Self::default() }
            }
            (Goal::Embedding, Some(tokens)) if tokens.ndim() == 2 => {
                Self { values: tokens.sum_axis(Axis(0)).into_iter().collect(), ..Self::default() }
            }
            _ => Self { values: flat(0), ends: flat(1), tops: Vec::new() },
        }
    }
}
