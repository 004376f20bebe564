//! Scores both sides of a check on samples: how often they decide alike, and how well each does against the labels.
//!
//! A sample becomes an [`Item`] of token rows. One side's outputs for each row give a [`Reading`], and all of those its
//! [`Decision`], which is all that the [`Scorer`] and [`Changes`] need.

mod answers;
mod changes;
mod decision;
mod entities;
mod goal;
mod item;
mod labels;
mod ranking;
mod scorer;
mod statistics;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use answers::spans_of_beams;
pub use changes::{ChangedSample, Changes};
pub use decision::{Decision, Reading};
pub use goal::{Goal, is_loss};
pub use item::{ContextWindow, Item, Lengths};
pub use scorer::Scorer;
pub use statistics::{cosine, kl_divergence, sigmoid, softmax, top};

/// A score of each side.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Both {
    /// The reference's.
    pub reference: f64,
    /// The export's.
    pub onnx: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scores {
    /// How alike the sides are.
    pub agreement: BTreeMap<String, f64>,
    /// Against the labels, if the samples have any.
    pub metrics: BTreeMap<String, Both>,
    /// How many pairs of embeddings have a label that is no number.
    pub unscored: usize,
}
