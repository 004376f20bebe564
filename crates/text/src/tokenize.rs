//! `lockstep tokenize`: texts to lines of JSON.

use lockstep_error::{Error, Result};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use crate::{Encoded, Sample, Text, Texts, Tokenizer};

/// Texts are read until they and their padding come to about this many bytes, then encoded in parallel.
const CHUNK_BYTES: usize = 1 << 18;
/// The longest row that padding makes. Long-context models take about a million tokens.
const MOST_PADDING: usize = 1 << 24;

#[derive(Clone, Debug, Default)]
pub struct TokenizeOptions {
    /// Truncates to this many tokens.
    pub max_length: Option<usize>,
    /// Pads to `max_length`, or else to the tokenizer's limit.
    pub pad: bool,
    /// Overrides the side on which the tokenizer pads.
    pub pad_left: Option<bool>,
    /// The share of ordinary tokens to list in `masked_positions`.
    pub mask_ratio: Option<f64>,
    pub seed: u64,
}

/// Writes a JSON object for each text, in order.
pub fn tokenize(
    tokenizer: &Tokenizer,
    texts: &Texts,
    options: &TokenizeOptions,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let job = Job::new(tokenizer, options)?;
    // An empty text still makes a line.
    let overhead = job.padding.map_or(0, |(length, _)| length) + 16;
    let (mut chunk, mut bytes, mut done) = (Vec::new(), 0, 0);
    let mut flush = |chunk: Vec<Text>| {
        let lines: Vec<_> = chunk.par_iter().enumerate().map(|(index, text)| job.line(done + index, text)).collect();
        done += chunk.len();
        write(&lines.iter().map_while(|line| line.as_deref().ok()).collect::<Vec<_>>().concat())?;
        lines.into_iter().try_for_each(|line| line.map(drop))
    };
    let read = texts.for_each(&mut |Sample { text, .. }| {
        bytes += overhead + text.first.len() + text.second.as_ref().map_or(0, String::len);
        chunk.push(text);
        if bytes < CHUNK_BYTES {
            return Ok(());
        }
        bytes = 0;
        flush(std::mem::take(&mut chunk))
    });
    flush(chunk).and(read)
}

struct Job<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a TokenizeOptions,
    /// The length to pad to, and the id to pad with.
    padding: Option<(usize, u32)>,
}

#[derive(Serialize)]
struct Line {
    input_ids: Vec<u32>,
    attention_mask: Vec<u32>,
    token_type_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    masked_positions: Option<Vec<usize>>,
}

impl<'a> Job<'a> {
    fn new(tokenizer: &'a Tokenizer, options: &'a TokenizeOptions) -> Result<Self> {
        if let Some(ratio) = options.mask_ratio.filter(|ratio| !(0.0..=1.0).contains(ratio)) {
            return Err(Error::input(format!("--mask-ratio must be between 0 and 1, not {ratio}")));
        }
        let padding = options.pad.then(|| padding(tokenizer, options)).transpose()?;
        Ok(Self { tokenizer, options, padding })
    }

    fn line(&self, index: usize, text: &Text) -> Result<Vec<u8>> {
        let row = self.tokenizer.encode(text, self.padding.map(|(length, _)| length).or(self.options.max_length))?;
        let (length, pad_id) = self.padding.unwrap_or((row.ids.len(), 0));
        let left = self.options.pad_left.unwrap_or(self.tokenizer.pads_left());
        let start = if left { length - row.ids.len() } else { 0 };
        let padded = |values: &[u32], filler| {
            let mut all = vec![filler; length];
            all[start..][..values.len()].copy_from_slice(values);
            all
        };
        let line = Line {
            input_ids: padded(&row.ids, pad_id),
            attention_mask: padded(&vec![1; row.ids.len()], 0),
            token_type_ids: padded(&row.type_ids, self.tokenizer.pad_segment()),
            masked_positions: self.options.mask_ratio.map(|ratio| self.masked(&row, index, ratio, start)),
        };
        let mut bytes = serde_json::to_vec(&line).map_err(Error::environment)?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    /// Each text has its own random stream, so the choice does not depend on threads.
    fn masked(&self, row: &Encoded, index: usize, ratio: f64, start: usize) -> Vec<usize> {
        let ordinary: Vec<usize> =
            (0..row.ids.len()).filter(|&at| !row.special[at] && !self.tokenizer.is_special(row.ids[at])).collect();
        let count = ((ordinary.len() as f64 * ratio).round() as usize).max(usize::from(ratio > 0.0));
        let mut random = ChaCha8Rng::seed_from_u64(self.options.seed);
        random.set_stream(index as u64);
        let mut chosen: Vec<usize> = ordinary.choose_multiple(&mut random, count).map(|at| start + at).collect();
        chosen.sort_unstable();
        chosen
    }
}

fn padding(tokenizer: &Tokenizer, options: &TokenizeOptions) -> Result<(usize, u32)> {
    let length = options.max_length.or(tokenizer.max_length()).ok_or_else(|| {
        Error::input("--pad needs a length, and the tokenizer states none").with_hint("pass --max-length")
    })?;
    if length > MOST_PADDING {
        return Err(Error::input(format!("cannot pad to {length} tokens: the limit is {MOST_PADDING}"))
            .with_hint("lower --max-length"));
    }
    let id = tokenizer.pad_id().or(tokenizer.end_id()).ok_or_else(|| {
        Error::input("the tokenizer has no token to pad with")
            .with_hint("set pad_token in tokenizer_config.json, or leave out --pad")
    })?;
    Ok((length, id))
}
