//! What each initializer that comes from the checkpoint holds.

use std::collections::BTreeMap;

use lockstep_onnx::{Element, proto};
use serde::{Deserialize, Serialize};

/// How an initializer's values are made from the checkpoint's tensors. Exports in a smaller type store it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Payload {
    /// Several are matrices of `[outputs, inputs]`, one below the other.
    pub sources: Vec<String>,
    /// Where it is only a part of its one source. That is only done in fp32.
    #[serde(skip)]
    pub slice: Option<Slice>,
    /// As the graph views the stored tensor, or that slice.
    pub shape: Vec<usize>,
    pub transposed: bool,
    pub encoding: Encoding,
}

/// Some rows or columns of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub axis: usize,
    pub start: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    F32,
    F16,
    Integers(Integers),
}

/// A weight is `(integer - zero point) * scale * input scale`. A table's rows count as its outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Integers {
    pub bits: Bits,
    /// Whether each [block](Bits::block) of an output's weights has a scale of its own, in fp16. Otherwise all share
    /// one, in fp32.
    pub has_blocks: bool,
    /// Whether each input has a scale too.
    pub has_input_scales: bool,
    /// Whether the checkpoint has the matrix as `[inputs, outputs]`.
    pub source_has_inputs_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bits {
    /// From 0 to 15, with a zero point for each scale.
    Four,
    /// From -64 to 64. Without VNNI, x86 adds pairs of u8 × i8 products in 16 bits, which such weights cannot saturate.
    Seven,
    /// From -127 to 127. In an integer product, the activations then have to give up a bit.
    Eight,
}

impl Bits {
    /// How many weights share a scale. ONNX Runtime quantizes activations in the same blocks, which 8 bits would
    /// notice. With 4, longer ones are a fifth faster.
    pub const fn block(self) -> usize {
        match self {
            Self::Four => 64,
            Self::Seven | Self::Eight => 32,
        }
    }

    /// The largest integer.
    pub fn limit(self) -> f32 {
        match self {
            Self::Four => 15.0,
            Self::Seven => 64.0,
            Self::Eight => 127.0,
        }
    }
}

/// The sizes of a matrix of [`Integers`].
#[derive(Clone, Copy)]
pub struct MatrixShape {
    pub outputs: usize,
    pub inputs: usize,
    /// How many of an output's weights share a scale.
    pub group: usize,
    /// Whether the file has the integers, and the scales and zero points of blocks, with their outputs last.
    pub file_has_inputs_first: bool,
}

impl MatrixShape {
    /// Scales for each output.
    pub fn groups(&self) -> usize {
        self.inputs.div_ceil(self.group)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct WeightInitializer {
    pub name: String,
    #[serde(flatten)]
    pub payload: Payload,
}

/// The initializers that one weight takes, or something for each of them.
pub struct Parts<T> {
    pub values: T,
    pub scales: Option<T>,
    pub zero_points: Option<T>,
    pub input_scales: Option<T>,
}

impl<T> Parts<T> {
    pub fn only(values: T) -> Self {
        Self { values, scales: None, zero_points: None, input_scales: None }
    }

    /// It goes through them in the order of [`Self::into_vec`].
    pub fn try_map<U, E>(self, mut map: impl FnMut(T) -> Result<U, E>) -> Result<Parts<U>, E> {
        Ok(Parts {
            values: map(self.values)?,
            scales: self.scales.map(&mut map).transpose()?,
            zero_points: self.zero_points.map(&mut map).transpose()?,
            input_scales: self.input_scales.map(&mut map).transpose()?,
        })
    }

    pub fn into_vec(self) -> Vec<T> {
        [Some(self.values), self.scales, self.zero_points, self.input_scales].into_iter().flatten().collect()
    }
}

impl Payload {
    /// The name that tells a reader of the file where the values come from.
    pub fn preferred_name(&self) -> String {
        let mut name = self.sources.join("+");
        if let Some(slice) = self.slice {
            name += &format!(".from_{}", slice.start);
        }
        if self.transposed {
            name += ".T";
        }
        name
    }

    /// Nothing unless it is a matrix of integers.
    pub fn integers(&self) -> Option<(Integers, MatrixShape)> {
        let (Encoding::Integers(integers), &[rows, columns]) = (self.encoding, &self.shape[..]) else { return None };
        let (outputs, inputs) = if integers.source_has_inputs_first { (columns, rows) } else { (rows, columns) };
        let group = if integers.has_blocks { integers.bits.block() } else { inputs };
        let file_has_inputs_first = integers.source_has_inputs_first != self.transposed;
        Some((integers, MatrixShape { outputs, inputs, group, file_has_inputs_first }))
    }
}

/// A tensor of the checkpoint that has two encodings. No reference could compute with what such an export has.
pub fn stored_in_two_ways<'p>(payloads: impl Iterator<Item = &'p Payload>) -> Option<&'p str> {
    let mut encodings = BTreeMap::new();
    for payload in payloads {
        for source in &payload.sources {
            if *encodings.entry(source).or_insert(payload.encoding) != payload.encoding {
                return Some(source);
            }
        }
    }
    None
}

impl WeightInitializer {
    /// Without their data.
    pub fn tensors(&self) -> Parts<proto::Tensor> {
        let tensor = |suffix: &str, element: Element, dims: &[usize]| {
            let (name, dims) = (format!("{}{suffix}", self.name), dims.iter().map(|&length| length as i64).collect());
            proto::Tensor { name, data_type: element as i32, dims, ..Default::default() }
        };
        let mut dims = self.payload.shape.clone();
        if self.payload.transposed {
            dims.reverse();
        }
        let Some((integers, shape)) = self.payload.integers() else {
            let element = if self.payload.encoding == Encoding::F16 { Element::Float16 } else { Element::Float32 };
            return Parts::only(tensor("", element, &dims));
        };
        let mut blocks = [shape.outputs, shape.groups()];
        if shape.file_has_inputs_first {
            blocks.reverse();
        }
        let has_four_bits = integers.bits == Bits::Four;
        Parts {
            values: tensor("", if has_four_bits { Element::Uint4 } else { Element::Int8 }, &dims),
            scales: Some(match integers.has_blocks {
                true => tensor("/scales", Element::Float16, &blocks),
                false => tensor("/scales", Element::Float32, &[shape.outputs]),
            }),
            zero_points: has_four_bits.then(|| tensor("/zero_points", Element::Uint4, &blocks)),
            input_scales: integers.has_input_scales.then(|| tensor("/input_scales", Element::Float32, &[shape.inputs])),
        }
    }
}
