//! What runs a model.

use lockstep_error::Result;

use crate::{Arrays, Stage};

/// libtorch on a model's graphs, or ONNX Runtime on its export.
pub trait Backend {
    /// Runs one stage. Names are the conventional ones, and inputs that the stage does not take are ignored.
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays>;
}
