//! A graph's inputs and outputs.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Element, proto};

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
            Axis::Fixed(length) => proto::Dimension { dim_value: Some(*length as i64), ..Default::default() },
            Axis::Dynamic(label) => proto::Dimension { dim_param: Some(label.clone()), ..Default::default() },
        };
        let shape = value.axes.as_ref().map(|axes| proto::Shape { dim: axes.iter().map(dimension).collect() });
        let tensor_type = Some(proto::TensorType { elem_type: value.element as i32, shape });
        let r#type = Some(proto::Type { tensor_type, ..Default::default() });
        Self { name: value.name.clone(), r#type, ..Self::default() }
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
        write!(f, "{}: {}[{axes}]", self.name, self.element)
    }
}
