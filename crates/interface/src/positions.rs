//! Which elements of an output count: those at real tokens.

use std::borrow::Cow;
use std::ops::Range;

use lockstep_error::{Error, Result};
use ndarray::{ArrayView2, Dimension};
use serde::{Deserialize, Serialize};

use crate::{Array, Arrays, Axis, Facts, Port, Stage, names};

/// How an input marks the positions of a port that count.
///
/// A row of the mask without any real token never counts, since its queries have no key to attend to, and
/// implementations disagree on what they then give.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mask {
    /// An integer input that is zero at padding, with tokens along its last axis.
    pub input: String,
    /// The port's axes that run along the mask's last columns.
    pub axes: Vec<usize>,
    /// Whether a row counts only if its first token is real.
    pub needs_first_token: bool,
    /// Whether padding counts too in a row whose first token is real, where every query has a key to attend to.
    #[serde(default)]
    pub counts_padding: bool,
    /// Whether it was worked out from a few calls. In an array that it does not fit, everything then counts.
    #[serde(default)]
    pub is_inferred: bool,
}

/// The elements of one array that count, as vectors along its last axis.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Positions {
    pub vectors: Vec<Vector>,
    /// Where the vectors are not runs of the array itself, the index in it of each of their elements.
    pub indices: Option<Vec<usize>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vector {
    /// Its place along the first axis.
    pub row: usize,
    /// Its part of what [`Positions::select`] gives.
    pub range: Range<usize>,
}

impl Mask {
    pub(crate) fn of_text_model(axes: &[Axis], stage: Stage, facts: &Facts) -> Option<Self> {
        // What all rows share, such as a position embedding, has no padding.
        if axes.first() != Some(&Axis::Batch) {
            return None;
        }
        // A decoder's own tokens are never padded.
        let (input, padded): (_, &[Axis]) = match stage {
            Stage::Whole | Stage::Encoder => (names::ATTENTION_MASK, &[Axis::Tokens, Axis::Keys]),
            Stage::FirstStep | Stage::NextStep => (names::ENCODER_ATTENTION_MASK, &[Axis::Source]),
        };
        // The fourth axis of attention probabilities is compared whole: padding gets none of them.
        let masked = (0..axes.len().min(3)).filter(|&axis| padded.contains(&axes[axis]));
        let is_pooled = !axes.iter().any(|axis| matches!(axis, Axis::Tokens | Axis::Keys | Axis::Source));
        let needs_first_token = is_pooled && facts.padding_may_see_nothing;
        Some(Self {
            input: input.into(),
            axes: masked.collect(),
            needs_first_token,
            counts_padding: false,
            is_inferred: false,
        })
    }
}

impl Port {
    /// The elements that count in this port's array of `shape`, in a call with `inputs`.
    pub fn positions(&self, inputs: &Arrays, shape: &[usize]) -> Result<Positions> {
        let filter = match &self.mask {
            Some(mask) if mask.is_inferred => MaskFilter::new(mask, self, inputs, shape).ok(),
            Some(mask) => Some(MaskFilter::new(mask, self, inputs, shape)?),
            None => None,
        };
        let Some((&width, leading)) = shape.split_last() else {
            return Ok(Positions { vectors: vec![Vector { row: 0, range: 0..1 }], indices: None });
        };

        let counts = |index: &[usize]| filter.as_ref().is_none_or(|filter| filter.counts(index));
        let has_gaps = filter.as_ref().is_some_and(|filter| filter.reads_axis(leading.len()));

        let mut vectors = Vec::new();
        let mut indices = Vec::new();
        for (number, index) in ndarray::indices(leading).into_iter().enumerate() {
            let (index, start) = (index.slice(), number * width);
            let row = index.first().copied().unwrap_or(0);
            if has_gaps {
                let first = indices.len();
                indices.extend((0..width).filter(|&at| counts(&[index, &[at]].concat())).map(|at| start + at));
                vectors.push(Vector { row, range: first..indices.len() });
            } else if counts(index) {
                vectors.push(Vector { row, range: start..start + width });
            }
        }
        vectors.retain(|vector| !vector.range.is_empty());
        Ok(Positions { vectors, indices: has_gaps.then_some(indices) })
    }
}

impl Positions {
    /// What the vectors' ranges refer to, from a whole array in row-major order.
    pub fn select<'a, T: Copy>(&self, values: &'a [T]) -> Cow<'a, [T]> {
        match &self.indices {
            Some(indices) => indices.iter().map(|&index| values[index]).collect(),
            None => Cow::Borrowed(values),
        }
    }

    /// From a place in what [`Self::select`] gives, the index in the whole array.
    pub fn array_index(&self, selected: usize) -> usize {
        self.indices.as_ref().map_or(selected, |indices| indices[selected])
    }

    /// The index in the whole array of each element that counts.
    pub fn array_indices(&self) -> impl Iterator<Item = usize> {
        self.vectors.iter().flat_map(|vector| vector.range.clone()).map(|selected| self.array_index(selected))
    }

    pub fn count(&self) -> usize {
        self.vectors.iter().map(|vector| vector.range.len()).sum()
    }
}

