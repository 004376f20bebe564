//! Turns a model's graphs into ONNX files: passes, lowering for an opset, and weights streamed into place.
//!
//! Nothing here knows a family's name or a runtime.

mod file;
mod lower;
mod options;
mod passes;
mod payload;
mod stream;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use lockstep_graph::Graph;
use lockstep_interface::{Interface, Stage};
use lockstep_onnx::Signature;

use file::OnnxFile;
pub use lockstep_interface::Precision;
pub use options::{InputType, OPSETS, Options};
use payload::WeightInitializer;

/// Writes the model's ONNX files into `folder`, each with `metadata`.
pub fn write(
    interface: &Interface,
    graphs: &BTreeMap<Stage, Graph>,
    weights: &Weights,
    options: &Options,
    metadata: &[(&str, String)],
    folder: &Path,
) -> Result<()> {
    options.check(interface)?;
    for file in OnnxFile::all(interface, graphs)? {
        let (model, initializers) = file.assemble(options, metadata)?;
        let path = folder.join(file.name);
        let tensors = initializers.iter().flat_map(WeightInitializer::tensors).collect();
        let placement = lockstep_onnx::lay_out(model, tensors, &path).map_err(|cause| Error::writing(&path, cause))?;
        stream::write_weights(&initializers, weights, &placement)?;
    }
    Ok(())
}

/// The name and signature of each file that [`write()`] makes.
pub fn signatures(
    interface: &Interface,
    graphs: &BTreeMap<Stage, Graph>,
    options: &Options,
) -> Result<Vec<(String, Signature)>> {
    options.check(interface)?;
    Ok(OnnxFile::all(interface, graphs)?.iter().map(|file| (file.name.into(), file.signature(options))).collect())
}

/// The error for a graph that breaks what this crate relies on.
fn unwritable(problem: impl Display) -> Error {
    Error::input(format!("this model's graph cannot be written: {problem}"))
}
