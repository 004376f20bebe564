//! Joins tagged tokens into entities, as transformers' pipeline does with `aggregation_strategy="first"`.

use std::ops::Range;

use lockstep_error::Result;
use lockstep_metrics::{Item, softmax, top};
use lockstep_text::Tokenizer;
use ndarray::ArrayD;

use super::{Entity, class_name};

/// The tag of words that are no entity.
const OUTSIDE: &str = "O";

/// Its first token decides its tag.
struct Word {
    tag: String,
    score: f64,
    tokens: Vec<String>,
    characters: Range<usize>,
}

/// `logits` is `[tokens, tags]`.
pub fn find(tokenizer: &Tokenizer, item: &Item, logits: &ArrayD<f32>, tags: &[String]) -> Result<Vec<Entity>> {
    let words = words(tokenizer, item, logits, tags)?;
    let continues = |before: &Word, word: &Word| kind(&before.tag) == kind(&word.tag) && !word.tag.starts_with("B-");
    let mut entities = Vec::new();
    for group in words.chunk_by(continues) {
        let ([first, ..], [.., last]) = (group, group) else { continue };
        let entity_group = first.tag.split_once('-').map_or(&*first.tag, |(_, kind)| kind);
        if entity_group == OUTSIDE {
            continue;
        }
        let spelled = group.iter().map(|word| tokenizer.join_tokens(word.tokens.clone())).collect::<Result<_>>()?;
        entities.push(Entity {
            entity_group: entity_group.into(),
            score: group.iter().map(|word| word.score).sum::<f64>() / group.len() as f64,
            word: tokenizer.join_tokens(spelled)?,
            start: first.characters.start,
            end: last.characters.end,
        });
    }
    Ok(entities)
}

fn kind(tag: &str) -> &str {
    tag.strip_prefix("B-").or(tag.strip_prefix("I-")).unwrap_or(tag)
}

fn words(tokenizer: &Tokenizer, item: &Item, logits: &ArrayD<f32>, tags: &[String]) -> Result<Vec<Word>> {
    let Some(row) = item.rows.first() else { return Ok(Vec::new()) };
    // Of a pair, only the first text has its entities named.
    let is_of_text = |place: &usize| !row.special[*place];
    let places: Vec<_> = (0..row.ids.len()).skip_while(|place| !is_of_text(place)).take_while(is_of_text).collect();
    let spans = tokenizer.character_spans(&item.text().first, places.len())?;
    let text: Vec<char> = item.text().first.chars().collect();
    let piece = |span: Range<usize>| &text[span.start.min(text.len())..span.end.min(text.len())];
    let (unknown, logits) = (tokenizer.special_id("unk_token"), Vec::from_iter(logits.rows()));

    let mut words: Vec<Word> = Vec::new();
    for (place, span) in places.into_iter().zip(spans) {
        let (Some(logits), id) = (logits.get(place).filter(|logits| !logits.is_empty()), row.ids[place]) else { break };
        let known = tokenizer.token(id).filter(|_| Some(id) != unknown);
        let is_subword = match &known {
            None => false,
            Some(token) if tokenizer.marks_subwords() => token.chars().count() != span.len(),
            Some(_) => span.start > 0 && !piece(span.start - 1..span.start + 1).contains(&' '),
        };
        let token = known.unwrap_or_else(|| piece(span.clone()).iter().collect());
        match words.last_mut().filter(|_| is_subword) {
            Some(word) => {
                word.tokens.push(token);
                word.characters.end = span.end;
            }
            None => {
                let class = top(logits.iter().copied());
                let score = softmax(&logits.to_vec())[class];
                words.push(Word { tag: class_name(tags, class), score, tokens: vec![token], characters: span });
            }
        }
    }
    Ok(words)
}
