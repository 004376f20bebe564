//! What `lockstep inspect` prints. It reads no weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use lockstep_checkpoint::{Stored, Weights, holds_weights};
use lockstep_error::Result;
use lockstep_session::{Export, Part, onnx_files};
use lockstep_verify::Recording;
use serde_json::{Value, json};

use crate::{Model, opened};

/// How an ONNX file's inputs and outputs, and a checkpoint's tensors, are given.
#[derive(Clone, Copy, Debug)]
pub enum PortStyle {
    /// Each as an object, for programs.
    Fields,
    /// Each as one string, for people.
    Text,
}

/// Describes the checkpoint, the export or the recording that `model` names.
pub fn inspect(model: &Model, style: PortStyle) -> Result<Value> {
    let path = Path::new(&model.source.name);
    let is_onnx_file = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx")) && !path.is_dir();
    if is_onnx_file {
        return Ok(describe_part(&Part::read(path)?, style));
    }
    if Recording::is_at(path) {
        return Ok(describe_recording(&Recording::read(path)?));
    }
    let has_graphs = path.join(lockstep_session::SUBFOLDER).is_dir() || !onnx_files(path).is_empty();
    if has_graphs && !holds_weights(path) {
        return Ok(match &Export::open(path)?.parts[..] {
            [only] => describe_part(only, style),
            parts => json!({"files": parts.iter().map(|part| describe_part(part, style)).collect::<Vec<_>>()}),
        });
    }
    describe_checkpoint(model, style)
}

fn describe_recording(recording: &Recording) -> Value {
    let interface = recording.interface();
    let inputs: Vec<_> = interface.inputs().map(|port| &port.name).collect();
    let (task, has_samples) = (interface.task.to_string(), recording.has_samples());
    json!({"format": "recording", "task": task, "inputs": inputs, "has_samples": has_samples})
}

fn shapes(weights: &Weights, style: PortStyle) -> BTreeMap<&str, Value> {
    let shape = |tensor: &Stored| match style {
        PortStyle::Fields => json!(tensor.shape),
        PortStyle::Text => format!("{} {:?}", tensor.element.name(), tensor.shape).into(),
    };
    weights.iter().map(|(name, tensor)| (name, shape(tensor))).collect()
}

fn describe_checkpoint(model: &Model, style: PortStyle) -> Result<Value> {
    model.check_combination()?;
    if let Some((weights, format)) = model.source.files().tensors_without_config()? {
        return Ok(json!({
            "format": format.name(),
            "tensors": weights.iter().count(),
            "parameters": weights.iter().map(|(_, tensor)| tensor.count()).sum::<usize>(),
            "shapes": shapes(&weights, style),
            "config": "none was found; with --config, this shows the family and which tensors it leaves over",
        }));
    }
    let checkpoint = opened::open(&model.source)?;
    let tensors = || checkpoint.weights.iter().map(|(_, tensor)| tensor);
    let found = lockstep_models::survey(&checkpoint, &model.request())?;
    Ok(json!({
        "format": checkpoint.format.name(),
        "family": found.family.name,
        "model_type": found.family.model_type,
        "task": found.interface.task.to_string(),
        "tensors": tensors().count(),
        "parameters": tensors().map(|tensor| tensor.count()).sum::<usize>(),
        "types": tensors().map(|tensor| tensor.element.name()).collect::<BTreeSet<_>>(),
        "missing": found.audit.missing,
        "unused": found.audit.unused,
        "left_out": found.audit.left_out,
    }))
}

fn describe_part(part: &Part, style: PortStyle) -> Value {
    let mut operators = BTreeMap::<&str, usize>::new();
    for graph in part.model.graph.iter().flat_map(|graph| graph.with_subgraphs()) {
        for node in &graph.node {
            *operators.entry(&node.op_type).or_default() += 1;
        }
    }
    let ports = |values: &[lockstep_onnx::Value]| match style {
        PortStyle::Fields => json!(values),
        PortStyle::Text => values.iter().map(ToString::to_string).collect(),
    };
    let metadata: BTreeMap<_, _> = part.model.metadata_props.iter().map(|entry| (&entry.key, &entry.value)).collect();
    json!({
        "file": part.file_name(),
        "bytes": part.size(),
        "producer": format!("{} {}", part.model.producer_name, part.model.producer_version).trim(),
        "opset": part.model.opset(),
        "ir_version": part.model.ir_version,
        "inputs": ports(&part.signature.inputs),
        "outputs": ports(&part.signature.outputs),
        "operators": operators,
        "metadata": metadata,
    })
}
