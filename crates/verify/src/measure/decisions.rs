//! What a consumer would decide from an output, on each side. Only decisions that the reference makes clearly count.

use lockstep_interface::{Meaning, Vector};
use lockstep_metrics::top;

use super::Comparison;

/// The difference of two logits at which one class is three times as likely as the other: ln 3.
pub const CLEAR_MARGIN: f32 = 1.098_612_3;
/// Two embeddings are clearly apart if their distance is this share of their norm.
const CLEAR_DISTANCE: f32 = 0.25;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Decisions {
    clear: u64,
    same: u64,
}

/// The best entry of a vector of scores.
#[derive(Clone, Copy, Debug)]
pub struct Ranking {
    pub top: usize,
    /// How far it is ahead of the next. A lone entry is ahead of nothing.
    pub margin: f32,
}

impl Ranking {
    pub fn of(scores: &[f32]) -> Self {
        let top = top(scores.iter().copied());
        let others = scores.iter().enumerate().filter(|(at, _)| *at != top).map(|(_, &score)| score);
        Self { top, margin: others.reduce(f32::max).map_or(0.0, |next| scores[top] - next) }
    }
}

impl Decisions {
    pub fn add(&mut self, is_clear: bool, is_same: bool) {
        self.clear += u64::from(is_clear);
        self.same += u64::from(is_clear && is_same);
    }

    /// Nothing if none was clear.
    pub fn agreement(&self) -> Option<f64> {
        (self.clear > 0).then(|| self.same as f64 / self.clear as f64)
    }
}

impl Comparison<'_> {
    /// The vectors must be whole, not a sample of their elements.
    pub fn decisions(&self) -> Decisions {
        let mut decisions = Decisions::default();
        let sides = |vector: &Vector| (&self.export[vector.range.clone()], &self.reference[vector.range.clone()]);
        let vectors = self.positions.vectors.iter().map(sides);
        let neighbours = vectors.clone().zip(vectors.clone().skip(1));
        match self.port.meaning {
            // Which of two texts ranks higher.
            Meaning::Scores if self.shape.last() == Some(&1) => {
                for ((export, reference), (next_export, next_reference)) in neighbours {
                    let (export_lead, lead) = (export[0] - next_export[0], reference[0] - next_reference[0]);
                    decisions.add(lead.abs() > CLEAR_MARGIN, export_lead * lead > 0.0);
                }
            }
            // Which class, token or place is best.
            Meaning::SoftmaxLogits | Meaning::Scores => {
                for (export, reference) in vectors {
                    let best = Ranking::of(reference);
                    decisions.add(best.margin > CLEAR_MARGIN, top(export.iter().copied()) == best.top);
                }
            }
            // Whether each label applies.
            Meaning::SigmoidLogits => {
                for (export, reference) in vectors.flat_map(|(export, reference)| export.iter().zip(reference)) {
                    decisions.add(reference.abs() > CLEAR_MARGIN, export * reference > 0.0);
                }
            }
            // Whether a search with each text finds that text, and not the next one.
            Meaning::Embedding => {
                for ((export, reference), (next_export, next_reference)) in neighbours {
                    let norm = reference.iter().map(|value| value * value).sum::<f32>().sqrt();
                    let is_clear = distance(reference, next_reference) > CLEAR_DISTANCE * norm;
                    decisions.add(is_clear, distance(export, reference) < distance(export, next_reference));
                    decisions.add(is_clear, distance(next_export, next_reference) < distance(next_export, reference));
                }
            }
            _ => {}
        }
        decisions
    }
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}
