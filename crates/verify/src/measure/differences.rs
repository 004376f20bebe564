//! Element by element: how many are beyond a tolerance, and by how much.

use crate::Tolerance;

/// Differences are counted by their power of ten: under 1e-9, under 1e-8, and so on, and from 1 up.
const DECADES: usize = 11;
const DECADE_ENDS: [f32; DECADES - 1] = [1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0];
/// Elements that are looked at together: few enough that a new record is rare among them.
const STRIP: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Differences {
    pub compared: u64,
    pub beyond: u64,
    pub max_abs: f32,
    /// Among elements that are larger than atol.
    pub max_rel: f32,
    /// The element that is furthest beyond what rtol allows.
    pub worst: Option<Worst>,
    pub histogram: [u64; DECADES],
}

#[derive(Clone, Copy, Debug)]
pub struct Worst {
    pub index: usize,
    pub export: f32,
    pub reference: f32,
    /// Its difference, less what rtol allows.
    excess: f32,
}

impl Worst {
    /// The atol with which it would pass.
    pub fn atol_needed(&self) -> f64 {
        self.excess.max(0.0).into()
    }
}

impl Differences {
    /// Takes in finite elements, of which the first has the index `start`. Returns how many are beyond the tolerance.
    pub fn add(&mut self, export: &[f32], reference: &[f32], start: usize, tolerance: Tolerance) -> u64 {
        let beyond_before = self.beyond;
        for (strip, (export, reference)) in export.chunks(STRIP).zip(reference.chunks(STRIP)).enumerate() {
            self.add_strip(export, reference, start + strip * STRIP, tolerance);
        }
        self.beyond - beyond_before
    }

    /// Each loop over all elements is one that compiles to vector instructions.
    fn add_strip(&mut self, export: &[f32], reference: &[f32], start: usize, tolerance: Tolerance) {
        let mut gaps = [0.0; STRIP];
        for (gap, (export, reference)) in gaps.iter_mut().zip(export.iter().zip(reference)) {
            *gap = (export - reference).abs();
        }
        let gaps = &gaps[..export.len()];
        let is_beyond = |(&export, &reference): (&f32, &f32)| u32::from(!tolerance.admits(export, reference));
        self.compared += gaps.len() as u64;
        self.beyond += u64::from(export.iter().zip(reference).map(is_beyond).sum::<u32>());
        self.count_by_decade(gaps);

        let (rtol, atol) = (tolerance.relative() as f32, tolerance.absolute() as f32);
        let (max_abs, max_rel) = (self.max_abs, self.max_rel);
        let mut max_excess = self.worst.map_or(f32::NEG_INFINITY, |worst| worst.excess);
        let gaps_and_sizes = || gaps.iter().zip(reference).map(|(&gap, reference)| (gap, reference.abs()));
        let sets_record = |(gap, size): (f32, f32)| {
            (gap > max_abs) | ((gap > max_rel * size) & (size > atol)) | (gap - rtol * size > max_excess)
        };
        if !gaps_and_sizes().fold(false, |any, each| any | sets_record(each)) {
            return;
        }
        for (at, (gap, size)) in gaps_and_sizes().enumerate() {
            self.max_abs = self.max_abs.max(gap);
            if size > atol {
                self.max_rel = self.max_rel.max(gap / size);
            }
            let excess = gap - rtol * size;
            if excess > max_excess {
                max_excess = excess;
                self.worst = Some(Worst { index: start + at, export: export[at], reference: reference[at], excess });
            }
        }
    }

    fn count_by_decade(&mut self, gaps: &[f32]) {
        let mut uncounted = gaps.len() as u32;
        for (count, end) in self.histogram.iter_mut().zip(DECADE_ENDS) {
            if uncounted == 0 {
                return;
            }
            let larger: u32 = gaps.iter().map(|&gap| u32::from(gap >= end)).sum();
            *count += u64::from(uncounted - larger);
            uncounted = larger;
        }
        self.histogram[DECADES - 1] += u64::from(uncounted);
    }

    pub fn merge(&mut self, other: &Self) {
        if other.is_worse_than(self) {
            self.worst = other.worst;
        }
        self.compared += other.compared;
        self.beyond += other.beyond;
        self.max_abs = self.max_abs.max(other.max_abs);
        self.max_rel = self.max_rel.max(other.max_rel);
        for (sum, count) in self.histogram.iter_mut().zip(other.histogram) {
            *sum += count;
        }
    }

    pub fn is_worse_than(&self, other: &Self) -> bool {
        self.worst.map(|worst| worst.excess) > other.worst.map(|worst| worst.excess)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn of(export: &[f32], reference: &[f32], rtol: f64, atol: f64) -> Differences {
        let mut found = Differences::default();
        found.add(export, reference, 0, Tolerance { rtol: Some(rtol), atol: Some(atol) });
        found
    }

    #[test]
    fn the_relative_part_scales_with_the_reference() {
        let found = of(&[101.0, 0.5, f32::NAN], &[100.0, 0.0, 0.0], 0.02, 0.1);
        assert_eq!((found.beyond, found.worst.unwrap().index, found.max_abs), (2, 1, 1.0));
    }

    #[test]
    fn differences_are_counted_by_decade() {
        assert_eq!(of(&[0.0, 3e-5, 0.3, 30.0], &[0.0; 4], 0.0, 0.0).histogram, [1, 0, 0, 0, 0, 1, 0, 0, 0, 1, 1]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_suggested_atol_is_the_least_that_passes(pairs in prop::collection::vec((-9.0..9.0_f32, 0.1..2.0_f32), 1..40)) {
            let (reference, export): (Vec<_>, Vec<_>) = pairs.iter().map(|(value, gap)| (*value, value + gap)).unzip();
            let needed = of(&export, &reference, 1e-3, 0.0).worst.unwrap().atol_needed();
            prop_assert_eq!(of(&export, &reference, 1e-3, needed * 1.001).beyond, 0);
            prop_assert!(of(&export, &reference, 1e-3, needed * 0.999).beyond > 0);
        }
    }
}
