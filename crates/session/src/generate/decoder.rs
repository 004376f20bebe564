//! An export's decoder, fed a token at a time.

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Backend, Chain, Interface, TokenBatch, TokenRow, names};
use ndarray::Axis;

use super::processors::Prompt;
use super::query_stream::QueryStream;

/// Each of its rows is a continuation of one prompt.
pub struct Decoder<'a> {
    backend: &'a mut dyn Backend,
    chain: Chain<'a>,
    tokens: TokenBatch,
    has_cache: bool,
    /// How many columns are in the cache.
    cached: usize,
    interface: &'a Interface,
    restart_length: Option<usize>,
    query_stream: Option<QueryStream>,
}

impl<'a> Decoder<'a> {
    /// Runs the encoder, if there is one. The cache is computed anew once the tokens are more than `restart_length`.
    pub fn start(
        interface: &'a Interface,
        backend: &'a mut dyn Backend,
        prompt: Prompt<'_>,
        restart_length: Option<usize>,
    ) -> Result<Self> {
        let one_row = |ids: &[u32]| TokenBatch::new(vec![TokenRow::new(ids, &[])]);
        let mut chain = Chain::new(interface);
        if interface.has_encoder() {
            chain.step(backend, one_row(prompt.ids)?.inputs())?;
        }
        Ok(Self {
            backend,
            chain,
            tokens: one_row(prompt.start)?,
            has_cache: interface.has_cache(),
            cached: 0,
            interface,
            restart_length,
            query_stream: QueryStream::of(interface),
        })
    }

    /// For each row, the scores for the token that comes next.
    pub fn next_logits(&mut self) -> Result<Vec<Vec<f32>>> {
        if self.restart_length.take_if(|length| self.tokens.columns() > *length).is_some() {
            (self.chain, self.cached) = (Chain::new(self.interface), 0);
        }
        let outputs = match &mut self.query_stream {
            Some(stream) => stream.step(&mut self.chain, self.backend, &self.tokens)?,
            None => self.chain.step(self.backend, self.tokens.inputs_of(self.cached..self.tokens.columns()))?,
        };
        if self.has_cache {
            self.cached = self.tokens.columns();
        }
        let logits = outputs.get(names::LOGITS).map(Array::to_f32);
        let has_rows = |shape: &[usize]| shape.len() == 3 && shape[0] == self.tokens.rows().len();
        let Some(logits) = logits.filter(|logits| has_rows(logits.shape()) && !logits.is_empty()) else {
            return Err(Error::input("the export gives no logits for a vocabulary, so it cannot generate"));
        };
        let last = logits.index_axis(Axis(1), logits.shape()[1] - 1);
        Ok(last.outer_iter().map(|row| row.iter().copied().collect()).collect())
    }

    /// Each new row is an old one, by its place, and a token more.
    pub fn push(&mut self, rows: &[(usize, u32)]) -> Result<()> {
        let (parents, tokens): (Vec<usize>, Vec<i64>) =
            rows.iter().map(|&(row, token)| (row, i64::from(token))).unzip();
        if !parents.iter().copied().eq(0..self.tokens.rows().len()) {
            self.chain.reorder_beams(&parents)?;
            if let Some(stream) = &mut self.query_stream {
                stream.reorder_beams(&parents);
            }
            self.tokens = TokenBatch::new(parents.iter().map(|&row| self.tokens.rows()[row].clone()).collect())?;
        }
        self.tokens.push(&tokens)
    }
}
