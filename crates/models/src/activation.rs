//! Activations, by transformers' names.

use lockstep_graph::{Tensor, Unary};

/// The slope of `torch.nn.LeakyReLU` below zero, unless it is given another.
const NEGATIVE_SLOPE: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Activation {
    #[strum(serialize = "gelu", serialize = "gelu_python")]
    Gelu,
    #[strum(serialize = "gelu_new", serialize = "gelu_fast", serialize = "gelu_accurate")]
    #[strum(serialize = "gelu_pytorch_tanh", serialize = "gelu_python_tanh")]
    GeluTanh,
    QuickGelu,
    Relu,
    LeakyRelu,
    #[strum(serialize = "silu", serialize = "swish")]
    Silu,
    Sigmoid,
    Tanh,
    #[strum(serialize = "linear", serialize = "identity")]
    Linear,
}

impl Activation {
    pub fn of(self, x: Tensor<'_>) -> Tensor<'_> {
        match self {
            Self::Gelu => x.unary(Unary::Gelu),
            Self::GeluTanh => x.unary(Unary::GeluTanh),
            Self::QuickGelu => x * (x * 1.702).unary(Unary::Sigmoid),
            Self::Relu => x.unary(Unary::Relu),
            Self::LeakyRelu => x.max(x * NEGATIVE_SLOPE),
            Self::Silu => x.unary(Unary::Silu),
            Self::Sigmoid => x.unary(Unary::Sigmoid),
            Self::Tanh => x.tanh(),
            Self::Linear => x,
        }
    }
}
