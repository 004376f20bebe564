//! Measures how far two runs of numbers are apart.

use std::ops::Range;

use approx::abs_diff_eq;
use rayon::prelude::*;

/// Differences are counted by their power of ten: under 1e-9, under 1e-8, and so on, and from 1 up.
pub const DECADES: usize = 11;
/// Shorter vectors, such as a few classes' logits, are not centred for their cosine.
const CENTRED_FROM: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct Differences {
    pub compared: u64,
    pub failed: u64,
    pub max_abs: f64,
    /// Among elements that are larger than atol.
    pub max_rel: f64,
    /// The element that is furthest beyond what rtol allows.
    pub worst: Option<Worst>,
    pub histogram: [u64; DECADES],
    /// Sums of the products, the export's squares and the reference's squares.
    moments: [f64; 3],
}

#[derive(Clone, Copy, Debug)]
pub struct Worst {
    pub index: usize,
    pub onnx: f32,
    pub reference: f32,
    /// The atol with which it would pass.
    pub needs: f64,
}

impl Differences {
    pub fn of(onnx: &[f32], reference: &[f32], blocks: &[Range<usize>], (rtol, atol): (f64, f64)) -> Self {
        let block = |block: &Range<usize>| {
            Self::of_block(&onnx[block.clone()], &reference[block.clone()], block.start, rtol as f32, atol as f32)
        };
        let grain = (1 << 14) / blocks.first().map_or(1, |block| block.len().max(1)) + 1;
        // Summed in a fixed order, so that a report does not depend on the number of threads.
        let parts: Vec<_> = blocks
            .par_chunks(grain)
            .map(|blocks| blocks.iter().map(block).fold(Self::default(), Self::merge))
            .collect();
        let failed = count_beyond(onnx, reference, blocks, (rtol, atol));
        Self { failed, ..parts.into_iter().fold(Self::default(), Self::merge) }
    }

    fn of_block(onnx: &[f32], reference: &[f32], start: usize, rtol: f32, atol: f32) -> Self {
        let mut all = Self { compared: onnx.len() as u64, ..Self::default() };
        let (mut max_abs, mut max_rel, mut needs, mut worst) = (0.0_f32, 0.0_f32, f32::NEG_INFINITY, 0);
        // By the exponent's bits, which is much faster than a logarithm.
        let mut by_exponent = [0_u32; 64];
        for (at, (&ours, &theirs)) in onnx.iter().zip(reference).enumerate() {
            let (gap, size) = ((ours - theirs).abs(), theirs.abs());
            if gap > max_abs {
                max_abs = gap;
            }
            if gap > max_rel * size && size > atol {
                max_rel = gap / size;
            }
            if gap - rtol * size > needs {
                (needs, worst) = (gap - rtol * size, at);
            }
            by_exponent[(gap.to_bits() >> 23).saturating_sub(80).min(63) as usize] += 1;
        }
        for (exponent, &count) in by_exponent.iter().enumerate().filter(|(_, count)| **count > 0) {
            let decade = ((exponent as f64 + 80.5 - 127.0) * std::f64::consts::LOG10_2 + 10.0) as usize;
            all.histogram[decade.min(DECADES - 1)] += u64::from(count);
        }
        (all.max_abs, all.max_rel, all.moments) = (max_abs.into(), max_rel.into(), moments(onnx, reference));
        let pair = onnx.get(worst).zip(reference.get(worst));
        all.worst = pair.map(|(&onnx, &reference)| Worst {
            index: start + worst,
            onnx,
            reference,
            needs: f64::from(needs).max(0.0),
        });
        all
    }

    pub fn merge(mut self, other: Self) -> Self {
        (self.compared, self.failed) = (self.compared + other.compared, self.failed + other.failed);
        (self.max_abs, self.max_rel) = (self.max_abs.max(other.max_abs), self.max_rel.max(other.max_rel));
        self.worst = if other.is_worse_than(&self) { other.worst } else { self.worst };
        self.histogram.iter_mut().zip(other.histogram).for_each(|(sum, count)| *sum += count);
        self.moments.iter_mut().zip(other.moments).for_each(|(sum, part)| *sum += part);
        self
    }

