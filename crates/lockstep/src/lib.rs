//! Converts PyTorch transformer checkpoints to ONNX, and proves the result against libtorch.
//!
//! [`convert`] writes an export and checks it. [`verify`] checks anyone's export, so a service can assert parity in a
//! test of its own, and [`compare`] holds one export to another. [`check`] runs a `lockstep.toml`. [`run()`] gives an
//! export's predictions, [`generate`] streams text from one, and [`bench()`] times them. Nothing here prints or handles
//! signals: what there is to say is in the result, and each step is a `tracing` event.
//!
//! ```
//! use lockstep::{CheckOptions, ExportOptions, Model};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let (checkpoint, out) = (concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/models/bert"), folder.path());
//! let model = Model::new(checkpoint); // A Hub id, a folder or a weights file.
//! lockstep::convert(&model, out, &ExportOptions { opset: Some(17), ..Default::default() }, None)?;
//!
//! let options = CheckOptions { texts: vec!["Hello, my dog is cute".into()], ..Default::default() };
//! let report = lockstep::verify(&model, out, &options)?;
//! assert!(report.passed, "{report}");
//! # Ok::<(), lockstep::Error>(())
//! ```
//!
//! A check against a checkpoint starts the `lockstep-torch` program. It is looked for at `LOCKSTEP_WORKER`, beside your
//! executable and along `PATH`. A check against a recording from [`record`] needs only ONNX Runtime:
//!
//! ```
//! use lockstep::{CheckOptions, ExportOptions, Model};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let (checkpoint, out) = (concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/models/gpt2"), folder.path());
//! # let recording = &out.join("baseline.safetensors");
//! # lockstep::convert(&Model::new(checkpoint), out, &ExportOptions::default(), None)?;
//! lockstep::record(&Model::new(checkpoint), recording, &ExportOptions::default(), &CheckOptions::default())?;
//! assert!(lockstep::verify(&Model::new(recording), out, &CheckOptions::default())?.passed);
//! # Ok::<(), lockstep::Error>(())
//! ```
//!
//! Missing runtimes are fetched into the per-user cache, unless `LOCKSTEP_OFFLINE` is set. Later releases may add
//! fields to the option structs, so fill them with `..Default::default()`.

#![warn(missing_docs)]

mod bench;
mod companions;
mod convert;
mod engines;
mod exports;
mod foreign;
mod generate;
mod inspect;
mod matrix;
mod metadata;
mod opened;
mod options;
mod publish;
mod python_call;
mod references;
mod report_file;
mod run;
mod served;
mod tokenize;
mod verify;

pub use bench::{BenchOptions, Timing, bench};
pub use convert::{Conversion, convert};
pub use generate::{GenerateOptions, Generated, generate};
pub use lockstep_convert::{InputType, Precision};
pub use lockstep_error::{Error, ErrorKind, Result};
pub use lockstep_interface::Task;
pub use lockstep_models::{Extra, ExtraInput, Head, HeadInput};
pub use lockstep_progress::{ProgressBar, ProgressDisplay, ProgressUnit, set_progress_display};
pub use lockstep_session::{Level, Provider};
pub use lockstep_verify::report::Report;
pub use lockstep_verify::{CaseKind, Tolerance};
pub use matrix::{Matrix, MatrixOptions, MatrixReport, Shard, check};
pub use options::{
    CheckOptions, ExportOptions, Layout, Model, ReferenceKind, RuntimeOptions, SampleOptions, Source, TextOptions,
    parse_task,
};
pub use publish::prepare_to_exit;
pub use run::{Answer, Entity, Filling, Outcome, Prediction, RunOptions, ScoredLabel, run};
pub use verify::{compare, record, record_for_export, verify};
// These serve the command alone, and may change in any release.
#[doc(hidden)]
pub use {
    engines::try_runtime,
    inspect::{PortStyle, inspect},
    python_call::serve_python_call,
    tokenize::tokenize,
};

/// The parts of a [`Report`] and of a [`MatrixReport`], and writing them to a file.
pub mod report {
    pub use lockstep_verify::report::{
        Blame, Both, CaseReport, ChangedSample, Criterion, Divergence, Figure, FileHash, Gate, Layer, Limit,
        ModuleRange, OutputReport, Placement, Rounding, Row, Status, Untried, Weights, WorstElement,
    };

    pub use crate::report_file::ReportFile;
}
