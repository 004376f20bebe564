//! `lockstep tokenize`: texts to lines of JSON.

use lockstep_error::{Error, Result};
use lockstep_interface::{Side, TokenRow};
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;
use serde::Serialize;

use crate::{Encoded, Text, Texts, Tokenizer};

/// Texts are read until they and their padding come to about this many bytes, then encoded in parallel.
const CHUNK_BYTES: usize = 1 << 18;
/// What a text counts for beside its own bytes, since even an empty one makes a line.
const LINE_BYTES: usize = 16;
/// The longest row that padding makes. Long-context models take about a million tokens.
const MAX_PADDED_LENGTH: usize = 1 << 24;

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

/// Writes a JSON object for each text, in order. After an error, the lines of all earlier texts have been written.
pub fn tokenize(
    tokenizer: &Tokenizer,
    texts: &Texts,
    options: &TokenizeOptions,
    write: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let encoder = LineEncoder::new(tokenizer, options)?;
    let bytes_per_line = LINE_BYTES + encoder.padding.map_or(0, |padding| padding.length);
    let mut chunk = Chunk::default();
    let reading = texts.for_each(&mut |sample| {
        chunk.bytes += bytes_per_line + sample.text.first.len() + sample.text.second.as_ref().map_or(0, String::len);
        chunk.texts.push(sample.text);
        if chunk.bytes >= CHUNK_BYTES {
            chunk.flush(&encoder, write)?;
        }
        Ok(())
    });
    chunk.flush(&encoder, write)?;
    reading
}

/// Texts that wait to be encoded together.
#[derive(Default)]
struct Chunk {
    texts: Vec<Text>,
    bytes: usize,
    /// How many texts came before these.
    first_index: usize,
}

impl Chunk {
    fn flush(&mut self, encoder: &LineEncoder<'_>, write: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let next = Self { first_index: self.first_index + self.texts.len(), ..Self::default() };
        let Self { texts, first_index, .. } = std::mem::replace(self, next);
        let lines: Vec<_> =
            texts.par_iter().enumerate().map(|(at, text)| encoder.line(first_index + at, text)).collect();
        let mut output = Vec::new();
        for line in lines {
            match line {
                Ok(line) => output.extend(line),
                Err(error) => {
                    write(&output)?;
                    return Err(error);
                }
            }
        }
        write(&output)
    }
}

struct LineEncoder<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a TokenizeOptions,
    padding: Option<Padding>,
}

#[derive(Clone, Copy)]
struct Padding {
    length: usize,
    id: u32,
    side: Side,
}

#[derive(Serialize)]
struct Line {
    input_ids: Vec<i64>,
    attention_mask: Vec<i64>,
    token_type_ids: Vec<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    masked_positions: Option<Vec<usize>>,
}

impl<'a> LineEncoder<'a> {
    fn new(tokenizer: &'a Tokenizer, options: &'a TokenizeOptions) -> Result<Self> {
        if let Some(ratio) = options.mask_ratio.filter(|ratio| !(0.0..=1.0).contains(ratio)) {
            return Err(Error::input(format!("--mask-ratio must be between 0 and 1, not {ratio}")));
        }
        let padding = if options.pad { Some(Padding::new(tokenizer, options)?) } else { None };
        Ok(Self { tokenizer, options, padding })
    }

    fn line(&self, index: usize, text: &Text) -> Result<Vec<u8>> {
        self.tokenizer.check_pair(text)?;
        let max_length = self.padding.map(|padding| padding.length).or(self.options.max_length);
        let encoded = self.tokenizer.encode(text, max_length)?;
        let mut row = TokenRow::new(&encoded.ids, &encoded.type_ids);
        let mut first_real = 0;
        if let Some(Padding { length, id, side }) = self.padding {
            row.pad(length, id, self.tokenizer.pad_segment(), side);
            if side == Side::Left {
                first_real = length - encoded.ids.len();
            }
        }
        let line = Line {
            input_ids: row.input_ids,
            attention_mask: row.attention_mask,
            token_type_ids: row.token_type_ids,
            masked_positions: self
                .options
                .mask_ratio
                .map(|ratio| self.masked_positions(&encoded, index, ratio, first_real)),
        };
        let mut bytes = serde_json::to_vec(&line).map_err(Error::environment)?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    /// Each text has its own random stream, so the choice does not depend on threads.
    fn masked_positions(&self, row: &Encoded, index: usize, ratio: f64, first_real: usize) -> Vec<usize> {
        let is_ordinary = |at: &usize| !row.special[*at] && !self.tokenizer.is_special(row.ids[*at]);
        let ordinary: Vec<usize> = (0..row.ids.len()).filter(is_ordinary).collect();
        let at_least = usize::from(ratio > 0.0);
        let count = ((ordinary.len() as f64 * ratio).round() as usize).max(at_least);
        let mut random = ChaCha8Rng::seed_from_u64(self.options.seed);
        random.set_stream(index as u64);
        let mut chosen: Vec<usize> = ordinary.choose_multiple(&mut random, count).map(|at| first_real + at).collect();
        chosen.sort_unstable();
        chosen
    }
}

impl Padding {
    fn new(tokenizer: &Tokenizer, options: &TokenizeOptions) -> Result<Self> {
        let length = options.max_length.or(tokenizer.max_length()).ok_or_else(|| {
            Error::input("--pad needs a length, and the tokenizer states none").with_hint("pass --max-length")
        })?;
        if length > MAX_PADDED_LENGTH {
            return Err(Error::input(format!("cannot pad to {length} tokens: the limit is {MAX_PADDED_LENGTH}"))
                .with_hint("lower --max-length"));
        }
        let id = tokenizer.pad_id().or(tokenizer.end_id()).ok_or_else(|| {
            Error::input("the tokenizer has no token to pad with")
                .with_hint("set pad_token in tokenizer_config.json, or leave out --pad")
        })?;
        let side = if options.pad_left.unwrap_or(tokenizer.pads_left()) { Side::Left } else { Side::Right };
        Ok(Self { length, id, side })
    }
}
