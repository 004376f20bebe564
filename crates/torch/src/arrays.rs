//! Between the arrays on the pipes and libtorch's tensors.

use lockstep_graph::Array;
use ndarray::{ArcArray, IxDyn};
use tch::kind::Element;
use tch::{Kind, Tensor};

use crate::Result;

pub fn to_tensor(array: &Array) -> Result<Tensor> {
    fn convert<T: Element>(array: &ArcArray<T, IxDyn>) -> Result<Tensor> {
        let shape: Vec<_> = array.shape().iter().map(|&length| length as i64).collect();
        Ok(Tensor::f_from_slice(array.as_slice().ok_or("an array is not contiguous")?)?.f_reshape(shape)?)
    }
    match array {
        Array::F32(array) => convert(array),
        Array::F64(array) => convert(array),
        Array::I64(array) => convert(array),
    }
}

pub fn to_array(tensor: &Tensor) -> Result<Array> {
    fn convert<T: Element + Copy>(tensor: &Tensor) -> Result<ArcArray<T, IxDyn>> {
        let (shape, count): (Vec<_>, _) =
            (tensor.size().iter().map(|&length| length as usize).collect(), tensor.numel());
        let mut elements = vec![T::ZERO; count];
        tensor.f_to_kind(T::KIND)?.f_contiguous()?.f_copy_data(&mut elements, count)?;
        Ok(ArcArray::from_shape_vec(shape, elements)?)
    }
    Ok(match tensor.f_kind()? {
        Kind::Double => Array::F64(convert(tensor)?),
        Kind::Float | Kind::Half | Kind::BFloat16 => Array::F32(convert(tensor)?),
        _ => Array::I64(convert(tensor)?),
    })
}
