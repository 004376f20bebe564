//! The values that go into and come out of a back end.

use std::collections::BTreeMap;

use ndarray::{ArcArray, IxDyn};

/// A dense tensor. Cloning shares the elements.
#[derive(Clone, Debug, PartialEq)]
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

    pub fn to_f32(&self) -> ArcArray<f32, IxDyn> {
        match self {
            Self::F32(array) => array.clone(),
            Self::F64(array) => array.mapv(|value| value as f32).into_shared(),
            Self::I64(array) => array.mapv(|value| value as f32).into_shared(),
        }
    }
}
