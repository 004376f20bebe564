//! Rotary position embeddings.

mod parameters;
mod spellings;

use lockstep_graph::{Dtype, Reduce, Tensor, Unary};

pub use parameters::{RopeParameters, Support};
pub use spellings::{
    DECODER_KEYS, DECODER_SPELLINGS, KEYS, PARTIAL_KEYS, TypeKey, decoder_dicts, object, of_decoder, of_encoder,
    of_layer_type, resolve,
};

use crate::forward::Forward;

/// The cosines and sines of each token's angles.
#[derive(Clone, Copy)]
pub struct Rope<'g> {
    cos: Tensor<'g>,
    sin: Tensor<'g>,
    /// How much of each head is rotated. As in transformers, an odd share is rounded up to whole pairs.
    size: usize,
}

impl<'g> Rope<'g> {
    pub fn new(parameters: &RopeParameters, forward: &Forward<'g>, head_dim: usize) -> Self {
        let (positions, size) = (forward.positions(), parameters.rotated_size(head_dim));
        let table = |is_long| {
            let frequencies = parameters.inverse_frequencies(size, is_long);
            positions.builder().floats(frequencies.iter().copied(), &[frequencies.len()])
        };
        let frequencies = match parameters.long_positions_from() {
            // As in transformers, one late position switches the whole batch.
            Some(first) => {
                positions.reduce(Reduce::Max, 1).reduce(Reduce::Max, 0).less(first).select(table(false), table(true))
            }
            None => table(false),
        };
        let angles = positions.cast(Dtype::Float).unsqueeze(2) * frequencies;
        let factor = parameters.attention_factor();
        let wave = |kind| if factor == 1.0 { angles.unary(kind) } else { angles.unary(kind) * factor };
        Self { cos: wave(Unary::Cos), sin: wave(Unary::Sin), size: size.next_multiple_of(2) }
    }

    /// Rotates `[rows, heads, tokens, head_dim]`.
    pub fn apply(self, heads: Tensor<'g>) -> Tensor<'g> {
        let rotated = heads.narrow(3, 0, self.size).rotary(self.cos, self.sin);
        match heads.width().saturating_sub(self.size) {
            0 => rotated,
            others => heads.builder().concat(&[rotated, heads.narrow(3, self.size, others)], 3),
        }
    }
}
