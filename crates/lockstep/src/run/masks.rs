//! Fills the masks of a text, as transformers' pipeline does.

use lockstep_error::{Error, Result};
use lockstep_metrics::{Item, softmax};
use lockstep_text::{Encoded, Tokenizer};
use ndarray::{ArrayD, ArrayViewD, Axis};

use super::{Filling, Outcome};

const FILLINGS: usize = 5;

fn places_of_masks(row: &Encoded, mask_token: Option<u32>) -> Vec<usize> {
    (0..row.ids.len()).filter(|&place| Some(row.ids[place]) == mask_token).collect()
}

/// Each token has a logit for the whole vocabulary, so only the masks' are kept.
pub fn logits_at_masks(logits: &ArrayViewD<'_, f32>, row: &Encoded, mask_token: Option<u32>) -> ArrayD<f32> {
    match logits.shape() {
        [tokens, _] if *tokens == row.ids.len() => logits.select(Axis(0), &places_of_masks(row, mask_token)),
        _ => ArrayD::zeros(vec![0]),
    }
}

/// `logits` is `[masks, vocabulary]`.
pub fn fill(tokenizer: &Tokenizer, item: &Item, logits: &ArrayD<f32>) -> Result<Outcome> {
    let mask_token = tokenizer.special_id("mask_token");
    let mut masks = Vec::new();
    for row in &item.rows {
        let places = places_of_masks(row, mask_token);
        for (&place, logits) in places.iter().zip(logits.rows()) {
            let mut ranked: Vec<_> = (0..).zip(softmax(&logits.to_vec())).collect();
            ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
            let filling = |(token, score): (u32, f64)| {
                let mut ids = row.ids.clone();
                ids[place] = token;
                // The other masks are special tokens, and stay in sight.
                let sequence = if places.len() == 1 { tokenizer.decode(&ids)? } else { tokenizer.decode_all(&ids)? };
                Ok(Filling { score, token, token_str: tokenizer.decode_all(&[token])?, sequence })
            };
            masks.push(ranked.into_iter().take(FILLINGS).map(filling).collect::<Result<Vec<_>>>()?);
        }
    }
    match (masks.first().and_then(|first| first.first()), mask_token.and_then(|id| tokenizer.token(id))) {
        (Some(best), _) => Ok(Outcome::Masks { best: best.clone(), masks }),
        (None, Some(mask)) => {
            Err(Error::input("there is no mask to fill").with_hint(format!("put {mask} in the text")))
        }
        (None, None) => Err(Error::input("the tokenizer has no mask token")),
    }
}
