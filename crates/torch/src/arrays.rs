//! Between the arrays on the pipes and libtorch's tensors.

use std::io::{self, Write};

use lockstep_interface::Array;
use lockstep_wire as wire;
use ndarray::{ArcArray, IxDyn};
use tch::kind::Element;
use tch::{Kind, Tensor};

use crate::Result;

/// Elements that are sent at a time. A copy of a whole vocabulary's logits would cost more than sending them does.
const PIECE: i64 = 1 << 16;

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

/// A result on its way into the pipe.
pub struct Outgoing {
    /// Contiguous, and of `kind`.
    tensor: Tensor,
    kind: wire::Kind,
}

impl Outgoing {
    pub fn new(tensor: &Tensor) -> Result<Self> {
        let (own, kind) = match tensor.f_kind()? {
            Kind::Double => (Kind::Double, wire::Kind::F64),
            Kind::Float | Kind::Half | Kind::BFloat16 => (Kind::Float, wire::Kind::F32),
            _ => (Kind::Int64, wire::Kind::I64),
        };
        Ok(Self { tensor: tensor.f_to_kind(own)?.f_contiguous()?, kind })
    }
}

impl wire::Elements for Outgoing {
    fn describe(&self) -> wire::Described {
        (self.kind, self.tensor.size().into_iter().map(|length| length as usize).collect())
    }

    fn write(&self, pipe: &mut impl Write) -> io::Result<()> {
        let pieces = self.tensor.f_reshape([-1]).and_then(|flat| flat.f_split(PIECE, 0)).map_err(io::Error::other)?;
        let mut bytes = Vec::new();
        for piece in pieces {
            bytes.resize(piece.numel() * piece.kind().elt_size_in_bytes(), 0);
            piece.f_copy_data_u8(&mut bytes, piece.numel()).map_err(io::Error::other)?;
            pipe.write_all(&bytes)?;
        }
        Ok(())
    }
}
