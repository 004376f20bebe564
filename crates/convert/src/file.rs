//! One ONNX file: its signature, and its graph or its two graphs under an `If`.

use std::borrow::Borrow;

use lockstep_error::{Error, Result};
use lockstep_graph::{Dim, Dtype, Graph, NamedType, Sizes, Symbol};
use lockstep_interface::names;
use lockstep_onnx::proto::{self, Attribute, Entry, OperatorSet};
use lockstep_onnx::{Axis, Element, Signature, Value};

use crate::lower::{Initializers, lower};
use crate::payload::Payload;
use crate::{InputType, Options};

pub fn signature(graphs: &[impl Borrow<Graph>], options: &Options) -> Signature {
    let values = |ports: Vec<NamedType>| ports.iter().map(|port| declare(port, options)).collect();
    // A merged decoder takes what its next steps take, and gives what its first step gives.
    let mut inputs: Vec<_> = graphs.last().map(|graph| values(graph.borrow().input_ports())).unwrap_or_default();
    let mut outputs: Vec<_> = graphs.first().map(|graph| values(graph.borrow().output_ports())).unwrap_or_default();
    if let [first, next] = graphs {
        let name = options.rename(names::USE_CACHE_BRANCH).into();
        inputs.push(Value { name, element: Element::Bool, axes: Some(vec![Axis::Fixed(1)]) });
        // The encoder's cache is empty going into the first step, and coming out of the next ones.
        let unlink = |value: &mut Value, label: &str| {
            value.axes.iter_mut().flat_map(|axes| axes.get_mut(2)).for_each(|axis| *axis = Axis::Dynamic(label.into()));
        };
        let later = next.borrow().output_ports();
        for (value, port) in outputs.iter_mut().zip(first.borrow().output_ports()) {
            match later.iter().find(|later| later.name == port.name) {
                Some(later) => *value = declare(later, options),
                None => unlink(value, "encoder_sequence_length_out"),
            }
        }
        for (value, port) in inputs.iter_mut().zip(next.borrow().input_ports()) {
            if port.name.contains(".encoder.") {
                unlink(value, "past_encoder_sequence_length");
            }
        }
    }
    Signature { inputs, outputs }
}

fn declare(port: &NamedType, options: &Options) -> Value {
    let sizes = Sizes::from_iter(options.sequence_length.map(|length| (Symbol::Sequence, length as i64)));
    let axis = |dim: &Dim| {
        dim.evaluate(&sizes).map_or_else(|| Axis::Dynamic(dim.to_string()), |length| Axis::Fixed(length as usize))
    };
    let element = match (port.ty.dtype, options.input_type) {
        (Dtype::Float, _) => Element::Float32,
        (Dtype::Int, InputType::Int64) => Element::Int64,
        (Dtype::Int, InputType::Int32) => Element::Int32,
        (Dtype::Bool, _) => Element::Bool,
    };
    Value { name: options.rename(&port.name).into(), element, axes: Some(port.ty.shape.iter().map(axis).collect()) }
}

/// The model without its weights, and how to make those.
pub fn assemble(
    graphs: &[Graph],
    options: &Options,
    metadata: &[(&str, String)],
) -> Result<(proto::Model, Vec<Payload>)> {
    let signature = signature(graphs, options);
    let mut shared = Initializers::new(graphs, &signature);
    let node = match graphs {
        [only] => lower(only, options, &mut shared, "", &[]),
        [first, next] => {
            let ports = first.output_ports();
            let mut branch = |graph, prefix: &str| {
                let output = |value: &Value| {
                    let value = Value { name: format!("{prefix}/{}", value.name), axes: None, ..value.clone() };
                    proto::ValueInfo::from(&value)
                };
                let node = lower(graph, options, &mut shared, &format!("{prefix}/"), &ports);
                proto::Graph {
                    node,
                    name: prefix.into(),
                    output: signature.outputs.iter().map(output).collect(),
                    ..Default::default()
                }
            };
            let (first, next) = (branch(first, "first_step"), branch(next, "next_step"));
            vec![proto::Node {
                op_type: "If".into(),
                name: "/If".into(),
                input: vec![options.rename(names::USE_CACHE_BRANCH).into()],
                output: signature.outputs.iter().map(|value| value.name.clone()).collect(),
                attribute: vec![Attribute::graph("then_branch", next), Attribute::graph("else_branch", first)],
                ..Default::default()
            }]
        }
        _ => return Err(Error::input("a file holds one graph or two")),
    };

    let graph = proto::Graph {
        node,
        name: "main".into(),
        initializer: shared.constants,
        input: signature.inputs.iter().map(Into::into).collect(),
        output: signature.outputs.iter().map(Into::into).collect(),
        ..Default::default()
    };
    let model = proto::Model {
        ir_version: lowest_ir_version(options.opset),
        producer_name: "lockstep".into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: Some(graph),
        opset_import: vec![OperatorSet { domain: Some(String::new()), version: options.opset }],
        metadata_props: metadata.iter().map(|(key, value)| Entry::new(key, value)).collect(),
        ..Default::default()
    };
    Ok((model, shared.payloads))
}

fn lowest_ir_version(opset: i64) -> i64 {
    match opset {
        ..=11 => 6,
        12..=14 => 7,
        15..=18 => 8,
        19..=20 => 9,
        21..=22 => 10,
        23.. => 11,
    }
}
