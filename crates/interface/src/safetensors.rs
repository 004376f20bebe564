//! Arrays in safetensors files: users' inputs, recordings, and the messages to and from Python.

use std::borrow::Cow;

use ::safetensors::tensor::TensorView;
use ::safetensors::{Dtype, SafeTensors, View};
use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use half::{bf16, f16};
use lockstep_error::{Error, Result};
use ndarray::{ArcArray, IxDyn};

use crate::{Array, Arrays};

pub fn arrays(file: &SafeTensors<'_>) -> Result<Arrays> {
    let named =
        |(name, view): (&str, TensorView<'_>)| Ok((name.into(), array(&view).map_err(|error| error.within(name))?));
    file.iter().map(named).collect()
}

/// Narrower floats become f32, and integers and booleans i64.
pub fn array(view: &TensorView<'_>) -> Result<Array> {
    fn read<S: Pod, T>(view: &TensorView<'_>, widen: impl Fn(S) -> T) -> Result<ArcArray<T, IxDyn>> {
        let values = pod_collect_to_vec(view.data()).into_iter().map(widen).collect();
        ArcArray::from_shape_vec(view.shape(), values).map_err(Error::input)
    }
    Ok(match view.dtype() {
        Dtype::F64 => Array::F64(read(view, |value: f64| value)?),
        Dtype::F32 => Array::F32(read(view, |value: f32| value)?),
        Dtype::F16 => Array::F32(read(view, f16::to_f32)?),
        Dtype::BF16 => Array::F32(read(view, bf16::to_f32)?),
        Dtype::I64 => Array::I64(read(view, |value: i64| value)?),
        Dtype::I32 => Array::I64(read::<i32, _>(view, i64::from)?),
        Dtype::I16 => Array::I64(read::<i16, _>(view, i64::from)?),
        Dtype::I8 => Array::I64(read::<i8, _>(view, i64::from)?),
        Dtype::U32 => Array::I64(read::<u32, _>(view, i64::from)?),
        Dtype::U16 => Array::I64(read::<u16, _>(view, i64::from)?),
        Dtype::U8 | Dtype::BOOL => Array::I64(read::<u8, _>(view, i64::from)?),
        other => return Err(Error::input(format!("tensors of the type {other} cannot be read"))),
    })
}

impl View for &Array {
    fn dtype(&self) -> Dtype {
        match self {
            Array::F32(_) => Dtype::F32,
            Array::F64(_) => Dtype::F64,
            Array::I64(_) => Dtype::I64,
        }
    }

    fn shape(&self) -> &[usize] {
        Array::shape(self)
    }

    fn data(&self) -> Cow<'_, [u8]> {
        fn bytes<T: Pod>(array: &ArcArray<T, IxDyn>) -> Cow<'_, [u8]> {
            match array.as_slice() {
                Some(values) => cast_slice(values).into(),
                None => array.iter().flat_map(bytemuck::bytes_of).copied().collect(),
            }
        }
        match self {
            Array::F32(array) => bytes(array),
            Array::F64(array) => bytes(array),
            Array::I64(array) => bytes(array),
        }
    }

    fn data_len(&self) -> usize {
        Array::shape(self).iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}
