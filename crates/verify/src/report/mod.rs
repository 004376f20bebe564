//! What a check found, and its forms: text, JSON, JUnit XML, Markdown and HTML.

mod figures;
mod hashes;
mod html;
mod junit;
mod markdown;
mod matrix;
mod sentences;
mod text;
mod words;

use std::collections::BTreeMap;

use lockstep_interface::{Precision, Rerun, Task};
pub use lockstep_metrics::{Both, ChangedSample};
pub use lockstep_session::Placement;
use lockstep_session::{Level, Runtime};
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

pub use figures::{Criterion, Figure, Gate, Limit};
pub use hashes::FileHash;
pub use matrix::{Format, Row, Status, VERSION, all_passed, tally};
pub use words::{count, excerpt, list, number, printable, short_list, with_digits};

use crate::{Case, CaseKind};

/// The verdict on one export, and all that it rests on.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Whether the export is in parity.
    pub passed: bool,
    /// As the user named it.
    pub model: String,
    /// As the user named it.
    pub export: String,
    /// The export's files, where their hashes were asked for.
    pub export_files: Vec<FileHash>,
    /// The size of its graphs and their weights.
    pub bytes: u64,
    /// The hash of the samples, unless they came from a pipe.
    pub samples_file: Option<FileHash>,
    /// The same for the recording, if that is the reference.
    pub recording_file: Option<FileHash>,
    /// The task's conventional name.
    pub task: String,
    /// `fp32`, `fp16`, `int8` or `int4`: the type whose rule it was judged by.
    pub precision: String,
    /// The rule in words.
    pub rule: String,
    /// What applied in place of the default tolerances and let more pass, such as "the int8 rule".
    pub looser_rules: Vec<String>,
    /// What computed the reference.
    pub reference: String,
    /// What ran the export.
    pub runtime: String,
    /// How far that optimised the graph.
    pub level: Level,
    /// The processor. Both sides run on it, unless the export runs on a provider.
    pub cpu: String,
    /// How much of the export ran on the provider that was asked for.
    pub provider: Option<Placement>,
    /// How the reference's own rounding is measured.
    #[serde(skip)]
    pub(crate) rerun: Rerun,
    /// Each output that was compared.
    pub outputs: Vec<OutputReport>,
    /// For one of our exports in a smaller type, the check of its graph apart from its loss, if that was made.
    pub graph_check: Option<GraphCheck>,
    /// In a smaller type, the error over all built-in cases as a share of the values' size, in the output where it is
    /// largest.
    pub loss: Option<Figure>,
    /// Each case that was run.
    pub cases: Vec<CaseReport>,
    /// The kinds of cases that were switched off.
    pub skipped: Vec<CaseKind>,
    /// The cases that the reference itself rejects.
    pub untried: Vec<Untried>,
    /// Reasons to fail other than differing values.
    pub problems: Vec<String>,
    /// What was assumed or left out.
    pub notes: Vec<String>,
    /// The checkpoint's tensors, and files with a head, that the export does without.
    pub left_out: Vec<String>,
    /// Where the values first go wrong.
    pub first_divergence: Option<Divergence>,
    /// What the failing cases have in common, such as "only past 128 tokens".
    pub condition: Option<String>,
    /// Whose fault a failure is.
    pub blame: Option<Blame>,
    /// After a failure of the graph, how the export's weights compare with the model's.
    pub weights: Option<Weights>,
    /// What could be done about a failure.
    pub advice: Vec<String>,
    /// The inputs of the smallest case that fails.
    pub failing_case: Option<Case>,
    /// The error at each module, where it was measured.
    pub layers: Vec<Layer>,
    /// How many samples were run.
    pub samples: usize,
    /// How many texts and samples were cut to fit the model.
    pub truncated: usize,
    /// How alike the sides decide.
    pub agreement: BTreeMap<String, f64>,
    /// Each side's scores against the samples' labels.
    pub metrics: BTreeMap<String, Both>,
    /// Each bound on a metric or an agreement, passed or not.
    pub gates: Vec<Gate>,
    /// On how many samples the sides decide differently.
    pub changed: usize,
    /// Up to 50 of those, worst first.
    pub changed_samples: Vec<ChangedSample>,
    /// Where a folder holds several exports, the report on each. The other fields then repeat the first that fails, or
    /// else the first.
    pub files: Vec<Report>,
}

/// A check by the fp32 rule, of the export with its activations in fp32 against a reference that has its rounded
/// weights.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GraphCheck {
    /// If not, the rest of the report is on this check, and the loss was not measured.
    pub passed: bool,
    /// The largest absolute difference.
    pub max_abs: f64,
    /// How many tensors the export has rounded. Each is within its type's bound of the model's.
    pub rounded_weights: usize,
}

impl GraphCheck {
    /// From the report on that check.
    #[doc(hidden)]
    pub fn of(report: &Report, rounded_weights: usize) -> Self {
        let max_abs = report.outputs.iter().map(|output| output.max_abs).fold(0.0, f64::max);
        Self { passed: report.passed, max_abs, rounded_weights }
    }
}

