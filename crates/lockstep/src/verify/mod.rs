//! `verify` and `record`.

mod precision;
mod proof;
mod record;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_checkpoint::Checkpoint;
use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Task, names};
use lockstep_session::Export;
use lockstep_verify::report::Report;
use lockstep_verify::{Recording, Settings, Subject};

use crate::metadata::Metadata;
use crate::opened::{self, Opened};
use crate::{CheckOptions, Model, companions, engines, foreign};
use precision::Stated;
pub(crate) use proof::{Proof, joined};
pub use record::record;

/// What exports are held to.
enum ReferenceSource {
    Checkpoint(Arc<Checkpoint>),
    Recording(Box<Recording>),
}

/// Holds `export`, an ONNX file or a folder from any tool, to `model`, which may be a recording.
///
/// Of a folder, every ONNX file is checked, unless [`CheckOptions::onnx_file`] picks one. An export that is not in
/// parity is no error: look at [`Report::passed`].
pub fn verify(model: &Model, export: impl AsRef<Path>, options: &CheckOptions) -> Result<Report> {
    model.check_combination()?;
    let path = export.as_ref();
    let listed = list(path, options.onnx_file.as_deref())?;
    // A damaged export is refused before a model is downloaded.
    let exports = listed.iter().map(|files| Export::read(path, files)).collect::<Result<Vec<_>>>()?;
    // Made once, since samples may come from a pipe.
    let settings = options.settings(model.source.progress)?;
    let source = match Path::new(&model.source.name) {
        recording if Recording::is_at(recording) => ReferenceSource::Recording(Recording::read(recording)?.into()),
        _ => ReferenceSource::Checkpoint(opened::open(&model.source)?.into()),
    };

    let mut reports = Vec::new();
    for (files, export) in listed.iter().zip(exports) {
        let name = describe(files, path);
        let mut report = Report::about(&model.source.name, name.as_ref());
        let checked = match &source {
            ReferenceSource::Checkpoint(checkpoint) => {
                against_checkpoint(model, checkpoint, export, options, &settings, &mut report)
            }
            ReferenceSource::Recording(recording) => {
                against_recording(model, recording, export, options, &settings, &mut report)
            }
        };
        checked.map_err(|error| if listed.len() > 1 { in_one_of_several(error, &name) } else { error })?;
        reports.push(report);
    }
    Report::of_folder(path, reports).ok_or_else(|| Error::input(format!("there is no export at {}", path.display())))
}

/// The files of each export to check. A `chosen` file is named from the folder, or from its `onnx/`.
fn list(path: &Path, chosen: Option<&Path>) -> Result<Vec<Vec<PathBuf>>> {
    let all = Export::list(path)?;
    let Some(chosen) = chosen else { return Ok(all) };
    let has_file = |files: &&Vec<PathBuf>| files.iter().any(|file| *file == path.join(chosen));
    let has_name = |files: &&Vec<PathBuf>| files.iter().any(|file| file.ends_with(chosen));
    match all.iter().find(has_file).or_else(|| all.iter().find(has_name)) {
        Some(files) => Ok(vec![files.clone()]),
        None => Err(Error::input(format!("--file {}: {} has no such ONNX file", chosen.display(), path.display()))
            .with_hint(format!("it has {}", describe(&all.concat(), path)))),
    }
}

fn describe(files: &[PathBuf], folder: &Path) -> String {
    let name = |file: &PathBuf| {
        file.strip_prefix(folder).ok().filter(|_| file != folder).unwrap_or(file).display().to_string()
    };
    files.iter().map(name).collect::<Vec<_>>().join(", ")
}

fn in_one_of_several(error: Error, name: &str) -> Error {
    let pick = "to check one export of the folder alone, pass --file";
    let hint = error.hint().map_or(pick.into(), |hint| format!("{hint}; or {pick}"));
    error.within(name).with_hint(hint)
}

fn against_checkpoint(
    model: &Model,
    checkpoint: &Arc<Checkpoint>,
    mut export: Export,
    options: &CheckOptions,
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    let metadata = Metadata::of(export.first())?;
    let stated = Stated::find(options, None, metadata.as_ref(), &export);
    let stored_renames = metadata.iter().flat_map(|metadata| metadata.options.renames.clone());
    export.match_names(&stored_renames.chain(model.renames.clone()).collect())?;
    let is_ours = metadata.is_some();
    let request = match metadata {
        Some(metadata) => foreign::stored_request(&export, metadata.request, model.request(), checkpoint),
        None => foreign::infer_request(&export, model.request(), checkpoint, &mut report.notes)?,
    };

    let opened = Opened::new(&model.source, checkpoint.clone(), &request)?;
    let mut proof = Proof::start(&opened, options, settings.clone(), stated.precisions)?;
    if is_ours {
        proof.require_all_outputs();
    }
    if export.has_encoder() && !export.has_cache() {
        proof.drop_decoder_cache();
    }
    if export.only_starts_cache() && !is_ours && model.task != Some(Task::TextGenerationWithPast) {
        proof.leave_cache_empty();
    }
    let (tokenizer, warnings) = companions::load_tokenizer(&opened)?;
    report.notes.extend(opened.definition.note.iter().cloned().chain(warnings));
    let ids = export.first().input(names::INPUT_IDS).cloned();
    proof.run(ids.as_ref(), tokenizer.as_ref(), report, || Ok(export))?;
    stated.explain(report);
    opened::discard(tokenizer);
    Ok(())
}

fn against_recording(
    model: &Model,
    recording: &Recording,
    mut export: Export,
    options: &CheckOptions,
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    let usual = Settings::default();
    let adds_cases = !settings.texts.is_empty() || settings.samples.is_some() || settings.kept_case.is_some();
    let changes_cases = settings.seed != usual.seed || settings.longest != usual.longest;
    if adds_cases || changes_cases || model.request() != Default::default() {
        return Err(Error::input("a recording fixes its task and its cases, and cannot compute others")
            .with_hint("pass those options to `lockstep record`, or verify against the model"));
    }
    let (interface, pinned) = (recording.interface(), recording.pinned());
    let runtime = engines::onnx_runtime(&options.runtime, model.source.progress)?;
    let stated = Stated::find(options, pinned.precision, Metadata::of(export.first())?.as_ref(), &export);
    let signatures: Vec<_> = export.parts.iter().map(|part| &part.signature).collect();
    if !pinned.compare_signatures(&signatures, report) {
        report.start(interface.task, &runtime, stated.precisions.whole);
        report.reference = "a recording".into();
        return Ok(());
    }

    let renames: BTreeMap<_, _> = pinned.renames.clone().into_iter().chain(model.renames.clone()).collect();
    export.match_names(&renames)?;
    if let Err(unmatched) = bind_outputs(&mut export, interface, report) {
        report.problem(unmatched.to_string());
    }
    let expected: companions::Expected = serde_json::from_value(pinned.companions.clone())
        .map_err(|cause| Error::input(format!("the recording {} is damaged: {cause}", model.source.name)))?;
    for folder in export.folders() {
        expected.compare(folder, interface, report)?;
    }
    recording.check(Subject { export: &export, runtime: &runtime, precisions: stated.precisions }, settings, report)?;
    stated.explain(report);
    Ok(())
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
