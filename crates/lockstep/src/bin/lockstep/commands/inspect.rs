//! `lockstep inspect`.

use lockstep::{PortStyle, Result};
use lockstep_verify::report::printable;
use serde_json::Value;

use crate::flags::ModelFlags;
use crate::{Console, Exit};

/// Show what a checkpoint, an export or a recording holds
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep inspect runs/best.pt
  lockstep inspect out/model.onnx --json")]
#[command(mut_arg("name", |arg| {
    arg.value_name("MODEL|EXPORT").help("A model, an export's folder, an .onnx file or a recording")
}))]
pub struct Inspect {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Inspect {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let model = self.model.into_options(console);
        if self.json {
            console.result(format!("{:#}", lockstep::inspect(&model, PortStyle::Fields)?))?;
        } else {
            console.result(outline(&lockstep::inspect(&model, PortStyle::Text)?).join("\n"))?;
        }
        Ok(Exit::Done)
    }
}

/// JSON as indented lines.
fn outline(value: &Value) -> Vec<String> {
    match value {
        Value::Object(entries) => entries.iter().flat_map(|(key, value)| outline_entry(key, value)).collect(),
        Value::Array(items) => items.iter().flat_map(outline).collect(),
        Value::String(text) => vec![printable(text)],
        other => vec![other.to_string()],
    }
}

fn outline_entry(key: &str, value: &Value) -> Vec<String> {
    let key = printable(key);
    match &outline(value)[..] {
        [] => vec![format!("{key}: none")],
        [only] if !value.is_object() => vec![format!("{key}: {only}")],
        several => {
            let mut lines = vec![format!("{key}:")];
            lines.extend(several.iter().map(|line| format!("  {line}")));
            lines
        }
    }
}
