//! Matrices of the checkpoint, read output by output, and the transposing of any matrix.

use std::ops::Range;

use lockstep_checkpoint::{Reader, Stored};
use lockstep_error::Result;

/// Floats in a line of the processor's cache.
pub const CACHE_LINE: usize = 16;
/// Elements that are read at a time: few enough to stay in the cache.
pub const READ_AT_A_TIME: usize = 1 << 16;

/// A matrix as `[outputs, inputs]`, however it is stored.
pub struct OutputRows<'w> {
    pub outputs: usize,
    inputs: usize,
    source: Source<'w>,
}

enum Source<'w> {
    AsStored(Reader<'w>),
    Transposed(Vec<f32>),
}

impl<'w> OutputRows<'w> {
    pub fn open(stored: &'w Stored, inputs: usize, has_inputs_first: bool) -> Result<Self> {
        let outputs = stored.count() / inputs;
        let source = match has_inputs_first {
            true => Source::Transposed(transposed(&stored.to_vec()?, outputs)),
            false => Source::AsStored(stored.reader()?),
        };
        Ok(Self { outputs, inputs, source })
    }

    /// How many outputs are best read at a time.
    pub fn band(&self) -> usize {
        READ_AT_A_TIME.div_ceil(self.inputs)
    }

    pub fn read(&self, outputs: Range<usize>) -> Result<Vec<f32>> {
        let elements = outputs.start * self.inputs..outputs.end * self.inputs;
        match &self.source {
            Source::Transposed(all) => Ok(all[elements].into()),
            Source::AsStored(reader) => {
                let mut values = vec![0.0; elements.len()];
                reader.read(elements.start, &mut values)?;
                Ok(values)
            }
        }
    }

    /// Passes each output's number and weights to `visit`.
    pub fn for_each(&self, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        for first in (0..self.outputs).step_by(self.band()) {
            let band = self.read(first..self.outputs.min(first + self.band()))?;
            for (output, weights) in (first..).zip(band.chunks_exact(self.inputs)) {
                visit(output, weights);
            }
        }
        Ok(())
    }
}

pub fn transposed<T: Copy + Default>(matrix: &[T], columns: usize) -> Vec<T> {
    let mut result = vec![T::default(); matrix.len()];
    transpose(matrix, columns, &mut result, matrix.len() / columns);
    result
}

/// Writes each of the block's `columns` to `target`, `stride` apart. Sixteen rows at a time fill a cache line there.
pub fn transpose<T: Copy>(block: &[T], columns: usize, target: &mut [T], stride: usize) {
    for (group, rows) in block.chunks(CACHE_LINE * columns).enumerate() {
        let count = rows.len() / columns;
        for column in 0..columns {
            let line = &mut target[column * stride + CACHE_LINE * group..][..count];
            for (value, row) in line.iter_mut().zip(rows.chunks_exact(columns)) {
                *value = row[column];
            }
        }
    }
}

/// The largest magnitude. A NaN counts as larger than any.
pub fn magnitude(values: impl IntoIterator<Item = f32>) -> f32 {
    // Magnitudes are ordered like their bits, whose maximum compiles to vector instructions.
    let bits = values.into_iter().map(|value| value.abs().to_bits().cast_signed());
    f32::from_bits(bits.fold(0, i32::max).cast_unsigned())
}

/// The lowest and the highest of `values` and zero.
pub fn extremes(values: &[f32]) -> (f32, f32) {
    (-magnitude(values.iter().map(|value| value.min(0.0))), magnitude(values.iter().map(|value| value.max(0.0))))
}
