//! Picks a question's answer from span logits, and scores it as SQuAD's official script does.

use std::ops::Range;
use std::sync::LazyLock;

use lockstep_error::{Error, Result};
use ndarray::ArrayViewD;
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};

use crate::{ContextWindow, Item, Reading};

/// As in transformers' examples.
const MAX_ANSWER_TOKENS: usize = 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    /// Bytes of the context.
    pub span: Range<usize>,
    /// Whether every window scores its first token above that span.
    pub prefers_none: bool,
}

impl Answer {
    pub fn text(&self, context: &str) -> String {
        // A byte-level token may end inside a character.
        String::from_utf8_lossy(context.as_bytes().get(self.span.clone()).unwrap_or_default()).into()
    }
}

/// A beam head's spans that lie in the context, with their probabilities. Each of `beams` is a span's first and last
/// token in the row, and its probability.
pub fn spans_of_beams(
    window: &ContextWindow,
    beams: &ArrayViewD<'_, f32>,
    max_tokens: usize,
) -> Vec<(f32, Range<usize>)> {
    let in_context = |place: f32| {
        let token = usize::try_from(place as i64).ok()?.checked_sub(window.start)?;
        (token < window.spans.len()).then_some(token)
    };
    let mut spans = Vec::new();
    for beam in beams.rows() {
        if let [first, last, probability] = beam.to_vec()[..]
            && let (Some(first), Some(last)) = (in_context(first), in_context(last))
            && (first..first + max_tokens).contains(&last)
        {
            spans.push((probability, first..last + 1));
        }
    }
    spans
}

/// Such a head has a logit of its own for there being no answer.
fn best_of_beams(item: &Item, readings: &[Reading]) -> Answer {
    let (mut best_probability, mut span) = (f32::NEG_INFINITY, 0..0);
    for (window, beams) in item.windows.iter().zip(readings.iter().filter_map(|reading| reading.beams.as_ref())) {
        for (probability, tokens) in spans_of_beams(window, &beams.view(), MAX_ANSWER_TOKENS) {
            if probability > best_probability {
                (best_probability, span) = (probability, window.spans[tokens.start].0..window.spans[tokens.end - 1].1);
            }
        }
    }
    Answer { span, prefers_none: readings.iter().flat_map(|reading| &reading.values).all(|&logit| logit > 0.0) }
}

pub fn best(item: &Item, readings: &[Reading]) -> Answer {
    if readings.iter().any(|reading| reading.beams.is_some()) {
        return best_of_beams(item, readings);
    }
    let (mut best_score, mut span) = (f32::NEG_INFINITY, 0..0);
    let mut null_score = f32::INFINITY;
    for (window, reading) in item.windows.iter().zip(readings) {
        let score = |start: usize, end: usize| Some(reading.values.get(start)? + reading.end_logits.get(end)?);
        if let Some(score) = score(0, 0) {
            null_score = null_score.min(score);
        }
        let tokens = &window.spans;
        for start in 0..tokens.len() {
            for end in start..tokens.len().min(start + MAX_ANSWER_TOKENS) {
                if let Some(score) = score(window.start + start, window.start + end)
                    && score > best_score
                {
                    (best_score, span) = (score, tokens[start].0..tokens[end].1);
                }
            }
        }
    }
    Answer { span, prefers_none: null_score > best_score }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AnswerScore {
    pub exact_match: f64,
    pub f1: f64,
}

/// Against the closest of the `gold` answers. If none of those has a word, only an answer without one is right.
pub fn score(answer: &str, gold: &[String]) -> Result<AnswerScore> {
    let predicted = normalize(answer)?;
    let mut gold = gold.iter().map(|gold| normalize(gold)).collect::<Result<Vec<_>>>()?;
    gold.retain(|words| !words.is_empty());
    if gold.is_empty() {
        let score = f64::from(predicted.is_empty());
        return Ok(AnswerScore { exact_match: score, f1: score });
    }
    let f1 = gold.iter().map(|gold| f1(&predicted, gold)).fold(0.0, f64::max);
    Ok(AnswerScore { exact_match: f64::from(gold.contains(&predicted)), f1 })
}

fn f1(predicted: &[String], gold: &[String]) -> f64 {
    let mut unmatched: Vec<&String> = gold.iter().collect();
    for word in predicted {
        if let Some(index) = unmatched.iter().position(|&each| each == word) {
            unmatched.swap_remove(index);
        }
    }
    2.0 * (gold.len() - unmatched.len()) as f64 / (predicted.len() + gold.len()) as f64
}

/// The words, in lower case and without ASCII's punctuation or articles.
fn normalize(text: &str) -> Result<Vec<String>> {
    // An article is bounded as Python's `\b` has it, so also by a curly quote or a dash.
    static WORD: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| Regex::new(r"[\p{L}\p{N}]+"));
    let word = WORD.as_ref().map_err(Error::environment)?;

    let text = text.to_lowercase().replace(|each: char| each.is_ascii_punctuation(), "");
    let text = word.replace_all(&text, |found: &Captures<'_>| match &found[0] {
        "a" | "an" | "the" => " ".to_owned(),
        other => other.to_owned(),
    });
    // Python also splits at ASCII's four separators.
    let is_space = |each: char| each.is_whitespace() || ('\x1c'..='\x1f').contains(&each);
    Ok(text.split(is_space).filter(|word| !word.is_empty()).map(String::from).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exact_and_f1(answer: &str, gold: &[&str]) -> (f64, f64) {
        let score = score(answer, &gold.iter().map(|&gold| gold.into()).collect::<Vec<_>>()).unwrap();
        (score.exact_match, score.f1)
    }

    #[test]
    fn case_articles_and_punctuation_do_not_count() {
        assert_eq!(exact_and_f1("The red Ferry!", &["boat", "red ferry"]), (1.0, 1.0));
        assert_eq!(exact_and_f1("red red boat", &["red ferry"]), (0.0, 0.4));
    }

    #[test]
    fn an_article_ends_wherever_a_word_does() {
        assert_eq!(normalize("“The end—a théa, a-n x\x1fy").unwrap(), ["“", "end—", "théa", "x", "y"]);
        assert_eq!(normalize("a\u{301}").unwrap(), ["\u{301}"]);
    }

    #[test]
    fn only_silence_answers_an_impossible_question() {
        assert_eq!([exact_and_f1("", &[]), exact_and_f1("ferry", &[])], [(1.0, 1.0), (0.0, 0.0)]);
        assert_eq!([exact_and_f1("", &["the"]), exact_and_f1("", &["the", "ferry"])], [(1.0, 1.0), (0.0, 0.0)]);
    }
}
