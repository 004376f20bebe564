//! Reads part of a tensor of an ONNX `file` as floats, wherever and however it is stored.

use std::borrow::Cow;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use half::f16;
use half::slice::HalfFloatSliceExt;
use lockstep_error::{Error, Result};

use crate::Element;
use crate::proto::Tensor;

pub fn elements(file: &Path, tensor: &Tensor, range: Range<usize>) -> Result<Vec<f32>> {
    let element = Element::of(tensor.data_type);
    if element == Element::Uint4 {
        let pairs = bytes(file, tensor, range.start / 2..range.end.div_ceil(2))?;
        let mut values = Vec::with_capacity(2 * pairs.len());
        values.extend(pairs.iter().flat_map(|pair| [pair & 15, pair >> 4].map(f32::from)));
        values.drain(..range.start % 2);
        values.truncate(range.len());
        return Ok(values);
    }
    if !tensor.float_data.is_empty() {
        return tensor.float_data.get(range).map(Vec::from).ok_or_else(|| too_short(tensor));
    }
    if !tensor.int32_data.is_empty() {
        let numbers = tensor.int32_data.get(range).ok_or_else(|| too_short(tensor))?.iter();
        return Ok(match element {
            Element::Float16 => numbers.map(|&bits| f16::from_bits(bits as u16).to_f32()).collect(),
            _ => numbers.map(|&number| number as f32).collect(),
        });
    }
    let size = match element {
        Element::Float32 => size_of::<f32>(),
        Element::Float16 => size_of::<f16>(),
        Element::Int8 | Element::Uint8 => 1,
        _ => return Err(Error::input(format!("{} is of a type that cannot be read", tensor.name))),
    };
    let bytes = bytes(file, tensor, range.start * size..range.end * size)?;
    Ok(match element {
        Element::Float32 => bytemuck::pod_collect_to_vec(&bytes),
        Element::Float16 => bytemuck::pod_collect_to_vec::<u8, f16>(&bytes).to_f32_vec(),
        Element::Int8 => bytes.iter().map(|&byte| byte.cast_signed().into()).collect(),
        _ => bytes.iter().map(|&byte| byte.into()).collect(),
    })
}

/// Turns rows of `columns` integers into what they stand for. Each `block` of a row has a scale and a zero point.
pub fn dequantize(values: &mut [f32], columns: usize, block: usize, scales: &[f32], zero_points: Option<&[f32]>) {
    let blocks = values.chunks_exact_mut(columns).flat_map(|row| row.chunks_mut(block));
    let zero_points = zero_points.into_iter().flatten().copied().chain(std::iter::repeat(0.0));
    for ((block, scale), zero_point) in blocks.zip(scales).zip(zero_points) {
        for value in block {
            *value = (*value - zero_point) * scale;
        }
    }
}

fn bytes<'t>(file: &Path, tensor: &'t Tensor, range: Range<usize>) -> Result<Cow<'t, [u8]>> {
    let field = |key| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let Some(location) = field("location") else {
        let bytes = tensor.raw_data.as_ref().and_then(|bytes| bytes.get(range));
        return bytes.map(Cow::Borrowed).ok_or_else(|| too_short(tensor));
    };
    let offset: u64 = field("offset").map_or(Ok(0), str::parse).map_err(|_| too_short(tensor))?;
    let (path, mut bytes) = (file.with_file_name(location), vec![0; range.len()]);
    let mut read = || {
        let mut file = File::open(&path)?;
        file.seek(SeekFrom::Start(offset.saturating_add(range.start as u64)))?;
        file.read_exact(&mut bytes)
    };
    read().map_err(|cause| Error::reading(&path, cause))?;
    Ok(Cow::Owned(bytes))
}

fn too_short(tensor: &Tensor) -> Error {
    Error::input(format!("{} has fewer elements than its shape needs", tensor.name))
}
