//! Computes a node as it is defined, on libtorch's own kernels: one exhaustive `match` over the ops.

use lockstep_graph::{Binary, Compare, Dim, Dtype, Graph, Literal, Node, Op, Reduce, Sizes, Unary};
use lockstep_interface::Arithmetic;
use lockstep_wire::Named;
use tch::{Device, Kind, TchError, Tensor};

use crate::{Result, arrays, attention, linear};

/// One call's inputs, and the lengths that they give the symbols.
pub struct Batch<'a> {
    arithmetic: Arithmetic,
    inputs: &'a Named,
    sizes: Sizes,
}

impl<'a> Batch<'a> {
    pub fn new(graph: &Graph, inputs: &'a Named, arithmetic: Arithmetic) -> Result<Self> {
        let mut batch = Self { arithmetic, inputs, sizes: Sizes::new() };
        // An input's shape may define a symbol that an earlier node needs.
        for port in graph.input_ports() {
            let lengths = port.ty.shape.iter().zip(batch.input(&port.name)?.shape());
            batch.sizes.extend(lengths.filter_map(|(dim, &length)| Some((dim.symbol()?, length as i64))));
        }
        Ok(batch)
    }

    fn input(&self, name: &str) -> Result<&'a lockstep_interface::Array> {
        Ok(&self.inputs.iter().find(|(own, _)| own == name).ok_or_else(|| format!("the input {name} is missing"))?.1)
    }

    fn length(&self, dim: Dim) -> Result<i64> {
        Ok(dim.evaluate(&self.sizes).ok_or_else(|| format!("no input gives {dim}"))?)
    }

    pub fn shape(&self, node: &Node) -> Result<Vec<i64>> {
        node.ty.shape.iter().map(|&dim| self.length(dim)).collect()
    }

    pub fn node(&mut self, node: &Node, x: &[&Tensor]) -> Result<Tensor> {
        if let Op::NonZero(count) = node.op {
            self.sizes.insert(count, x[0].f_count_nonzero(None)?.f_int64_value(&[])?);
        }
        let shape = self.shape(node)?;
        let (kind, width) = (kind(node.ty.dtype, self.arithmetic), &shape[shape.len().saturating_sub(1)..]);
        Ok(match &node.op {
            Op::Input { name, .. } => arrays::to_tensor(self.input(name)?)?.f_to_kind(kind),
            Op::Weight { name, .. } => return Err(format!("the weight {name} is read, not computed").into()),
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
            Op::TopK(count) => x[0].f_topk(*count as i64, -1, true, true).map(|(_, places)| places),
            Op::CumSum { axis } => x[0].f_cumsum(*axis as i64, kind),
            Op::Reduce { kind: Reduce::Sum, axis } => x[0].f_sum_dim_intlist(*axis as i64, true, kind),
            Op::Reduce { kind: Reduce::Mean, axis } => x[0].f_mean_dim(*axis as i64, true, kind),
            Op::Reduce { kind: Reduce::Max, axis } => x[0].f_amax(*axis as i64, true),

            Op::MatMul => x[0].f_matmul(x[1]),
            Op::Linear(layout) => linear::product(x[0], x[1], x.get(2).copied(), *layout, self.arithmetic),
            Op::LayerNorm { epsilon } => x[0].f_layer_norm(width, Some(x[1]), x.get(2).copied(), epsilon.0, false),
            Op::RmsNorm { epsilon } => x[0].f_rms_norm(width, Some(x[1]), epsilon.0),
            Op::Rotary => rotary(x[0], &x[1].f_unsqueeze(1)?, &x[2].f_unsqueeze(1)?, shape[3] / 2),
            Op::Attention(settings) => attention::attend(settings, x),
            Op::AttentionByRows(settings) => attention::attend(settings, &x[1..]),
            Op::AttentionWeights(settings) => attention::probabilities(settings, x),
        }?)
    }
}

pub fn kind(dtype: Dtype, arithmetic: Arithmetic) -> Kind {
    match dtype {
        Dtype::Float if arithmetic == Arithmetic::Double => Kind::Double,
        Dtype::Float => Kind::Float,
        Dtype::Int => Kind::Int64,
        Dtype::Bool => Kind::Bool,
    }
}

fn unary(kind: Unary, x: &Tensor) -> std::result::Result<Tensor, TchError> {
    match kind {
        Unary::Not => x.f_logical_not(),
        Unary::Abs => x.f_abs(),
        Unary::Sqrt => x.f_sqrt(),
        Unary::Exp => x.f_exp(),
        Unary::Log1p => x.f_log1p(),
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
