//! Activations, by transformers' names.

use lockstep_graph::{Tensor, Unary};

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
    #[strum(serialize = "silu", serialize = "swish")]
    Silu,
    Sigmoid,
    Tanh,
    #[strum(serialize = "linear", serialize = "identity")]
    Linear,
}

impl Activation {
    pub fn of(self, x: Tensor<'_>) -> Tensor<'_> {
        x.unary(match self {
            Self::Gelu => Unary::Gelu,
            Self::GeluTanh => Unary::GeluTanh,
            Self::Relu => Unary::Relu,
            Self::Silu => Unary::Silu,
            Self::Sigmoid => Unary::Sigmoid,
            Self::Tanh => Unary::Tanh,
            Self::QuickGelu => return x * (x * 1.702).unary(Unary::Sigmoid),
            Self::Linear => return x,
        })
    }
}
