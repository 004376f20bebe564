//! Scores both sides of a check on samples: how often they decide alike, and how well each does against the labels.

mod answers;
mod entities;
mod item;
mod labels;
mod scorer;
mod statistics;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use item::{Item, Lengths, Reading};
pub use scorer::Scorer;
pub use statistics::top;

/// What a model's outputs decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Label,
    /// Any number of labels, each on its own.
    Labels,
    /// One number.
    Score,
    /// A label for each token.
    Tags,
    /// A word of the vocabulary for each token.
    Tokens,
    Answer,
    Choice,
    Embedding,
}

/// A score of each side, as a fraction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Both {
    /// libtorch's.
    pub reference: f64,
    /// The export's.
    pub onnx: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// How alike the sides are, from 0 to 1.
    pub agreement: BTreeMap<String, f64>,
    /// Against the labels, if the samples have any.
    pub metrics: BTreeMap<String, Both>,
}