    pub fn is_worse_than(&self, other: &Self) -> bool {
        self.worst.map(|worst| worst.needs) > other.worst.map(|worst| worst.needs)
    }

    /// Over all elements, with long vectors centred so that an offset which they share does not flatter it.
    pub fn cosine(&self) -> f64 {
        let [products, ours, theirs] = self.moments;
        if ours == theirs && ours == products { 1.0 } else { products / (ours * theirs).sqrt().max(f64::MIN_POSITIVE) }
    }

    /// The length of the export's values over that of the reference's.
    pub fn scale(&self) -> f64 {
        if self.moments[1] == self.moments[2] { 1.0 } else { (self.moments[1] / self.moments[2]).sqrt() }
    }
}

/// How many elements are beyond tolerance, or not numbers.
pub fn count_beyond(onnx: &[f32], reference: &[f32], blocks: &[Range<usize>], (rtol, atol): (f64, f64)) -> u64 {
    let (rtol, atol) = (rtol as f32, atol as f32);
    let is_beyond =
        |(ours, theirs): (&f32, &f32)| u32::from(!abs_diff_eq!(ours, theirs, epsilon = atol + rtol * theirs.abs()));
    let count =
        |block: &Range<usize>| onnx[block.clone()].iter().zip(&reference[block.clone()]).map(is_beyond).sum::<u32>();
    blocks.par_iter().map(|block| u64::from(count(block))).sum()
}

fn moments(a: &[f32], b: &[f32]) -> [f64; 3] {
    let (a, b) = (ndarray::aview1(a), ndarray::aview1(b));
    if a.len() < CENTRED_FROM {
        return [a.dot(&b), a.dot(&a), b.dot(&b)].map(f64::from);
    }
    let [a, b] = [a, b].map(|values| &values - values.sum() / values.len() as f32);
    [a.dot(&b), a.dot(&a), b.dot(&b)].map(f64::from)
}

/// The largest distance of `values` from `exact`. It is infinite if any is not a number.
pub fn distance(values: &[f32], exact: &[f64], blocks: &[Range<usize>]) -> f64 {
    let gap = |at: usize| {
        Some((f64::from(values[at]) - exact[at]).abs()).filter(|gap| !gap.is_nan()).unwrap_or(f64::INFINITY)
    };
    blocks.par_iter().map(|block| block.clone().map(gap).fold(0.0, f64::max)).reduce(|| 0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn whole(onnx: &[f32], reference: &[f32], tolerance: (f64, f64)) -> Differences {
        Differences::of(onnx, reference, std::slice::from_ref(&(0..onnx.len())), tolerance)
    }

    #[test]
    fn the_relative_part_scales_with_the_reference() {
        let found = whole(&[101.0, 0.5, f32::NAN], &[100.0, 0.0, 0.0], (0.02, 0.1));
        assert_eq!((found.failed, found.worst.unwrap().index, found.max_abs), (2, 1, 1.0));
    }

    #[test]
    fn differences_are_counted_by_decade() {
        assert_eq!(whole(&[0.0, 3e-5, 0.3, 30.0], &[0.0; 4], (0.0, 0.0)).histogram, [1, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_suggested_atol_is_the_least_that_passes(pairs in prop::collection::vec((-9.0..9.0_f32, 0.1..2.0_f32), 1..40)) {
            let (reference, onnx): (Vec<_>, Vec<_>) = pairs.iter().map(|(value, gap)| (*value, value + gap)).unzip();
            let needs = whole(&onnx, &reference, (1e-3, 0.0)).worst.unwrap().needs;
            prop_assert_eq!(whole(&onnx, &reference, (1e-3, needs * 1.001)).failed, 0);
            prop_assert!(whole(&onnx, &reference, (1e-3, needs * 0.999)).failed > 0);
        }
    }
}
