//! Picks the next token from its scores.

use std::cmp::Ordering;

use lockstep_error::{Error, Result};
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand_chacha::ChaCha8Rng;

/// Zero turns `top_k` and `top_p` off, and makes `temperature` greedy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    pub top_k: usize,
    pub top_p: f64,
    pub temperature: f64,
    pub seed: u64,
}

pub struct Candidate {
    pub token: u32,
    pub logit: f32,
}

impl Sampling {
    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }

    pub fn pick(&self, logits: &[f32], random: &mut ChaCha8Rng) -> Result<u32> {
        let is_greedy = self.is_greedy();
        let candidates = likeliest(logits, if is_greedy { 1 } else { self.top_k });
        let best = candidates.first().filter(|best| best.logit.is_finite()).ok_or_else(no_token)?;
        if is_greedy {
            return Ok(best.token);
        }
        let weight = |candidate: &Candidate| (f64::from(candidate.logit - best.logit) / self.temperature).exp();
        let mut weights: Vec<_> = candidates.iter().map(weight).collect();
        if self.top_p > 0.0 {
            weights.truncate(nucleus_size(&weights, self.top_p));
        }
        Ok(candidates[WeightedIndex::new(weights).map_err(|_| no_token())?.sample(random)].token)
    }
}

pub fn no_token() -> Error {
    Error::input("no token can come next: the export's logits are not finite, or the settings ban every token")
        .with_hint("run `lockstep verify` on it")
}

/// The best `count` tokens, or all for zero, the best first.
pub fn likeliest(logits: &[f32], count: usize) -> Vec<Candidate> {
    let mut candidates: Vec<_> = (0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }).collect();
    if (1..candidates.len()).contains(&count) {
        candidates.select_nth_unstable_by(count - 1, best_first);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(best_first);
    candidates
}

/// A tie goes to the lower id, as in `torch.argmax`.
fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// How many of the first `weights` it takes to make up the share `top_p` of them all.
fn nucleus_size(weights: &[f64], top_p: f64) -> usize {
    let mut missing = top_p * weights.iter().sum::<f64>();
    for (index, weight) in weights.iter().enumerate() {
        missing -= weight;
        if missing <= 0.0 {
            return index + 1;
        }
    }
    weights.len()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::SeedableRng;

    use super::*;

    fn picked(top_k: usize, top_p: f64, temperature: f64) -> Vec<u32> {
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
}
