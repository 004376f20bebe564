//! Generates tokens from an export.

mod config;
mod sampling;

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Arrays, Backend, Chain, TokenBatch, TokenRow, names};
use ndarray::Axis;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::Export;

pub use config::Generation;
pub use sampling::Sampling;

impl Generation {
    /// Passes up to `max_new_tokens` to `emit`, a stop token aside.
    pub fn run(
        &self,
        export: &Export,
        backend: &mut dyn Backend,
        prompt: &[u32],
        max_new_tokens: usize,
        sampling: Sampling,
        emit: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        let one_row = |ids: &[u32]| TokenBatch::new(vec![TokenRow::new(ids, &[])]);
        let interface = export.interface();
        let mut chain = Chain::new(&interface);
        let mut tokens = if export.has_encoder() {
            chain.step(backend, one_row(prompt)?.inputs())?;
            let missing = || Error::input("the export's config has no decoder_start_token_id or bos_token_id");
            one_row(&[self.decoder_start.or(self.bos).ok_or_else(missing)?])?
        } else if prompt.is_empty() {
            let missing = || Error::input("the prompt is empty, and the export's config has no bos_token_id");
            one_row(&[self.bos.ok_or_else(missing)?])?
        } else {
            one_row(prompt)?
        };

        let mut random = ChaCha8Rng::seed_from_u64(sampling.seed);
        let mut cached = 0;
        for step in 1..=max_new_tokens {
            let outputs = chain.step(backend, tokens.inputs_of(cached..tokens.columns()))?;
            let logits = last_logits(&outputs)?;
            let token = match (self.forced_eos, self.forced_bos) {
                (Some(forced), _) if step == max_new_tokens => forced,
                (_, Some(forced)) if tokens.columns() == 1 => forced,
                _ => sampling.pick(&logits, &mut random)?,
            };
            if self.eos.contains(&token) {
                break;
            }
            emit(token)?;
            if export.has_cache() {
                cached = tokens.columns();
            }
            tokens.push(&[token.into()])?;
        }
        Ok(())
    }
}

/// The scores for the token that comes next.
fn last_logits(outputs: &Arrays) -> Result<Vec<f32>> {
    match outputs.get(names::LOGITS).map(Array::to_f32) {
        Some(logits) if logits.ndim() == 3 && !logits.is_empty() => {
            Ok(logits.index_axis(Axis(1), logits.shape()[1] - 1).iter().copied().collect())
        }
        _ => Err(Error::input("the export gives no logits for a vocabulary, so it cannot generate")),
    }
}
