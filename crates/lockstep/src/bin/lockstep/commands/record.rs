//! `lockstep record`.

use std::path::PathBuf;

use lockstep::{CheckOptions, Error, ExportOptions, Precision, Result};

use crate::console::megabytes;
use crate::flags::{CHECK_HEADING, CheckFlags, ExportFlags, ModelFlags, RUNTIME_HEADING, describe_model};
use crate::{Console, Exit};

/// Save a model's cases and results, so that verify needs neither the model nor what runs it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep record my-model/ baseline.safetensors
  lockstep record my-model/ baseline.safetensors --dtype int8 --samples dev.csv
  lockstep record nets.py:build baseline.safetensors --export model.onnx
  lockstep verify baseline.safetensors out/")]
#[command(mut_args = hide_unless_it_shapes_a_recording)]
pub struct Record {
    #[command(flatten)]
    model: ModelFlags,
    /// The recording to write
    #[arg(value_name = "FILE", help_heading = None)]
    to: PathBuf,
    /// Take the signature from this export, from any tool. A module needs it
    #[arg(long = "export", value_name = "EXPORT", help_heading = None)]
    #[arg(conflicts_with_all = ["opset", "sequence_length", "input_type", "optimize", "layout"])]
    existing: Option<PathBuf>,
    #[command(flatten)]
    export: ExportFlags,
    #[command(flatten)]
    check: CheckFlags,
}

/// It accepts all flags of a check, so that the library can say why one of them does not apply.
fn hide_unless_it_shapes_a_recording(flag: clap::Arg) -> clap::Arg {
    let shapes_cases = [
        "texts",
        "tensors",
        "skip",
        "longest",
        "seed",
        "reference",
        "python",
        "trust_remote_code",
        "threads",
        "ort_library",
    ]
    .contains(&flag.get_id().as_str());
    let is_gate = ["min_share", "min", "max"].contains(&flag.get_id().as_str());
    let is_for_checks = is_gate || matches!(flag.get_help_heading(), Some(CHECK_HEADING | RUNTIME_HEADING));
    let help = "A Hub id, a folder, a weights file, FILE.py:FUNCTION, a .pt2 file or an export";
    describe_model(flag, "MODEL", help).hide(is_for_checks && !shapes_cases)
}

impl Record {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let model = self.model.into_options(console);
        let (export, check) = (ExportOptions::from(self.export), CheckOptions::from(self.check));
        let warnings = match &self.existing {
            Some(existing) => {
                // Without the flag, the export says which type it is.
                let dtype = Some(export.dtype).filter(|&dtype| dtype != Precision::Fp32);
                lockstep::record_for_export(&model, &self.to, existing, &CheckOptions { dtype, ..check })?
            }
            None => lockstep::record(&model, &self.to, &export, &check)?,
        };
        console.warn(&warnings);
        let file = self.to.metadata().map_err(|cause| Error::reading(&self.to, cause))?;
        console.status(format!("Wrote {} ({})", self.to.display(), megabytes(file.len())));
        Ok(Exit::Done)
    }
}
