//! `verify` and `record`.

mod advice;
mod against;
mod graph_check;
mod precision;
mod proof;
mod record;

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_interface::Interface;
use lockstep_reference::python::ModelSource;
use lockstep_session::Export;
use lockstep_verify::Recording;
use lockstep_verify::report::Report;

use crate::exports::Exports;
use crate::references::{LazyPython, ModelKind};
use crate::{CheckOptions, Model, Source, opened};
use against::Check;
pub(crate) use proof::{Proof, joined};
pub use record::{record, record_for_export};

/// Holds `export`, an ONNX file, a folder or a Hub id, to `model`: a checkpoint, a module or a recording.
///
/// Of a folder, every ONNX file is checked, unless [`CheckOptions::onnx_file`] picks one. An export that is not in
/// parity is no error: look at [`Report::passed`].
pub fn verify(model: &Model, export: impl AsRef<Path>, options: &CheckOptions) -> Result<Report> {
    let (check, exports) = Check::new(model, export.as_ref(), options)?;
    let mut python = LazyPython::default();
    match kind_of(model, options)? {
        ModelKind::Checkpoint => {
            let checkpoint = opened::open(&model.source)?.into();
            exports
                .check_each(model, |export, report| check.against_checkpoint(&checkpoint, export, &mut python, report))
        }
        ModelKind::Module(source) => {
            exports.check_each(model, |export, report| check.against_module(&source, export, &mut python, report))
        }
        ModelKind::Recording => {
            let recording = Recording::read(model.source.name.as_ref())?;
            exports.check_each(model, |export, report| check.against_recording(&recording, export, report))
        }
        ModelKind::Export => {
            Err(Error::input(format!("{} is an export, and has no weights of PyTorch's", model.source.name))
                .with_hint("pass its checkpoint as MODEL, or hold one export to another with `lockstep compare`"))
        }
    }
}

/// Holds the export `new` to the export `old`, with no checkpoint. Each is an ONNX file or a folder from any tool.
///
/// `old` always runs on the CPU. Of a folder, that is the export which consumers load by default, and in `new` every
/// ONNX file, unless [`CheckOptions::onnx_file`] picks one.
pub fn compare(old: &Model, new: impl AsRef<Path>, options: &CheckOptions) -> Result<Report> {
    let (check, exports) = Check::new(old, new.as_ref(), options)?;
    let reference = open_reference_export(old)?;
    refuse_checkpoint_references(options, &old.source.name)?;
    exports.check_each(old, |export, report| check.against_export(&reference, export, report))
}

fn kind_of(model: &Model, options: &CheckOptions) -> Result<ModelKind> {
    let kind =
        if model.source.live.is_some() { ModelKind::Module(ModelSource::Live) } else { ModelKind::of(&model.source)? };
    // A matrix may set one reference for all its rows, and a recording already holds its results.
    if !matches!(kind, ModelKind::Checkpoint | ModelKind::Recording) {
        refuse_checkpoint_references(options, &model.source.name)?;
    }
    Ok(kind)
}

fn refuse_checkpoint_references(options: &CheckOptions, name: &str) -> Result<()> {
    if options.reference.is_some() || options.archive_forward {
        return Err(Error::input(format!(
            "--reference and --archive-forward say what runs a checkpoint, and {name} is its own reference"
        )));
    }
    Ok(())
}

/// The exports that are to be checked.
struct ToCheck<'a> {
    /// As the user named them.
    name: &'a Path,
    all: Vec<(String, Export)>,
    note: Option<String>,
}

impl<'a> ToCheck<'a> {
    fn read(name: &'a Path, chosen: Option<&Path>, progress: bool) -> Result<Self> {
        let found = Exports::find(name, chosen, progress)?;
        Ok(Self { name, all: found.read_all()?, note: found.note })
    }

    fn check_each(self, model: &Model, mut check: impl FnMut(Export, &mut Report) -> Result<()>) -> Result<Report> {
        let is_one_of_several = self.all.len() > 1;
        let mut reports = Vec::new();
        for (name, export) in self.all {
            let mut report = Report::about(&model.source.name, name.as_ref());
            report.notes.extend(self.note.clone());
            check(export, &mut report)
                .map_err(|error| if is_one_of_several { in_one_of_several(error, &name) } else { error })?;
            reports.push(report);
        }
        Report::of_folder(self.name, reports)
            .ok_or_else(|| Error::input(format!("there is no export at {}", self.name.display())))
    }
}

/// For an export that is the `model`.
fn open_reference_export(model: &Model) -> Result<Export> {
    let Source { name, revision, progress, .. } = &model.source;
    let name =
        revision.as_ref().filter(|_| !Path::new(name).exists()).map_or(name.clone(), |at| format!("{name}@{at}"));
    Exports::find(name.as_ref(), None, *progress)?.read_default()
}

fn in_one_of_several(error: Error, name: &str) -> Error {
    let pick = "to check one export of the folder alone, pass --file";
    let hint = error.hint().map_or(pick.into(), |hint| format!("{hint}; or {pick}"));
    error.within(name).with_hint(hint)
}

fn bind_outputs(export: &mut Export, interface: &Interface, report: &mut Report) -> Result<()> {
    let binding = export.bind_outputs(interface)?;
    report.notes.extend(binding.notes);
    if let [first, others @ ..] = &binding.missing[..] {
        let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
        report.problem(format!("the export lacks the output {first}{others}, which {} needs", interface.task));
    }
    Ok(())
}
