//! The model's weights: mapped from the checkpoint where they can be, and widened only while an op reads them.

use std::collections::HashMap;
use std::fs::File;

use lockstep_graph::{Node, Op};
use lockstep_interface::Array;
use lockstep_wire::{Float, Mapped};
use memmap2::{Mmap, MmapOptions};
use tch::{Device, Kind, Tensor};

use crate::Result;

#[derive(Default)]
pub struct Weights {
    /// Each one's bytes, and the type that they hold.
    tensors: HashMap<String, (Tensor, Kind)>,
    /// What the tensors point into. Declared last, so that it outlives them.
    maps: Vec<Mmap>,
    sent: Vec<Array>,
}

/// A weight, or some of its rows.
pub struct WeightBytes {
    /// `[rows, bytes of a row]`
    bytes: Tensor,
    kind: Kind,
    pub shape: Vec<i64>,
}

impl Weights {
    #[expect(unsafe_code, reason = "tch has no safe way to use an array's bytes in place")]
    pub fn keep(&mut self, name: &str, array: &Array) -> Result<()> {
        let Array::F32(values) = array else { return Err(format!("the weight {name} is not of f32").into()) };
        let values = values.as_slice().ok_or("an array is not contiguous")?;
        self.sent.push(array.clone());
        // SAFETY: The clone shares these elements and is kept for as long as the tensor is. No op writes to an operand.
        let bytes = unsafe {
            Tensor::f_from_blob(values.as_ptr().cast(), &[size_of_val(values) as i64], &[1], Kind::Uint8, Device::Cpu)
        }?;
        self.tensors.insert(name.into(), (bytes, Kind::Float));
        Ok(())
    }

    #[expect(unsafe_code, reason = "memmap2 and tch have no safe way to use a file's bytes in place")]
    pub fn map(&mut self, weight: &Mapped) -> Result<()> {
        let kind = match weight.float {
            Float::F16 => Kind::Half,
            Float::Bf16 => Kind::BFloat16,
            Float::F32 => Kind::Float,
            Float::F64 => Kind::Double,
        };
        let (file, length) =
            (File::open(&weight.path)?, weight.shape.iter().product::<usize>() * kind.elt_size_in_bytes());
        if file.metadata()?.len() < weight.offset + length as u64 {
            return Err("the checkpoint changed while it was read".into());
        }
        // SAFETY: The map is only read. Should the file shrink, this process dies, and `lockstep` says so.
        let map = unsafe { MmapOptions::new().offset(weight.offset).len(length).map(&file) }?;
        // SAFETY: The map is kept for as long as the tensor is, and no op writes to an operand.
        let bytes = unsafe { Tensor::f_from_blob(map.as_ptr(), &[length as i64], &[1], Kind::Uint8, Device::Cpu) }?;
        self.maps.push(map);
        self.tensors.insert(weight.name.clone(), (bytes, kind));
        Ok(())
    }

    /// Nothing unless the node is a weight.
    pub fn of(&self, node: &Node) -> Result<Option<WeightBytes>> {
        let Op::Weight { name, shape } = &node.op else { return Ok(None) };
        let (bytes, kind) = self.tensors.get(name).ok_or_else(|| format!("the weight {name} was not loaded"))?;
        let shape: Vec<_> = shape.iter().map(|&length| length as i64).collect();
        Ok(Some(WeightBytes { bytes: bytes.f_reshape([shape.first().copied().unwrap_or(1), -1])?, kind: *kind, shape }))
    }
}

impl WeightBytes {
    /// In runs of `rows` rows.
    pub fn bands(&self, rows: i64) -> Result<Vec<Self>> {
        Ok(self.bytes.f_split(rows, 0)?.into_iter().map(|bytes| self.part(bytes)).collect())
    }

    pub fn rows_at(&self, indices: &Tensor) -> Result<Self> {
        Ok(self.part(self.bytes.f_index_select(0, &indices.f_reshape([-1])?)?))
    }

    fn part(&self, bytes: Tensor) -> Self {
        let shape = bytes.size().into_iter().take(1).chain(self.shape.iter().skip(1).copied()).collect();
        Self { bytes, kind: self.kind, shape }
    }

    /// By way of f32, as in the export, so that f64 computes the same function.
    pub fn floats(&self, kind: Kind) -> Result<Tensor> {
        Ok(self.aligned()?.f_view_dtype(self.kind)?.f_to_kind(Kind::Float)?.f_to_kind(kind)?.f_reshape(&self.shape)?)
    }

    /// The same for oneDNN alone, whose kernels read floats at any address.
    pub fn floats_for_onednn(&self) -> Result<Tensor> {
        if self.kind != Kind::Float {
            return self.floats(Kind::Float);
        }
        Ok(self.bytes.f_view_dtype(Kind::Float)?.f_reshape(&self.shape)?)
    }

    /// Early safetensors files have no padding after their header. A copy for each use stays in the processor's cache,
    /// and costs less than the memory for a copy of the whole model would.
    fn aligned(&self) -> Result<Tensor> {
        if self.bytes.data_ptr().addr().is_multiple_of(self.kind.elt_size_in_bytes()) {
            return Ok(self.bytes.shallow_clone());
        }
        // Whole rows copy much faster than bytes.
        let rows = Tensor::f_arange(self.bytes.size2()?.0, (Kind::Int64, Device::Cpu))?;
        Ok(self.bytes.f_index_select(0, &rows)?)
    }
}
