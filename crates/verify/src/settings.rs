//! What a user can say about a check.

use std::collections::BTreeMap;

use approx::abs_diff_eq;
use lockstep_interface::{Dtype, Interface, Port};
use lockstep_text::{SampleFile, Texts};
use serde::{Deserialize, Serialize};

use crate::report::Limit;
use crate::{Case, CaseKind, GivenTensors};

const DEFAULT_TOLERANCE: f64 = 1e-4;
const PADDED: [CaseKind; 3] = [CaseKind::RightPadding, CaseKind::LeftPadding, CaseKind::Holes];

#[derive(Clone, Debug)]
pub struct Settings {
    pub tolerance: Tolerance,
    /// By an output's name, or by its start and a `*`.
    pub output_tolerances: BTreeMap<String, Tolerance>,
    /// Kinds of cases that the user never serves.
    pub skip: Vec<CaseKind>,
    /// The most tokens in a built-in case.
    pub longest: usize,
    /// Adds long batches, ragged and unpadded, for an export that may compute each of those in a way of its own.
    pub has_cases_for_each_branch: bool,
    pub seed: u64,
    pub texts: Vec<String>,
    pub samples: Option<Samples>,
    /// The name of the model's prompt that goes before each sample. Unless given, its default one does.
    pub prompt: Option<String>,
    /// Inputs of the user's own, a case each.
    pub tensors: Vec<GivenTensors>,
    /// A case that was kept from an earlier check.
    pub kept_case: Option<Case>,
    /// The share of the reference's score that the export must reach in each metric.
    pub min_share: Option<f64>,
    pub bounds: Vec<Bound>,
    /// Measures the error of each module even when the check passes.
    pub by_layer: bool,
    /// Shows progress through samples on a terminal.
    pub progress: bool,
}

/// An element passes when `|onnx - reference| <= atol + rtol * |reference|`. Both are 1e-4 unless given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tolerance {
    /// Relative.
    pub rtol: Option<f64>,
    /// Absolute.
    pub atol: Option<f64>,
}

/// What the user asks of one of the export's metrics or agreements.
#[derive(Clone, Debug)]
pub struct Bound {
    pub name: String,
    pub limit: Limit,
    pub value: f64,
}

#[derive(Clone, Debug)]
pub struct Samples {
    pub file: SampleFile,
    pub batching: Batching,
}

/// How texts become batches.
#[derive(Clone, Copy, Debug)]
pub struct Batching {
    pub batch_size: usize,
    /// Of a row or a window. Unless given, 384 for questions and otherwise what the model takes.
    pub max_length: Option<usize>,
    pub window_overlap: usize,
    pub question_length: usize,
}

impl Samples {
    pub(crate) fn texts(&self) -> Texts {
        Texts { given: Vec::new(), file: Some(self.file.clone()) }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tolerance: Tolerance::default(),
            output_tolerances: BTreeMap::new(),
            skip: Vec::new(),
            longest: 512,
            has_cases_for_each_branch: false,
            seed: 0,
            texts: Vec::new(),
            samples: None,
            prompt: None,
            tensors: Vec::new(),
            kept_case: None,
            min_share: None,
            bounds: Vec::new(),
            by_layer: false,
            progress: false,
        }
    }
}

impl Settings {
    pub(crate) fn allows(&self, kind: CaseKind) -> bool {
        !(self.skip.contains(&kind) || (PADDED.contains(&kind) && self.skip.contains(&CaseKind::Padding)))
    }

    pub(crate) fn serves_padding(&self) -> bool {
        PADDED.into_iter().any(|kind| self.allows(kind))
    }

    /// The most specific pattern counts. Integers, such as ids, must be equal unless one is for them.
    pub(crate) fn tolerance_of(&self, output: &Port) -> Tolerance {
        let matching = self.output_tolerances.iter().filter(|(pattern, _)| matches(pattern, &output.name));
        let most_specific = matching.max_by_key(|(pattern, _)| pattern.trim_end_matches('*').len());
        let own = most_specific.map(|(_, tolerance)| *tolerance).unwrap_or_default();
        let usual =
            if output.dtype == Dtype::Float { self.tolerance } else { Tolerance { rtol: Some(0.0), atol: Some(0.0) } };
        Tolerance { rtol: own.rtol.or(usual.rtol), atol: own.atol.or(usual.atol) }
    }

    /// The largest of each tolerance that the user gave for any output.
    pub(crate) fn loosest_tolerance(&self) -> Tolerance {
        let all = || self.output_tolerances.values().chain([&self.tolerance]);
        Tolerance {
            rtol: all().filter_map(|tolerance| tolerance.rtol).reduce(f64::max),
            atol: all().filter_map(|tolerance| tolerance.atol).reduce(f64::max),
        }
    }

    /// The first key of [`Self::output_tolerances`] that is for no output.
    pub(crate) fn unmatched_pattern(&self, interface: &Interface) -> Option<&String> {
        self.output_tolerances.keys().find(|pattern| !interface.outputs().any(|port| matches(pattern, &port.name)))
    }
}

fn matches(pattern: &str, output: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == output, |start| output.starts_with(start))
}

impl Tolerance {
    /// What the user gives is final.
    pub(crate) fn is_given(self) -> bool {
        self.rtol.is_some() || self.atol.is_some()
    }

    pub(crate) fn is_looser_than_default(self) -> bool {
        self.relative().max(self.absolute()) > DEFAULT_TOLERANCE
    }

    pub(crate) fn relative(self) -> f64 {
        self.rtol.unwrap_or(DEFAULT_TOLERANCE)
    }

    pub(crate) fn absolute(self) -> f64 {
        self.atol.unwrap_or(DEFAULT_TOLERANCE)
    }

    /// For a finite `reference`.
    #[inline]
    pub(crate) fn admits(self, export: f32, reference: f32) -> bool {
        abs_diff_eq!(export, reference, epsilon = self.absolute() as f32 + self.relative() as f32 * reference.abs())
    }
}
