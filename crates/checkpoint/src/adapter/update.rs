//! The arithmetic of an adapter, applied to a tensor's elements as they are read.

use lockstep_error::{Error, Result};
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut2, s};

use crate::weights::Stored;

/// A change to a matrix.
#[derive(Clone)]
pub enum Update {
    /// Adds `scale * lora_b @ lora_a`, or its transpose.
    LowRank { lora_a: Stored, lora_b: Stored, scale: f32, transposed: bool },
    /// Puts the rows of `rows` in the place of those at `indices`.
    Rows { rows: Stored, indices: Vec<usize> },
}

/// An [`Update`] with its tensors in memory.
pub enum UpdateReader<'u> {
    /// `left @ right` has the layout of the matrix.
    LowRank {
        left: Array2<f32>,
        right: Array2<f32>,
        scale: f32,
    },
    Rows {
        rows: Array2<f32>,
        indices: &'u [usize],
    },
}

impl Update {
    pub fn reader(&self) -> Result<UpdateReader<'_>> {
        Ok(match self {
            Self::LowRank { lora_a, lora_b, scale, transposed } => {
                let (a, b) = (matrix(lora_a)?, matrix(lora_b)?);
                let (left, right) = if *transposed { (a.reversed_axes(), b.reversed_axes()) } else { (b, a) };
                UpdateReader::LowRank { left, right, scale: *scale }
            }
            Self::Rows { rows, indices } => UpdateReader::Rows { rows: matrix(rows)?, indices },
        })
    }
}

fn matrix(tensor: &Stored) -> Result<Array2<f32>> {
    let array = ndarray::Array::from_shape_vec(tensor.shape.clone(), tensor.to_vec()?);
    array.and_then(ndarray::Array::into_dimensionality).map_err(Error::input)
}

impl UpdateReader<'_> {
    /// Updates `values`, which are the matrix's elements from `first` on.
    pub fn apply(&self, mut first: usize, mut values: &mut [f32]) -> Result<()> {
        let (Self::LowRank { right: like_matrix, .. } | Self::Rows { rows: like_matrix, .. }) = self;
        let width = like_matrix.ncols();
        // There are at most three blocks: the end of a row, whole rows, and the start of a row.
        while !values.is_empty() {
            let (row, column) = (first / width, first % width);
            let columns = values.len().min(width - column);
            let rows = if columns == width { values.len() / width } else { 1 };
            let (block, remaining) = values.split_at_mut(rows * columns);
            self.apply_to_block(row, column, ArrayViewMut2::from_shape((rows, columns), block).map_err(Error::input)?);
            first += rows * columns;
            values = remaining;
        }
        Ok(())
    }

    fn apply_to_block(&self, first_row: usize, first_column: usize, mut block: ArrayViewMut2<'_, f32>) {
        let block_rows = first_row..first_row + block.nrows();
        let block_columns = first_column..first_column + block.ncols();
        match self {
            Self::LowRank { left, right, scale } => {
                let left = left.slice(s![block_rows, ..]);
                let right = right.slice(s![.., block_columns]);
                general_mat_mul(*scale, &left, &right, 1.0, &mut block);
            }
            Self::Rows { rows, indices } => {
                for (row, index) in rows.outer_iter().zip(*indices) {
                    if block_rows.contains(index) {
                        block.row_mut(index - first_row).assign(&row.slice(s![block_columns.clone()]));
                    }
                }
            }
        }
    }
}
