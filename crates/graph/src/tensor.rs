//! Copyable handles with operators, so that a layer reads like its formula. [`Op`] defines each method.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Not, Sub};

use crate::{Attention, Binary, Builder, Compare, Dim, Dtype, Id, Layout, Op, Reduce, Symbol, Unary};

/// A value in a graph under construction.
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(crate) builder: &'g Builder,
    pub(crate) id: Id,
}

/// Which keys each query sees, and what is added to its scores. The default is every key, and nothing.
#[derive(Clone, Copy, Default)]
pub struct AttentionMask<'g> {
    /// `[rows, keys]`, true at real tokens.
    pub keys: Option<Tensor<'g>>,
    pub causal: bool,
    /// The greatest distance at which a key is seen.
    pub window: Option<usize>,
    /// Whether a query sees its own position even where that is padding.
    pub sees_self: bool,
    /// Rank 4, added to the scaled scores.
    pub bias: Option<Tensor<'g>>,
}

impl<'g> Tensor<'g> {
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    pub fn dtype(self) -> Dtype {
        self.builder.type_of(self.id).dtype
    }

    pub fn shape(self) -> Vec<Dim> {
        self.builder.type_of(self.id).shape
    }

    /// The length of an axis. If there is no such axis, the builder will give an error in place of a graph.
    pub fn dim(self, axis: usize) -> Dim {
        match self.shape().get(axis) {
            Some(&dim) => dim,
            None => {
                self.note_missing(&format!("axis {axis}"));
                Dim::UNDEFINED
            }
        }
    }

    /// The length of the last axis. Unless that is fixed, the builder will give an error in place of a graph.
    pub fn width(self) -> usize {
        match self.shape().last().and_then(|dim| dim.fixed()) {
            Some(width) => width,
            None => {
                self.note_missing("fixed width");
                0
            }
        }
    }

    fn note_missing(self, what: &str) {
        self.builder.note(format!("a value of the shape {:?} has no {what}", self.shape()));
    }

    /// Marks this as the output of one of transformers' modules. The first name that a value gets stays.
    pub fn named(self, module: &str) -> Self {
        self.builder.name(self.id, module);
        self
    }

    fn apply(self, op: Op, others: impl IntoIterator<Item = Self>) -> Self {
        self.builder.push(op, &[self].into_iter().chain(others).collect::<Vec<_>>())
    }

    pub fn unary(self, kind: Unary) -> Self {
        self.apply(Op::Unary(kind), [])
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    pub fn tanh(self) -> Self {
        self.unary(Unary::Tanh)
    }

    pub fn min(self, other: impl Operand<'g>) -> Self {
        self.apply(Op::Binary(Binary::Min), [other.record(self.builder)])
    }

    pub fn max(self, other: impl Operand<'g>) -> Self {
        self.apply(Op::Binary(Binary::Max), [other.record(self.builder)])
    }

    pub fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.max(low).min(high)
    }

    pub fn equals(self, other: impl Operand<'g>) -> Self {
        self.apply(Op::Compare(Compare::Equal), [other.record(self.builder)])
    }

    pub fn less(self, other: impl Operand<'g>) -> Self {
        self.apply(Op::Compare(Compare::Less), [other.record(self.builder)])
    }

    pub fn greater(self, other: impl Operand<'g>) -> Self {
        other.record(self.builder).less(self)
    }

    pub fn select(self, if_true: impl Operand<'g>, if_false: impl Operand<'g>) -> Self {
        self.apply(Op::Select, [if_true.record(self.builder), if_false.record(self.builder)])
    }

    pub fn cast(self, dtype: Dtype) -> Self {
        if self.dtype() == dtype { self } else { self.apply(Op::Cast(dtype), []) }
    }

    pub fn reshape(self, shape: Vec<Dim>) -> Self {
        if self.shape() == shape { self } else { self.apply(Op::Reshape(shape), []) }
    }

