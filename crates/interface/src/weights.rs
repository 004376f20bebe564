//! A few figures of a weight, which stay the same when it is renamed, transposed or joined with others.

use serde::{Deserialize, Serialize};

const LANES: usize = 64;

/// Recordings store it, and so do our exports in a smaller type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WeightSummary {
    pub name: String,
    pub shape: Vec<usize>,
    /// How many elements have been added.
    pub count: usize,
    /// Of the elements that are finite.
    pub sum: f64,
    /// The sum of their squares.
    pub squares: f64,
}

impl WeightSummary {
    /// How many elements are best read at a time.
    pub const BLOCK: usize = 1 << 16;
    /// The key in an export's metadata for the list of the checkpoint's weights, where it holds them only rounded.
    pub const METADATA_KEY: &str = "lockstep.weights";

    /// Before any element is added.
    pub fn new(name: &str, shape: Vec<usize>) -> Self {
        Self { name: name.into(), shape, ..Self::default() }
    }

    pub fn add(&mut self, values: &[f32]) {
        self.count += values.len();
        // Sums that do not wait for each other compile to vector instructions.
        let (mut sums, mut squares) = ([0.0; LANES], [0.0; LANES]);
        for strip in values.chunks(LANES) {
            for ((sum, square), &value) in sums.iter_mut().zip(&mut squares).zip(strip) {
                let value = if value.is_finite() { f64::from(value) } else { 0.0 };
                *sum += value;
                *square += value * value;
            }
        }
        self.sum += sums.iter().sum::<f64>();
        self.squares += squares.iter().sum::<f64>();
    }

    /// With the elements of another too.
    pub fn with(self, other: &Self) -> Self {
        let count = self.count.saturating_add(other.count);
        Self { count, sum: self.sum + other.sum, squares: self.squares + other.squares, ..self }
    }
}
