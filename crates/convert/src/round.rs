//! Rounds a run of weights that share a scale.

use half::f16;

use crate::matrix::{extremes, magnitude};
use crate::payload::{Bits, Encoding};

const BLOCK: usize = Bits::Four.block();
/// The scales that are tried for 4 bits, as shares of the one that just spans the block.
const SCALE_FACTORS: [f32; 8] = [1.04, 1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8];
/// One small weight that matters much could otherwise pull a fitted scale far from any that suits the block.
const MAX_REFIT: f32 = 1.05;
/// However little a weight matters on the calibration text, it moves by no more steps of that scale.
const MAX_STEPS_OFF: f32 = 1.5;
/// Sums that do not wait for each other compile to vector instructions.
const LANES: usize = 8;

/// How far rounding moves a weight at most, as a share of the largest magnitude among those that share its scale. In
/// fp16, that is its own.
pub fn max_error(encoding: Encoding) -> f32 {
    match encoding {
        Encoding::F32 => 0.0,
        Encoding::F16 => 0.0005,
        Encoding::Integers(integers) if integers.bits == Bits::Four => 0.201,
        Encoding::Integers(_) => 0.008,
    }
}

/// What comes on top, since fp16 has no smaller numbers.
pub const MAX_ERROR_NEAR_ZERO: f32 = 1e-7;

/// To signed bytes. Returns the scale, which is not finite if a weight is not, or is too large.
pub fn symmetric(weights: &[f32], bits: Bits, has_fp16_scale: bool, integers: &mut [u8]) -> f32 {
    let scale = magnitude(weights.iter().copied()) / bits.limit();
    let scale = if has_fp16_scale { at_least_in_fp16(scale) } else { scale + f32::MIN_POSITIVE };
    let factor = scale.recip();
    for (integer, weight) in integers.iter_mut().zip(weights) {
        // The sum's lowest bits are the nearest integer, in two's complement.
        *integer = (weight * factor + WHOLE_NUMBERS_ONLY).to_bits() as u8;
    }
    scale
}

/// A scale in fp16, and the integer that stands for zero.
#[derive(Clone, Copy)]
pub struct Grid {
    pub scale: f32,
    pub zero_point: f32,
}

/// To 4 bits, on the grid that loses least where each weight's squared error counts by its `importance`.
pub fn four_bits(weights: &[f32], importance: &[f32], integers: &mut [u8]) -> Grid {
    let (lowest, highest) = extremes(weights);
    let step = (highest - lowest) / Bits::Four.limit();
    // The extremes pass over a NaN.
    let scale = if magnitude(weights.iter().copied()).is_nan() { f32::NAN } else { at_least_in_fp16(step) };
    let spanning = Grid { scale, zero_point: nearest(-lowest / scale) };

    let error = |grid: &Grid| magnitude(weights.iter().map(|&weight| grid.steps(weight) * grid.scale - weight));
    let best = search(&padded(weights), &padded(importance), spanning.scale, -lowest / scale);
    let grid = best.filter(|grid| grid.scale > 0.0 && error(grid) <= MAX_STEPS_OFF * step).unwrap_or(spanning);
    for (integer, &weight) in integers.iter_mut().zip(weights) {
        *integer = (grid.steps(weight) + grid.zero_point) as u8;
    }
    grid
}

/// Tries several scales with the zero point on either side of `zero`, and fits each scale to the integers it gives.
fn search(weights: &[f32; BLOCK], importance: &[f32; BLOCK], spanning_scale: f32, zero: f32) -> Option<Grid> {
    let (mut best, mut most_explained) = (None, 0.0);
    for zero_point in [zero.floor(), zero.ceil().min(Bits::Four.limit())] {
        for factor in SCALE_FACTORS {
            let grid = Grid { scale: factor * spanning_scale, zero_point };
            let (mut products, mut squares) = ([0.0; LANES], [0.0; LANES]);
            for (weights, importance) in weights.chunks_exact(LANES).zip(importance.chunks_exact(LANES)) {
                for lane in 0..LANES {
                    let steps = grid.steps(weights[lane]);
                    products[lane] += importance[lane] * steps * weights[lane];
                    squares[lane] += importance[lane] * steps * steps;
                }
            }
            let (product, square): (f32, f32) = (products.iter().sum(), squares.iter().sum());
            let scale = (product / square).max(grid.scale / MAX_REFIT).min(grid.scale * MAX_REFIT);
            // The error that is left is the weights' own sum of squares, less this.
            let explained = scale * (2.0 * product - scale * square);
            if explained > most_explained {
                (best, most_explained) = (Some(Grid { scale, zero_point }), explained);
            }
        }
    }
    best.map(|grid| Grid { scale: f16::from_f32(grid.scale).to_f32(), ..grid })
}

