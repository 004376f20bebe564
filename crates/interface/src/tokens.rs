//! The one builder of token batches: for cases, samples, generation, benchmarks and `tokenize`.

use std::ops::Range;

use lockstep_error::{Error, Result};
use ndarray::ArcArray;
use serde::{Deserialize, Serialize};

use crate::{Array, Arrays, names};

/// One row of a batch. All four fields have the same length.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenRow {
    pub input_ids: Vec<i64>,
    pub attention_mask: Vec<i64>,
    pub token_type_ids: Vec<i64>,
    pub position_ids: Vec<i64>,
}

/// Where padding goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Side {
    Left,
    #[default]
    Right,
}

/// Rows of equal length.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenBatch {
    rows: Vec<TokenRow>,
    /// For multiple choice, how many rows in a run belong to one question.
    choices: Option<usize>,
}

impl TokenRow {
    /// Real tokens at the default positions. Those that `segments` does not reach are in the first segment.
    pub fn new(ids: &[u32], segments: &[u32]) -> Self {
        Self {
            input_ids: ids.iter().map(|&id| id.into()).collect(),
            attention_mask: vec![1; ids.len()],
            token_type_ids: (0..ids.len()).map(|at| segments.get(at).map_or(0, |&segment| segment.into())).collect(),
            position_ids: (0..ids.len() as i64).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.input_ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.input_ids.is_empty()
    }

    /// Adds a real token, in the last token's segment and at the next position.
    pub fn push(&mut self, id: i64) {
        self.input_ids.push(id);
        self.attention_mask.push(1);
        self.token_type_ids.push(self.token_type_ids.last().copied().unwrap_or(0));
        self.position_ids.push(self.position_ids.last().map_or(0, |last| last + 1));
    }

    /// Keeps the first `length` tokens. A `last_token` then takes the last place.
    pub fn truncate(&mut self, length: usize, last_token: Option<u32>) {
        for field in self.fields_mut() {
            field.truncate(length);
        }
        if let (Some(last), Some(id)) = (self.input_ids.last_mut(), last_token) {
            *last = id.into();
        }
    }

    /// Fills the row up to `length` with masked tokens of that `id` and `segment`.
    pub fn pad(&mut self, length: usize, id: u32, segment: u32, side: Side) {
        let missing = length.saturating_sub(self.len());
        let fillers = [id.into(), 0, segment.into(), 0];
        for (field, filler) in self.fields_mut().into_iter().zip(fillers) {
            field.resize(field.len() + missing, filler);
            if side == Side::Left {
                field.rotate_right(missing);
            }
        }
    }

    fn fields_mut(&mut self) -> [&mut Vec<i64>; 4] {
        [&mut self.input_ids, &mut self.attention_mask, &mut self.token_type_ids, &mut self.position_ids]
    }

    fn has_length(&self, length: usize) -> bool {
        let fields = [&self.input_ids, &self.attention_mask, &self.token_type_ids, &self.position_ids];
        fields.iter().all(|field| field.len() == length)
    }
}

impl TokenBatch {
    /// Fails unless there are rows, all of one length.
    pub fn new(rows: Vec<TokenRow>) -> Result<Self> {
        match rows.first() {
            Some(first) if rows.iter().all(|row| row.has_length(first.len())) => Ok(Self { rows, choices: None }),
            _ => Err(Error::input("a batch needs one or more rows of equal length")),
        }
    }

    /// Pads the rows with `id` to `length`, or else to the longest of them.
    pub fn padded(mut rows: Vec<TokenRow>, length: Option<usize>, id: u32, side: Side) -> Result<Self> {
        let length = length.or(rows.iter().map(TokenRow::len).max()).unwrap_or(0);
        for row in &mut rows {
            row.pad(length, id, 0, side);
        }
        Self::new(rows)
    }

    /// Counts positions from each row's first column, as a model does that is given none.
    pub fn use_default_positions(&mut self) {
        for row in &mut self.rows {
            row.position_ids = (0..row.len() as i64).collect();
        }
    }

