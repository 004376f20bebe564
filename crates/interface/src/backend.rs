//! What runs a model.

use lockstep_error::Result;
use serde::{Deserialize, Serialize};

use crate::{Array, Arrays, Port, Stage, WeightSummary};

/// libtorch on a model's graphs, or ONNX Runtime on its export.
pub trait Backend {
    /// Runs one stage. Names are the conventional ones, and inputs that the stage does not take are ignored.
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays>;

    /// The same for several batches, which a back end may compute side by side.
    fn run_each(&mut self, stage: Stage, batches: &[Arrays]) -> Result<Vec<Arrays>> {
        batches.iter().map(|inputs| self.run(stage, inputs)).collect()
    }
}

/// The back end that an export is held to. An error with a [rejection](lockstep_error::Error::rejection) means that the
/// model does not take the inputs.
pub trait Reference: Backend + Send {
    fn abilities(&self) -> Abilities;

    /// How it computes from now on. [`Arithmetic::Double`] needs [`Abilities::rerun`].
    fn set_arithmetic(&mut self, arithmetic: Arithmetic);

    /// Runs a stage for the output of each module, in the order in which they are computed.
    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<ModuleOutput>>;

    /// The embedding tables that it can show.
    fn tables(&self) -> Result<Vec<Box<dyn Table>>>;

    /// Reads all of its weights. That is only worth it after a failure, or for a recording.
    fn weights(&self) -> Result<Vec<WeightSummary>>;

    /// What it is, for a report.
    fn describe(&self) -> String;

    /// Gives back its memory. The next run takes it again.
    fn release(&mut self);
}

/// What a reference can do beyond one call in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// What it does for [`Arithmetic::Double`], which tells rounding from a fault.
    pub rerun: Option<Rerun>,
    /// What the values of its trace are named after.
    pub trace_names: TraceNames,
    /// Be fed its own keys and values.
    pub cache: bool,
    /// Refuse a case. Lockstep's own definitions take every case that is made for them.
    pub may_reject: bool,
}

/// A second way to compute a case, whose distance from the first shows how much the reference rounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rerun {
    #[default]
    F64,
    /// In f32, with its sums in another order. ONNX Runtime lacks many operators in f64.
    Reordered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceNames {
    /// The modules of a definition, which our exports name their values after.
    Definition,
    /// PyTorch modules, which may end elsewhere than those of a definition.
    Modules,
    /// The values of another ONNX graph.
    OnnxValues,
}

/// How a reference computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arithmetic {
    /// f32 on the fastest kernels, which round more. It can pass an export, but never fails one.
    Fast,
    /// The same, and perhaps with no true values at padding. Nothing but a verdict may be taken from it.
    FastAtRealTokens,
    /// f32 on the kernels that PyTorch uses.
    #[default]
    Single,
    Double,
}

impl Arithmetic {
    pub fn is_fast(self) -> bool {
        matches!(self, Self::Fast | Self::FastAtRealTokens)
    }
}

/// The value at the end of one of a model's modules.
pub struct ModuleOutput {
    /// Its name is the module's path.
    pub port: Port,
    pub value: Array,
    /// The model's output that it also is, if any.
    pub output: Option<String>,
    /// The nearest modules that it is computed from, by their places in the trace.
    pub sources: Vec<usize>,
}

/// A matrix whose rows a model looks up. Cases reach few of them, so it is compared with the export's directly.
pub trait Table: Send + Sync {
    fn name(&self) -> &str;

    /// Rows and columns.
    fn shape(&self) -> [usize; 2];

    /// The stages that look rows up in it.
    fn stages(&self) -> &[Stage];

    /// Passes each run of whole rows to `visit`, with the number of its first row.
    fn read(&self, visit: &mut dyn FnMut(usize, &[f32]) -> Result<()>) -> Result<()>;
}