impl Grid {
    /// How many steps from zero the nearest point is.
    fn steps(&self, weight: f32) -> f32 {
        let (steps, least, most) = (nearest(weight * self.scale.recip()), -self.zero_point, 15.0 - self.zero_point);
        // Unlike `clamp`, `min` and `max`, each of these is one vector instruction.
        let steps = if steps > least { steps } else { least };
        if steps < most { steps } else { most }
    }
}

fn padded(values: &[f32]) -> [f32; BLOCK] {
    let mut block = [0.0; BLOCK];
    block[..values.len()].copy_from_slice(values);
    block
}

/// Around this number, an f32 has no fraction.
const WHOLE_NUMBERS_ONLY: f32 = 12_582_912.0;

/// `round_ties_even` is a function call on the x86-64 that every build must run on.
fn nearest(x: f32) -> f32 {
    (x + WHOLE_NUMBERS_ONLY) - WHOLE_NUMBERS_ONLY
}

/// The least fp16 above zero that is no smaller.
fn at_least_in_fp16(x: f32) -> f32 {
    let near = f16::from_f32(x);
    let is_too_small = near.to_f32() < x || near == f16::ZERO;
    f16::from_bits(near.to_bits() + u16::from(is_too_small)).to_f32()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::payload::Integers;

    fn bound(bits: Bits, weights: &[f32]) -> f32 {
        let integers = Integers { bits, has_blocks: true, has_input_scales: false, source_has_inputs_first: false };
        max_error(Encoding::Integers(integers)) * magnitude(weights.iter().copied()) + MAX_ERROR_NEAR_ZERO
    }

    fn errors_in_four_bits(weights: &[f32], importance: &[f32]) -> Vec<f32> {
        let mut integers = vec![0; weights.len()];
        let Grid { scale, zero_point } = four_bits(weights, importance, &mut integers);
        assert!(integers.iter().all(|&integer| integer < 16) && (0.0..16.0).contains(&zero_point));
        weights
            .iter()
            .zip(integers)
            .map(|(weight, integer)| (f32::from(integer) - zero_point) * scale - weight)
            .collect()
    }

    #[test]
    fn a_weight_that_matters_most_is_kept_best() {
        let weights: Vec<f32> = (0..BLOCK).map(|at| (at as f32 * 1.7).sin()).collect();
        let when_it_matters = (0..BLOCK).map(|at| {
            let mut importance = [1.0; BLOCK];
            importance[at] = 1e3;
            errors_in_four_bits(&weights, &importance)[at].abs()
        });
        let otherwise: f32 = errors_in_four_bits(&weights, &[1.0; BLOCK]).iter().map(|error| error.abs()).sum();
        assert!(when_it_matters.sum::<f32>() < otherwise / 3.0);
    }

    #[test]
    fn a_weight_that_is_not_finite_gives_no_scale() {
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(!symmetric(&[1.0, bad], Bits::Eight, true, &mut [0; 2]).is_finite());
            assert!(!four_bits(&[1.0, bad], &[1.0; 2], &mut [0; 2]).scale.is_finite());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_weight_moves_beyond_the_stated_bound(
            pairs in prop::collection::vec((-1.0..1.0_f32, -6..6), 1..=BLOCK), offset in -1..=1, power in -12..4,
        ) {
            let weights: Vec<_> = pairs.iter().map(|(weight, _)| (weight + offset as f32) * 10_f32.powi(power)).collect();
            let importance: Vec<_> = pairs.iter().map(|(_, power)| 10_f32.powi(*power)).collect();
            prop_assert!(magnitude(errors_in_four_bits(&weights, &importance)) <= bound(Bits::Four, &weights));
            for (bits, has_fp16_scale) in [(Bits::Seven, false), (Bits::Eight, false), (Bits::Eight, true)] {
                let mut integers = vec![0; weights.len()];
                let scale = symmetric(&weights, bits, has_fp16_scale, &mut integers);
                for (weight, integer) in weights.iter().zip(integers.iter().map(|byte| f32::from(byte.cast_signed()))) {
                    prop_assert!(integer.abs() <= bits.limit() && (integer * scale - weight).abs() <= bound(bits, &weights));
                }
            }
        }
    }
}
