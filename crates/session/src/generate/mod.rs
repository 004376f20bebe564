//! Generates tokens from an export.

mod beams;
mod config;
mod decoder;
mod processors;
mod query_stream;
mod sampling;

use lockstep_error::{Error, Result};
use lockstep_interface::Backend;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::Export;

use config::Search;
pub use config::{Generation, SamplingRequest};
use decoder::Decoder;
use processors::Prompt;
use sampling::Sampling;

impl Generation {
    /// Passes up to `max_new_tokens` to `emit`, a stop token aside. Beams give them all at the end. `start` is what
    /// [`Self::start`] gives for `ids`.
    pub fn run(
        &self,
        export: &Export,
        backend: &mut dyn Backend,
        ids: &[u32],
        start: &[u32],
        max_new_tokens: usize,
        emit: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        if max_new_tokens == 0 {
            return Ok(());
        }
        let interface = export.interface();
        let prompt = Prompt { ids, start, max_new_tokens, eos: &self.eos };
        let mut decoder = Decoder::start(&interface, backend, prompt, self.cache_restart_length)?;
        match &self.search {
            Search::Single(sampling) => self.run_single(&mut decoder, prompt, sampling, emit),
            Search::Beams(search) => {
                let tokens = search.run(&mut decoder, &self.processors, prompt)?;
                tokens.into_iter().take_while(|token| !self.eos.contains(token)).try_for_each(emit)
            }
        }
    }

    /// The tokens that the decoder starts with.
    pub fn start(&self, export: &Export, ids: &[u32]) -> Result<Vec<u32>> {
        if export.has_encoder() {
            let missing = || Error::input("the export's config has no decoder_start_token_id or bos_token_id");
            Ok(vec![self.decoder_start.or(self.bos).ok_or_else(missing)?])
        } else if ids.is_empty() {
            let missing = || Error::input("the prompt is empty, and the export's config has no bos_token_id");
            Ok(vec![self.bos.ok_or_else(missing)?])
        } else {
            Ok(ids.into())
        }
    }

    fn run_single(
        &self,
        decoder: &mut Decoder<'_>,
        prompt: Prompt<'_>,
        sampling: &Sampling,
        emit: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        let (mut tokens, mut random) = (prompt.start.to_vec(), ChaCha8Rng::seed_from_u64(sampling.seed));
        for _ in 0..prompt.max_new_tokens {
            let mut scores = decoder.next_logits()?.concat();
            self.processors.apply(prompt, &tokens, &mut scores);
            let token = sampling.pick(&scores, &mut random)?;
            if self.eos.contains(&token) {
                break;
            }
            emit(token)?;
            tokens.push(token);
            decoder.push(&[(0, token)])?;
        }
        Ok(())
    }
}
