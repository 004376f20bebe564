//! A few figures of a weight, which stay the same when it is renamed, transposed or joined with others.

use serde::{Deserialize, Serialize};

/// Recordings store it.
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
    pub const BLOCK: usize = 1 << 18;

    /// Before any element is added.
    pub fn new(name: &str, shape: Vec<usize>) -> Self {
        Self { name: name.into(), shape, ..Self::default() }
    }

    pub fn add(&mut self, values: &[f32]) {
        self.count += values.len();
        for value in values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value)) {
            self.sum += value;
            self.squares += value * value;
        }
    }

    /// With the elements of another too.
    pub fn with(self, other: &Self) -> Self {
        let count = self.count.saturating_add(other.count);
        Self { count, sum: self.sum + other.sum, squares: self.squares + other.squares, ..self }
    }
}
