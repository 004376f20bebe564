//! One row of a batch.

use lockstep_graph::Facts;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub input_ids: Vec<i64>,
    pub attention_mask: Vec<i64>,
    pub token_type_ids: Vec<i64>,
    pub position_ids: Vec<i64>,
}

impl Row {
    /// Segments that the model does not have become its last.
    pub fn new(ids: &[u32], segments: &[u32], facts: &Facts) -> Self {
        let segment =
            |at: usize| segments.get(at).map_or(0, |&segment| i64::from(segment).min(facts.segments.max(1) as i64 - 1));
        Self {
            input_ids: ids.iter().map(|&id| id.into()).collect(),
            attention_mask: vec![1; ids.len()],
            token_type_ids: (0..ids.len()).map(segment).collect(),
            position_ids: (0..ids.len() as i64).collect(),
        }
    }

    pub fn len(&self) -> usize {
        self.input_ids.len()
    }

    fn fields(&mut self) -> [&mut Vec<i64>; 4] {
        [&mut self.input_ids, &mut self.attention_mask, &mut self.token_type_ids, &mut self.position_ids]
    }

    pub fn push(&mut self, id: i64) {
        let next = [
            id,
            1,
            self.token_type_ids.last().copied().unwrap_or(0),
            self.position_ids.last().map_or(0, |last| last + 1),
        ];
        self.fields().into_iter().zip(next).for_each(|(field, value)| field.push(value));
    }

    /// Keeps a token that the model requires, as the last.
    pub fn truncate(&mut self, length: usize, facts: &Facts) {
        self.fields().into_iter().for_each(|field| field.truncate(length));
        if let Some((required, last)) = facts.required_token.zip(self.input_ids.last_mut()) {
            *last = required.into();
        }
    }

    pub fn pad(&mut self, length: usize, id: u32, left: bool) {
        let missing = length.saturating_sub(self.len());
        for (field, filler) in self.fields().into_iter().zip([id.into(), 0, 0, 0]) {
            field.resize(field.len() + missing, filler);
            field.rotate_right(if left { missing } else { 0 });
        }
    }

    pub fn is_sound(&self, length: usize, facts: &Facts) -> bool {
        let limits = [facts.vocabulary, 2, facts.segments.max(1), facts.positions.unwrap_or(usize::MAX)];
        let fits = |(field, limit): (&mut Vec<i64>, usize)| {
            field.len() == length && field.iter().all(|&value| usize::try_from(value).is_ok_and(|value| value < limit))
        };
        length > 0
            && facts.positions.is_none_or(|most| length <= most)
            && self.clone().fields().into_iter().zip(limits).all(fits)
    }
}
