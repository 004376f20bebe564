//! Measures how far two runs of numbers are apart.

use std::ops::Range;

use approx::abs_diff_eq;
use ndarray::aview1;
use rayon::prelude::*;

/// Differences are counted by their power of ten: under 1e-9, under 1e-8, and so on, and from 1 up.
pub const DECADES: usize = 11;
const DECADE_ENDS: [f32; DECADES - 1] = [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0];
/// Elements that are looked at together: few enough that a new record is rare among them.
const STRIP: usize = 256;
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
    /// Its difference, less what rtol allows.
    excess: f32,
}

impl Worst {
    /// The atol with which it would pass.
    pub fn needs(&self) -> f64 {
        self.excess.max(0.0).into()
    }
}

impl Differences {
    pub fn of(onnx: &[f32], reference: &[f32], blocks: &[Range<usize>], (rtol, atol): (f64, f64)) -> Self {
        let of_blocks = |blocks: &[Range<usize>]| {
            let mut all = Self::default();
            for block in blocks {
                let (onnx, reference) = (&onnx[block.clone()], &reference[block.clone()]);
                all.moments.iter_mut().zip(moments(onnx, reference)).for_each(|(sum, part)| *sum += part);
                for (start, (onnx, reference)) in
                    block.clone().step_by(STRIP).zip(onnx.chunks(STRIP).zip(reference.chunks(STRIP)))
                {
                    all.add_strip(onnx, reference, start, rtol as f32, atol as f32);
                }
            }
            all
        };
        let grain = (1 << 16) / blocks.first().map_or(1, |block| block.len().max(1)) + 1;
        // Summed in a fixed order, so that a report does not depend on the number of threads.
        let parts: Vec<_> = blocks.par_chunks(grain).map(of_blocks).collect();
        parts.into_iter().fold(Self::default(), Self::merge)
    }

    /// Each loop over all elements is one that compiles to vector instructions.
    fn add_strip(&mut self, onnx: &[f32], reference: &[f32], start: usize, rtol: f32, atol: f32) {
        let mut gaps = [0.0; STRIP];
        gaps.iter_mut().zip(onnx.iter().zip(reference)).for_each(|(gap, (ours, theirs))| *gap = (ours - theirs).abs());
        let gaps = &gaps[..onnx.len()];
        self.compared += gaps.len() as u64;
        self.failed += u64::from(beyond(onnx, reference, rtol, atol));

        let mut left = gaps.len() as u32;
        for (count, limit) in self.histogram.iter_mut().zip(DECADE_ENDS) {
            let above = if left == 0 { 0 } else { gaps.iter().map(|&gap| u32::from(gap >= limit)).sum() };
            *count += u64::from(left - above);
            left = above;
        }
        self.histogram[DECADES - 1] += u64::from(left);

        let (mut max_abs, mut max_rel) = (self.max_abs as f32, self.max_rel as f32);
        let mut excess = self.worst.map_or(f32::NEG_INFINITY, |worst| worst.excess);
        let pairs = || gaps.iter().zip(reference).map(|(&gap, theirs)| (gap, theirs.abs()));
        let sets_record = |(gap, size): (f32, f32)| {
            (gap > max_abs) | ((gap > max_rel * size) & (size > atol)) | (gap - rtol * size > excess)
        };
        if !pairs().fold(false, |any, pair| any | sets_record(pair)) {
            return;
        }
        for (at, (gap, size)) in pairs().enumerate() {
            max_abs = max_abs.max(gap);
            if gap > max_rel * size && size > atol {
                max_rel = gap / size;
            }
            if gap - rtol * size > excess {
                excess = gap - rtol * size;
                self.worst = Some(Worst { index: start + at, onnx: onnx[at], reference: reference[at], excess });
            }
        }
        (self.max_abs, self.max_rel) = (max_abs.into(), max_rel.into());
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
        self.worst.map(|worst| worst.excess) > other.worst.map(|worst| worst.excess)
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

pub fn is_finite(values: &[f32]) -> bool {
    values.par_chunks(1 << 18).all(|values| values.iter().fold(true, |all, value| all & value.is_finite()))
}

/// How many elements are beyond tolerance, or not numbers.
pub fn count_beyond(onnx: &[f32], reference: &[f32], blocks: &[Range<usize>], (rtol, atol): (f64, f64)) -> u64 {
    let count =
        |block: &Range<usize>| beyond(&onnx[block.clone()], &reference[block.clone()], rtol as f32, atol as f32);
    blocks.par_iter().map(|block| u64::from(count(block))).sum()
}

fn beyond(onnx: &[f32], reference: &[f32], rtol: f32, atol: f32) -> u32 {
    let is_beyond = |(ours, theirs): (&f32, &f32)| !abs_diff_eq!(ours, theirs, epsilon = atol + rtol * theirs.abs());
    onnx.iter().zip(reference).map(is_beyond).map(u32::from).sum()
}

fn moments(a: &[f32], b: &[f32]) -> [f64; 3] {
    let mean =
        |values: &[f32]| if values.len() < CENTRED_FROM { 0.0 } else { aview1(values).sum() / values.len() as f32 };
    let (means, mut sums) = ([mean(a), mean(b)], [0.0; 3]);
    let mut centred = [[0.0; STRIP]; 2];
    for (a, b) in a.chunks(STRIP).zip(b.chunks(STRIP)) {
        for ((centred, values), mean) in centred.iter_mut().zip([a, b]).zip(means) {
            centred.iter_mut().zip(values).for_each(|(centred, value)| *centred = value - mean);
        }
        let [a, b] = centred.each_ref().map(|centred| aview1(&centred[..a.len()]));
        sums.iter_mut().zip([a.dot(&b), a.dot(&a), b.dot(&b)]).for_each(|(sum, part)| *sum += f64::from(part));
    }
    sums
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
            let needs = whole(&onnx, &reference, (1e-3, 0.0)).worst.unwrap().needs();
            prop_assert_eq!(whole(&onnx, &reference, (1e-3, needs * 1.001)).failed, 0);
            prop_assert!(whole(&onnx, &reference, (1e-3, needs * 0.999)).failed > 0);
        }
    }
}
