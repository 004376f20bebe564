//! Picks a question's answer from span logits, and scores it as SQuAD does.

use std::ops::Range;

use crate::{Item, Reading};

/// In tokens, as in transformers' examples.
const LONGEST_ANSWER: usize = 30;

pub struct Answer {
    /// Bytes of the context.
    pub span: Range<usize>,
    /// Whether every window scores its first token above that span.
    pub prefers_none: bool,
}

pub fn best(item: &Item, rows: &[Reading]) -> Answer {
    let (mut best, mut span, mut none) = (f32::NEG_INFINITY, 0..0, f32::INFINITY);
    for ((offset, spans), row) in item.windows.iter().zip(rows) {
        let score = |start: usize, end: usize| Some(row.values.get(start)? + row.ends.get(end)?);
        none = none.min(score(0, 0).unwrap_or(none));
        for start in 0..spans.len() {
            for end in start..spans.len().min(start + LONGEST_ANSWER) {
                if let Some(better) = score(offset + start, offset + end).filter(|&score| score > best) {
                    (best, span) = (better, spans[start].start..spans[end].end);
                }
            }
        }
    }
    Answer { span, prefers_none: none > best }
}

/// Exact match and F1, against the closest of the `right` answers. None stands for the empty one.
pub fn score(answer: &str, right: &[String]) -> [f64; 2] {
    let given = words(answer);
    let against = |right: Vec<String>| {
        let (exact, total) = (f64::from(given == right), given.len() + right.len());
        let mut unmatched = right;
        let shared = given.iter().filter(|word| {
            unmatched.iter().position(|each| each == *word).map(|at| unmatched.swap_remove(at)).is_some()
        });
        [exact, if total == 0 { 1.0 } else { 2.0 * shared.count() as f64 / total as f64 }]
    };
    let all = right.iter().map(|right| words(right)).chain(right.is_empty().then(Vec::new));
    all.map(against).fold([0.0; 2], |best, each| [best[0].max(each[0]), best[1].max(each[1])])
}

fn words(text: &str) -> Vec<String> {
    let plain = text.to_lowercase().replace(|each: char| each.is_ascii_punctuation(), "");
    plain.split_whitespace().filter(|word| !["a", "an", "the"].contains(word)).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_articles_and_punctuation_do_not_count() {
        assert_eq!(score("The red Ferry!", &["boat".into(), "red ferry".into()]), [1.0, 1.0]);
        assert_eq!(score("red red boat", &["red ferry".into()]), [0.0, 0.4]);
    }

    #[test]
    fn only_silence_answers_an_impossible_question() {
        assert_eq!([score("", &[]), score("ferry", &[])], [[1.0, 1.0], [0.0, 0.0]]);
    }
}
