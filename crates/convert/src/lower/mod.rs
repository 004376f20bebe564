//! Lowers a graph to ONNX nodes: one exhaustive `match` over the ops.
//!
//! Norms and activations are spelled as ONNX Runtime's fusions expect them, so a change of form needs a benchmark.

mod attention;
mod emit;
mod layers;
mod shapes;
mod weights;

use std::collections::HashMap;

use lockstep_graph::{Binary, Compare, Dim, Dtype, Graph, Id, Literal, NamedType, Op, Reduce, Symbol, Type};
use lockstep_onnx::Element;
use lockstep_onnx::proto::{Attribute, Node};

use crate::{InputType, Options};
pub use emit::Initializers;
use emit::{Emitter, Name};

struct Lowering<'a> {
    graph: &'a Graph,
    users: Vec<Vec<Id>>,
    options: &'a Options,
    e: Emitter<'a>,
    /// Each node's value. A weight has none, since its form depends on what reads it.
    values: Vec<Option<Name>>,
    /// For each symbol, a value and the axis of it that has that length.
    symbols: HashMap<Symbol, (Name, usize)>,
}

/// The nodes that give each output under its exported name, after `prefix`. Those of `also` that the graph lacks are
/// given as empty tensors.
pub fn lower(
    graph: &Graph,
    options: &Options,
    shared: &mut Initializers,
    prefix: &str,
    also: &[NamedType],
) -> Vec<Node> {
    let e = Emitter::new(options.opset, shared, prefix);
    let mut lowering =
        Lowering { graph, users: graph.users(), options, e, values: Vec::new(), symbols: HashMap::new() };
    // An input's shape may define a symbol that an earlier node needs.
    for port in graph.input_ports() {
        for (axis, symbol) in port.ty.shape.iter().enumerate().filter_map(|(axis, dim)| Some((axis, dim.symbol()?))) {
            lowering.symbols.entry(symbol).or_insert_with(|| (options.rename(&port.name).into(), axis));
        }
    }
    let mut modules = graph.modules().peekable();
    for id in 0..graph.nodes.len() {
        // A node belongs to the next module that ends.
        while modules.next_if(|(_, end)| *end < id).is_some() {}
        lowering.e.enter(modules.peek().map_or("", |(module, _)| module));
        let value = lowering.sources(id).is_none().then(|| lowering.node(id));
        lowering.values.push(value);
    }

    let mut outputs: Vec<_> = graph.outputs.iter().map(|(name, id)| (name, lowering.value(*id))).collect();
    for port in also.iter().filter(|port| graph.outputs.iter().all(|(name, _)| *name != port.name)) {
        let empty =
            |dim: &Dim| if dim.symbol() == Some(Symbol::Batch) { 1 } else { dim.constant().unwrap_or(0) as usize };
        outputs.push((&port.name, lowering.e.floats(&[], &port.ty.shape.iter().map(empty).collect::<Vec<_>>())));
    }
    let outputs =
        outputs.into_iter().map(|(name, value)| (value, format!("{prefix}{}", options.rename(name)))).collect();
    let modules = graph.modules().filter_map(|(module, id)| Some((lowering.values[id].clone()?, module))).collect();
    lowering.e.finish(outputs, modules)
}

