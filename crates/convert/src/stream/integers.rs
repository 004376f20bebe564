//! Rounds a matrix and writes it. It is in memory whole, at a byte for each weight.

use std::path::Path;

use half::f16;
use half::vec::HalfFloatVecExt;
use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use rayon::prelude::*;

use super::{with_file, write_at};
use crate::matrix::{OutputRows, transposed};
use crate::passes::quantize::Choices;
use crate::payload::{Bits, Integers, MatrixShape, Parts, Payload};
use crate::{round, unwritable};

pub struct IntegerJob<'a> {
    pub payload: &'a Payload,
    pub integers: Integers,
    pub shape: MatrixShape,
    pub weights: &'a Weights,
    pub choices: &'a Choices<'a>,
    pub file: &'a Path,
    /// In bytes.
    pub offsets: Parts<u64>,
}

/// What the weights of one group share.
#[derive(Clone, Copy, Default)]
struct Shared {
    scale: f32,
    zero_point: u8,
}

impl IntegerJob<'_> {
    pub fn run(&self) -> Result<()> {
        let MatrixShape { outputs, inputs, file_has_inputs_first, .. } = self.shape;
        let groups = self.shape.groups();
        let (mut values, mut shared) = (vec![0; outputs * inputs], vec![Shared::default(); outputs * groups]);
        let mut done = 0;
        for source in &self.payload.sources {
            let rows = OutputRows::open(self.weights.require(source)?, inputs, self.integers.source_has_inputs_first)?;
            let own = done..done + rows.outputs;
            let values = values.get_mut(own.start * inputs..own.end * inputs);
            let values = values.ok_or_else(|| unwritable(format!("{source} is larger than its matrix")))?;
            self.round(source, &rows, values, &mut shared[own.start * groups..own.end * groups])?;
            done = own.end;
        }
        if done != outputs {
            return Err(unwritable(format!("{} is smaller than its matrix", self.payload.preferred_name())));
        }
        if file_has_inputs_first {
            (values, shared) = (transposed(&values, inputs), transposed(&shared, groups));
        }
        self.write(values, &shared)
    }

    fn input_scales(&self) -> Option<&[f32]> {
        self.choices.input_scales(self.payload.sources.first()?).filter(|_| self.integers.has_input_scales)
    }

    fn round(&self, source: &str, rows: &OutputRows<'_>, values: &mut [u8], shared: &mut [Shared]) -> Result<()> {
        let (MatrixShape { inputs, group, .. }, groups, band) = (self.shape, self.shape.groups(), rows.band());
        let importance = self.choices.importance(source, inputs);
        let bands = values.par_chunks_mut(band * inputs).zip(shared.par_chunks_mut(band * groups)).enumerate();
        bands.try_for_each(|(number, (values, shared))| {
            let mut weights = rows.read(number * band..number * band + values.len() / inputs)?;
            let mut shared = shared.iter_mut();
            for (weights, values) in weights.chunks_exact_mut(inputs).zip(values.chunks_exact_mut(inputs)) {
                for (weight, scale) in weights.iter_mut().zip(self.input_scales().unwrap_or_default()) {
                    *weight /= scale;
                }
                let groups = weights.chunks(group).zip(importance.chunks(group)).zip(values.chunks_mut(group));
                for (((weights, importance), values), shared) in groups.zip(&mut shared) {
                    *shared = self.round_group(weights, importance, values);
                    if !shared.scale.is_finite() {
                        return Err(Error::input(format!(
                            "{source} has values that are too large to round, or not numbers"
                        ))
                        .with_hint("leave out --dtype"));
                    }
                }
            }
            Ok(())
        })
    }

    fn round_group(&self, weights: &[f32], importance: &[f32], values: &mut [u8]) -> Shared {
        let Integers { bits, has_blocks, .. } = self.integers;
        if bits != Bits::Four {
            return Shared { scale: round::symmetric(weights, bits, has_blocks, values), zero_point: 0 };
        }
        let grid = round::four_bits(weights, importance, values);
        Shared { scale: grid.scale, zero_point: grid.zero_point as u8 }
    }

    fn write(&self, values: Vec<u8>, shared: &[Shared]) -> Result<()> {
        let values = if self.integers.bits == Bits::Four { two_in_a_byte(&values) } else { values };
        let scales: Vec<f32> = shared.iter().map(|shared| shared.scale).collect();
        let scales: Vec<u8> = match self.integers.has_blocks {
            true => bytemuck::pod_collect_to_vec(&Vec::<f16>::from_f32_slice(&scales)),
            false => bytemuck::pod_collect_to_vec(&scales),
        };
        let zero_points = two_in_a_byte(&shared.iter().map(|shared| shared.zero_point).collect::<Vec<_>>());
        let parts = [
            (Some(self.offsets.values), &values[..]),
            (self.offsets.scales, &scales),
            (self.offsets.zero_points, &zero_points),
            (self.offsets.input_scales, bytemuck::cast_slice(self.input_scales().unwrap_or_default())),
        ];
        with_file(self.file, |file| {
            for (offset, bytes) in parts {
                if let Some(offset) = offset {
                    write_at(file, offset, bytes)?;
                }
            }
            Ok(())
        })
    }
}

/// The first of each pair in the low bits.
fn two_in_a_byte(values: &[u8]) -> Vec<u8> {
    let (pairs, odd_one) = values.as_chunks::<2>();
    pairs.iter().map(|[low, high]| low | high << 4).chain(odd_one.iter().copied()).collect()
}
