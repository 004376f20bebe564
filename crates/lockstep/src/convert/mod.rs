//! `convert`: write an export, check it, and only then put it in place.

mod calibration;
mod external_data;
mod genai;
mod job;

use std::path::{Path, PathBuf};
use std::thread;

use lockstep_error::{Error, Result};
use lockstep_interface::names;
use lockstep_session::Export;
use lockstep_verify::report::Report;

use crate::metadata::Metadata;
use crate::opened::{self, Opened};
use crate::publish::{Scratch, Sealing, Staging};
use crate::references::ModelKind;
use crate::{CheckOptions, ExportOptions, Model, Task};
use job::Job;

/// What [`convert`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversion {
    /// What the export computes.
    pub task: Task,
    /// The files that were written, apart from the hidden manifest. There are none if the check failed.
    pub files: Vec<PathBuf>,
    /// What was left out or assumed.
    pub warnings: Vec<String>,
    /// The verdict, if there was a check.
    pub report: Option<Report>,
}

/// Exports `model` into the folder `out`, and verifies it if `check` is given.
///
/// It replaces only files that Lockstep wrote and nobody has changed since. Any other file in the way is an error,
/// unless [`ExportOptions::force`] is set.
///
/// After an error or a failed check, `out` is as it was. A failed check is no error: look at [`Conversion::report`].
pub fn convert(
    model: &Model,
    out: impl AsRef<Path>,
    options: &ExportOptions,
    check: Option<&CheckOptions>,
) -> Result<Conversion> {
    let out = out.as_ref();
    if out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx")) && !out.is_dir() {
        let (folder, file) = (out.with_extension(""), names::MODEL_FILE);
        return Err(Error::input(format!("{} is the name of a file, and an export is a folder", out.display()))
            .with_hint(format!("pass {}, which then holds {file} with its config and tokenizer", folder.display())));
    }
    let opened = open(model)?;
    let job = Job::start(model, &opened, options, check)?;
    let description = &opened.checkpoint.description;
    let source_files = description.files.values().chain([&description.config_path]);
    let staging = Staging::new(out, model.source.name.as_ref(), source_files, options.force)?;
    thread::scope(|scope| {
        let sealing = Sealing::start(scope, &staging);
        let before_check = || staging.look_ahead().inspect(|_| sealing.all_written());
        let mut conversion = job.run(&staging.folder(), out, before_check)?;
        if conversion.report.as_ref().is_none_or(|report| report.passed) {
            conversion.warnings.extend(replaced_type(out, options));
            let published = staging.publish(sealing.finish()?)?;
            conversion.files = published.files;
            conversion.warnings.extend(published.warnings);
        }
        Ok(conversion)
    })
}

/// Converts into a temporary folder, only for the verdict. The report calls the export `name`.
pub(crate) fn try_out(model: &Model, name: &str, options: &ExportOptions, check: &CheckOptions) -> Result<Report> {
    let scratch = Scratch::temporary()?;
    let opened = open(model)?;
    let job = Job::start(model, &opened, options, Some(check))?;
    let conversion = job.run(scratch.path(), Path::new(name), || Ok(None))?;
    let mut report = conversion.report.ok_or_else(|| Error::environment("the check gave no report"))?;
    report.notes.extend(conversion.warnings);
    Ok(report)
}

fn open(model: &Model) -> Result<Opened<'_>> {
    model.check_combination()?;
    ModelKind::require_checkpoint(&model.source)?;
    tracing::info!("reading {}", model.source.name);
    Opened::new(&model.source, opened::open(&model.source)?, &model.request())
}

/// What to say if the export in `out` is of another type than the one that is to take its name.
fn replaced_type(out: &Path, options: &ExportOptions) -> Option<String> {
    let [new] = options.precisions().ok()?[..] else { return None };
    let old = Metadata::of(Export::open(out).ok()?.first()).ok()??.options.precision;
    (old != new).then(|| {
        format!("this {new} export has replaced the one in {old}; --dtype {old},{new} writes both side by side")
    })
}