/// One output, over all cases.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputReport {
    /// Its conventional name.
    pub name: String,
    /// The name that it shares with the same output of other layers.
    #[serde(skip)]
    pub(crate) group: Option<String>,
    /// Whether it is in parity.
    pub passed: bool,
    /// The figure that decided that.
    pub decided_by: Option<Figure>,
    /// The case that it is from.
    pub decided_in: Option<String>,
    /// The root mean square of the reference's values in the first case.
    #[serde(skip)]
    pub(crate) size: f64,
    /// How many elements were compared.
    pub compared: u64,
    /// How many of them are beyond the tolerance.
    pub beyond_tolerance: u64,
    /// The largest absolute difference.
    pub max_abs: f64,
    /// The largest relative difference, among elements that are larger than `atol`.
    pub max_rel: f64,
    /// The relative tolerance.
    pub rtol: f64,
    /// The absolute tolerance.
    pub atol: f64,
    /// The least `atol` with which every element would pass.
    pub atol_needed: f64,
    /// The element that needs it.
    pub worst: Option<WorstElement>,
    /// The rerun in f64, if elements were beyond the tolerance.
    pub rounding: Option<Rounding>,
    /// The cosine between the sides, in the call where it is lowest.
    pub cosine: f64,
    /// The norm of the export's values over that of the reference's, in the call where it is furthest from 1.
    pub scale: f64,
    /// In a smaller type, the share of clear decisions that agree, in the call where it is lowest.
    pub agreement: Option<f64>,
    /// Counts of differences: under 1e-9, under 1e-8, and so on, and from 1 up.
    pub histogram: Vec<u64>,
}

/// An element of an output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WorstElement {
    /// The case's name.
    pub case: String,
    /// Its place in the output.
    pub index: Vec<usize>,
    /// The export's value.
    pub onnx: f32,
    /// The reference's value.
    pub reference: f32,
}

/// The largest distances from the reference's f64 result. Another export gives one with its sums in another order.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Rounding {
    /// The export's.
    pub onnx: f64,
    /// That of the reference in f32.
    pub reference: f64,
    /// Whether rounding explains the difference, in every row.
    pub explains: bool,
}

/// One case, over all outputs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CaseReport {
    /// Such as "left padding".
    pub name: String,
    /// What it is there to show.
    pub kind: CaseKind,
    /// Rows, and the tokens or else the elements in each.
    pub shape: [usize; 2],
    /// The user's text that it was made of.
    pub text: Option<String>,
    /// Whether all outputs were in parity.
    pub passed: bool,
    /// The largest absolute difference.
    pub max_abs: f64,
}

/// A built-in case that says nothing of the export, because the reference does not take it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Untried {
    /// Its name.
    pub case: String,
    /// The first line of the reference's error.
    pub reason: String,
    /// What leaves it out, such as `--skip holes`.
    pub flag: String,
}

/// Where an export first goes wrong.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Divergence {
    /// transformers' path of the module; or an output's name, if no module before it diverges. Within a `range`, it is
    /// the likeliest.
    pub module: String,
    /// In another tool's export, the value that comes nearest to the module's.
    pub node: Option<String>,
    /// The case that shows it.
    pub case: String,
    /// Where the export has no values to match some modules with, the range that the fault is in.
    pub range: Option<ModuleRange>,
}

/// A stretch of a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModuleRange {
    /// The last module before it that agrees, if any does.
    pub after: Option<String>,
    /// The first module or output that does not.
    pub until: String,
}

/// How an export's weights compare with the model's.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Weights {
    /// How many the model has. It is zero for a recording that does not know them.
    pub total: usize,
    /// How many of them could be found in the export. Those that another tool has quantized cannot.
    pub compared: usize,
    /// The names of those that differ.
    pub differing: Vec<String>,
}

impl Weights {
    #[doc(hidden)]
    pub fn are_all_compared(&self) -> bool {
        self.total > 0 && self.compared == self.total
    }
}

/// What running a failing case on the CPU, and without ONNX Runtime's optimisations, showed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Blame {
    /// It still fails.
    Graph,
    /// It still fails, and some of its weights are not the model's.
    Weights,
    /// It passes without optimisations.
    Optimiser,
    /// It passes on the CPU.
    Provider,
}

impl Blame {
    pub(crate) fn of(passes_unoptimised: bool) -> Self {
        if passes_unoptimised { Self::Optimiser } else { Self::Graph }
    }
}

/// The error at a module's output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Layer {
    /// transformers' path of the module.
    pub module: String,
    /// The norm of the difference over the norm of the reference's value.
    pub error: f64,
    /// The error up to which a module counts as right, in the export's type.
    pub allowance: f64,
}

impl Report {
    /// The graph's check runs on the CPU, and says nothing of a provider.
    pub(crate) fn has_proven_graph(&self) -> bool {
        self.graph_check.as_ref().is_some_and(|check| check.passed) && self.provider.is_none()
    }

    #[doc(hidden)]
    pub fn about(model: &str, export: &std::path::Path) -> Self {
        Self { model: model.into(), export: export.display().to_string(), ..Self::default() }
    }

    /// The report on a folder, named `export`, from those on the exports in it.
    #[doc(hidden)]
    pub fn of_folder(export: &std::path::Path, files: Vec<Self>) -> Option<Self> {
        let telling = files.iter().find(|report| !report.passed).or(files.first())?.clone();
        let files = if files.len() > 1 { files } else { Vec::new() };
        Some(Self { export: export.display().to_string(), files, ..telling })
    }

    #[doc(hidden)]
    pub fn start(&mut self, task: Task, runtime: &Runtime, precision: Precision) {
        let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim()).filter(|brand| !brand.is_empty());
        self.cpu = brand.unwrap_or(std::env::consts::ARCH).into();
        self.task = task.to_string();
        self.precision = precision.to_string();
        self.runtime.clone_from(&runtime.name);
        self.level = runtime.level;
    }

    #[doc(hidden)]
    pub fn problem(&mut self, problem: String) {
        self.passed = false;
        self.problems.push(problem);
    }
}
