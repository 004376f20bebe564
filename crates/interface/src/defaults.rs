//! What the inputs that accompany a text are where nobody chooses them.

use lockstep_error::{Error, Result};
use ndarray::ArcArray;

use crate::{Array, Arrays, Meaning, Port, Ports, names};

impl Ports {
    /// Adds those that `inputs` lack: nothing is hidden, every token is predicted, and there is no memory or prompt.
    pub fn add_defaults(&self, inputs: &mut Arrays) -> Result<()> {
        let Some(&[rows, tokens]) = inputs.get(names::INPUT_IDS).map(Array::shape) else { return Ok(()) };
        for port in &self.inputs {
            let default = match port.meaning {
                _ if inputs.contains_key(&port.name) => continue,
                Meaning::PermutationMask => Array::F32(ArcArray::zeros(vec![rows, tokens, tokens])),
                Meaning::TargetMapping => {
                    Array::F32(ArcArray::from_shape_fn(vec![rows, tokens, tokens], |at| f32::from(at[1] == at[2])))
                }
                Meaning::Memory => Array::F32(ArcArray::zeros(vec![0, rows, port.width_of_memory()?])),
                Meaning::PromptLength => Array::I64(ArcArray::zeros(vec![rows])),
                _ => continue,
            };
            inputs.insert(port.name.clone(), default);
        }
        Ok(())
    }
}

impl Port {
    /// For one of XLNet's `mems`.
    pub fn width_of_memory(&self) -> Result<usize> {
        self.fixed(2).ok_or_else(|| Error::input(format!("the input {} does not state its width", self.name)))
    }
}
