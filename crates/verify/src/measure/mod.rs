//! Measures how far one output of one call is from the reference's. It decides nothing: `judge` does.

mod decisions;
mod differences;
mod infinities;
mod moments;

use lockstep_interface::{Meaning, Port, Positions, Vector};
use rayon::prelude::*;

use crate::Tolerance;
pub use decisions::{CLEAR_MARGIN, Decisions, Ranking};
pub use differences::Differences;
pub use infinities::{FiniteRange, is_finite, replace_infinities};
pub use moments::Moments;

/// About this many elements make one thread's share.
const SHARE: usize = 1 << 16;

/// An output of one call from both sides, all finite. The values are those that [`Positions::select`] gives.
pub struct Comparison<'a> {
    pub port: &'a Port,
    pub shape: &'a [usize],
    pub positions: &'a Positions,
    pub export: &'a [f32],
    pub reference: &'a [f32],
}

#[derive(Clone, Debug, Default)]
pub struct Measurement {
    pub differences: Differences,
    /// The index in the output of the element that is furthest beyond the tolerance.
    pub worst_index: Vec<usize>,
    /// One for each row of the batch.
    pub rows: Vec<RowMeasurement>,
    pub decisions: Decisions,
    pub is_batch_of_samples: bool,
    /// Whether it is of a built-in case other than the plain one.
    pub is_unusual_input: bool,
}

#[derive(Clone, Debug, Default)]
pub struct RowMeasurement {
    /// How many elements are beyond the tolerance.
    pub beyond: u64,
    /// The largest difference among those.
    pub largest_beyond: f64,
    pub moments: Moments,
    /// Nothing unless the reference also ran in f64.
    pub rounding: Option<Rounding>,
}

/// The largest distances from the f64 result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rounding {
    /// The export's, among its elements that are beyond the tolerance.
    pub export: f64,
    /// That of the reference in f32.
    pub reference: f64,
}

impl Comparison<'_> {
    /// All but the decisions. `exact` is the reference's result in f64.
    pub fn measure(&self, tolerance: Tolerance, exact: Option<&[f64]>) -> Measurement {
        let vectors = &self.positions.vectors;
        let vectors_in_a_share = SHARE / vectors.first().map_or(1, |vector| vector.range.len()) + 1;
        // Summed in a fixed order, so that a report does not depend on the number of threads.
        let shares: Vec<_> =
            vectors.par_chunks(vectors_in_a_share).map(|share| self.measure_share(share, tolerance, exact)).collect();
        let mut all = shares.into_iter().fold(Measurement::default(), Measurement::merge);
        if let Some(worst) = all.differences.worst {
            all.worst_index = unravel(self.positions.array_index(worst.index), self.shape);
        }
        all
    }

    fn measure_share(&self, vectors: &[Vector], tolerance: Tolerance, exact: Option<&[f64]>) -> Measurement {
        let mut found = Measurement::default();
        for Vector { row, range } in vectors {
            let (export, reference) = (&self.export[range.clone()], &self.reference[range.clone()]);
            let beyond = found.differences.add(export, reference, range.start, tolerance);
            let moments = Moments::of(export, reference, self.port.meaning == Meaning::SoftmaxLogits);
            let rounding = exact.map(|exact| Rounding::of(export, reference, &exact[range.clone()], tolerance));
            let largest_beyond = if beyond > 0 { largest_beyond(export, reference, tolerance) } else { 0.0 };
            found.row_mut(*row).merge(RowMeasurement { beyond, largest_beyond, moments, rounding });
        }
        found
    }
}

impl Measurement {
    /// Over all rows.
    pub fn moments(&self) -> Moments {
        self.rows.iter().map(|row| row.moments).fold(Moments::default(), Moments::merge)
    }

    /// Over all rows.
    pub fn rounding(&self) -> Option<Rounding> {
        self.rows.iter().filter_map(|row| row.rounding).reduce(Rounding::merge)
    }

    fn row_mut(&mut self, row: usize) -> &mut RowMeasurement {
        if row >= self.rows.len() {
            self.rows.resize(row + 1, RowMeasurement::default());
        }
        &mut self.rows[row]
    }

    fn merge(mut self, other: Self) -> Self {
        self.differences.merge(&other.differences);
        for (row, found) in other.rows.into_iter().enumerate() {
            self.row_mut(row).merge(found);
        }
        self
    }
}

impl RowMeasurement {
    fn merge(&mut self, other: Self) {
        self.beyond += other.beyond;
        self.largest_beyond = self.largest_beyond.max(other.largest_beyond);
        self.moments = self.moments.merge(other.moments);
        self.rounding = self.rounding.into_iter().chain(other.rounding).reduce(Rounding::merge);
    }
}

impl Rounding {
    fn of(export: &[f32], reference: &[f32], exact: &[f64], tolerance: Tolerance) -> Self {
        let mut found = Self::default();
        // An f64 result that is not finite excuses nothing. Where both sides share its infinity, nothing needs
        // excusing.
        for ((&export, &reference), &exact) in export.iter().zip(reference).zip(exact) {
            if exact.is_finite() {
                found.reference = found.reference.max((f64::from(reference) - exact).abs());
            }
            if !tolerance.admits(export, reference) {
                let distance = if exact.is_finite() { (f64::from(export) - exact).abs() } else { f64::MAX };
                found.export = found.export.max(distance);
            }
        }
        found
    }

    pub fn merge(self, other: Self) -> Self {
        Self { export: self.export.max(other.export), reference: self.reference.max(other.reference) }
    }
}

fn largest_beyond(export: &[f32], reference: &[f32], tolerance: Tolerance) -> f64 {
    let beyond = export.iter().zip(reference).filter(|(export, reference)| !tolerance.admits(**export, **reference));
    beyond.map(|(&export, &reference)| (f64::from(export) - f64::from(reference)).abs()).fold(0.0, f64::max)
}

pub fn unravel(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (at, &length) in index.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % length.max(1), flat / length.max(1));
    }
    index
}
