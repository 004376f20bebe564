//! `lockstep record`.

use std::path::PathBuf;

use lockstep::{Error, Result};

use crate::console::megabytes;
use crate::flags::{CHECK_HEADING, CheckFlags, ExportFlags, ModelFlags, RUNTIME_HEADING, SAMPLES_HEADING};
use crate::{Console, Exit};

/// Save a model's cases and results, so that verify needs neither the checkpoint nor libtorch
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep record my-model/ baseline.safetensors
  lockstep verify baseline.safetensors out/")]
#[command(mut_args = hide_unless_it_shapes_a_recording)]
pub struct Record {
    #[command(flatten)]
    model: ModelFlags,
    /// The recording to write
    #[arg(value_name = "FILE", help_heading = None)]
    to: PathBuf,
    #[command(flatten)]
    export: ExportFlags,
    #[command(flatten)]
    check: CheckFlags,
}

/// It accepts all flags of a check, so that the library can say why one of them does not apply.
fn hide_unless_it_shapes_a_recording(flag: clap::Arg) -> clap::Arg {
    let shapes_cases = ["texts", "skip", "longest", "seed", "threads"].contains(&flag.get_id().as_str());
    let is_for_checks = matches!(flag.get_help_heading(), Some(CHECK_HEADING | RUNTIME_HEADING | SAMPLES_HEADING));
    flag.hide(is_for_checks && !shapes_cases)
}

impl Record {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let model = self.model.into_options(console);
        console.warn(&lockstep::record(&model, &self.to, &self.export.into(), &self.check.into())?);
        let file = self.to.metadata().map_err(|cause| Error::reading(&self.to, cause))?;
        console.status(format!("Wrote {} ({})", self.to.display(), megabytes(file.len())));
        Ok(Exit::Done)
    }
}
