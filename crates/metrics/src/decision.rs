//! What is kept of one side's outputs: for a row, and then for a whole sample.

use ndarray::{ArrayViewD, Axis};
use serde::{Deserialize, Serialize};

use crate::answers::{self, Answer};
use crate::statistics::log_sum_exp;
use crate::{Goal, Item, top};

/// What is kept of one row's outputs.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Logits of classes, start logits or an embedding.
    pub(crate) values: Vec<f32>,
    pub(crate) end_logits: Vec<f32>,
    /// A beam head's spans. `values` then has its logit for there being no answer.
    pub(crate) beams: Option<ndarray::ArrayD<f32>>,
    /// The best class for each token.
    top_classes: Vec<usize>,
    loss: Option<f64>,
}

/// What one side makes of a sample. Recordings store the reference's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Decision {
    /// The logits of classes, a score, or the embedding of each text in turn. A recording has these in a tensor.
    #[serde(skip)]
    pub values: Vec<f32>,
    /// The best class for each token.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) top_classes: Vec<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) answer: Option<Answer>,
    /// The negative log-likelihood of all of [`Item::predicted_tokens`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) loss: Option<f64>,
}

impl Reading {
    /// From the outputs that decide the goal, at the real tokens of one of the item's rows.
    pub fn new(goal: Goal, item: &Item, outputs: &[ArrayViewD<'_, f32>]) -> Self {
        let mut reading = Self::default();
        match (goal, outputs) {
            (_, [logits, ..]) if logits.ndim() == 2 && (goal == Goal::Tags || goal.reads_vocabulary()) => {
                reading.top_classes = logits.outer_iter().map(|token| top(token.iter().copied())).collect();
                reading.loss = loss(logits, item.predicted_tokens(goal));
            }
            // A cosine does not tell the sum of the tokens from their mean.
            (Goal::Embedding | Goal::Values, [tokens, ..]) if tokens.ndim() == 2 => {
                reading.values.extend(tokens.sum_axis(Axis(0)));
            }
            (Goal::Answer, [beams, no_answer]) if beams.ndim() == 2 => {
                reading.beams = Some(beams.to_owned());
                reading.values.extend(no_answer);
            }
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

/// Nothing unless there are logits for each of the `tokens`, which an export of the last position alone does not have.
fn loss(logits: &ArrayViewD<'_, f32>, tokens: &[u32]) -> Option<f64> {
    if tokens.is_empty() || logits.len_of(Axis(0)) < tokens.len() {
        return None;
    }
    let mut total = 0.0;
    for (logits, &token) in logits.rows().into_iter().zip(tokens) {
        total += log_sum_exp(logits) - f64::from(*logits.get(token as usize)?);
    }
    // A token that the model rules out has an infinite loss, which JSON cannot hold.
    Some(total.min(f32::MAX.into()))
}

impl Decision {
    /// From a reading of each of the item's rows.
    pub fn new(goal: Goal, item: &Item, readings: &[Reading]) -> Self {
        if goal == Goal::Answer {
            return Self { answer: Some(answers::best(item, readings)), ..Self::default() };
        }
        Self {
            values: readings.iter().flat_map(|row| &row.values).copied().collect(),
            top_classes: readings.iter().flat_map(|row| &row.top_classes).copied().collect(),
            answer: None,
            loss: readings.iter().map(|row| row.loss).sum(),
        }
    }

    pub(crate) fn top_class(&self) -> usize {
        top(self.values.iter().copied())
    }

    /// The classes that apply, where any number may.
    pub(crate) fn classes(&self) -> impl Iterator<Item = usize> {
        (0..self.values.len()).filter(|&class| self.values[class] > 0.0)
    }

    /// One for each of the item's rows.
    pub(crate) fn embeddings(&self, item: &Item) -> impl Iterator<Item = &[f32]> {
        self.values.chunks((self.values.len() / item.rows.len().max(1)).max(1))
    }

    /// The cosine of a pair's two embeddings.
    pub(crate) fn similarity(&self, item: &Item) -> Option<f64> {
        let mut embeddings = self.embeddings(item);
        Some(crate::cosine(embeddings.next()?, embeddings.next()?))
    }
}
