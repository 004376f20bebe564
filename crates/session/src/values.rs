//! Between arrays and ONNX Runtime's values.

use half::{bf16, f16};
use lockstep_interface::Array;
use lockstep_onnx::Element;
use ndarray::ArcArray;
use ort::session::SessionInputValue;
use ort::value::{DynValue, PrimitiveTensorElementType, Tensor, TensorRef};
use rayon::prelude::*;

/// Elements that one thread copies. Filling fresh memory is slow enough to share out a vocabulary's logits.
const SHARE: usize = 1 << 20;

/// In the type that the graph declares.
pub fn tensor(array: &Array, element: Element) -> ort::Result<SessionInputValue<'static>> {
    macro_rules! of {
        ($values:expr, $convert:expr) => {
            Tensor::from_array((array.shape().to_vec(), $values.iter().copied().map($convert).collect::<Vec<_>>()))?
                .into()
        };
    }
    Ok(match (array, element) {
        (Array::I64(ints), Element::Int64) => of!(ints, |int| int),
        (Array::I64(ints), Element::Int32) => of!(ints, |int| int as i32),
        (Array::I64(ints), Element::Bool) => of!(ints, |int| int != 0),
        (Array::I64(ints), Element::Uint8) => of!(ints, |int| int as u8),
        (Array::I64(ints), Element::Int8) => of!(ints, |int| int as i8),
        (Array::I64(ints), Element::Int16) => of!(ints, |int| int as i16),
        (_, Element::Bfloat16) => of!(array.to_f32(), bf16::from_f32),
        (_, Element::Float16) => of!(array.to_f32(), f16::from_f32),
        (_, Element::Float64) => of!(array.to_f32(), f64::from),
        _ => of!(array.to_f32(), |float| float),
    })
}

/// The same without a copy, if it is of that type already. A cache is, and is fed again at every step.
pub fn view(array: &Array, element: Element) -> Option<SessionInputValue<'_>> {
    let (Array::F32(floats), Element::Float32) = (array, element) else { return None };
    TensorRef::from_array_view((array.shape().to_vec(), floats.as_slice()?)).ok().map(Into::into)
}

/// Nothing if the value is not a tensor of floats.
pub fn floats(value: &DynValue) -> Option<Array> {
    read(value, |float: f32| float)
        .or_else(|| read(value, f16::to_f32))
        .or_else(|| read(value, bf16::to_f32))
        .or_else(|| read(value, |wide: f64| wide as f32))
}

/// The same for integers and booleans too: an output is compared whatever its type.
pub fn numbers(value: &DynValue) -> Option<Array> {
    macro_rules! integers {
        ($($integer:ty),*) => { None$(.or_else(|| read(value, |integer: $integer| integer as f32)))* };
    }
    floats(value)
        .or_else(|| integers!(i64, i32, i16, i8, u64, u32, u16, u8))
        .or_else(|| read(value, |flag: bool| f32::from(flag)))
}

fn read<T: PrimitiveTensorElementType + Copy + Sync>(
    value: &DynValue,
    convert: impl Fn(T) -> f32 + Sync,
) -> Option<Array> {
    let (shape, values) = value.try_extract_tensor::<T>().ok()?;
    let shape: Vec<_> = shape.iter().map(|&length| length as usize).collect();
    let values = values.par_iter().with_min_len(SHARE).map(|&value| convert(value)).collect();
    ArcArray::from_shape_vec(shape, values).ok().map(Array::F32)
}
