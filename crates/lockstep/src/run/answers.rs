//! Picks a question's answer, as the pipeline of transformers 4 does. transformers 5 has none.

use std::ops::Range;

use lockstep_error::{Error, Result};
use lockstep_metrics::{ContextWindow, Item, softmax, spans_of_beams};
use lockstep_text::{Encoded, Tokenizer};
use ndarray::ArrayD;

use super::{Answer, RowOutputs};

const MAX_ANSWER_TOKENS: usize = 15;
/// So many of a window's spans are widened to whole words. Those that then read the same add up their scores.
const CANDIDATES: usize = 12;

pub fn best(tokenizer: &Tokenizer, item: &Item, outputs: &RowOutputs) -> Result<Answer> {
    let context = item.context();
    let mut answers: Vec<Answer> = Vec::new();
    for ((window, row), logits) in item.windows.iter().zip(&item.rows).zip(outputs) {
        let spans = if logits[0].ndim() == 2 {
            let spans = spans_of_beams(window, &logits[0].view(), MAX_ANSWER_TOKENS);
            spans.into_iter().map(|(score, tokens)| (f64::from(score), tokens)).collect()
        } else {
            let [starts, ends] = [0, 1].map(|side| probabilities(tokenizer, window, row, &logits[side]));
            candidates(&starts, &ends)
        };
        for (score, tokens) in spans {
            let bytes = whole_words(window, tokens);
            let bytes = context.floor_char_boundary(bytes.start)..context.ceil_char_boundary(bytes.end);
            let (before, answer) = (&context[..bytes.start], context.get(bytes).unwrap_or_default());
            match answers.iter_mut().find(|known| known.answer.to_lowercase() == answer.to_lowercase()) {
                Some(known) => known.score += score,
                None => {
                    let start = before.chars().count();
                    answers.push(Answer { answer: answer.into(), score, start, end: start + answer.chars().count() });
                }
            }
        }
    }
    if answers.is_empty() && !item.windows.is_empty() && outputs.iter().all(|row| row[0].ndim() == 2) {
        // No beam ended inside the context.
        return Ok(Answer { answer: String::new(), score: 0.0, start: 0, end: 0 });
    }
    answers.into_iter().min_by(|a, b| b.score.total_cmp(&a.score)).ok_or_else(|| {
        Error::input("the question has no context").with_hint("pass it with --pair, or in a column named context")
    })
}

/// For each token of the context. The classifier's token takes its share, since it stands for no answer.
fn probabilities(tokenizer: &Tokenizer, window: &ContextWindow, row: &Encoded, logits: &ArrayD<f32>) -> Vec<f64> {
    let classifier = tokenizer.special_id("cls_token");
    let context = window.start..window.start + window.spans.len();
    let others = (0..row.ids.len()).filter(|place| Some(row.ids[*place]) == classifier && !context.contains(place));
    let logits: Vec<f32> = context.clone().chain(others).map_while(|place| logits.get([place]).copied()).collect();
    softmax(&logits).into_iter().take(context.len()).collect()
}

/// The best spans of tokens with their probabilities, best first.
fn candidates(starts: &[f64], ends: &[f64]) -> Vec<(f64, Range<usize>)> {
    let mut spans = Vec::new();
    for (first, start) in starts.iter().enumerate() {
        for (last, end) in ends.iter().enumerate().skip(first).take(MAX_ANSWER_TOKENS) {
            spans.push((start * end, first..last + 1));
        }
    }
    spans.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    spans.truncate(CANDIDATES);
    spans
}

/// The bytes of the context, from the start of the first token's word to the end of the last's.
fn whole_words(window: &ContextWindow, tokens: Range<usize>) -> Range<usize> {
    let (words, last_token) = (&window.words, tokens.end - 1);
    let shares_word = |token: usize| move |word: &Option<u32>| word.is_some() && *word == words[token];
    let first = words.iter().position(shares_word(tokens.start)).unwrap_or(tokens.start);
    let last = words.iter().rposition(shares_word(last_token)).unwrap_or(last_token);
    window.spans[first].0..window.spans[last].1
}
