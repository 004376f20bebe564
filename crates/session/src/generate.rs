//! Generates tokens from an export.

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Backend, Chain, TokenBatch, TokenRow, names};
use ndarray::Axis;
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value};

use crate::Export;

/// Settings that would change the text, each with the value at which it does not.
const NOT_APPLIED: [(&str, &str); 16] = [
    ("do_sample", "false"),
    ("temperature", "1"),
    ("top_k", "50"),
    ("top_p", "1"),
    ("min_p", "0"),
    ("typical_p", "1"),
    ("num_beams", "1"),
    ("length_penalty", "1"),
    ("repetition_penalty", "1"),
    ("no_repeat_ngram_size", "0"),
    ("min_length", "0"),
    ("min_new_tokens", "0"),
    ("max_length", "20"),
    ("bad_words_ids", "null"),
    ("suppress_tokens", "null"),
    ("begin_suppress_tokens", "null"),
];

/// The tokens that a model's generation config gives a part to.
pub struct Generation {
    /// Fed to a decoder first.
    start: Option<i64>,
    forced_first: Option<i64>,
    forced_last: Option<i64>,
    stops: Vec<i64>,
    /// The config's other settings.
    pub not_applied: Vec<String>,
}

/// Zero turns `top_k` and `top_p` off, and makes `temperature` greedy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    pub top_k: usize,
    pub top_p: f64,
    pub temperature: f64,
    pub seed: u64,
}

impl Generation {
    pub fn new(settings: &Map<String, Value>) -> Self {
        let ids = |key: &str| match settings.get(key) {
            Some(Value::Array(ids)) => ids.iter().filter_map(Value::as_i64).collect(),
            other => Vec::from_iter(other.and_then(Value::as_i64)),
        };
        let id = |key| ids(key).first().copied();
        let changes_text = |(key, idle): (&str, &str)| {
            let value = settings.get(key).filter(|value| !value.is_null())?;
            (value.to_string().trim_end_matches(".0") != idle).then(|| format!("{key} = {value}"))
        };
        Self {
            start: id("decoder_start_token_id").or(id("bos_token_id")),
            forced_first: id("forced_bos_token_id"),
            forced_last: id("forced_eos_token_id"),
            stops: ids("eos_token_id"),
            not_applied: NOT_APPLIED.into_iter().filter_map(changes_text).collect(),
        }
    }

    /// Passes up to `most` new tokens to `emit`, a stop token aside.
    pub fn run(
        &self,
        export: &Export,
        backend: &mut dyn Backend,
        prompt: &[u32],
        most: usize,
        sampling: Sampling,
        emit: &mut dyn FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        let no_start = || Error::input("the prompt is empty, or the export's config has no token to start with");
        let interface = export.interface();
        let (mut chain, mut first_tokens) = (Chain::new(&interface), prompt.to_vec());
        if export.has_encoder() {
            let source = TokenBatch::new(vec![TokenRow::new(&std::mem::take(&mut first_tokens), &[])])?;
            chain.step(backend, source.inputs())?;
        }
        let mut tokens = TokenBatch::new(vec![TokenRow::new(&first_tokens, &[])])?;
        if first_tokens.is_empty() {
            tokens.push(&[self.start.ok_or_else(no_start)?])?;
        }
        let (mut random, mut cached) = (ChaCha8Rng::seed_from_u64(sampling.seed), 0);
        for step in 0..most {
            let outputs = chain.step(backend, tokens.inputs_of(cached..tokens.columns()))?;
            let logits =
                outputs.get(names::LOGITS).map(Array::to_f32).filter(|logits| logits.ndim() == 3 && !logits.is_empty());
            let logits = logits
                .ok_or_else(|| Error::input("the export gives no logits for a vocabulary, so it cannot generate"))?;
            let last: Vec<f32> = logits.index_axis(Axis(1), logits.shape()[1] - 1).iter().copied().collect();
            let forced =
                self.forced_last.filter(|_| step + 1 == most).or(self.forced_first.filter(|_| tokens.columns() == 1));
            let token = forced.map_or_else(|| sampling.pick(&last, &mut random), Ok)?;
            if self.stops.contains(&token) {
                break;
            }
            emit(token as u32)?;
            cached = if export.has_cache() { tokens.columns() } else { 0 };
            tokens.push(&[token])?;
        }
        Ok(())
    }
}

impl Sampling {
    fn pick(&self, logits: &[f32], random: &mut ChaCha8Rng) -> Result<i64> {
        let broken = || Error::input("the export's logits are not finite").with_hint("run `lockstep verify` on it");
        let mut ranked: Vec<(usize, f32)> = logits.iter().copied().enumerate().collect();
        let by_rank = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let most = if self.temperature == 0.0 { 1 } else { self.top_k };
        if (1..ranked.len()).contains(&most) {
            ranked.select_nth_unstable_by(most - 1, by_rank);
            ranked.truncate(most);
        }
        ranked.sort_unstable_by(by_rank);
        let (_, best) = *ranked.first().filter(|(_, best)| best.is_finite()).ok_or_else(broken)?;
        let weight =
            |&(_, logit): &(usize, f32)| (f64::from(logit - best) / self.temperature.max(f64::MIN_POSITIVE)).exp();
        let mut weights: Vec<_> = ranked.iter().map(weight).collect();
        if self.top_p > 0.0 {
            let mut left = self.top_p * weights.iter().sum::<f64>();
            weights.retain(|weight| {
                let is_needed = left > 0.0;
                left -= weight;
                is_needed
            });
        }
        Ok(ranked[WeightedIndex::new(weights).map_err(|_| broken())?.sample(random)].0 as i64)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn picked(top_k: usize, top_p: f64, temperature: f64) -> Vec<i64> {
        let logits = [0.1_f32, 0.5, 0.15, 0.25].map(f32::ln);
        let (sampling, mut random) = (Sampling { top_k, top_p, temperature, seed: 0 }, ChaCha8Rng::seed_from_u64(1));
        (0..300).map(|_| sampling.pick(&logits, &mut random).unwrap()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn each_limit_keeps_the_likeliest_tokens_and_zero_turns_it_off() {
        assert_eq!(picked(0, 0.0, 0.0), [1]);
        assert_eq!(picked(0, 0.0, 1.0), [0, 1, 2, 3]);
        assert_eq!(picked(2, 0.0, 1.0), [1, 3]);
        assert_eq!(picked(0, 0.8, 1.0), [1, 2, 3]);
    }

    #[test]
    fn only_settings_that_would_change_the_text_are_named() {
        let settings =
            serde_json::json!({"num_beams": 4, "temperature": 1.0, "eos_token_id": [1, 2], "do_sample": false});
        let generation = Generation::new(settings.as_object().unwrap());
        assert_eq!((generation.not_applied, generation.stops), (vec!["num_beams = 4".to_owned()], vec![1, 2]));
    }
}
