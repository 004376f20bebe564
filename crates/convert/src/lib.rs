//! Turns a model's graphs into ONNX files: passes, lowering for an opset, and weights streamed into place.
//!
//! Nothing here knows a family's name or a runtime.

mod file;
mod lower;
mod options;
mod passes;
mod payload;

use std::collections::BTreeMap;
use std::path::Path;

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use lockstep_graph::Graph;
use lockstep_interface::{Interface, Stage, names};
use lockstep_onnx::Signature;

pub use lockstep_interface::Precision;
pub use options::{InputType, OPSETS, Options};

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
    // Padding would otherwise have a say in the range that activations are quantized to.
    let optimizes = options.optimize || options.precision == Precision::Int8;
    for (name, graphs) in files(graphs) {
        let graphs = graphs
            .into_iter()
            .map(|graph| if optimizes { passes::optimize(graph, options.precision) } else { Ok(graph.clone()) });
        let (onnx, payloads) = file::assemble(&graphs.collect::<Result<Vec<_>>>()?, options, metadata)?;
        let path = folder.join(name);
        let tensors = payloads.iter().flat_map(payload::Payload::tensors).collect();
        let placement = lockstep_onnx::lay_out(onnx, tensors, &path).map_err(|cause| Error::writing(&path, cause))?;
        payload::write_all(&payloads, weights, &placement)?;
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
    Ok(files(graphs).into_iter().map(|(name, graphs)| (name.into(), file::signature(&graphs, options))).collect())
}

/// A decoder's first step and next steps share a file, and so their weights.
fn files(graphs: &BTreeMap<Stage, Graph>) -> Vec<(&'static str, Vec<&Graph>)> {
    let mut files: Vec<(_, Vec<_>)> = Vec::new();
    for (stage, graph) in graphs {
        match (stage, files.last_mut()) {
            (Stage::NextStep, Some((_, graphs))) => graphs.push(graph),
            (Stage::Whole, _) => files.push((names::MODEL_FILE, vec![graph])),
            (Stage::Encoder, _) => files.push((names::ENCODER_FILE, vec![graph])),
            _ => files.push((names::MERGED_DECODER_FILE, vec![graph])),
        }
    }
    files
}
