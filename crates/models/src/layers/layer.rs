//! A transformer layer: attention and an MLP, each inside a pre-norm or post-norm residual connection.

use lockstep_graph::{AttentionMask, Tensor};

use super::rope::Rope;
use super::{Attention, Mlp, Norm};
use crate::forward::Forward;
use crate::scope::Scope;

#[derive(Clone, Copy)]
pub struct Layer {
    pub attention: Attention,
    pub attention_residual: Residual,
    pub mlp: Mlp,
    pub mlp_residual: Residual,
}

/// A residual connection, and where its norm is.
#[derive(Clone, Copy)]
pub enum Residual {
    /// `x + sublayer(norm(x))`
    PreNorm(Norm),
    /// `norm(sublayer(x) + x)`
    PostNorm(Norm),
    /// `x + after(sublayer(before(x)))`
    BetweenNorms { before: Norm, after: Norm },
    /// `x + sublayer(x)`
    Plain,
}

impl Residual {
    pub fn around<'g>(
        self,
        scope: &Scope<'g>,
        x: Tensor<'g>,
        sublayer: impl FnOnce(Tensor<'g>) -> Tensor<'g>,
    ) -> Tensor<'g> {
        match self {
            Self::PreNorm(norm) => x + sublayer(norm.forward(scope, x)),
            Self::PostNorm(norm) => norm.forward(scope, sublayer(x) + x),
            Self::BetweenNorms { before, after } => x + after.forward(scope, sublayer(before.forward(scope, x))),
            Self::Plain => x + sublayer(x),
        }
    }
}

impl Layer {
    /// Runs the modules `0`, `1` and so on of `scope` in turn, with no rotary positions.
    pub fn stack<'g>(
        &self,
        scope: &Scope<'g>,
        forward: &Forward<'g>,
        mut x: Tensor<'g>,
        mask: AttentionMask<'g>,
        num_layers: usize,
    ) -> Tensor<'g> {
        for index in 0..num_layers {
            x = self.forward(&scope.at(index), forward, x, mask, None);
        }
        x
    }

    pub fn forward<'g>(
        &self,
        scope: &Scope<'g>,
        forward: &Forward<'g>,
        x: Tensor<'g>,
        mask: AttentionMask<'g>,
        rope: Option<Rope<'g>>,
    ) -> Tensor<'g> {
        self.feed_forward(scope, self.self_attention(scope, forward, x, mask, rope))
    }

    /// The first half of the layer. A decoder puts its cross-attention after it.
    pub fn self_attention<'g>(
        &self,
        scope: &Scope<'g>,
        forward: &Forward<'g>,
        x: Tensor<'g>,
        mask: AttentionMask<'g>,
        rope: Option<Rope<'g>>,
    ) -> Tensor<'g> {
        forward.begin_layer(x);
        self.attention_residual.around(scope, x, |x| self.attention.forward(scope, forward, x, mask, rope))
    }

    /// The second half of the layer.
    pub fn feed_forward<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>) -> Tensor<'g> {
        self.mlp_residual.around(scope, x, |x| self.mlp.forward(scope, x))
    }
}
