//! XLNet's beam head ranks tokens, and two sides may order those of almost equal probability differently.
//!
//! Only the reference says what is a tie, so no fault of the export can make one.

use lockstep_interface::{Array, Arrays, names};
use ndarray::{ArcArray2, ArrayView1, Ix2, s};

/// Probabilities that differ by less than this share are tied.
const TIE: f32 = 1e-4;
/// What lies below the last rank is not known. It may be tied to it where some ranks are as close as this.
const CROWDED: f32 = 1e-2;

/// The export's outputs, with the reference's choice wherever the two broke a tie differently. Nothing for other heads.
///
/// `allows_any_order` is for a rounded export whose graph has been proven. Its loss then shows in the probabilities.
pub fn break_as_reference(expected: &Arrays, actual: &Arrays, allows_any_order: bool) -> Option<Arrays> {
    let may_differ = |scores: ArrayView1<'_, f32>, rank| allows_any_order || is_tied(scores, rank);
    let (reference, mut export) = (Beams::of(expected)?, Beams::of(actual)?);
    if reference.starts.dim() != export.starts.dim() || reference.ends.dim() != export.ends.dim() {
        return None;
    }
    let (rows, starts) = reference.starts.dim();
    for row in 0..rows {
        for start in 0..starts {
            // Each start's ends are spread over the row, a rank at a time.
            let own_ends = s![row, start..;starts];
            let is_other_start = export.starts[[row, start]] != reference.starts[[row, start]];
            if is_other_start && may_differ(reference.start_scores.row(row), start) {
                export.starts[[row, start]] = reference.starts[[row, start]];
                export.ends.slice_mut(own_ends).assign(&reference.ends.slice(own_ends));
                export.end_scores.slice_mut(own_ends).assign(&reference.end_scores.slice(own_ends));
            }
            for (rank, place) in (start..reference.ends.ncols()).step_by(starts).enumerate() {
                if may_differ(reference.end_scores.slice(own_ends), rank) {
                    export.ends[[row, place]] = reference.ends[[row, place]];
                }
            }
        }
    }
    let mut outputs = actual.clone();
    let changed = [
        (names::START_TOP_INDEX, export.starts),
        (names::END_TOP_INDEX, export.ends),
        (names::END_TOP_LOG_PROBS, export.end_scores),
    ];
    outputs.extend(changed.map(|(name, values)| (name.into(), Array::F32(values.into_dyn()))));
    Some(outputs)
}

/// `scores` fall from rank to rank.
fn is_tied(scores: ArrayView1<'_, f32>, rank: usize) -> bool {
    let is_close_to_next = |rank: usize, share: f32| {
        scores.get(rank + 1).is_some_and(|next| (scores[rank] - next).abs() <= share * scores[rank])
    };
    let is_crowded = (0..rank).any(|earlier| is_close_to_next(earlier, CROWDED));
    is_close_to_next(rank, TIE)
        || (rank > 0 && is_close_to_next(rank - 1, TIE))
        || (rank + 1 == scores.len() && is_crowded)
}

struct Beams {
    starts: ArcArray2<f32>,
    start_scores: ArcArray2<f32>,
    ends: ArcArray2<f32>,
    end_scores: ArcArray2<f32>,
}

impl Beams {
    fn of(outputs: &Arrays) -> Option<Self> {
        let matrix = |name| outputs.get(name)?.to_f32().into_dimensionality::<Ix2>().ok();
        let beams = Self {
            starts: matrix(names::START_TOP_INDEX)?,
            start_scores: matrix(names::START_TOP_LOG_PROBS)?,
            ends: matrix(names::END_TOP_INDEX)?,
            end_scores: matrix(names::END_TOP_LOG_PROBS)?,
        };
        let has_scores = beams.starts.dim() == beams.start_scores.dim() && beams.ends.dim() == beams.end_scores.dim();
        let has_ends = beams.starts.nrows() == beams.ends.nrows() && beams.starts.ncols() <= beams.ends.ncols();
        (has_scores && has_ends).then_some(beams)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outputs(starts: [f32; 3], start_scores: [f32; 3]) -> Arrays {
        let row = |values: [f32; 3]| Array::F32(ndarray::arr2(&[values]).into_dyn().into_shared());
        Arrays::from([
            (names::START_TOP_INDEX.into(), row(starts)),
            (names::START_TOP_LOG_PROBS.into(), row(start_scores)),
            (names::END_TOP_INDEX.into(), row(starts.map(|start| start + 1.0))),
            (names::END_TOP_LOG_PROBS.into(), row(starts.map(|start| start / 10.0))),
        ])
    }

    #[test]
    fn only_a_tie_in_the_reference_excuses_another_order() {
        let (tied, apart) = ([0.5, 0.2, 0.2], [0.5, 0.3, 0.2]);
        let excused = |scores, starts| {
            let expected = outputs([1.0, 2.0, 3.0], scores);
            break_as_reference(&expected, &outputs(starts, scores), false) == Some(expected)
        };
        assert!(excused(tied, [1.0, 3.0, 2.0]));
        assert!(!excused(apart, [1.0, 3.0, 2.0]));
        assert!(!excused(apart, [1.0, 2.0, 4.0]));
        assert!(!excused(tied, [4.0, 2.0, 3.0]));
    }
}
