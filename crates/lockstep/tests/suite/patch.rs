//! Changes an ONNX file as a faulty tool would, by sending one of its outputs through further nodes.

use std::path::Path;

use lockstep_onnx::Element;
use lockstep_onnx::proto::{self, Attribute};
use prost::Message;

pub fn edit_model(file: &Path, edit: impl FnOnce(&mut proto::Model)) {
    let mut model = proto::Model::decode(&std::fs::read(file).unwrap()[..]).unwrap();
    edit(&mut model);
    std::fs::write(file, model.encode_to_vec()).unwrap();
}

pub fn edit_graph(file: &Path, edit: impl FnOnce(&mut proto::Graph)) {
    edit_model(file, |model| edit(model.graph.as_mut().unwrap()));
}

/// `change` gets the name of the output's old value, and returns that of its new one.
pub fn output(file: &Path, name: &str, change: impl FnOnce(&mut Patch<'_>, &str) -> String) {
    edit_graph(file, |graph| {
        let old = format!("{name}.{}", graph.node.len());
        for value in graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output)) {
            if value == name {
                value.clone_from(&old);
            }
        }
        let mut patch = Patch(graph);
        let new = change(&mut patch, &old);
        patch.op("Identity", &[&new]);
        graph.node.last_mut().unwrap().output[0] = name.into();
    });
}

/// Makes the graph read zeros in the place of an input.
pub fn zero_input(file: &Path, name: &str) {
    replace_input(file, name, "Sub", 2);
}

/// Makes the graph read what an operator gives for so many copies of an input, in the place of that.
pub fn replace_input(file: &Path, name: &str, operator: &str, copies: usize) {
    edit_graph(file, |graph| {
        let changed = format!("{name}.changed");
        for value in graph.node.iter_mut().flat_map(|node| &mut node.input).filter(|value| *value == name) {
            value.clone_from(&changed);
        }
        let (input, output) = (vec![name.into(); copies], vec![changed]);
        graph.node.insert(0, proto::Node { op_type: operator.into(), input, output, ..Default::default() });
    });
}

/// Negates an output where `condition` gives true.
pub fn negate_when(file: &Path, name: &str, condition: impl FnOnce(&mut Patch<'_>) -> String) {
    output(file, name, |patch, x| {
        let (condition, negated) = (condition(patch), patch.op("Neg", &[x]));
        patch.op("Where", &[&condition, &negated, x])
    });
}

/// Each method adds to the graph, and returns the name of the result.
pub struct Patch<'a>(pub &'a mut proto::Graph);

impl Patch<'_> {
    pub fn op(&mut self, operator: &str, inputs: &[&str]) -> String {
        self.with(operator, inputs, Vec::new())
    }

    pub fn with(&mut self, operator: &str, inputs: &[&str], attribute: Vec<Attribute>) -> String {
        let name = format!("patch.node.{}", self.0.node.len());
        let (input, output) = (inputs.iter().map(|&input| input.into()).collect(), vec![name.clone()]);
        self.0.node.push(proto::Node { op_type: operator.into(), input, output, attribute, ..Default::default() });
        name
    }

    pub fn constant(&mut self, element: Element, dims: &[i64], bytes: &[u8]) -> String {
        let name = format!("patch.constant.{}", self.0.initializer.len());
        let (data_type, raw_data) = (element as i32, Some(bytes.to_vec().into()));
        self.0.initializer.push(proto::Tensor {
            name: name.clone(),
            data_type,
            dims: dims.into(),
            raw_data,
            ..Default::default()
        });
        name
    }

    pub fn floats(&mut self, values: &[f32]) -> String {
        self.constant(Element::Float32, &[values.len() as i64], bytemuck::cast_slice(values))
    }

    pub fn int(&mut self, value: i64) -> String {
        self.constant(Element::Int64, &[], &value.to_le_bytes())
    }

    pub fn cast(&mut self, x: &str, to: i64) -> String {
        self.with("Cast", &[x], vec![Attribute::int("to", to)])
    }

    pub fn add(&mut self, x: &str, values: &[f32]) -> String {
        let values = self.floats(values);
        self.op("Add", &[x, &values])
    }

    /// The length of an axis of `value`.
    pub fn length(&mut self, value: &str, axis: i64) -> String {
        let (shape, axis) = (self.op("Shape", &[value]), self.int(axis));
        self.op("Gather", &[&shape, &axis])
    }

    pub fn exceeds(&mut self, x: &str, limit: i64) -> String {
        let limit = self.int(limit);
        self.op("Greater", &[x, &limit])
    }

    /// Whether an axis of `value` is longer than `limit`.
    pub fn is_longer(&mut self, value: &str, axis: i64, limit: i64) -> String {
        let length = self.length(value, axis);
        self.exceeds(&length, limit)
    }
}
