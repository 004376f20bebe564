//! XLNet's way to the next token: its query stream predicts a placeholder that no token may see.

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Arrays, Backend, Chain, Interface, Meaning, TokenBatch, names};
use ndarray::{ArcArray, Axis, Slice};

/// As in transformers, so many of the last tokens are computed anew in each step, and not taken from the memory.
const FRESH_TOKENS: usize = 2;

#[derive(Default)]
pub struct QueryStream {
    /// By the input's name. Empty before the first step, and in an export without them.
    mems: Arrays,
}

impl QueryStream {
    /// Nothing for an export that has none.
    pub fn of(interface: &Interface) -> Option<Self> {
        (interface.takes(&Meaning::PermutationMask) && interface.takes(&Meaning::TargetMapping)).then(Self::default)
    }

    /// The outputs for the token after `tokens`.
    pub fn step(&mut self, chain: &mut Chain<'_>, backend: &mut dyn Backend, tokens: &TokenBatch) -> Result<Arrays> {
        let (rows, first) =
            (tokens.rows().len(), if self.mems.is_empty() { 0 } else { tokens.columns().saturating_sub(FRESH_TOKENS) });
        let mut with_placeholder = tokens.clone();
        with_placeholder.push(&vec![0; rows])?;
        let length = with_placeholder.columns() - first;
        let at_placeholder =
            |count| Array::F32(ArcArray::from_shape_fn(vec![rows, count, length], |at| f32::from(at[2] + 1 == length)));

        let mut inputs = with_placeholder.inputs_of(first..first + length);
        inputs.insert(names::ATTENTION_MASK.into(), Array::I64(ArcArray::ones(vec![rows, length])));
        inputs.insert(names::PERM_MASK.into(), at_placeholder(length));
        inputs.insert(names::TARGET_MAPPING.into(), at_placeholder(1));
        inputs.extend(self.mems.clone());
        let outputs = chain.step(backend, inputs)?;
        for (name, new_mems) in &outputs {
            let Some(layer) = name.strip_prefix(names::NEW_MEMS) else { continue };
            let mut kept = new_mems.to_f32();
            let &[count, mems_rows, _] = kept.shape() else { return Err(misshapen(name)) };
            if mems_rows != rows {
                return Err(misshapen(name));
            }
            kept.slice_axis_inplace(Axis(0), Slice::from(..count.saturating_sub(FRESH_TOKENS)));
            self.mems
                .insert(format!("{}{layer}", names::MEMS), Array::F32(kept.as_standard_layout().into_owned().into()));
        }
        Ok(outputs)
    }

    /// Goes on from these of the rows so far.
    pub fn reorder_beams(&mut self, rows: &[usize]) {
        for mems in self.mems.values_mut() {
            *mems = Array::F32(mems.to_f32().select(Axis(1), rows).as_standard_layout().into_owned().into());
        }
    }
}

fn misshapen(name: &str) -> Error {
    Error::input(format!("{name} is not of the shape [tokens, rows, width]"))
}
