//! A graph's inputs and outputs.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::proto;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    pub name: String,
    pub element: Element,
    /// Nothing where the graph does not declare a shape.
    pub axes: Option<Vec<Axis>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Axis {
    Fixed(usize),
    /// With its label, which may be empty.
    Dynamic(String),
}

/// The types of elements that Lockstep writes or feeds, by the schema's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Element {
    Other = 0,
    Float32 = 1,
    Uint8 = 2,
    Int8 = 3,
    Int32 = 6,
    Int64 = 7,
    Bool = 9,
    Float16 = 10,
    Float64 = 11,
}

impl Element {
    pub fn of(number: i32) -> Self {
        let known = [
            Self::Float32,
            Self::Uint8,
            Self::Int8,
            Self::Int32,
            Self::Int64,
            Self::Bool,
            Self::Float16,
            Self::Float64,
        ];
        known.into_iter().find(|element| *element as i32 == number).unwrap_or(Self::Other)
    }

    /// In bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Other | Self::Uint8 | Self::Int8 | Self::Bool => 1,
            Self::Float16 => 2,
            Self::Float32 | Self::Int32 => 4,
            Self::Int64 | Self::Float64 => 8,
        }
    }
}

impl Signature {
    pub fn of(graph: &proto::Graph) -> Self {
        // Old exporters list their weights as inputs too.
        let weights: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        let inputs = graph.input.iter().filter(|input| !weights.contains(&input.name));
        Self { inputs: inputs.map(Value::from).collect(), outputs: graph.output.iter().map(Value::from).collect() }
    }
}

impl Value {
    /// The length of an axis, if the graph fixes it.
    pub fn fixed(&self, axis: usize) -> Option<usize> {
        match self.axes.as_ref()?.get(axis)? {
            Axis::Fixed(length) => Some(*length),
            Axis::Dynamic(_) => None,
        }
    }
}

impl From<&proto::ValueInfo> for Value {
    fn from(info: &proto::ValueInfo) -> Self {
        let tensor = info.r#type.as_ref().and_then(|kind| kind.tensor_type.as_ref());
        let axis = |dim: &proto::Dimension| match dim.dim_value.and_then(|length| length.try_into().ok()) {
            Some(length) if length > 0 => Axis::Fixed(length),
            _ => Axis::Dynamic(dim.dim_param.clone().unwrap_or_default()),
        };
        Self {
            name: info.name.clone(),
            element: tensor.map_or(Element::Other, |tensor| Element::of(tensor.elem_type)),
            axes: tensor.and_then(|tensor| tensor.shape.as_ref()).map(|shape| shape.dim.iter().map(axis).collect()),
        }
    }
}

impl From<&Value> for proto::ValueInfo {
    fn from(value: &Value) -> Self {
        let dimension = |axis: &Axis| match axis {
            Axis::Fixed(length) => proto::Dimension { dim_value: Some(*length as i64), dim_param: None },
            Axis::Dynamic(label) => proto::Dimension { dim_value: None, dim_param: Some(label.clone()) },
        };
        let shape = value.axes.as_ref().map(|axes| proto::Shape { dim: axes.iter().map(dimension).collect() });
        let tensor_type = Some(proto::TensorType { elem_type: value.element as i32, shape });
        Self { name: value.name.clone(), r#type: Some(proto::Type { tensor_type }) }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |axis: &Axis| match axis {
            Axis::Fixed(length) => length.to_string(),
            Axis::Dynamic(label) if label.is_empty() => "?".into(),
            Axis::Dynamic(label) => label.clone(),
        };
        let axes = self.axes.as_ref().map_or("...".into(), |axes| axes.iter().map(axis).collect::<Vec<_>>().join(", "));
        write!(f, "{}: {}[{axes}]", self.name, format!("{:?}", self.element).to_lowercase())
    }
}
