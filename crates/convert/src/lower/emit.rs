//! Collects ONNX nodes and constants, and hides how their spelling differs between opsets.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use lockstep_graph::{Graph, Reduce};
use lockstep_onnx::proto::{self, Attribute, Node, Tensor, ValueInfo};
use lockstep_onnx::{Element, Signature};
use prost::Message;

use crate::payload::{Payload, WeightInitializer};

/// The name of a value.
pub type Name = Rc<str>;

/// What the graphs of one file share.
#[derive(Default)]
pub struct Initializers {
    pub constants: Vec<Tensor>,
    pub weights: Vec<WeightInitializer>,
    /// By each constant's encoding without its name.
    constant_names: HashMap<Vec<u8>, Name>,
    /// Each payload's index in `weights`.
    weight_indices: HashMap<Payload, usize>,
    signature: HashSet<String>,
    /// The names of the signature, the modules and the weights.
    taken: HashSet<String>,
}

impl Initializers {
    pub fn new<'a>(graphs: impl Iterator<Item = &'a Graph>, signature: &Signature) -> Self {
        let signature: HashSet<_> =
            signature.inputs.iter().chain(&signature.outputs).map(|value| value.name.clone()).collect();
        let modules = graphs.flat_map(Graph::modules).map(|(module, _)| module.to_owned());
        let taken = modules.chain(signature.clone()).collect();
        Self { signature, taken, ..Self::default() }
    }

    /// Stores a payload once, under its preferred name if that is free.
    pub fn weight(&mut self, payload: Payload) -> &WeightInitializer {
        if let Some(&index) = self.weight_indices.get(&payload) {
            return &self.weights[index];
        }
        let mut name = payload.preferred_name();
        while !self.taken.insert(name.clone()) {
            name.push('_');
        }
        let index = self.weights.len();
        self.weight_indices.insert(payload.clone(), index);
        self.weights.push(WeightInitializer { name, payload });
        &self.weights[index]
    }
}

/// Emits each distinct node once, so that layers can ask for a mask or a shape again for free.
pub struct Emitter<'a> {
    pub opset: i64,
    pub shared: &'a mut Initializers,
    prefix: &'a str,
    scope: String,
    nodes: Vec<Node>,
    /// By each node's encoding without its names, its outputs.
    emitted: HashMap<Vec<u8>, Vec<Name>>,
    /// How many names have been given.
    names: usize,
}

/// Where in the nodes a subgraph starts.
pub struct SubgraphStart(usize);

impl<'a> Emitter<'a> {
    pub fn new(opset: i64, shared: &'a mut Initializers, prefix: &'a str) -> Self {
        Self { opset, shared, prefix, scope: String::new(), nodes: Vec::new(), emitted: HashMap::new(), names: 0 }
    }

    /// Names the nodes from here on after `module`.
    pub fn enter(&mut self, module: &str) {
        self.scope = if module.is_empty() { String::new() } else { format!("{}/", module.replace('.', "/")) };
    }

    pub fn op(&mut self, operator: &str, inputs: &[&Name]) -> Name {
        self.op_with(operator, inputs, [])
    }

    pub fn op_with(&mut self, operator: &str, inputs: &[&Name], attributes: impl Into<Vec<Attribute>>) -> Name {
        self.op_with_outputs(operator, inputs, attributes.into(), 1).swap_remove(0)
    }

    pub fn op_with_outputs(
        &mut self,
        operator: &str,
        inputs: &[&Name],
        attribute: Vec<Attribute>,
        outputs: usize,
    ) -> Vec<Name> {
        let input = inputs.iter().map(|name| name.to_string()).collect();
        let mut node = Node { op_type: operator.into(), input, attribute, ..Node::default() };
        let unnamed = node.encode_to_vec();
        if let Some(names) = self.emitted.get(&unnamed) {
            return names.clone();
        }
        node.name = self.new_name(operator).to_string();
        node.output = (0..outputs).map(|index| format!("{}:{index}", node.name)).collect();
        let names: Vec<Name> = node.output.iter().map(|name| name.as_str().into()).collect();
        self.emitted.insert(unnamed, names.clone());
        self.nodes.push(node);
        names
    }

    /// The places of the greatest elements along the last axis.
    pub fn top_k(&mut self, x: &Name, count: usize) -> Name {
        let count = self.ints(&[count as i64]);
        self.op_with_outputs("TopK", &[x, &count], Vec::new(), 2).swap_remove(1)
    }

    pub fn new_name(&mut self, kind: &str) -> Name {
        self.names += 1;
        format!("/{}{}{kind}_{}", self.prefix, self.scope, self.names - 1).into()
    }

    /// The nodes from here on can read all earlier ones.
    pub fn start_subgraph(&self) -> SubgraphStart {
        SubgraphStart(self.nodes.len())
    }

    /// Takes out the nodes since `start`, which no later node can read.
    pub fn end_subgraph(
        &mut self,
        start: SubgraphStart,
        input: Vec<ValueInfo>,
        output: Vec<ValueInfo>,
    ) -> proto::Graph {
        let node = self.nodes.split_off(start.0);
        let inside: HashSet<&str> = node.iter().flat_map(|node| &node.output).map(String::as_str).collect();
        self.emitted.retain(|_, outputs| !inside.contains(&*outputs[0]));
        proto::Graph { name: self.new_name("subgraph").to_string(), node, input, output, ..Default::default() }
    }

