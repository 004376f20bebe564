//! Runs a graph as it is defined, on libtorch's own kernels: one exhaustive `match` over the ops.

use lockstep_graph::{Arithmetic, Binary, Compare, Dim, Dtype, Graph, Layout, Literal, Node, Op, Reduce, Sizes, Unary};
use lockstep_worker::wire::Named;
use tch::{Device, Kind, TchError, Tensor};

use crate::weights::Weights;
use crate::{Result, arrays, attention};

/// The graph's outputs, or with `trace` each module's.
pub fn run(graph: &Graph, weights: &mut Weights, arithmetic: Arithmetic, inputs: &Named, trace: bool) -> Result<Named> {
    let wanted: Vec<_> = if trace {
        graph.modules().collect()
    } else {
        graph.outputs.iter().map(|(name, id)| (name.as_str(), *id)).collect()
    };
    let mut last_use: Vec<_> = graph.users().iter().map(|users| users.last().copied()).collect();
    wanted.iter().for_each(|(_, id)| last_use[*id] = None);

    let mut run = Run { weights, arithmetic, inputs, sizes: Sizes::new() };
    // An input's shape may define a symbol that an earlier node needs.
    for port in graph.input_ports() {
        let lengths = port.ty.shape.iter().zip(run.input(&port.name)?.shape());
        run.sizes.extend(lengths.filter_map(|(dim, &length)| Some((dim.symbol()?, length as i64))));
    }
    let mut values: Vec<Option<Tensor>> = Vec::new();
    for (id, node) in graph.nodes.iter().enumerate() {
        let operands: Option<Vec<_>> = node.operands.iter().map(|&operand| values[operand].as_ref()).collect();
        let value = run.node(node, &operands.ok_or("a value was freed too early")?)?;
        values.push(Some(value));
        node.operands
            .iter()
            .filter(|&&operand| last_use[operand] == Some(id))
            .for_each(|&operand| values[operand] = None);
    }
    let output = |(name, id): (&str, usize)| {
        Ok((name.into(), arrays::to_array(values[id].as_ref().ok_or("an output was freed")?)?))
    };
    wanted.into_iter().map(output).collect()
}

struct Run<'a> {
    weights: &'a mut Weights,
    arithmetic: Arithmetic,
    inputs: &'a Named,
    sizes: Sizes,
}

impl<'a> Run<'a> {
    fn input(&self, name: &str) -> Result<&'a lockstep_graph::Array> {
        Ok(&self.inputs.iter().find(|(own, _)| own == name).ok_or_else(|| format!("the input {name} is missing"))?.1)
    }

    fn length(&self, dim: Dim) -> Result<i64> {
        Ok(dim.evaluate(&self.sizes).ok_or_else(|| format!("no input gives {dim}"))?)
    }

    fn kind(&self, dtype: Dtype) -> Kind {
        match dtype {
            Dtype::Float if self.arithmetic == Arithmetic::Double => Kind::Double,
            Dtype::Float => Kind::Float,
            Dtype::Int => Kind::Int64,
            Dtype::Bool => Kind::Bool,
        }
    }

    fn node(&mut self, node: &Node, x: &[&Tensor]) -> Result<Tensor> {
        if let Op::NonZero(count) = node.op {
            self.sizes.insert(count, x[0].f_count_nonzero(None)?.f_int64_value(&[])?);
        }
        let shape = node.ty.shape.iter().map(|&dim| self.length(dim)).collect::<Result<Vec<_>>>()?;
        let (kind, width) = (self.kind(node.ty.dtype), &shape[shape.len().saturating_sub(1)..]);
        Ok(match &node.op {
            Op::Input { name, .. } => arrays::to_tensor(self.input(name)?)?.f_to_kind(kind),
            Op::Weight { name, .. } => self.weights.get(name, kind)?.f_reshape(&shape),
            Op::Constant { values: Literal::Ints(values), .. } => Tensor::f_from_slice(values)?.f_reshape(&shape),
            // Constants are f32 like weights, so that f64 computes the same function.
            Op::Constant { values: Literal::Floats(values), .. } => {
                let values: Vec<_> = values.iter().map(|value| value.0 as f32).collect();
                Tensor::f_from_slice(&values)?.f_reshape(&shape)?.f_to_kind(kind)
            }
            Op::Size(length) => Tensor::f_from_slice(&[self.length(*length)?])?.f_reshape(&shape),
            Op::Range(_) => Tensor::f_arange(shape[0], (kind, Device::Cpu)),

            Op::Unary(kind) => unary(*kind, x[0]),
            Op::Binary(kind) => binary(*kind, x[0], x[1]),
            Op::Compare(Compare::Equal) => x[0].f_eq_tensor(x[1]),
            Op::Compare(Compare::Less) => x[0].f_lt_tensor(x[1]),
            Op::Select => x[1].f_where_self(x[0], x[2]),
            Op::Cast(_) => x[0].f_to_kind(kind),

            Op::Reshape(_) => x[0].f_reshape(&shape),
            Op::Permute(axes) => x[0].f_permute(axes.iter().map(|&axis| axis as i64).collect::<Vec<_>>()),
            Op::Narrow { axis, start, .. } => x[0].f_narrow(*axis as i64, self.length(*start)?, shape[*axis]),
            Op::Concat { axis } => Tensor::f_cat(x, *axis as i64),
            Op::Expand(_) => x[0].f_expand(&shape, false),
            Op::SplitHeads(_) => x[0].f_reshape([shape[0], shape[2], shape[1], shape[3]])?.f_transpose(1, 2),
            Op::MergeHeads => x[0].f_transpose(1, 2)?.f_reshape(&shape),

            Op::Gather { axis } => x[0].f_index_select(*axis as i64, &x[1].f_reshape([-1])?)?.f_reshape(&shape),
            Op::TakeAlong => x[0].f_take_along_dim(x[1], -1),
            Op::Pick => x[0].f_take_along_dim(&x[1].f_reshape([-1, 1, 1])?, 1)?.f_reshape(&shape),
            Op::Keep { fill } => {
                let spread: Vec<_> =
                    shape.iter().enumerate().map(|(axis, &length)| if axis < 2 { length } else { 1 }).collect();
                x[0].f_masked_fill(&x[1].f_logical_not()?.f_reshape(spread)?, fill.0)
            }
            Op::NonZero(_) => x[0].f_nonzero()?.f_reshape(&shape),
            Op::CumSum { axis } => x[0].f_cumsum(*axis as i64, kind),
            Op::Reduce { kind: Reduce::Sum, axis } => x[0].f_sum_dim_intlist(*axis as i64, true, kind),
            Op::Reduce { kind: Reduce::Mean, axis } => x[0].f_mean_dim(*axis as i64, true, kind),
            Op::Reduce { kind: Reduce::Max, axis } => x[0].f_amax(*axis as i64, true),

            Op::MatMul => x[0].f_matmul(x[1]),
            Op::Linear(layout) => linear(*layout, x, self.arithmetic),
            Op::LayerNorm { epsilon } => x[0].f_layer_norm(width, Some(x[1]), x.get(2).copied(), epsilon.0, false),
            Op::RmsNorm { epsilon } => x[0].f_rms_norm(width, Some(x[1]), epsilon.0),
            Op::Rotary => rotary(x[0], &x[1].f_unsqueeze(1)?, &x[2].f_unsqueeze(1)?, shape[3] / 2),
            Op::Attention(settings) => attention::mix(settings, x),
            Op::AttentionWeights(settings) => attention::probabilities(settings, x),
        }?)
    }
}

