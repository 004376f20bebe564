//! Lowers a graph to ONNX nodes: one exhaustive `match` over the ops.
//!
//! Norms and activations are spelled as ONNX Runtime's fusions expect them, so a change of form needs a benchmark.

mod attention;
mod by_rows;
mod cached_attention;
mod emit;
mod integers;
mod layers;
mod shapes;
mod weights;

use std::collections::{HashMap, HashSet};

use lockstep_error::Result;
use lockstep_graph::{Binary, Compare, Dim, Dtype, Graph, Id, Literal, NamedType, Op, Symbol, Type, Unary};
use lockstep_onnx::Element;
use lockstep_onnx::proto::{Attribute, Node};

use crate::passes::quantize::{Product, Role, WeightPlan};
use crate::{InputType, Options, unwritable};
use attention::AttentionOp;
use cached_attention::CachedAttention;
pub use emit::Initializers;
use emit::{Emitter, Name};
pub use integers::Quantizer;

/// Between `[rows, tokens, heads, size]` and `[rows, heads, tokens, size]`.
const SWAP_HEADS_AND_TOKENS: [usize; 4] = [0, 2, 1, 3];

/// The nodes that give each output under its exported name, after `prefix`. Those of `placeholders` that the graph
/// lacks are given as empty tensors.
pub fn lower(
    graph: &Graph,
    plan: &WeightPlan,
    options: &Options,
    shared: &mut Initializers,
    prefix: &str,
    placeholders: &[NamedType],
) -> Result<Vec<Node>> {
    let onnx = Emitter::new(options.opset, shared, prefix);
    let symbols = symbols_of_inputs(graph, options);
    let mut lowering = Lowering { graph, users: graph.users(), plan, options, onnx, values: Vec::new(), symbols };

    let fused = if options.opset >= 23 { CachedAttention::find_all(graph, &lowering.users) } else { HashMap::new() };
    let inside_fused: HashSet<Id> = fused.values().flat_map(CachedAttention::inner_nodes).collect();

    let mut modules = graph.modules().peekable();
    for id in 0..graph.nodes.len() {
        // A node belongs to the next module that ends.
        while modules.next_if(|(_, end)| *end < id).is_some() {}
        lowering.onnx.enter(modules.peek().map_or("", |(module, _)| module));
        let value = match *plan.role(id) {
            Role::Stored(_) => None,
            Role::Lookup(encoding) => {
                let operands = &graph.nodes[id].operands;
                Some(lowering.lookup(operands[0], operands[1], encoding)?)
            }
            Role::Linear(plan) => Some(lowering.linear(id, plan)?),
            Role::Other if inside_fused.contains(&id) => None,
            Role::Other => Some(match fused.get(&id) {
                Some(attention) => lowering.cached_attention(attention)?,
                None => lowering.node(id)?,
            }),
        };
        lowering.values.push(value);
    }

    let exported = |name: &str| format!("{prefix}{}", options.rename(name));
    let mut outputs = Vec::new();
    for (name, id) in &graph.outputs {
        outputs.push((lowering.value(*id)?, exported(name)));
    }
    for port in placeholders {
        if !graph.outputs.iter().any(|(name, _)| *name == port.name) {
            outputs.push((lowering.onnx.floats(&[], &empty_shape(&port.ty)), exported(&port.name)));
        }
    }
    let modules = graph.modules().filter_map(|(module, id)| Some((lowering.values[id].clone()?, module))).collect();
    Ok(lowering.onnx.finish(outputs, modules))
}

struct Lowering<'a> {
    graph: &'a Graph,
    users: Vec<Vec<Id>>,
    plan: &'a WeightPlan,
    options: &'a Options,
    onnx: Emitter<'a>,
    /// Each node's value. A stored weight has none, since its form depends on what reads it, and nor has a node inside
    /// a fused operator.
    values: Vec<Option<Name>>,
    symbols: HashMap<Symbol, AxisOfValue>,
}

/// Where a symbol's length can be read at run time.
struct AxisOfValue {
    value: Name,
    axis: usize,
}

