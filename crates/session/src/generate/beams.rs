//! Beam search, with transformers' rules for scoring a text and for stopping.

use lockstep_error::Result;

use super::decoder::Decoder;
use super::processors::{Processors, Prompt};
use super::sampling::{likeliest, no_token};

pub struct BeamSearch {
    pub beams: usize,
    /// A text's log probability is divided by its length to this power.
    pub length_penalty: f64,
    pub early_stopping: EarlyStopping,
    /// Whether scores are made log probabilities again after the processors.
    pub renormalizes: bool,
}

/// When the search ends, once as many texts have ended as there are beams.
#[derive(Clone, Copy, PartialEq)]
pub enum EarlyStopping {
    EnoughHaveEnded,
    /// The best beam, as long as it is now, is no better than the worst of those.
    NoneIsBetterYet,
    /// Nor could it be at any length.
    NoneCanBeBetter,
}

struct Beam {
    /// With the decoder's start.
    tokens: Vec<u32>,
    log_probability: f32,
    /// The place of the beam that it goes on from.
    parent: usize,
}

struct Ended {
    tokens: Vec<u32>,
    score: f64,
}

impl BeamSearch {
    /// The new tokens of the best text.
    pub fn run(&self, decoder: &mut Decoder<'_>, processors: &Processors, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        let mut beams = vec![Beam { tokens: prompt.start.into(), log_probability: 0.0, parent: 0 }];
        let mut ended: Vec<Ended> = Vec::new();
        for length in 1..=prompt.max_new_tokens {
            let candidates = self.candidates(&beams, decoder.next_logits()?, processors, prompt);
            beams.clear();
            for (rank, beam) in candidates.into_iter().enumerate() {
                let ends =
                    length == prompt.max_new_tokens || prompt.eos.iter().any(|eos| beam.tokens.last() == Some(eos));
                if ends && rank < self.beams {
                    ended.push(Ended { score: self.score(&beam, length), tokens: beam.tokens });
                } else if !ends && beams.len() < self.beams {
                    beams.push(beam);
                }
            }
            ended.sort_by(|a, b| b.score.total_cmp(&a.score));
            ended.truncate(self.beams);
            if beams.first().is_none_or(|best| self.may_stop(best, &ended, length, prompt)) {
                break;
            }
            let next = beams.iter().filter_map(|beam| Some((beam.parent, *beam.tokens.last()?)));
            decoder.push(&next.collect::<Vec<_>>())?;
        }
        Ok(ended.first().ok_or_else(no_token)?.tokens[prompt.start.len()..].into())
    }

    /// The likeliest ways to go on, the best first: so many that enough are left if every beam ends in every way.
    fn candidates(
        &self,
        beams: &[Beam],
        logits: Vec<Vec<f32>>,
        processors: &Processors,
        prompt: Prompt<'_>,
    ) -> Vec<Beam> {
        let count = self.beams * (1 + prompt.eos.len().max(1));
        let mut choices = Vec::new();
        for (parent, (beam, mut scores)) in beams.iter().zip(logits).enumerate() {
            log_softmax(&mut scores);
            processors.apply(prompt, &beam.tokens, &mut scores);
            if self.renormalizes {
                log_softmax(&mut scores);
            }
            for next in likeliest(&scores, count).into_iter().filter(|next| next.logit.is_finite()) {
                choices.push((beam.log_probability + next.logit, parent, next.token));
            }
        }
        choices.sort_by(|(a, ..), (b, ..)| b.total_cmp(a));
        let beam = |(log_probability, parent, token): (f32, usize, u32)| Beam {
            tokens: [&beams[parent].tokens[..], &[token]].concat(),
            log_probability,
            parent,
        };
        choices.into_iter().take(count).map(beam).collect()
    }

    fn score(&self, beam: &Beam, length: usize) -> f64 {
        f64::from(beam.log_probability) / (length as f64).powf(self.length_penalty)
    }

    fn may_stop(&self, best: &Beam, ended: &[Ended], length: usize, prompt: Prompt<'_>) -> bool {
        let Some(worst) = ended.get(self.beams - 1) else { return false };
        let best_length = match self.early_stopping {
            EarlyStopping::EnoughHaveEnded => return true,
            EarlyStopping::NoneCanBeBetter if self.length_penalty > 0.0 => prompt.max_new_tokens,
            _ => length,
        };
        self.score(best, best_length) <= worst.score
    }
}

fn log_softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_sum = scores.iter().map(|score| f64::from((score - highest).exp())).sum::<f64>().ln() as f32;
    for score in scores {
        *score = *score - highest - log_sum;
    }
}
