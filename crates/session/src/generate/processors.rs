//! What a model's settings do to the scores for its next token, in the order of transformers' logits processors.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;

pub struct Processors {
    /// What is added to a sequence's last token, where the others have come before.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// Above 1, it favours the prompt's tokens.
    pub prompt_penalty: f32,
    pub repetition_penalty: f32,
    pub ngram_size: Option<NonZeroUsize>,
    pub prompt_ngram_size: Option<NonZeroUsize>,
    pub bad_words: Vec<Vec<u32>>,
    pub min_length: usize,
    /// It takes the place of `min_length`.
    pub min_new_tokens: Option<usize>,
    pub forced_bos: Option<u32>,
    pub forced_eos: Vec<u32>,
    pub suppressed: Vec<u32>,
    pub suppressed_at_start: Vec<u32>,
}

/// What stays the same while one prompt is continued.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub ids: &'a [u32],
    /// What the decoder starts with: those ids, or after an encoder its start token.
    pub start: &'a [u32],
    pub max_new_tokens: usize,
    pub eos: &'a [u32],
}

impl Processors {
    /// `tokens` are all of the decoder's so far.
    pub fn apply(&self, prompt: Prompt<'_>, tokens: &[u32], scores: &mut [f32]) {
        let new_tokens = tokens.len() - prompt.start.len();
        for (sequence, bias) in &self.sequence_bias {
            change(scores, completing(sequence, tokens), |score| score + bias);
        }
        penalise(scores, prompt.ids, self.prompt_penalty.recip());
        penalise(scores, tokens, self.repetition_penalty);

        for (size, earlier) in [(self.ngram_size, tokens), (self.prompt_ngram_size, prompt.ids)] {
            for ngram in size.into_iter().flat_map(|size| earlier.windows(size.get())) {
                ban(scores, completing(ngram, tokens));
            }
        }
        let is_eos = |word: &[u32]| matches!(word, [only] if prompt.eos.contains(only));
        for word in self.bad_words.iter().filter(|word| !is_eos(word)) {
            ban(scores, completing(word, tokens));
        }
        if self.min_new_tokens.map_or(tokens.len() < self.min_length, |least| new_tokens < least) {
            ban(scores, prompt.eos);
        }

        let forced_bos = self.forced_bos.filter(|_| prompt.start.len() == 1);
        if new_tokens == 0 {
            force(scores, forced_bos.as_slice());
        }
        if new_tokens + 1 == prompt.max_new_tokens {
            force(scores, &self.forced_eos);
        }
        ban(scores, &self.suppressed);
        if new_tokens == usize::from(forced_bos.is_some()) {
            ban(scores, &self.suppressed_at_start);
        }
    }
}

/// The last token of `sequence`, if `tokens` end in all its others.
fn completing<'s>(sequence: &'s [u32], tokens: &[u32]) -> Option<&'s u32> {
    let (last, others) = sequence.split_last()?;
    tokens.ends_with(others).then_some(last)
}

/// An id beyond the vocabulary has no score, and cannot be generated.
fn change<'t>(scores: &mut [f32], tokens: impl IntoIterator<Item = &'t u32>, new: impl Fn(f32) -> f32) {
    for &token in tokens {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = new(*score);
        }
    }
}

fn ban<'t>(scores: &mut [f32], tokens: impl IntoIterator<Item = &'t u32>) {
    change(scores, tokens, |_| f32::NEG_INFINITY);
}

fn force(scores: &mut [f32], tokens: &[u32]) {
    if !tokens.is_empty() {
        scores.fill(f32::NEG_INFINITY);
        change(scores, tokens, |_| 0.0);
    }
}

/// Once for each token, however often it came.
fn penalise(scores: &mut [f32], tokens: &[u32], penalty: f32) {
    if penalty != 1.0 {
        change(
            scores,
            BTreeSet::from_iter(tokens),
            |score| if score < 0.0 { score * penalty } else { score / penalty },
        );
    }
}
