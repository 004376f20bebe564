//! A model may give an infinity on purpose, such as the logit of a token that it must never write. It matches only the
//! same infinity, and NaN matches nothing. Matched ones are replaced, so that all else can measure finite numbers.

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// The least and the greatest finite value of the reference. They take the infinities' places, which keeps the order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FiniteRange {
    least: f32,
    greatest: f32,
}

impl FiniteRange {
    pub fn of(reference: &[f32]) -> Self {
        let finite = || reference.iter().copied().filter(|value| value.is_finite());
        Self { least: finite().fold(0.0, f32::min), greatest: finite().fold(0.0, f32::max) }
    }

    pub fn clamp(self, value: f32) -> f32 {
        value.max(self.least).min(self.greatest)
    }
}

pub fn is_finite(values: &[f32]) -> bool {
    values.par_chunks(1 << 18).all(|values| values.iter().fold(true, |all, value| all & value.is_finite()))
}

/// The export's values with each infinity replaced that the reference shares. `not_finite` gives the reference's value at
/// an index, unless that is finite, and `counted` are the indices that count. Fails with the index of a mismatch.
pub fn replace_infinities(
    export: &[f32],
    not_finite: impl Fn(usize) -> Option<f32>,
    mut counted: impl Iterator<Item = usize>,
    range: FiniteRange,
) -> Result<Vec<f32>, usize> {
    // Even at padding, the export may be infinite only where the reference is.
    let is_unmatched = |index: &usize| !export[*index].is_finite() && not_finite(*index) != Some(export[*index]);
    let is_missed = |index: &usize| not_finite(*index).is_some_and(|value| value != export[*index]);
    match (0..export.len()).find(is_unmatched).or_else(|| counted.find(is_missed)) {
        Some(index) => Err(index),
        None => Ok(export.iter().map(|&value| if value.is_finite() { value } else { range.clamp(value) }).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_infinity_matches_only_the_same_infinity() {
        let reference = [f32::NEG_INFINITY, -2.0, f32::INFINITY];
        let replace = |export: [f32; 3], counted| {
            let not_finite = |index: usize| Some(reference[index]).filter(|value| !value.is_finite());
            replace_infinities(&export, not_finite, 0..counted, FiniteRange::of(&reference))
        };
        assert_eq!(replace(reference, 3), Ok(vec![-2.0, -2.0, 0.0]));
        assert_eq!(replace([100.0, -2.0, f32::INFINITY], 3), Err(0));
        assert_eq!(replace([f32::INFINITY, -2.0, f32::INFINITY], 3), Err(0));
        assert_eq!(replace([f32::NEG_INFINITY, f32::NAN, f32::INFINITY], 0), Err(1));
        assert!(replace([f32::NEG_INFINITY, -2.0, 0.0], 2).is_ok());
    }
}
