//! `lockstep verify` and `lockstep compare`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep::{CheckOptions, Model, Precision, Report, Result};
use strum::VariantNames;

use crate::flags::{CHECK_HEADING, CheckFlags, ModelFlags, describe_model, one_of};
use crate::reports::ReportFlags;
use crate::{Console, Exit};

const MODEL_HELP: &str = "A Hub id, a folder, a weights file, FILE.py:FUNCTION, a .pt2 file or a recording";

/// Check an export, from any tool, against its checkpoint, your module or a recording
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep verify google-bert/bert-base-uncased out/ --text \"Hello, my dog is cute\"
  lockstep verify my-model/ traced.onnx --rename attention_mask=mask --skip left-padding
  lockstep verify my-model/ out/ --samples dev.tsv --min accuracy=0.9 --report report.html
  lockstep verify facebook/dinov2-small optimum-export/ --reference transformers
  lockstep verify nets.py:build model.onnx --tokenizer my-model/")]
#[command(mut_args = |flag| describe_model(flag, "MODEL", MODEL_HELP))]
pub struct Verify {
    #[command(flatten)]
    pub flags: VerifyFlags,
}

/// Check one export against another, with no checkpoint
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep compare before/ after/
  lockstep compare model.onnx model_int8.onnx --samples dev.tsv --min-share 0.99
  lockstep compare out/ out/ --provider cuda --ort-library libonnxruntime.so")]
#[command(mut_args = fit_to_compare)]
pub struct Compare {
    #[command(flatten)]
    pub flags: VerifyFlags,
}

/// It accepts all flags of `verify`, so that the library can say why one of them does not apply.
fn fit_to_compare(flag: clap::Arg) -> clap::Arg {
    if flag.get_id() == "export" {
        return flag.value_name("NEW");
    }
    let for_files = [
        "revision",
        "config",
        "set",
        "base",
        "prefix",
        "outputs",
        "inputs",
        "truncate_dim",
        "heads",
        "leave_out",
        "last_logits",
    ];
    let for_references = ["reference", "python", "trust_remote_code", "archive_forward"];
    let is_hidden = for_files.into_iter().chain(for_references).any(|id| flag.get_id() == id);
    describe_model(flag, "OLD", "The export that is taken to be right: a folder, a Hub id or an .onnx file")
        .hide(is_hidden)
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct VerifyFlags {
    #[command(flatten)]
    pub reports: ReportFlags,
    #[command(flatten)]
    model: ModelFlags,
    /// A folder, a Hub id or an .onnx file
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
        self.flags.run(lockstep::verify, console)
    }
}

impl Compare {
    pub fn run(self, console: &Console) -> Result<Exit> {
        self.flags.run(lockstep::compare, console)
    }
}

impl VerifyFlags {
    fn run(self, check: fn(&Model, PathBuf, &CheckOptions) -> Result<Report>, console: &Console) -> Result<Exit> {
        let start = Instant::now();
        let reports = self.reports.open()?;
        let options = CheckOptions {
            by_layer: reports.show_layers(),
            hashes: reports.show_hashes(),
            dtype: self.dtype,
            onnx_file: self.onnx_file,
            ..self.check.into()
        };
        let report = check(&self.model.into_options(console), self.export, &options)?;
        reports.deliver(&report, start.elapsed().as_secs_f64(), console)
    }
}
