//! Rotary position embeddings.

mod parameters;
mod spellings;

use lockstep_graph::{Dtype, Tensor, Unary};

pub use parameters::RopeParameters;
pub use spellings::{DECODER_KEYS, KEYS, TypeKey, decoder_parameters, object, resolve};

use crate::forward::Forward;

/// The cosines and sines of each token's angles.
#[derive(Clone, Copy)]
pub struct Rope<'g> {
    cos: Tensor<'g>,
    sin: Tensor<'g>,
}

impl<'g> Rope<'g> {
    pub fn new(parameters: &RopeParameters, forward: &Forward<'g>, head_dim: usize) -> Self {
        let positions = forward.positions().cast(Dtype::Float).unsqueeze(2);
        let angles = positions * positions.builder().floats(parameters.inverse_frequencies(head_dim), &[head_dim / 2]);
        let factor = parameters.attention_factor();
        let wave = |kind| if factor == 1.0 { angles.unary(kind) } else { angles.unary(kind) * factor };
        Self { cos: wave(Unary::Cos), sin: wave(Unary::Sin) }
    }

    /// Rotates `[rows, heads, tokens, head_dim]`.
    pub fn apply(self, heads: Tensor<'g>) -> Tensor<'g> {
        heads.rotary(self.cos, self.sin)
    }
}
