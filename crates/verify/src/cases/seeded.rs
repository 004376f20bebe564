//! Inputs other than tokens: seeded values, or the user's own.

use lockstep_error::{Error, Result};
use lockstep_interface::Array;
use ndarray::{ArcArray, Dimension, IxDyn};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

/// Of one seeded input. A minute of video at 224 pixels has about this many.
pub const MAX_ELEMENTS: usize = 1 << 28;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// Kept as its recipe, since an image would swamp a report.
    Seeded {
        shape: Vec<usize>,
        seed: u64,
        values: Values,
    },
    Given(Array),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Values {
    /// From -2 to 2, like a normalised image or sound.
    #[default]
    Signed,
    /// From 0 to 1.
    Unit,
    /// Integers from 0 up to this, without it.
    Below(u32),
    /// This integer everywhere.
    All(u8),
    /// A mask with this value at padding, and the other of 0 and 1 elsewhere. The last quarter of every second row is
    /// padding, counting from the last row.
    Ragged { padding: u8 },
    /// A length for each row, falling from this one.
    Lengths(u32),
    /// Floats, of which a quarter are 1 and the rest 0.
    Scattered,
    /// Floats with a single 1 in each vector.
    OneHot,
}

impl Input {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Seeded { shape, .. } => shape,
            Self::Given(array) => array.shape(),
        }
    }

    /// Recordings depend on these very values, so they come from the generator's raw output.
    pub fn to_array(&self) -> Result<Array> {
        let (shape, seed, values) = match self {
            Self::Seeded { shape, seed, values } => (shape, *seed, *values),
            Self::Given(array) => return Ok(array.clone()),
        };
        let count = shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length.max(1)));
        if count.is_none_or(|count| count > MAX_ELEMENTS) {
            return Err(Error::input(format!(
                "an input of the shape {shape:?} is over the limit of {MAX_ELEMENTS} elements"
            )));
        }
        let (mut random, dimension) = (ChaCha8Rng::seed_from_u64(seed), IxDyn(shape));
        let unit = |bits: u32| (bits >> 8) as f32 / (1 << 24) as f32;
        let is_padding = |index: IxDyn| match (index.slice(), &shape[..]) {
            ([row, .., column], [rows, .., columns]) => (rows - row) % 2 == 1 && *column >= columns - columns / 4,
            _ => false,
        };
        let length = |index: IxDyn, longest: u32| {
            let (row, rows) = (index.slice().first().copied().unwrap_or(0), shape.first().copied().unwrap_or(1));
            i64::from(longest) - i64::from(longest.saturating_sub(1)) * row as i64 / rows as i64
        };
        Ok(match values {
            Values::Signed => {
                Array::F32(ArcArray::from_shape_simple_fn(dimension, || 4.0 * unit(random.next_u32()) - 2.0))
            }
            Values::Unit => Array::F32(ArcArray::from_shape_simple_fn(dimension, || unit(random.next_u32()))),
            Values::Below(end) => {
                Array::I64(ArcArray::from_shape_simple_fn(dimension, || (random.next_u32() % end.max(1)).into()))
            }
            Values::Scattered => {
                Array::F32(ArcArray::from_shape_simple_fn(dimension, || f32::from(random.next_u32().is_multiple_of(4))))
            }
            Values::OneHot => {
                let mut array = ArcArray::zeros(dimension);
                for mut vector in array.rows_mut().into_iter().filter(|vector| !vector.is_empty()) {
                    let place = random.next_u32() as usize % vector.len();
                    vector[place] = 1.0;
                }
                Array::F32(array)
            }
            Values::All(value) => Array::I64(ArcArray::from_elem(dimension, value.into())),
            Values::Ragged { padding } => {
                Array::I64(ArcArray::from_shape_fn(dimension, |index| (is_padding(index) == (padding != 0)).into()))
            }
            Values::Lengths(longest) => Array::I64(ArcArray::from_shape_fn(dimension, |index| length(index, longest))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(shape: &[usize], values: Values) -> Result<Vec<f32>> {
        Ok(Input::Seeded { shape: shape.into(), seed: 0, values }.to_array()?.to_f32().into_iter().collect())
    }

    /// ChaCha8's first word for this seed is 0xa79a3b6c.
    #[test]
    fn a_recipe_gives_the_same_values_in_every_release() {
        assert_eq!(values(&[1], Values::Unit).unwrap(), [0xa7_9a3b as f32 / 16_777_216.0]);
        assert_eq!(values(&[], Values::Below(1000)).unwrap(), [(0xa79a_3b6c_u32 % 1000) as f32]);
        assert_eq!(values(&[2, 4], Values::Ragged { padding: 0 }).unwrap(), [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0]);
        assert_eq!(values(&[1, 4], Values::Ragged { padding: 1 }).unwrap(), [0.0, 0.0, 0.0, 1.0]);
        assert_eq!(values(&[3], Values::Lengths(10)).unwrap(), [10.0, 7.0, 4.0]);
    }

    #[test]
    fn a_huge_shape_is_refused() {
        assert!(values(&[1 << 40, 1 << 40, 0], Values::Signed).is_err());
    }
}
