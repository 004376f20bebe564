//! The values that go into and come out of a back end.

use std::collections::BTreeMap;

use ndarray::{ArcArray, Axis, IxDyn, ShapeError};
use serde::{Deserialize, Serialize};

/// A dense tensor. Cloning shares the elements.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "FlatArray", into = "FlatArray")]
pub enum Array {
    F32(ArcArray<f32, IxDyn>),
    F64(ArcArray<f64, IxDyn>),
    I64(ArcArray<i64, IxDyn>),
}

/// Inputs or outputs, by their conventional names.
pub type Arrays = BTreeMap<String, Array>;

impl Array {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::F32(array) => array.shape(),
            Self::F64(array) => array.shape(),
            Self::I64(array) => array.shape(),
        }
    }

    pub fn to_f64(&self) -> ArcArray<f64, IxDyn> {
        match self {
            Self::F32(array) => array.mapv(f64::from).into_shared(),
            Self::F64(array) => array.clone(),
            Self::I64(array) => array.mapv(|value| value as f64).into_shared(),
        }
    }

    pub fn has_nan(&self) -> bool {
        match self {
            Self::F32(array) => array.iter().any(|value| value.is_nan()),
            Self::F64(array) => array.iter().any(|value| value.is_nan()),
            Self::I64(_) => false,
        }
    }

    /// These places along the first axis, which it must have.
    pub fn select_rows(&self, rows: &[usize]) -> Self {
        match self {
            Self::F32(array) => Self::F32(array.select(Axis(0), rows).into_shared()),
            Self::F64(array) => Self::F64(array.select(Axis(0), rows).into_shared()),
            Self::I64(array) => Self::I64(array.select(Axis(0), rows).into_shared()),
        }
    }

    pub fn to_f32(&self) -> ArcArray<f32, IxDyn> {
        match self {
            Self::F32(array) => array.clone(),
            Self::F64(array) => array.mapv(|value| value as f32).into_shared(),
            Self::I64(array) => array.mapv(|value| value as f32).into_shared(),
        }
    }
}

/// How an array is written in JSON: its elements in row-major order, under the name of their type.
#[derive(Serialize, Deserialize)]
struct FlatArray {
    shape: Vec<usize>,
    #[serde(flatten)]
    elements: Elements,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Elements {
    F32(Vec<f32>),
    F64(Vec<f64>),
    I64(Vec<i64>),
}

impl From<Array> for FlatArray {
    fn from(array: Array) -> Self {
        let elements = match &array {
            Array::F32(values) => Elements::F32(values.iter().copied().collect()),
            Array::F64(values) => Elements::F64(values.iter().copied().collect()),
            Array::I64(values) => Elements::I64(values.iter().copied().collect()),
        };
        Self { shape: array.shape().into(), elements }
    }
}

impl TryFrom<FlatArray> for Array {
    type Error = ShapeError;

    fn try_from(FlatArray { shape, elements }: FlatArray) -> Result<Self, ShapeError> {
        Ok(match elements {
            Elements::F32(values) => Self::F32(ArcArray::from_shape_vec(shape, values)?),
            Elements::F64(values) => Self::F64(ArcArray::from_shape_vec(shape, values)?),
            Elements::I64(values) => Self::I64(ArcArray::from_shape_vec(shape, values)?),
        })
    }
}
