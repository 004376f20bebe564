//! Which elements of an output are compared: those at real tokens.

use std::ops::Range;

use lockstep_graph::{Array, Stage, names};
use lockstep_session::Feed;
use ndarray::{Array2, Axis, s};

use crate::interface::Role;

/// The masks of one call, each `[rows, length]`.
pub struct Frame {
    tokens: Array2<bool>,
    keys: Array2<bool>,
    source: Array2<bool>,
    blind_padding: bool,
}

impl Frame {
    pub fn of(feed: &Feed, blind_padding: bool) -> Self {
        let mask = |name: &str| match feed.inputs.get(name)? {
            Array::I64(values) => {
                let length = *values.shape().last()?;
                Array2::from_shape_vec(
                    (values.len() / length.max(1), length),
                    values.iter().map(|&value| value != 0).collect(),
                )
                .ok()
            }
            _ => None,
        };
        let (rows, tokens) = mask(names::INPUT_IDS).map_or((0, 0), |ids| ids.dim());
        let decodes = matches!(feed.stage, Stage::FirstStep | Stage::NextStep);
        let keys =
            mask(names::ATTENTION_MASK).filter(|_| !decodes).unwrap_or_else(|| Array2::from_elem((rows, tokens), true));
        let source = mask(names::ENCODER_ATTENTION_MASK).unwrap_or_else(|| keys.clone());
        Self { tokens: keys.slice(s![.., keys.ncols() - tokens..]).to_owned(), keys, source, blind_padding }
    }

    /// Runs of elements to compare, in a row-major output of this shape. Each is one vector, or one number.
    pub fn blocks(&self, axes: &[Role], shape: &[usize]) -> Vec<Range<usize>> {
        // In attentions the last axis runs over keys, where padding has a probability of zero on both sides.
        let is_outer = |(axis, role): (usize, &Role)| *role != Role::Other && (axis < 3 || axis + 1 < axes.len());
        let outer = axes.iter().enumerate().rposition(is_outer).map_or(0, |last| last + 1);
        let length: usize = shape[outer..].iter().product();
        let is_pooled = axes.iter().all(|role| matches!(role, Role::Rows | Role::Other));

        let is_real = |index: &[usize]| {
            let places = || axes.iter().zip(index).zip(shape);
            let row = places()
                .filter(|((role, _), _)| **role == Role::Rows)
                .fold(0, |row, ((_, at), length)| row * length + at);
            // What depends on a query with no key to see differs between implementations.
            let is_blind = !self.source.index_axis(Axis(0), row).iter().any(|&real| real)
                || (is_pooled && self.blind_padding && !self.tokens[[row, 0]]);
            let at_real_tokens = places().all(|((role, &at), _)| match role {
                Role::Tokens => self.tokens[[row, at]],
                // A decoder's own cache has no padding, and is longer than this step.
                Role::Keys => self.keys.get([row, at]).is_none_or(|&real| real),
                Role::Source => self.source[[row, at]],
                Role::Rows | Role::Other => true,
            });
            at_real_tokens && !is_blind
        };
        let indices = ndarray::indices(&shape[..outer]).into_iter().enumerate();
        let real = indices.filter(|(_, index)| is_real(ndarray::Dimension::slice(index)));
        real.map(|(at, _)| at * length..(at + 1) * length).collect()
    }
}

#[cfg(test)]
mod tests {
    use lockstep_graph::Arrays;
    use ndarray::arr2;

    use super::*;

    fn frame(blind_padding: bool) -> Frame {
        let ints = |rows: Array2<i64>| Array::I64(rows.into_dyn().into_shared());
        let inputs = Arrays::from([
            (names::INPUT_IDS.into(), ints(arr2(&[[7, 7], [7, 7], [7, 7]]))),
            (names::ATTENTION_MASK.into(), ints(arr2(&[[1, 1, 0], [0, 0, 1], [0, 0, 0]]))),
        ]);
        Frame::of(&Feed { stage: Stage::Whole, inputs }, blind_padding)
    }

    #[test]
    fn tokens_are_the_end_of_the_mask_and_keys_all_of_it() {
        assert_eq!(frame(false).blocks(&[Role::Rows, Role::Tokens, Role::Other], &[3, 2, 5]), [0..5, 15..20]);
        assert_eq!(
            frame(false).blocks(&[Role::Rows, Role::Other, Role::Keys, Role::Other], &[3, 1, 3, 2]),
            [0..2, 2..4, 10..12]
        );
    }

    #[test]
    fn a_pooled_output_is_left_out_where_its_query_is_blind() {
        assert_eq!(frame(false).blocks(&[Role::Rows, Role::Other], &[3, 2]), [0..2, 2..4]);
        assert_eq!(frame(true).blocks(&[Role::Rows, Role::Other], &[3, 2]).len(), 1);
    }
}