    /// Makes each run of `choices` rows one question.
    pub fn with_choices(self, choices: usize) -> Result<Self> {
        if choices == 0 || !self.rows.len().is_multiple_of(choices) {
            return Err(Error::input(format!("{} rows are not questions of {choices} choices", self.rows.len())));
        }
        Ok(Self { choices: Some(choices), ..self })
    }

    pub fn rows(&self) -> &[TokenRow] {
        &self.rows
    }

    /// The length of each row.
    pub fn columns(&self) -> usize {
        self.rows[0].len()
    }

    /// Adds a column, with a token for each row.
    pub fn push(&mut self, ids: &[i64]) -> Result<()> {
        if ids.len() != self.rows.len() {
            return Err(Error::input(format!("there are {} next tokens for {} rows", ids.len(), self.rows.len())));
        }
        for (row, &id) in self.rows.iter_mut().zip(ids) {
            row.push(id);
        }
        Ok(())
    }

    /// Does [`TokenRow::truncate`] to each row.
    pub fn truncate(&mut self, length: usize, last_token: Option<u32>) {
        for row in &mut self.rows {
            row.truncate(length, last_token);
        }
    }

    /// The inputs of a call with all columns.
    pub fn inputs(&self) -> Arrays {
        self.inputs_of(0..self.columns())
    }

    /// The inputs of a call whose earlier columns are in the cache. The mask covers those too.
    pub fn inputs_of(&self, columns: Range<usize>) -> Arrays {
        Arrays::from([
            (names::INPUT_IDS.into(), self.array(|row| &row.input_ids, columns.clone())),
            (names::ATTENTION_MASK.into(), self.array(|row| &row.attention_mask, 0..columns.end)),
            (names::TOKEN_TYPE_IDS.into(), self.array(|row| &row.token_type_ids, columns.clone())),
            (names::POSITION_IDS.into(), self.array(|row| &row.position_ids, columns)),
        ])
    }

    fn array(&self, field: fn(&TokenRow) -> &[i64], columns: Range<usize>) -> Array {
        let value = |row: usize, column: usize| field(&self.rows[row])[columns.start + column];
        Array::I64(match self.choices {
            None => ArcArray::from_shape_fn((self.rows.len(), columns.len()), |(row, at)| value(row, at)).into_dyn(),
            Some(choices) => {
                let shape = (self.rows.len() / choices, choices, columns.len());
                ArcArray::from_shape_fn(shape, |(question, choice, at)| value(question * choices + choice, at))
                    .into_dyn()
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(inputs: &Arrays, name: &str) -> Vec<i64> {
        let Array::I64(array) = &inputs[name] else { panic!("{name} is not of integers") };
        array.iter().copied().collect()
    }

    #[test]
    fn a_cached_call_has_its_own_tokens_and_the_whole_mask() {
        let rows = vec![TokenRow::new(&[5, 6], &[0, 1]), TokenRow::new(&[7], &[])];
        let mut batch = TokenBatch::padded(rows, None, 9, Side::Left).unwrap();
        assert_eq!(values(&batch.inputs(), names::INPUT_IDS), [5, 6, 9, 7]);
        batch.push(&[3, 4]).unwrap();
        let step = batch.inputs_of(2..3);
        assert_eq!(values(&step, names::INPUT_IDS), [3, 4]);
        assert_eq!(values(&step, names::ATTENTION_MASK), [1, 1, 1, 0, 1, 1]);
        assert_eq!(values(&step, names::TOKEN_TYPE_IDS), [1, 0]);
        assert_eq!(values(&step, names::POSITION_IDS), [2, 1]);
    }

    #[test]
    fn choices_get_an_axis_of_their_own() {
        let batch = TokenBatch::new(vec![TokenRow::new(&[1, 2, 3], &[]); 4]).unwrap();
        assert!(batch.clone().with_choices(3).is_err());
        assert_eq!(batch.with_choices(2).unwrap().inputs()[names::INPUT_IDS].shape(), [2, 2, 3]);
    }

    #[test]
    fn ragged_rows_are_no_batch() {
        assert!(TokenBatch::new(vec![TokenRow::new(&[1], &[]), TokenRow::new(&[1, 2], &[])]).is_err());
        assert!(TokenBatch::new(Vec::new()).is_err());
    }
}
