//! `lockstep inspect`. It reads no weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use lockstep_checkpoint::holds_weights;
use lockstep_error::Result;
use lockstep_session::{Export, Part};
use lockstep_verify::Recording;
use lockstep_verify::report::printable;
use serde_json::{Value, json};

use super::Console;
use crate::{Model, opened};

/// Show what a checkpoint, an export or a recording holds
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep inspect runs/best.pt
  lockstep inspect out/model.onnx --json")]
#[command(mut_arg("name", |arg| arg.value_name("MODEL|EXPORT").help("A model, an export's folder, an .onnx file or a recording")))]
pub struct Inspect {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: Model,
}

impl Inspect {
    pub fn run(mut self, console: &Console) -> Result<()> {
        self.model.source.progress = console.shows_progress();
        let path = Path::new(&self.model.source.name);
        let is_onnx = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"));
        let has_onnx = || path.join("onnx").is_dir() || !lockstep_session::onnx_files(path).is_empty();
        let found = if is_onnx && !path.is_dir() {
            self.part(&Part::read(path)?)
        } else if Recording::is_at(path) {
            let recording = Recording::read(path)?;
            let inputs: Vec<_> = recording.interface().inputs().map(|port| &port.name).collect();
            json!({"format": "recording", "task": recording.interface().task.to_string(), "inputs": inputs})
        } else if has_onnx() && !holds_weights(path) {
            match &Export::open(path)?.parts[..] {
                [only] => self.part(only),
                parts => json!({"files": parts.iter().map(|part| self.part(part)).collect::<Vec<_>>()}),
            }
        } else {
            self.checkpoint()?
        };
        if self.json { console.result(format!("{found:#}")) } else { console.result(lines(&found).join("\n")) }
    }

    fn checkpoint(&self) -> Result<Value> {
        let checkpoint = opened::open(&self.model.source)?;
        let tensors = || checkpoint.weights.iter().map(|(_, tensor)| tensor);
        let found = lockstep_models::survey(&checkpoint, &self.model.request())?;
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

    fn part(&self, part: &Part) -> Value {
        let mut operators = BTreeMap::<&str, usize>::new();
        let nodes = part.model.graph.iter().flat_map(|graph| graph.with_subgraphs()).flat_map(|graph| &graph.node);
        nodes.for_each(|node| *operators.entry(&node.op_type).or_default() += 1);
        let values = |values: &[lockstep_onnx::Value]| {
            if self.json { json!(values) } else { values.iter().map(ToString::to_string).collect() }
        };
        json!({
            "file": part.file_name(),
            "bytes": part.size(),
            "producer": format!("{} {}", part.model.producer_name, part.model.producer_version).trim(),
            "opset": part.model.opset(),
            "ir_version": part.model.ir_version,
            "inputs": values(&part.signature.inputs),
            "outputs": values(&part.signature.outputs),
            "operators": operators,
            "metadata": part.model.metadata_props.iter().map(|entry| (&entry.key, &entry.value)).collect::<BTreeMap<_, _>>(),
        })
    }
}

/// JSON as an outline.
fn lines(value: &Value) -> Vec<String> {
    let entry = |(key, value): (&String, &Value)| match &lines(value)[..] {
        [] => vec![format!("{}: none", printable(key))],
        [only] if !value.is_object() => vec![format!("{}: {only}", printable(key))],
        several => {
            [format!("{}:", printable(key))].into_iter().chain(several.iter().map(|line| format!("  {line}"))).collect()
        }
    };
    match value {
        Value::Object(entries) => entries.iter().flat_map(entry).collect(),
        Value::Array(items) => items.iter().flat_map(lines).collect(),
        Value::String(text) => vec![printable(text)],
        other => vec![other.to_string()],
    }
}
