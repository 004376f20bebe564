//! A case as rows of tokens, and the calls that feed them.

use std::ops::Range;

use lockstep_error::Result;
use lockstep_interface::{Arrays, TokenBatch};

#[derive(Clone, Debug, PartialEq)]
pub struct TokenCase {
    /// What an encoder takes, in a call before all others.
    pub source: Option<TokenBatch>,
    /// Whether there is such a call, which for an encoder of sound or images has no tokens.
    pub has_encoder: bool,
    /// What the model takes, or with an encoder, its decoder.
    pub batch: TokenBatch,
    /// The columns of `batch` in each call.
    pub steps: Vec<Range<usize>>,
    /// Calls still to be added, each with the tokens that the first back end to run this finds likeliest.
    pub greedy_steps: usize,
}

impl TokenCase {
    /// All of `batch` goes into one call.
    pub fn new(source: Option<TokenBatch>, batch: TokenBatch) -> Self {
        let all = 0..batch.columns();
        Self { has_encoder: source.is_some(), source, batch, steps: vec![all], greedy_steps: 0 }
    }

    /// Starts a new call at each of these rising columns, as far as they are inside the batch.
    pub fn split_at(&mut self, cuts: &[usize]) {
        let (mut start, end) = (0, self.batch.columns());
        self.steps.clear();
        for &cut in cuts.iter().chain([&end]) {
            if start < cut && cut <= end {
                self.steps.push(start..cut);
                start = cut;
            }
        }
    }

    /// The rows and tokens of its text.
    pub fn shape(&self) -> [usize; 2] {
        let text = self.source.as_ref().unwrap_or(&self.batch);
        [text.rows().len(), text.columns()]
    }

    pub fn calls(&self) -> Vec<Arrays> {
        let steps = self.steps.iter().map(|columns| self.batch.inputs_of(columns.clone()));
        let encoder = self.has_encoder.then(|| self.source.as_ref().map(TokenBatch::inputs).unwrap_or_default());
        encoder.into_iter().chain(steps).collect()
    }

    /// Adds a call with one more token for each row. Without a cache, that call takes the earlier tokens again.
    pub fn push(&mut self, ids: &[i64], has_cache: bool) -> Result<()> {
        let end = self.batch.columns();
        self.batch.push(ids)?;
        self.steps.push(if has_cache { end..end + 1 } else { 0..end + 1 });
        self.greedy_steps = self.greedy_steps.saturating_sub(1);
        Ok(())
    }

    /// The first `length` tokens of each side, in one call each.
    pub fn shortened(&self, length: usize, required_token: Option<u32>) -> Self {
        let shorten = |batch: &TokenBatch| {
            let mut batch = batch.clone();
            batch.truncate(length, required_token);
            batch
        };
        Self::new(self.source.as_ref().map(shorten), shorten(&self.batch))
    }
}