/// A mask's values, held against the indices of one array.
struct MaskFilter<'a> {
    mask: &'a Mask,
    /// `[rows, columns]`, where each choice of each question is a row.
    values: ArrayView2<'a, i64>,
    row_counts: Vec<bool>,
    shape: &'a [usize],
    /// How many of the array's first axes pick a row of the mask.
    row_axes: usize,
}

impl<'a> MaskFilter<'a> {
    fn new(mask: &'a Mask, port: &Port, inputs: &'a Arrays, shape: &'a [usize]) -> Result<Self> {
        let misfit =
            || Error::input(format!("{} does not fit {}, which has the shape {shape:?}", mask.input, port.name));
        let Some(Array::I64(values)) = inputs.get(&mask.input).filter(|_| shape.len() == port.axes.len()) else {
            return Err(misfit());
        };
        let columns = values.shape().last().copied().filter(|&columns| columns > 0).ok_or_else(misfit)?;
        let values = values.view().into_shape_with_order((values.len() / columns, columns)).map_err(|_| misfit())?;

        let row_axes = port.axes.iter().take_while(|axis| matches!(axis, Axis::Batch | Axis::Choices)).count();
        let has_rows = shape[..row_axes].iter().product::<usize>() == values.nrows();
        let has_columns = mask.axes.iter().all(|&axis| shape.get(axis).is_some_and(|&length| length <= columns));
        if !has_rows || !has_columns {
            return Err(misfit());
        }
        let row_counts = values
            .rows()
            .into_iter()
            .map(|row| if mask.needs_first_token { row[0] != 0 } else { row.iter().any(|&real| real != 0) });
        Ok(Self { mask, row_counts: row_counts.collect(), values, shape, row_axes })
    }

    fn reads_axis(&self, axis: usize) -> bool {
        axis < self.row_axes || self.mask.axes.contains(&axis)
    }

    /// `index` covers every axis that the filter reads.
    fn counts(&self, index: &[usize]) -> bool {
        let row = (0..self.row_axes).fold(0, |row, axis| row * self.shape[axis] + index[axis]);
        let is_real = |&axis: &usize| self.values[[row, self.values.ncols() - self.shape[axis] + index[axis]]] != 0;
        let counts_whole = self.mask.counts_padding && self.values[[row, 0]] != 0;
        self.row_counts[row] && (counts_whole || self.mask.axes.iter().all(is_real))
    }
}

#[cfg(test)]
mod tests {
    use ndarray::arr2;

    use super::*;
    use crate::Axis::{Batch, Fixed, Keys, Tokens};
    use crate::{Dtype, Meaning};

    fn positions(axes: &[Axis], shape: &[usize], padding_may_see_nothing: bool) -> Result<Positions> {
        let mask = Array::I64(arr2(&[[1, 1, 0], [0, 0, 1], [0, 0, 0]]).into_dyn().into_shared());
        let facts = Facts { padding_may_see_nothing, ..Facts::default() };
        let port = Port::new("y", Dtype::Float, axes.into(), Meaning::Opaque, Stage::Whole, &facts);
        port.positions(&Arrays::from([(names::ATTENTION_MASK.into(), mask)]), shape)
    }

    fn ranges(axes: &[Axis], shape: &[usize], padding_may_see_nothing: bool) -> Vec<Range<usize>> {
        let positions = positions(axes, shape, padding_may_see_nothing).unwrap();
        positions.vectors.into_iter().map(|vector| vector.range).collect()
    }

    #[test]
    fn tokens_are_the_end_of_the_mask_and_keys_all_of_it() {
        assert_eq!(ranges(&[Batch, Tokens, Fixed(5)], &[3, 2, 5], false), [0..5, 15..20]);
        assert_eq!(ranges(&[Batch, Fixed(1), Keys, Fixed(2)], &[3, 1, 3, 2], false), [0..2, 2..4, 10..12]);
    }

    #[test]
    fn a_pooled_output_is_left_out_where_its_query_may_have_no_key() {
        assert_eq!(ranges(&[Batch, Fixed(2)], &[3, 2], false), [0..2, 2..4]);
        assert_eq!(ranges(&[Batch, Fixed(2)], &[3, 2], true).len(), 1);
    }

    #[test]
    fn span_logits_are_one_vector_of_each_rows_real_tokens() {
        let found = positions(&[Batch, Tokens], &[3, 3], false).unwrap();
        assert_eq!(found.vectors, [Vector { row: 0, range: 0..2 }, Vector { row: 1, range: 2..3 }]);
        assert_eq!(found.select(&[0, 1, 2, 3, 4, 5, 6, 7, 8]).as_ref(), [0, 1, 5]);
    }

    #[test]
    fn a_shape_that_the_mask_does_not_fit_is_an_error() {
        for shape in [&[2, 3][..], &[3, 4], &[3]] {
            assert!(positions(&[Batch, Tokens], shape, false).is_err(), "{shape:?}");
        }
    }
}
