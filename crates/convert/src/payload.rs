//! What each initializer that comes from the checkpoint holds.

use lockstep_onnx::{Element, proto};

/// How an initializer's values are made from the checkpoint's tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Payload {
    /// Several are matrices, one below the other. They are never quantized by column.
    pub sources: Vec<String>,
    /// Where it is only a part of its one source.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    F32,
    F16,
    /// From `-limit` to `limit`, times a scale for each index of the stored matrix's `axis`.
    Int8 {
        limit: u8,
        axis: usize,
    },
}

pub struct WeightInitializer {
    pub name: String,
    pub payload: Payload,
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
}

impl WeightInitializer {
    /// Only integers have scales.
    pub fn scales_name(&self) -> Option<String> {
        matches!(self.payload.encoding, Encoding::Int8 { .. }).then(|| format!("{}/scales", self.name))
    }

    /// The initializer, and that of its scales if it has any.
    pub fn tensors(&self) -> Vec<proto::Tensor> {
        let Payload { shape, transposed, encoding, .. } = &self.payload;
        let tensor = |name, element: Element, dims: &[usize]| {
            let dims = dims.iter().map(|&length| length as i64).collect();
            proto::Tensor { name, data_type: element as i32, dims, ..Default::default() }
        };
        let mut dims = shape.clone();
        if *transposed {
            dims.reverse();
        }
        let element = match encoding {
            Encoding::F32 => Element::Float32,
            Encoding::F16 => Element::Float16,
            Encoding::Int8 { .. } => Element::Int8,
        };
        let mut tensors = vec![tensor(self.name.clone(), element, &dims)];
        if let (Encoding::Int8 { axis, .. }, Some(name)) = (encoding, self.scales_name()) {
            tensors.push(tensor(name, Element::Float32, &[shape[*axis]]));
        }
        tensors
    }
}
