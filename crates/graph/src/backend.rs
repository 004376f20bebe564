//! What runs a model.

use lockstep_error::Result;
use serde::{Deserialize, Serialize};

use crate::{Array, Arrays, Stage};

/// libtorch on a model's graphs, or ONNX Runtime on its export.
pub trait Backend {
    /// Runs one stage. Names are the conventional ones, and inputs that the stage does not take are ignored.
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays>;

    /// The same for several batches, which a back end may compute side by side.
    fn run_each(&mut self, stage: Stage, batches: &[Arrays]) -> Result<Vec<Arrays>> {
        batches.iter().map(|inputs| self.run(stage, inputs)).collect()
    }
}

/// How a reference computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arithmetic {
    /// f32 on the fastest kernels, which round more. It can pass an export, but never fails one.
    Fast,
    /// f32 on the kernels that PyTorch uses.
    #[default]
    Single,
    Double,
}

/// The back end that an export is held to.
pub trait Reference: Backend + Send {
    /// Switches to another arithmetic, and says whether it could.
    fn compute_in(&mut self, arithmetic: Arithmetic) -> bool;

    /// Runs a stage for the output of each module, in the order in which they are computed.
    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<(String, Array)>>;

    /// What it is, for a report.
    fn describe(&self) -> String;

    /// Gives back its memory. The next run takes it again.
    fn rest(&mut self);
}
