//! Collects ONNX nodes and constants, and hides how their spelling differs between opsets.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use lockstep_graph::{Graph, Reduce};
use lockstep_onnx::proto::{Attribute, Node, Tensor};
use lockstep_onnx::{Element, Signature};
use prost::Message;

use crate::payload::Payload;

/// The name of a value.
pub type Name = Rc<str>;

/// What the graphs of one file share.
pub struct Initializers {
    pub constants: Vec<Tensor>,
    pub payloads: Vec<Payload>,
    constant_names: HashMap<Vec<u8>, Name>,
    /// By a payload without its name, its place in `payloads`.
    payload_places: HashMap<Payload, usize>,
    signature: HashSet<String>,
    /// The names of the signature, the modules and the payloads.
    taken: HashSet<String>,
}

impl Initializers {
    pub fn new(graphs: &[Graph], signature: &Signature) -> Self {
        let signature: HashSet<_> =
            signature.inputs.iter().chain(&signature.outputs).map(|value| value.name.clone()).collect();
        let modules = graphs.iter().flat_map(Graph::modules).map(|(module, _)| module.to_owned());
        let taken = modules.chain(signature.clone()).collect();
        let (constants, payloads, constant_names, payload_places) = Default::default();
        Self { constants, payloads, constant_names, payload_places, signature, taken }
    }

    /// Stores a payload once, under the name of its source if that is free.
    pub fn payload(&mut self, unnamed: Payload) -> &Payload {
        let place = *self.payload_places.entry(unnamed).or_insert_with_key(|unnamed| {
            let part = unnamed.part.map(|(_, start)| format!(".from_{start}")).unwrap_or_default();
            let mut name = format!("{}{part}{}", unnamed.sources.join("+"), if unnamed.transposed { ".T" } else { "" });
            while !self.taken.insert(name.clone()) {
                name.push('_');
            }
            self.payloads.push(Payload { name, ..unnamed.clone() });
            self.payloads.len() - 1
        });
        &self.payloads[place]
    }
}

/// Emits each distinct node once, so that layers can ask for a mask or a shape again for free.
pub struct Emitter<'a> {
    pub opset: i64,
    pub shared: &'a mut Initializers,
    prefix: &'a str,
    scope: String,
    nodes: Vec<Node>,
    emitted: HashMap<Vec<u8>, Vec<Name>>,
}

impl<'a> Emitter<'a> {
    pub fn new(opset: i64, shared: &'a mut Initializers, prefix: &'a str) -> Self {
        Self { opset, shared, prefix, scope: String::new(), nodes: Vec::new(), emitted: HashMap::new() }
    }

    /// Names the nodes from here on after `module`.
    pub fn enter(&mut self, module: &str) {
        self.scope = if module.is_empty() { String::new() } else { format!("{}/", module.replace('.', "/")) };
    }

    pub fn op(&mut self, operator: &str, inputs: &[&Name]) -> Name {
        self.with(operator, inputs, [])
    }

    pub fn with(&mut self, operator: &str, inputs: &[&Name], attributes: impl Into<Vec<Attribute>>) -> Name {
        self.several(operator, inputs, attributes.into(), 1).swap_remove(0)
    }

    pub fn several(
        &mut self,
        operator: &str,
        inputs: &[&Name],
        attribute: Vec<Attribute>,
        outputs: usize,
    ) -> Vec<Name> {
        let input = inputs.iter().map(|name| name.to_string()).collect();
        let mut node = Node { op_type: operator.into(), input, attribute, ..Node::default() };
        let emitted = self.emitted.entry(node.encode_to_vec()).or_insert_with(|| {
            node.name = format!("/{}{}{operator}_{}", self.prefix, self.scope, self.nodes.len());
            node.output = (0..outputs).map(|at| format!("{}:{at}", node.name)).collect();
            let names = node.output.iter().map(|name| name.as_str().into()).collect();
            self.nodes.push(node);
            names
        });
        emitted.clone()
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
        for value in self.nodes.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output)) {
            names.get(value).into_iter().for_each(|name| value.clone_from(name));
        }
        self.nodes
    }

    fn constant(&mut self, element: Element, bytes: &[u8], shape: &[usize]) -> Name {
        let dims = shape.iter().map(|&length| length as i64).collect();
        let tensor =
            Tensor { data_type: element as i32, dims, raw_data: Some(bytes.to_vec().into()), ..Tensor::default() };
        let Initializers { constants, constant_names, .. } = &mut *self.shared;
        let name = constant_names.entry(tensor.encode_to_vec()).or_insert_with(|| {
            let name = format!("/constant_{}", constants.len());
            constants.push(Tensor { name: name.clone(), ..tensor });
            name.into()
        });
        name.clone()
    }

    pub fn floats(&mut self, values: &[f32], shape: &[usize]) -> Name {
        self.constant(Element::Float32, bytemuck::cast_slice(values), shape)
    }

    pub fn float(&mut self, value: f64) -> Name {
        self.floats(&[value as f32], &[])
    }

    pub fn ints_in(&mut self, values: &[i64], shape: &[usize]) -> Name {
        self.constant(Element::Int64, bytemuck::cast_slice(values), shape)
    }

    pub fn ints(&mut self, values: &[i64]) -> Name {
        self.ints_in(values, &[values.len()])
    }

    pub fn int(&mut self, value: i64) -> Name {
        self.ints_in(&[value], &[])
    }

    /// `x`, then an operator, then a number.
    pub fn by(&mut self, operator: &str, x: &Name, number: f64) -> Name {
        let number = self.float(number);
        self.op(operator, &[x, &number])
    }

    pub fn cast(&mut self, x: &Name, to: Element) -> Name {
        self.with("Cast", &[x], [Attribute::int("to", to as i64)])
    }

    pub fn transpose(&mut self, x: &Name, axes: &[usize]) -> Name {
        self.with(
            "Transpose",
            &[x],
            [Attribute::ints("perm", &axes.iter().map(|&axis| axis as i64).collect::<Vec<_>>())],
        )
    }

    pub fn unsqueeze(&mut self, x: &Name, axes: &[i64]) -> Name {
        if axes.is_empty() { x.clone() } else { self.along("Unsqueeze", x, axes, 13) }
    }

    pub fn squeeze(&mut self, x: &Name, axes: &[i64]) -> Name {
        self.along("Squeeze", x, axes, 13)
    }

    /// The axis stays.
    pub fn reduce(&mut self, kind: Reduce, x: &Name, axis: i64) -> Name {
        match kind {
            Reduce::Sum => self.along("ReduceSum", x, &[axis], 13),
            Reduce::Max => self.along("ReduceMax", x, &[axis], 18),
            Reduce::Mean => self.along("ReduceMean", x, &[axis], 18),
        }
    }

    /// An operator whose axes are an attribute before the opset `input_from`, and an input from then on.
    pub fn along(&mut self, operator: &str, x: &Name, axes: &[i64], input_from: i64) -> Name {
        if self.opset < input_from {
            return self.with(operator, &[x], [Attribute::ints("axes", axes)]);
        }
        let axes = self.ints(axes);
        self.op(operator, &[x, &axes])
    }

    pub fn split(&mut self, x: &Name, axis: usize, lengths: &[i64]) -> Vec<Name> {
        let axis = Attribute::int("axis", axis as i64);
        if self.opset < 13 {
            return self.several("Split", &[x], vec![axis, Attribute::ints("split", lengths)], lengths.len());
        }
        let input = self.ints(lengths);
        self.several("Split", &[x, &input], vec![axis], lengths.len())
    }
}