fn linear(layout: Layout, x: &[&Tensor], arithmetic: Arithmetic) -> std::result::Result<Tensor, TchError> {
    let (weight, bias) =
        (if layout == Layout::InputsFirst { x[1].f_tr()? } else { x[1].shallow_clone() }, x.get(2).copied());
    // Over twice as fast on AMD's processors. Not every libtorch is built with it.
    let on_onednn = || {
        x[0].f_contiguous()?.f_to_mkldnn(Kind::Float)?.f_mkldnn_linear(&weight, bias)?.f_to_dense(Kind::Float, false)
    };
    (arithmetic == Arithmetic::Fast)
        .then(on_onednn)
        .and_then(|product| product.ok())
        .map_or_else(|| x[0].f_linear(&weight, bias), Ok)
}

fn unary(kind: Unary, x: &Tensor) -> std::result::Result<Tensor, TchError> {
    match kind {
        Unary::Not => x.f_logical_not(),
        Unary::Abs => x.f_abs(),
        Unary::Sqrt => x.f_sqrt(),
        Unary::Sin => x.f_sin(),
        Unary::Cos => x.f_cos(),
        Unary::Tanh => x.f_tanh(),
        Unary::Sigmoid => x.f_sigmoid(),
        Unary::Relu => x.f_relu(),
        Unary::Silu => x.f_silu(),
        Unary::Gelu => x.f_gelu("none"),
        Unary::GeluTanh => x.f_gelu("tanh"),
    }
}

fn binary(kind: Binary, a: &Tensor, b: &Tensor) -> std::result::Result<Tensor, TchError> {
    match kind {
        Binary::Add => a.f_add(b),
        Binary::Sub => a.f_sub(b),
        Binary::Mul => a.f_mul(b),
        Binary::Div => a.f_div(b),
        Binary::Min => a.f_minimum(b),
        Binary::Max => a.f_maximum(b),
        Binary::And => a.f_logical_and(b),
        Binary::Or => a.f_logical_or(b),
    }
}

fn rotary(x: &Tensor, cos: &Tensor, sin: &Tensor, half: i64) -> std::result::Result<Tensor, TchError> {
    let (a, b) = (x.f_narrow(3, 0, half)?, x.f_narrow(3, half, half)?);
    Tensor::f_cat(&[a.f_mul(cos)?.f_sub(&b.f_mul(sin)?)?, b.f_mul(cos)?.f_add(&a.f_mul(sin)?)?], 3)
}
