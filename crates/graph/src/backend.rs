//! What runs a model.

use lockstep_error::Result;

use crate::{Array, Arrays, Stage};

/// libtorch on a model's graphs, or ONNX Runtime on its export.
pub trait Backend {
    /// Runs one stage. Names are the conventional ones, and inputs that the stage does not take are ignored.
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays>;
}

/// The back end that an export is held to.
pub trait Reference: Backend + Send {
    /// Switches between f32 and f64, and says whether it could.
    fn use_f64(&mut self, on: bool) -> bool;

    /// Runs a stage for the output of each module, in the order in which they are computed.
    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<(String, Array)>>;

    /// What it is, for a report.
    fn describe(&self) -> String;

    /// Gives back its memory. The next run takes it again.
    fn rest(&mut self);
}
