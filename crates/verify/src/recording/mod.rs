//! A recording: the cases and enough of the reference's outputs to judge an export by, in one safetensors file.
//!
//! Users commit these, so every released format version must keep opening. `docs/formats.md` describes it.

mod file;
mod pinned;
mod record;
mod replay;
mod samples;
mod v1;

use std::collections::BTreeMap;
use std::ops::Range;

use lockstep_interface::{Interface, Rerun, WeightSummary};
use serde::{Deserialize, Serialize};

use crate::measure::FiniteRange;
use crate::report::{FileHash, Untried};
use crate::tables::TableDigest;
use crate::{Case, CaseKind};
pub use pinned::Pinned;

pub struct Recording {
    header: Header,
    /// Of each kept element, its index in its output.
    indices: Vec<u32>,
    /// Of each kept element, the value that the tolerance applies to.
    values: Vec<f32>,
    /// Of each kept element, the f64 result. From version 2 on, that is also what `values` holds.
    exact: Vec<f64>,
    summaries: Vec<Summary>,
    /// A line of JSON for each chunk of samples. They are parsed one at a time, to spare memory.
    chunks: Vec<u8>,
    /// The values of the reference's decisions on the samples.
    decisions: Vec<f32>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    /// What computed the values.
    reference: String,
    interface: Interface,
    #[serde(flatten)]
    pinned: Pinned,
    skipped: Vec<CaseKind>,
    /// What was assumed or not tried, for each report to repeat.
    notes: Vec<String>,
    #[serde(default)]
    untried: Vec<Untried>,
    #[serde(default)]
    rerun: Rerun,
    left_out: Vec<String>,
    tables: Vec<TableDigest>,
    #[serde(default)]
    weights: Vec<WeightSummary>,
    cases: Vec<RecordedCase>,
    /// The file that the samples came from.
    #[serde(default)]
    samples_file: Option<FileHash>,
}

#[derive(Serialize, Deserialize)]
struct RecordedCase {
    #[serde(flatten)]
    case: Case,
    outputs: Vec<RecordedOutput>,
}

/// An output of one call.
#[derive(Serialize, Deserialize)]
struct RecordedOutput {
    step: usize,
    name: String,
    shape: Vec<usize>,
    /// Its part of the kept elements, whose indices rise.
    kept: Range<usize>,
    /// Its part of the summaries: one for each vector that counts, or none.
    summaries: Range<usize>,
    /// For each row, the largest distance of f32 from f64.
    rounding: Vec<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    infinities: Option<Infinities>,
}

/// The columns that are infinite in every vector of an output.
#[derive(Serialize, Deserialize)]
struct Infinities {
    negative: Vec<usize>,
    positive: Vec<usize>,
    range: FiniteRange,
}

/// A few figures of a vector that is not kept whole. A large fault in any one of its elements moves one of them.
#[derive(Clone, Copy, Debug)]
struct Summary {
    /// The column of the greatest element. An f32 holds each of a vocabulary's exactly.
    top: f32,
    /// How far that is ahead of the next.
    margin: f32,
    max: f32,
    min: f32,
    mean_abs: f32,
}

impl Recording {
    pub fn interface(&self) -> &Interface {
        &self.header.interface
    }

    pub fn untried(&self) -> &[Untried] {
        &self.header.untried
    }

    pub fn has_samples(&self) -> bool {
        !self.chunks.is_empty()
    }

    pub fn samples_file(&self) -> Option<&FileHash> {
        self.header.samples_file.as_ref()
    }

    pub fn skipped(&self) -> &[CaseKind] {
        &self.header.skipped
    }

    pub fn pinned(&self) -> &Pinned {
        &self.header.pinned
    }
}

impl Summary {
    fn to_array(self) -> [f32; 5] {
        [self.top, self.margin, self.max, self.min, self.mean_abs]
    }

    fn from_array([top, margin, max, min, mean_abs]: [f32; 5]) -> Self {
        Self { top, margin, max, min, mean_abs }
    }

    fn of(vector: &[f32]) -> Self {
        let best = crate::measure::Ranking::of(vector);
        let sum: f64 = vector.iter().map(|value| f64::from(value.abs())).sum();
        Self {
            top: best.top as f32,
            margin: best.margin,
            max: vector[best.top],
            min: vector.iter().copied().fold(f32::INFINITY, f32::min),
            mean_abs: (sum / vector.len() as f64) as f32,
        }
    }
}

impl Infinities {
    /// The infinity in each column that has one.
    fn by_column(&self) -> BTreeMap<usize, f32> {
        let negative = self.negative.iter().map(|&column| (column, f32::NEG_INFINITY));
        negative.chain(self.positive.iter().map(|&column| (column, f32::INFINITY))).collect()
    }
}
