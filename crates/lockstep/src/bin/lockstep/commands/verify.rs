//! `lockstep verify`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep::{CheckOptions, Precision, Result};
use strum::VariantNames;

use crate::flags::{CHECK_HEADING, CheckFlags, ModelFlags, one_of};
use crate::reports::ReportFlags;
use crate::{Console, Exit};

/// Check an export, from any tool, against its checkpoint or a recording
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep verify google-bert/bert-base-uncased out/ --text \"Hello, my dog is cute\"
  lockstep verify my-model/ traced.onnx --rename attention_mask=mask --skip left-padding
  lockstep verify my-model/ out/ --samples dev.tsv --min-share 0.999 --report report.html")]
pub struct Verify {
    #[command(flatten)]
    reports: ReportFlags,
    #[command(flatten)]
    model: ModelFlags,
    /// A folder or an .onnx file
    #[arg(help_heading = None)]
    export: PathBuf,
    /// Check only this ONNX file of the folder
    #[arg(long = "file", value_name = "NAME", help_heading = CHECK_HEADING)]
    onnx_file: Option<PathBuf>,
    /// Hold the export to this type's rule. Unless given, the type comes from the export or the recording
    #[arg(long, value_parser = one_of::<Precision>(Precision::VARIANTS), help_heading = CHECK_HEADING)]
    dtype: Option<Precision>,
    #[command(flatten)]
    check: CheckFlags,
}

impl Verify {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let start = Instant::now();
        let reports = self.reports.open()?;
        let options = CheckOptions {
            by_layer: reports.show_layers(),
            dtype: self.dtype,
            onnx_file: self.onnx_file,
            ..self.check.into()
        };
        let report = lockstep::verify(&self.model.into_options(console), &self.export, &options)?;
        reports.deliver(&report, start.elapsed().as_secs_f64(), console)
    }
}
