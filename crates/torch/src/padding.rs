//! Spares the linear layers their work on long runs of padding.
//!
//! Few models read a padded token. One that does reads [`FILLER`] and disagrees with the export, and the case is then
//! computed in full. So this can cost time, but cannot pass a wrong export.

use lockstep_graph::{Graph, Op, Type};
use lockstep_interface::{Array, Facts, Meaning, Port, Stage};
use lockstep_wire::Named;
use tch::Tensor;

use crate::Result;

/// Not zero, which is what an export may have at the tokens that it skips.
const FILLER: f64 = 3.0;

/// Whether some attention has no mask for it, as where an encoder-decoder feeds its decoder the same padded text.
pub fn is_attended_to(graph: &Graph, stage: Stage) -> bool {
    stage == Stage::Whole
        && graph.nodes.iter().any(|node| matches!(&node.op, Op::Attention(attention) if !attention.masked))
}

/// The vectors of one batch that have to be computed.
pub struct RealTokens {
    indices: Tensor,
    /// With the padding.
    count: i64,
}

impl RealTokens {
    /// For a value of this type and `shape`. Nothing unless it has a vector for each token, and most are padding.
    pub fn of(ty: &Type, shape: &[i64], stage: Stage, inputs: &Named) -> Result<Option<Self>> {
        let mask = Port::of_type("", ty, Meaning::Opaque, stage, &Facts::default()).mask;
        let mask = mask.filter(|mask| mask.axes == [1]);
        let values = mask.and_then(|mask| inputs.iter().find(|(name, _)| *name == mask.input));
        let (Some((_, Array::I64(values))), &[rows, tokens, _]) = (values, shape) else { return Ok(None) };

        let mut indices = Vec::new();
        for (row, mask) in (0..).zip(values.rows()) {
            // After a cache, the mask starts with the earlier tokens.
            let own = mask.iter().skip(mask.len().saturating_sub(tokens as usize));
            for (token, &real) in (0..).zip(own) {
                // Heads read the first or the last token, whether or not it is real.
                if real != 0 || token == 0 || token == tokens - 1 {
                    indices.push(row * tokens + token);
                }
            }
        }
        let count = rows * tokens;
        if 2 * indices.len() as i64 > count {
            return Ok(None);
        }
        Ok(Some(Self { indices: Tensor::f_from_slice(&indices)?, count }))
    }

    pub fn pack(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.f_flatten(0, -2)?.f_index_select(0, &self.indices)?)
    }

    pub fn unpack(&self, y: &Tensor) -> Result<Tensor> {
        let mut all = Tensor::f_full([self.count, y.size2()?.1], FILLER, (y.f_kind()?, y.device()))?;
        Ok(all.f_index_copy_(0, &self.indices, y)?)
    }
}