/// They are found before any node is lowered, since an input may define a symbol that an earlier node needs.
fn symbols_of_inputs(graph: &Graph, options: &Options) -> HashMap<Symbol, AxisOfValue> {
    let mut symbols = HashMap::new();
    for port in graph.input_ports() {
        for (axis, dim) in port.ty.shape.iter().enumerate() {
            if let Some(symbol) = dim.symbol() {
                symbols.entry(symbol).or_insert_with(|| AxisOfValue { value: options.rename(&port.name).into(), axis });
            }
        }
    }
    symbols
}

/// One row, with no tokens.
fn empty_shape(ty: &Type) -> Vec<usize> {
    let length = |dim: &Dim| match dim.fixed() {
        Some(length) => length,
        None if dim.symbol() == Some(Symbol::Batch) => 1,
        None => 0,
    };
    ty.shape.iter().map(length).collect()
}

/// The length of an axis that ONNX needs to know when the file is written.
fn fixed(dim: Dim) -> Result<usize> {
    dim.fixed().ok_or_else(|| unwritable(format!("an axis that must have a fixed length has {dim}")))
}

impl<'a> Lowering<'a> {
    fn ty(&self, id: Id) -> &'a Type {
        &self.graph.nodes[id].ty
    }

    fn value(&mut self, id: Id) -> Result<Name> {
        match &self.values[id] {
            Some(value) => Ok(value.clone()),
            None => self.float_weight(id),
        }
    }

    /// Any node that the plan for the weights has nothing to say about.
    fn node(&mut self, id: Id) -> Result<Name> {
        let node = &self.graph.nodes[id];
        let (operands, shape) = (&node.operands[..], &node.ty.shape);
        let values = operands.iter().map(|&operand| self.value(operand)).collect::<Result<Vec<_>>>()?;
        let inputs: Vec<&Name> = values.iter().collect();
        let input_shapes: Vec<&[Dim]> = operands.iter().map(|&operand| &self.ty(operand).shape[..]).collect();
        let on_axis = |axis: usize| [Attribute::int("axis", axis as i64)];

        Ok(match &node.op {
            Op::Weight { .. } | Op::Linear(_) => return Err(unwritable(format!("{:?} has no plan", node.op))),
            Op::Input { name, ty } => self.input(name, ty),
            Op::Constant { values: Literal::Ints(values), shape } => self.onnx.int_tensor(values, shape),
            Op::Constant { values: Literal::Floats(values), shape } => {
                self.onnx.floats(&values.iter().map(|value| value.0 as f32).collect::<Vec<_>>(), shape)
            }
            Op::Size(length) => self.scalar(*length)?,
            Op::Range(length) => self.range(*length)?,

            // ONNX Runtime does not fuse blocks into a product that a `Relu` follows.
            Op::Unary(Unary::Relu) if self.multiplies_blocks(operands[0]) => {
                self.onnx.op_with_number("Max", inputs[0], 0.0)
            }
            Op::Unary(kind) => self.unary(*kind, inputs[0]),
            Op::Binary(kind) => self.binary(*kind, node.ty.dtype, inputs[0], inputs[1]),
            Op::Compare(Compare::Equal) => self.onnx.op("Equal", &inputs),
            Op::Compare(Compare::Less) => self.onnx.op("Less", &inputs),
            Op::Select => self.onnx.op("Where", &inputs),
            Op::Cast(Dtype::Float) => self.onnx.cast(inputs[0], Element::Float32),
            Op::Cast(Dtype::Int) => self.onnx.cast(inputs[0], Element::Int64),
            Op::Cast(Dtype::Bool) => self.onnx.cast(inputs[0], Element::Bool),

            Op::Reshape(_) => self.reshape(inputs[0], input_shapes[0], shape)?,
            Op::Permute(axes) => self.onnx.transpose(inputs[0], axes),
            Op::Narrow { axis, start, length } => self.narrow(operands[0], *axis, *start, *length)?,
            Op::Concat { axis } => self.onnx.op_with("Concat", &inputs, on_axis(*axis)),
            Op::Expand(_) => self.expand(inputs[0], shape)?,
            Op::SplitHeads(_) => {
                let by_token =
                    self.reshape(inputs[0], input_shapes[0], &SWAP_HEADS_AND_TOKENS.map(|axis| shape[axis]))?;
                self.onnx.transpose(&by_token, &SWAP_HEADS_AND_TOKENS)
            }
            Op::MergeHeads => {
                let by_token = self.onnx.transpose(inputs[0], &SWAP_HEADS_AND_TOKENS);
                self.reshape(&by_token, &SWAP_HEADS_AND_TOKENS.map(|axis| input_shapes[0][axis]), shape)?
            }

            Op::Gather { axis } => self.onnx.op_with("Gather", &inputs, on_axis(*axis)),
            Op::TakeAlong => {
                let indices = self.expand(inputs[1], shape)?;
                self.onnx.op_with("GatherElements", &[inputs[0], &indices], on_axis(shape.len() - 1))
            }
            Op::Pick if input_shapes[1].is_empty() => self.onnx.op_with("Gather", &inputs, on_axis(1)),
            Op::Pick => self.pick_in_each_row(inputs[0], input_shapes[0], inputs[1])?,
            Op::Keep { fill } => {
                let mask = self.onnx.unsqueeze(inputs[1], &(2..shape.len() as i64).collect::<Vec<_>>());
                let fill = self.onnx.float(fill.0);
                self.onnx.op("Where", &[&mask, inputs[0], &fill])
            }
            Op::NonZero(count) => {
                let positions = self.onnx.op("NonZero", &inputs);
                let positions = self.onnx.squeeze(&positions, &[0]);
                self.symbols.insert(*count, AxisOfValue { value: positions.clone(), axis: 0 });
                positions
            }
            Op::TopK(count) => self.onnx.top_k(inputs[0], *count),
            Op::CumSum { axis } => {
                let axis = self.onnx.int(*axis as i64);
                self.onnx.op("CumSum", &[inputs[0], &axis])
            }
            Op::Reduce { kind, axis } => self.onnx.reduce(*kind, inputs[0], *axis as i64),

            Op::MatMul => self.onnx.op("MatMul", &inputs),
            Op::LayerNorm { epsilon } => self.layer_norm(&inputs, epsilon.0, shape[shape.len() - 1])?,
            Op::RmsNorm { epsilon } => self.rms_norm(inputs[0], inputs[1], epsilon.0),
            Op::Rotary => self.rotary(inputs[0], inputs[1], inputs[2], shape)?,
            Op::Attention(settings) => self.attention(&AttentionOp::new(settings, &values, &input_shapes))?,
            Op::AttentionByRows(settings) => self.attention_by_rows(settings, &values, &input_shapes)?,
            Op::AttentionWeights(settings) => {
                self.attention_weights(&AttentionOp::new(settings, &values, &input_shapes))?
            }
        })
    }

    fn multiplies_blocks(&self, id: Id) -> bool {
        matches!(self.plan.role(id), Role::Linear(plan) if plan.product == Product::Blocks)
    }

    fn input(&mut self, name: &str, ty: &Type) -> Name {
        let input = Name::from(self.options.rename(name));
        if (ty.dtype, self.options.input_type) == (Dtype::Int, InputType::Int32) {
            self.onnx.cast(&input, Element::Int64)
        } else {
            input
        }
    }

    fn binary(&mut self, kind: Binary, dtype: Dtype, a: &Name, b: &Name) -> Name {
        let operator = match kind {
            Binary::Min | Binary::Max if dtype == Dtype::Int && self.onnx.opset < 12 => {
                let less = self.onnx.op("Less", &[a, b]);
                return self.onnx.op("Where", &if kind == Binary::Min { [&less, a, b] } else { [&less, b, a] });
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
        self.onnx.op(operator, &[a, b])
    }

    fn pick_in_each_row(&mut self, x: &Name, shape: &[Dim], index: &Name) -> Result<Name> {
        let flat = self.reshape(x, shape, &[shape[0] * shape[1], shape[2]])?;
        let (rows, tokens) = (self.range(shape[0])?, self.scalar(shape[1])?);
        let row_starts = self.onnx.op("Mul", &[&rows, &tokens]);
        let positions = self.onnx.op("Add", &[&row_starts, index]);
        Ok(self.onnx.op("Gather", &[&flat, &positions]))
    }
}
