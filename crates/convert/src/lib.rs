//! Turns a model's graphs into ONNX files: passes, lowering for an opset, and weights streamed into place.
//!
//! Nothing here knows a family's name or a runtime.

mod file;
mod lower;
mod matrix;
mod options;
mod passes;
mod payload;
mod read_back;
mod round;
mod stream;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use lockstep_graph::Graph;
use lockstep_interface::{Calibration, Interface, Stage};
use lockstep_onnx::Signature;

use file::{Assembled, OnnxFile};
pub use lockstep_interface::Precision;
pub use options::{InputType, OPSETS, Options};
pub use passes::quantize::BLOCKS_OPSET;
pub use read_back::RoundedWeights;

/// What goes into an export beside the model and the options.
#[derive(Default)]
pub struct Extras {
    /// For each file.
    pub metadata: Vec<(&'static str, String)>,
    /// Where [`Options::needs_calibration`]. A layer that it lacks is rounded without it.
    pub calibration: Calibration,
    /// What comes before `.onnx` in each file's name.
    pub suffix: &'static str,
}

/// Writes the model's ONNX files into `folder`.
pub fn write(
    interface: &Interface,
    graphs: &BTreeMap<Stage, Graph>,
    weights: &Weights,
    options: &Options,
    extras: &Extras,
    folder: &Path,
) -> Result<()> {
    options.check(interface)?;
    let (files, target) = (OnnxFile::all(interface, graphs)?, options.target(interface));
    let assembled = files.iter().map(|file| file.assemble(options, target, weights, extras));
    let assembled = assembled.collect::<Result<Vec<_>>>()?;
    let payloads = assembled.iter().flat_map(|file| &file.initializers).map(|initializer| &initializer.payload);
    if let Some(source) = payload::stored_in_two_ways(payloads) {
        return Err(unwritable(format!("{source} would be rounded in two ways")));
    }
    for (file, Assembled { model, initializers, choices }) in files.iter().zip(assembled) {
        let path = folder.join(with_suffix(file.name, extras.suffix));
        let tensors = initializers.iter().flat_map(|initializer| initializer.tensors().into_vec()).collect();
        let placement = lockstep_onnx::lay_out(model, tensors, &path).map_err(|cause| Error::writing(&path, cause))?;
        stream::write_weights(&initializers, weights, &choices, &placement)?;
    }
    Ok(())
}

/// The name that an ONNX file has with [`Extras::suffix`].
pub fn with_suffix(name: &str, suffix: &str) -> String {
    name.replace(".onnx", &format!("{suffix}.onnx"))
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
