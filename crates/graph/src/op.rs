//! The ops. Each back end is one exhaustive `match` over [`Op`].

use serde::{Deserialize, Serialize};

use crate::{Dim, Dtype, Symbol, Type};

/// A float that ops can be compared and hashed by.
pub type Real = ordered_float::OrderedFloat<f64>;

/// One step of a graph. Each variant lists its operands; those in brackets are optional.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    Input {
        name: String,
        ty: Type,
    },
    /// A tensor of the checkpoint, viewed in `shape`.
    Weight {
        name: String,
        shape: Vec<usize>,
    },
    Constant {
        values: Literal,
        shape: Vec<usize>,
    },
    /// An integer scalar.
    Size(Dim),
    /// The integers from zero up to, and without, the length.
    Range(Dim),

    /// `x`
    Unary(Unary),
    /// `a, b`, broadcast
    Binary(Binary),
    /// `a, b`, broadcast
    Compare(Compare),
    /// `condition, if_true, if_false`, broadcast
    Select,
    /// `x`
    Cast(Dtype),

    /// `x`
    Reshape(Vec<Dim>),
    /// `x`
    Permute(Vec<usize>),
    /// `x`
    Narrow {
        axis: usize,
        start: Dim,
        length: Dim,
    },
    /// `x...`
    Concat {
        axis: usize,
    },
    /// `x`
    Expand(Vec<Dim>),
    /// `x`: `[rows, tokens, heads * size]` to `[rows, heads, tokens, size]`
    SplitHeads(usize),
    /// `x`: the inverse of [`Op::SplitHeads`]
    MergeHeads,

    /// `x, indices`: the indices' shape takes the place of the axis. Indices are never negative.
    Gather {
        axis: usize,
    },
    /// `x, indices` of the same rank: for each position of the indices, an element along the last axis of `x`.
    /// The indices are broadcast to the other axes of `x`.
    TakeAlong,
    /// `x, index`: one token from each row of `[rows, tokens, width]`. The index is a scalar or `[rows]`.
    Pick,
    /// `x, mask`: `[rows, tokens, ...]` where the `[rows, tokens]` mask is true, and `fill` elsewhere.
    Keep {
        fill: Real,
    },
    /// `mask`: the positions at which a vector is true. Their count defines the symbol.
    NonZero(Symbol),
    /// `x`: the places of so many greatest elements along the last axis, from the greatest on.
    TopK(usize),
    /// `x`
    CumSum {
        axis: usize,
    },
    /// `x`; the axis stays, with length one.
    Reduce {
        kind: Reduce,
        axis: usize,
    },

    /// `a, b`, with leading axes broadcast
    MatMul,
    /// `x, weight, [bias]`
    Linear(Layout),
    /// `x, weight, [bias]`, over the last axis
    LayerNorm {
        epsilon: Real,
    },
    /// `x, weight`, over the last axis
    RmsNorm {
        epsilon: Real,
    },
    /// `x, cos, sin`: rotates the two halves of each head of `[rows, heads, tokens, size]`.
    /// `cos` and `sin` are `[rows or 1, tokens, size / 2]`.
    Rotary,
    /// `query, key, value, [key mask], [bias]`
    Attention(Attention),
    /// `kept, query, key, value, key mask, [bias]`: self-attention whose result matters only where the `[rows, tokens]`
    /// mask `kept` is true, which includes every key that is seen. So each row may be cut to its own length.
    AttentionByRows(Attention),
    /// `query, key, value, [key mask], [bias]`: the `[rows, heads, queries, keys]` probabilities.
    AttentionWeights(Attention),
}

/// Scaled dot-product attention over `[rows, heads, tokens, size]`.
///
/// Keys and values may have fewer heads, each serving a run of query heads. The queries are the last tokens of the
/// keys. A query with no key to see gives zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    /// Multiplies the dot products, before the bias is added.
    pub scale: Real,
    pub causal: bool,
    /// The greatest distance at which a key is seen.
    pub window: Option<usize>,
    /// Whether a query sees its own position even where that is masked.
    pub sees_self: bool,
    /// Whether a `[rows, keys]` boolean mask is among the operands.
    pub masked: bool,
    /// Whether a rank-4 bias, broadcast to the scores, is among the operands.
    pub biased: bool,
}

impl Attention {
    /// The key mask among an attention op's operands.
    pub fn mask<'a, T>(&self, operands: &'a [T]) -> Option<&'a T> {
        operands.get(3).filter(|_| self.masked)
    }

    /// The bias among an attention op's operands.
    pub fn bias<'a, T>(&self, operands: &'a [T]) -> Option<&'a T> {
        operands.last().filter(|_| self.biased)
    }

    /// Both of those.
    pub fn extras<'a, T>(&self, operands: &'a [T]) -> (Option<&'a T>, Option<&'a T>) {
        (self.mask(operands), self.bias(operands))
    }
}

/// How a linear layer's weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    /// `[outputs, inputs]`, as in `torch.nn.Linear`.
    OutputsFirst,
    /// `[inputs, outputs]`, as in GPT-2.
    InputsFirst,
}

impl Layout {
    pub fn outputs_axis(self) -> usize {
        match self {
            Self::OutputsFirst => 0,
            Self::InputsFirst => 1,
        }
    }

    pub fn inputs_axis(self) -> usize {
        1 - self.outputs_axis()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Literal {
    Floats(Vec<Real>),
    Ints(Vec<i64>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::VariantArray)]
pub enum Unary {
    Not,
    Abs,
    Sqrt,
    Exp,
    /// The logarithm of one more.
    Log1p,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Relu,
    Silu,
    /// With the error function.
    Gelu,
    /// With the hyperbolic tangent.
    GeluTanh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::VariantArray)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Floats only, since the back ends round integers differently.
    Div,
    Min,
    Max,
    And,
    Or,
}

/// Comparisons of integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::VariantArray)]
pub enum Compare {
    Equal,
    Less,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::VariantArray)]
pub enum Reduce {
    Sum,
    Max,
    /// Floats only.
    Mean,
}