    /// Adds an axis of length one.
    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        if axis <= shape.len() {
            shape.insert(axis, 1.into());
        } else {
            self.note_missing(&format!("place for an axis {axis}"));
        }
        self.reshape(shape)
    }

    /// Drops an axis of length one.
    pub fn squeeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        if axis < shape.len() {
            shape.remove(axis);
        } else {
            self.note_missing(&format!("axis {axis}"));
        }
        self.reshape(shape)
    }

    pub fn permute(self, axes: &[usize]) -> Self {
        self.apply(Op::Permute(axes.into()), [])
    }

    pub fn narrow(self, axis: usize, start: impl Into<Dim>, length: impl Into<Dim>) -> Self {
        let (start, length) = (start.into(), length.into());
        if start == 0.into() && length == self.dim(axis) {
            self
        } else {
            self.apply(Op::Narrow { axis, start, length }, [])
        }
    }

    pub fn expand(self, shape: Vec<Dim>) -> Self {
        if self.shape() == shape { self } else { self.apply(Op::Expand(shape), []) }
    }

    pub fn split_heads(self, heads: usize) -> Self {
        self.apply(Op::SplitHeads(heads), [])
    }

    pub fn merge_heads(self) -> Self {
        self.apply(Op::MergeHeads, [])
    }

    /// With axis 0, an embedding.
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.apply(Op::Gather { axis }, [indices])
    }

    pub fn take_along(self, indices: Self) -> Self {
        self.apply(Op::TakeAlong, [indices])
    }

    /// How a head reads one token. Passes rely on this op to tell which tokens matter.
    pub fn pick(self, index: impl Operand<'g>) -> Self {
        self.apply(Op::Pick, [index.record(self.builder)])
    }

    /// How padding is blanked before tokens are mixed. Passes rely on this op to tell which tokens matter.
    pub fn keep(self, mask: Self, fill: f64) -> Self {
        self.apply(Op::Keep { fill: fill.into() }, [mask])
    }

    pub fn nonzero(self, count: Symbol) -> Self {
        self.apply(Op::NonZero(count), [])
    }

    pub fn top_k(self, count: usize) -> Self {
        self.apply(Op::TopK(count), [])
    }

    pub fn softmax(self, axis: usize) -> Self {
        let powers = (self - self.reduce(Reduce::Max, axis)).unary(Unary::Exp);
        powers / powers.reduce(Reduce::Sum, axis)
    }

    pub fn cumsum(self, axis: usize) -> Self {
        self.apply(Op::CumSum { axis }, [])
    }

    pub fn reduce(self, kind: Reduce, axis: usize) -> Self {
        self.apply(Op::Reduce { kind, axis }, [])
    }

    pub fn matmul(self, other: Self) -> Self {
        self.apply(Op::MatMul, [other])
    }

    pub fn linear(self, layout: Layout, weight: Self, bias: Option<Self>) -> Self {
        self.apply(Op::Linear(layout), [weight].into_iter().chain(bias))
    }

    pub fn layer_norm(self, weight: Self, bias: Option<Self>, epsilon: f64) -> Self {
        self.apply(Op::LayerNorm { epsilon: epsilon.into() }, [weight].into_iter().chain(bias))
    }

    pub fn rms_norm(self, weight: Self, epsilon: f64) -> Self {
        self.apply(Op::RmsNorm { epsilon: epsilon.into() }, [weight])
    }

    pub fn rotary(self, cos: Self, sin: Self) -> Self {
        self.apply(Op::Rotary, [cos, sin])
    }

    /// With `self` as the queries: the output, and the probabilities, which cost nothing unless they are used.
    pub fn attend(self, key: Self, value: Self, scale: f64, mask: AttentionMask<'g>) -> (Self, Self) {
        let AttentionMask { keys, causal, window, sees_self, bias } = mask;
        let (masked, biased) = (keys.is_some(), bias.is_some());
        let settings = Attention { scale: scale.into(), causal, window, sees_self, masked, biased };
        let record = |op| self.apply(op, [key, value].into_iter().chain(keys).chain(bias));
        (record(Op::Attention(settings)), record(Op::AttentionWeights(settings)))
    }
}

/// A tensor, or a number that stands for a scalar one.
pub trait Operand<'g> {
    fn record(self, builder: &'g Builder) -> Tensor<'g>;
}

impl<'g> Operand<'g> for Tensor<'g> {
    fn record(self, _: &'g Builder) -> Self {
        self
    }
}

impl<'g> Operand<'g> for f64 {
    fn record(self, builder: &'g Builder) -> Tensor<'g> {
        builder.float(self)
    }
}

macro_rules! integer_operands {
    ($($integer:ty),*) => {$(
        impl<'g> Operand<'g> for $integer {
            fn record(self, builder: &'g Builder) -> Tensor<'g> {
                builder.int(self)
            }
        }
    )*};
}
integer_operands!(i32, i64, usize, Dim);

macro_rules! operators {
    ($($operator:ident $method:ident $kind:ident),*) => {$(
        impl<'g, T: Operand<'g>> $operator<T> for Tensor<'g> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.apply(Op::Binary(Binary::$kind), [other.record(self.builder)])
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or);

impl Not for Tensor<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
