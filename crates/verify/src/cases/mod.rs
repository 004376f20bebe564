//! The inputs that both sides are given.

mod plan;
mod rows;
mod run;

use std::ops::Range;

use lockstep_graph::{Array, Arrays, Task, names};
use lockstep_metrics::top;
use ndarray::{ArcArray, Axis};
use serde::{Deserialize, Serialize};

use crate::Interface;
pub use plan::Plan;
pub(crate) use rows::Row;
pub(crate) use run::{Step, groups, run_all};

/// What a case is there to show.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CaseKind {
    /// Every kind that has a zero in its mask.
    Padding,
    /// Shorter rows are filled up at their end.
    RightPadding,
    /// Shorter rows are filled up at their start.
    LeftPadding,
    /// Masked tokens between real ones, and a row with no real token.
    Holes,
    /// More than one row.
    Batch,
    /// A text of a single token.
    OneToken,
    /// Two texts in a row, with segment ids.
    Pairs,
    /// Position ids that are not the default.
    Positions,
    /// Several new tokens at once after a cache.
    Chunks,
    /// As many tokens as the model takes.
    Longest,
    /// A short text.
    Plain,
    /// Steps that are fed from a cache.
    Cache,
    /// A user's text or samples.
    Text,
}

impl CaseKind {
    /// The kinds that can be switched off.
    pub const OPTIONAL: [Self; 10] = [
        Self::Padding,
        Self::RightPadding,
        Self::LeftPadding,
        Self::Holes,
        Self::Batch,
        Self::OneToken,
        Self::Pairs,
        Self::Positions,
        Self::Chunks,
        Self::Longest,
    ];
}

/// A batch, and how it is fed. Recordings store it, and so does the file of a failing case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    pub kind: CaseKind,
    /// The user's text that it was made of.
    pub text: Option<String>,
    /// Of equal length.
    pub(crate) rows: Vec<Row>,
    /// How many rows in a run are the choices of one question.
    pub(crate) choices: usize,
    /// What an encoder-decoder's decoder is fed, a row for each of `rows`.
    pub(crate) targets: Vec<Row>,
    /// The columns that each step takes: of `targets` if there are any, else of `rows`.
    pub(crate) steps: Vec<Range<usize>>,
    /// Steps still to be added, each with the token that the first back end to run this finds likeliest.
    #[serde(skip)]
    pub(crate) greedy: usize,
}

impl Case {
    /// Rows and tokens.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.rows.first().map_or(0, Row::len)]
    }

    /// Whether it is safe to run, which a case from a file may not be.
    pub(crate) fn is_sound(&self, interface: &Interface) -> bool {
        let is_even = |rows: &[Row]| rows.iter().all(|row| row.is_sound(rows[0].len(), &interface.facts));
        let fed = if interface.has_encoder() { &self.targets } else { &self.rows };
        let starts =
            [0].into_iter().chain(self.steps.iter().map(|step| if interface.task.has_cache() { step.end } else { 0 }));
        !self.steps.is_empty()
            && !self.rows.is_empty()
            && self.choices > 0
            && self.rows.len().is_multiple_of(self.choices)
            && fed.len() == self.rows.len()
            && is_even(&self.rows)
            && is_even(fed)
            && self
                .steps
                .iter()
                .zip(starts)
                .all(|(step, start)| step.start == start && start < step.end && step.end <= fed[0].len())
    }

    /// What its call number `call` is fed beside the cache, where an encoder's is the first. Nothing after the last.
    fn inputs_of(&self, call: usize, interface: &Interface) -> Option<Arrays> {
        Some(match (interface.has_encoder(), call) {
            (true, 0) => self.inputs(&self.rows, 0..self.shape()[1], interface),
            (true, _) => self.inputs(&self.targets, self.steps.get(call - 1)?.clone(), interface),
            (false, _) => self.inputs(&self.rows, self.steps.get(call)?.clone(), interface),
        })
    }

    /// After its last call, adds a step with the likeliest tokens, while it is to have more.
    fn extend_after(&mut self, call: usize, outputs: &Arrays, interface: &Interface) {
        let is_last = call + 1 == self.steps.len() + usize::from(interface.has_encoder());
        if let Some(end) = self.steps.last().map(|last| last.end).filter(|_| is_last && self.greedy > 0) {
            let fed = if interface.has_encoder() { &mut self.targets } else { &mut self.rows };
            fed.iter_mut().zip(next_tokens(outputs)).for_each(|(row, token)| row.push(token as i64));
            self.steps.push(if interface.task.has_cache() { end } else { 0 }..end + 1);
            self.greedy -= 1;
        }
    }

    fn inputs(&self, rows: &[Row], columns: Range<usize>, interface: &Interface) -> Arrays {
        let array = |field: fn(&Row) -> &[i64], columns: Range<usize>| {
            let values =
                ArcArray::from_shape_fn((rows.len(), columns.len()), |(row, at)| field(&rows[row])[columns.start + at]);
            let grouped = (rows.len() / self.choices, self.choices, columns.len());
            match values.to_shape(grouped) {
                Ok(grouped) if interface.task == Task::MultipleChoice => Array::I64(grouped.to_shared().into_dyn()),
                _ => Array::I64(values.into_dyn()),
            }
        };
        Arrays::from([
            (names::INPUT_IDS.into(), array(|row| &row.input_ids, columns.clone())),
            (names::ATTENTION_MASK.into(), array(|row| &row.attention_mask, 0..columns.end)),
            (names::TOKEN_TYPE_IDS.into(), array(|row| &row.token_type_ids, columns.clone())),
            (names::POSITION_IDS.into(), array(|row| &row.position_ids, columns)),
        ])
    }

    /// The first `length` tokens alone, in one step.
    pub(crate) fn shortened(&self, length: usize, interface: &Interface) -> Self {
        let mut case = self.clone();
        case.rows.iter_mut().for_each(|row| row.truncate(length, &interface.facts));
        if !interface.has_encoder() {
            case.steps = Vec::from_iter(Some(0..length));
        }
        case
    }
}

/// For each row, the likeliest token after its last.
pub(crate) fn next_tokens(outputs: &Arrays) -> Vec<usize> {
    let Some(logits) =
        outputs.get(names::LOGITS).map(Array::to_f32).filter(|logits| logits.ndim() == 3 && !logits.is_empty())
    else {
        return Vec::new();
    };
    logits.index_axis(Axis(1), logits.shape()[1] - 1).outer_iter().map(|row| top(row.iter().copied())).collect()
}