    /// The nodes, in which each of `outputs` and `modules` has got its name.
    pub fn finish(mut self, outputs: Vec<(Name, String)>, modules: Vec<(Name, &str)>) -> Vec<Node> {
        let computed: HashSet<String> = self.nodes.iter().flat_map(|node| node.output.clone()).collect();
        let mut names = HashMap::new();
        for (value, name) in outputs {
            if computed.contains(&*value) && !names.contains_key(&*value) {
                names.insert(value.to_string(), name);
            } else {
                let (input, output) = (vec![value.to_string()], vec![name.clone()]);
                self.nodes.push(Node {
                    op_type: "Identity".into(),
                    name: format!("/{name}/Identity"),
                    input,
                    output,
                    ..Node::default()
                });
            }
        }
        for (value, module) in modules {
            if computed.contains(&*value) && !self.shared.signature.contains(module) {
                names.entry(value.to_string()).or_insert_with(|| module.into());
            }
        }
        let mut all = proto::Graph { node: self.nodes, ..Default::default() };
        all.edit_with_subgraphs(&mut |graph| {
            for value in graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output)) {
                if let Some(name) = names.get(value) {
                    value.clone_from(name);
                }
            }
        });
        all.node
    }

    fn constant(&mut self, element: Element, bytes: &[u8], shape: &[usize]) -> Name {
        let dims = shape.iter().map(|&length| length as i64).collect();
        let tensor =
            Tensor { data_type: element as i32, dims, raw_data: Some(bytes.to_vec().into()), ..Tensor::default() };
        let unnamed = tensor.encode_to_vec();
        if let Some(name) = self.shared.constant_names.get(&unnamed) {
            return name.clone();
        }
        let name = Name::from(format!("/constant_{}", self.shared.constants.len()));
        self.shared.constant_names.insert(unnamed, name.clone());
        self.shared.constants.push(Tensor { name: name.to_string(), ..tensor });
        name
    }

    pub fn floats(&mut self, values: &[f32], shape: &[usize]) -> Name {
        self.constant(Element::Float32, bytemuck::cast_slice(values), shape)
    }

    pub fn float(&mut self, value: f64) -> Name {
        self.floats(&[value as f32], &[])
    }

    pub fn byte(&mut self, value: u8) -> Name {
        self.constant(Element::Uint8, &[value], &[])
    }

    pub fn int_tensor(&mut self, values: &[i64], shape: &[usize]) -> Name {
        self.constant(Element::Int64, bytemuck::cast_slice(values), shape)
    }

    pub fn ints(&mut self, values: &[i64]) -> Name {
        self.int_tensor(values, &[values.len()])
    }

    pub fn int(&mut self, value: i64) -> Name {
        self.int_tensor(&[value], &[])
    }

    /// A binary operator on what there is `so_far` and `next`, or `next` alone if there is nothing yet.
    pub fn accumulate(&mut self, operator: &str, so_far: Option<Name>, next: Name) -> Name {
        match so_far {
            Some(so_far) => self.op(operator, &[&so_far, &next]),
            None => next,
        }
    }

    /// An operator on `x` and a constant.
    pub fn op_with_number(&mut self, operator: &str, x: &Name, number: f64) -> Name {
        let number = self.float(number);
        self.op(operator, &[x, &number])
    }

    pub fn cast(&mut self, x: &Name, to: Element) -> Name {
        self.op_with("Cast", &[x], [Attribute::int("to", to as i64)])
    }

    pub fn transpose(&mut self, x: &Name, axes: &[usize]) -> Name {
        self.op_with(
            "Transpose",
            &[x],
            [Attribute::ints("perm", &axes.iter().map(|&axis| axis as i64).collect::<Vec<_>>())],
        )
    }

    pub fn unsqueeze(&mut self, x: &Name, axes: &[i64]) -> Name {
        if axes.is_empty() { x.clone() } else { self.op_on_axes("Unsqueeze", x, axes, 13) }
    }

    pub fn squeeze(&mut self, x: &Name, axes: &[i64]) -> Name {
        self.op_on_axes("Squeeze", x, axes, 13)
    }

    /// The axis stays.
    pub fn reduce(&mut self, kind: Reduce, x: &Name, axis: i64) -> Name {
        match kind {
            Reduce::Sum => self.op_on_axes("ReduceSum", x, &[axis], 13),
            Reduce::Max => self.op_on_axes("ReduceMax", x, &[axis], 18),
            Reduce::Mean => self.op_on_axes("ReduceMean", x, &[axis], 18),
        }
    }

    pub fn reduce_min(&mut self, x: &Name, axis: i64) -> Name {
        self.op_on_axes("ReduceMin", x, &[axis], 18)
    }

    /// An operator whose axes are an attribute before the opset `input_from`, and an input from then on.
    fn op_on_axes(&mut self, operator: &str, x: &Name, axes: &[i64], input_from: i64) -> Name {
        if self.opset < input_from {
            return self.op_with(operator, &[x], [Attribute::ints("axes", axes)]);
        }
        let axes = self.ints(axes);
        self.op(operator, &[x, &axes])
    }

    pub fn split(&mut self, x: &Name, axis: usize, lengths: &[i64]) -> Vec<Name> {
        let axis = Attribute::int("axis", axis as i64);
        if self.opset < 13 {
            return self.op_with_outputs("Split", &[x], vec![axis, Attribute::ints("split", lengths)], lengths.len());
        }
        let input = self.ints(lengths);
        self.op_with_outputs("Split", &[x, &input], vec![axis], lengths.len())
    }
}
