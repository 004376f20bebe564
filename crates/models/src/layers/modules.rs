//! Linear layers and norms, described before they are run, so that one layer serves families that differ in them.

use lockstep_graph::Tensor;

use crate::scope::Scope;

#[derive(Clone, Copy)]
pub enum Linear {
    /// `torch.nn.Linear`
    Plain { name: &'static str, bias: bool },
    /// transformers' `Conv1D`
    Conv1d { name: &'static str },
}

impl Linear {
    pub const fn new(name: &'static str) -> Self {
        Self::with_bias(name, true)
    }

    pub const fn with_bias(name: &'static str, bias: bool) -> Self {
        Self::Plain { name, bias }
    }

    pub fn forward<'g>(self, scope: &Scope<'g>, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
        match self {
            Self::Plain { name, bias } => scope.linear_with(name, x, outputs, bias),
            Self::Conv1d { name } => scope.conv1d(name, x, outputs),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Norm {
    Layer {
        name: &'static str,
        epsilon: f64,
        bias: bool,
    },
    Rms {
        name: &'static str,
        epsilon: f64,
    },
    /// The same with one added to the stored weight.
    RmsPlusOne {
        name: &'static str,
        epsilon: f64,
    },
}

impl Norm {
    pub const fn layer(name: &'static str, epsilon: f64) -> Self {
        Self::Layer { name, epsilon, bias: true }
    }

    pub fn forward<'g>(self, scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
        match self {
            Self::Layer { name, epsilon, bias } => scope.layer_norm_with(name, x, epsilon, bias),
            Self::Rms { name, epsilon } => scope.rms_norm(name, x, epsilon),
            Self::RmsPlusOne { name, epsilon } => {
                scope.name(name, x.rms_norm(scope.at(name).weight("weight", &[x.width()]) + 1.0, epsilon))
            }
        }
    }
}