impl<'a> Lowering<'a> {
    fn ty(&self, id: Id) -> &'a Type {
        &self.graph.nodes[id].ty
    }

    fn value(&mut self, id: Id) -> Name {
        self.values[id].clone().unwrap_or_else(|| self.float_weight(id))
    }

    fn node(&mut self, id: Id) -> Name {
        let node = &self.graph.nodes[id];
        let (operands, shape) = (&node.operands[..], &node.ty.shape);
        match node.op {
            Op::Linear(layout) => return self.linear(id, layout),
            Op::Gather { axis: 0 } if self.values[operands[0]].is_none() => {
                return self.embedding(operands[0], operands[1]);
            }
            _ => {}
        }
        let values: Vec<_> = operands.iter().map(|&operand| self.value(operand)).collect();
        let all: Vec<&Name> = values.iter().collect();
        let first = || self.ty(operands[0]);
        let axis_of = |axis: &usize| Attribute::int("axis", *axis as i64);

        match &node.op {
            Op::Input { name, ty } => self.input(name, ty),
            Op::Weight { .. } => self.float_weight(id),
            Op::Constant { values: Literal::Ints(values), shape } => self.e.ints_in(values, shape),
            Op::Constant { values: Literal::Floats(values), shape } => {
                self.e.floats(&values.iter().map(|value| value.0 as f32).collect::<Vec<_>>(), shape)
            }
            Op::Size(length) => self.scalar(*length),
            Op::Range(length) => self.range(*length),

            Op::Unary(kind) => self.unary(*kind, all[0]),
            Op::Binary(kind) => self.binary(*kind, node.ty.dtype, all[0], all[1]),
            Op::Compare(Compare::Equal) => self.e.op("Equal", &all),
            Op::Compare(Compare::Less) => self.e.op("Less", &all),
            Op::Select => self.e.op("Where", &all),
            Op::Cast(Dtype::Float) => self.e.cast(all[0], Element::Float32),
            Op::Cast(Dtype::Int) => self.e.cast(all[0], Element::Int64),
            Op::Cast(Dtype::Bool) => self.e.cast(all[0], Element::Bool),

            Op::Reshape(_) => self.reshape(all[0], &first().shape, shape),
            Op::Permute(axes) => self.e.transpose(all[0], axes),
            Op::Narrow { axis, start, length } => self.narrow(id, *axis, *start, *length),
            Op::Concat { axis } => self.e.with("Concat", &all, [axis_of(axis)]),
            Op::Expand(_) => self.expand(all[0], shape),
            Op::SplitHeads(_) => {
                let split = self.reshape(all[0], &first().shape, &[shape[0], shape[2], shape[1], shape[3]]);
                self.e.transpose(&split, &[0, 2, 1, 3])
            }
            Op::MergeHeads => {
                let (heads, beside) = (&first().shape, self.e.transpose(all[0], &[0, 2, 1, 3]));
                self.reshape(&beside, &[heads[0], heads[2], heads[1], heads[3]], shape)
            }

            Op::Gather { axis } => self.e.with("Gather", &all, [axis_of(axis)]),
            Op::TakeAlong => {
                let indices = self.expand(all[1], shape);
                self.e.with("GatherElements", &[all[0], &indices], [axis_of(&(shape.len() - 1))])
            }
            Op::Pick if self.ty(operands[1]).shape.is_empty() => self.e.with("Gather", &all, [axis_of(&1)]),
            Op::Pick => self.pick_each(all[0], &first().shape, all[1]),
            Op::Keep { fill } => {
                let mask = self.e.unsqueeze(all[1], &(2..shape.len() as i64).collect::<Vec<_>>());
                let fill = self.e.float(fill.0);
                self.e.op("Where", &[&mask, all[0], &fill])
            }
            Op::NonZero(count) => {
                let found = self.e.op("NonZero", &all);
                let found = self.e.squeeze(&found, &[0]);
                self.symbols.insert(*count, (found.clone(), 0));
                found
            }
            Op::CumSum { axis } => {
                let axis = self.e.int(*axis as i64);
                self.e.op("CumSum", &[all[0], &axis])
            }
            Op::Reduce { kind, axis } => self.e.reduce(*kind, all[0], *axis as i64),

            Op::MatMul => self.e.op("MatMul", &all),
            Op::Linear(layout) => self.linear(id, *layout),
            Op::LayerNorm { epsilon } => self.layer_norm(&all, epsilon.0, shape),
            Op::RmsNorm { epsilon } => self.rms_norm(all[0], all[1], epsilon.0),
            Op::Rotary => self.rotary(all[0], all[1], all[2], shape),
            Op::Attention(settings) => self.attention(settings, operands),
            Op::AttentionWeights(settings) => self.attention_weights(settings, operands),
        }
    }

    fn input(&mut self, name: &str, ty: &Type) -> Name {
        let input = Name::from(self.options.rename(name));
        if (ty.dtype, self.options.input_type) == (Dtype::Int, InputType::Int32) {
            self.e.cast(&input, Element::Int64)
        } else {
            input
        }
    }

    fn binary(&mut self, kind: Binary, dtype: Dtype, a: &Name, b: &Name) -> Name {
        let operator = match kind {
            Binary::Min | Binary::Max if dtype == Dtype::Int && self.e.opset < 12 => {
                let less = self.e.op("Less", &[a, b]);
                return self.e.op("Where", &if kind == Binary::Min { [&less, a, b] } else { [&less, b, a] });
            }
            Binary::Add => "Add",
            Binary::Sub => "Sub",
            Binary::Mul => "Mul",
            Binary::Div => "Div",
            Binary::Min => "Min",
            Binary::Max => "Max",
            Binary::And => "And",
            Binary::Or => "Or",
        };
        self.e.op(operator, &[a, b])
    }

    fn pick_each(&mut self, x: &Name, shape: &[Dim], index: &Name) -> Name {
        let flat = self.reshape(x, shape, &[shape[0] * shape[1], shape[2]]);
        let (rows, tokens) = (self.range(shape[0]), self.scalar(shape[1]));
        let starts = self.e.op("Mul", &[&rows, &tokens]);
        let places = self.e.op("Add", &[&starts, index]);
        self.e.op("Gather", &[&flat, &places])
    }

    /// Whether any of a boolean's last axis is true, as a float.
    fn any(&mut self, flags: &Name) -> Name {
        let flags = self.e.cast(flags, Element::Float32);
        self.e.reduce(Reduce::Max, &flags, -1)
    }
}
