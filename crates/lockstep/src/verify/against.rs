//! The check of one existing export against each kind of reference.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use lockstep_checkpoint::Checkpoint;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::CONFIG;
use lockstep_reference::python::ModelSource;
use lockstep_session::{Export, Runtime};
use lockstep_verify::report::{FileHash, Report};
use lockstep_verify::{Precisions, Recording, Settings, Subject};

use super::precision::Stated;
use super::{Proof, ToCheck, advice, bind_outputs, graph_check};
use crate::exports::hash_files;
use crate::opened;
use crate::references::{ForExport, LazyPython, Started, Undefined};
use crate::{CheckOptions, Model, companions, engines};

/// What the checks of all exports in a folder share.
pub struct Check<'a> {
    model: &'a Model,
    options: &'a CheckOptions,
    /// The export, as the user named it.
    export_name: String,
    /// Made once, since samples may come from a pipe.
    settings: Settings,
}

impl<'a> Check<'a> {
    /// A damaged export is refused here, before a model is downloaded.
    pub(super) fn new<'p>(model: &'a Model, path: &'p Path, options: &'a CheckOptions) -> Result<(Self, ToCheck<'p>)> {
        model.check_combination()?;
        let exports = ToCheck::read(path, options.onnx_file.as_deref(), model.source.progress)?;
        let settings = options.settings(model.source.progress)?;
        Ok((Self { model, options, export_name: path.display().to_string(), settings }, exports))
    }

    pub fn against_checkpoint(
        &self,
        checkpoint: &Arc<Checkpoint>,
        mut export: Export,
        python: &mut LazyPython,
        report: &mut Report,
    ) -> Result<()> {
        let stated = self.stated(&export)?;
        let (opened, started) =
            match ForExport::start(self.model, checkpoint, &mut export, self.options, &self.settings, python)? {
                ForExport::Undefined(undefined) => {
                    return self.against_undefined(*undefined, self.runtime()?, export, stated, report);
                }
                ForExport::Defined { opened, started, notes } => {
                    report.notes.extend(notes);
                    (opened, *started)
                }
            };
        let proof = self.proof(started, self.runtime()?, stated.precisions);
        let (tokenizer, warnings) = companions::load_tokenizer(&opened.files())?;
        report.notes.extend(opened.definition.note.iter().cloned().chain(warnings));
        proof.run(&opened.files(), tokenizer.as_ref(), report, || Ok(export))?;
        stated.explain(report);
        advice::for_checkpoint(report);
        opened::discard(tokenizer);
        Ok(())
    }

    pub fn against_module(
        &self,
        source: &ModelSource,
        mut export: Export,
        python: &mut LazyPython,
        report: &mut Report,
    ) -> Result<()> {
        let (stated, runtime) = (self.stated(&export)?, self.runtime()?);
        let undefined = Undefined::module(self.model, source, &mut export, self.options, &self.settings, python)?;
        self.against_undefined(undefined, runtime, export, stated, report)
    }

    pub fn against_export(&self, old: &Export, mut new: Export, report: &mut Report) -> Result<()> {
        let (stated, runtime) = (self.stated(&new)?.or_smaller(self.stated(old)?), self.runtime()?);
        let undefined = Undefined::export(self.model, old.clone(), Some(&mut new), runtime.on_cpu(), &self.settings)?;
        self.against_undefined(undefined, runtime, new, stated, report)
    }

    pub fn against_recording(&self, recording: &Recording, mut export: Export, report: &mut Report) -> Result<()> {
        let Self { model, options, settings, .. } = self;
        let usual = Settings::default();
        let adds_cases = !settings.texts.is_empty()
            || settings.samples.is_some()
            || settings.kept_case.is_some()
            || !settings.tensors.is_empty();
        let changes_cases = settings.seed != usual.seed || settings.longest != usual.longest;
        if adds_cases || changes_cases || model.request() != Default::default() {
            return Err(Error::input("a recording fixes its task and its cases, and cannot compute others")
                .with_hint("pass those options to `lockstep record`, or verify against the model"));
        }
        let (interface, pinned) = (recording.interface(), recording.pinned());
        let record_again = || advice::record_command(recording, &model.source.name, &self.export_name, options);
        if options.hashes {
            report.export_files = hash_files(&export)?;
            report.recording_file = FileHash::if_file(model.source.name.as_ref())?;
        }
        let runtime = self.runtime()?;
        let stated = Stated::find(options, pinned.precision, &export)?;
        let signatures: Vec<_> = export.parts.iter().map(|part| &part.signature).collect();
        if !pinned.compare_signatures(&signatures, report) {
            report.start(interface.task, &runtime, stated.precisions.whole);
            report.reference = "a recording".into();
            advice::for_recording(report, &record_again());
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
        // A tokenizer that is missing or wrong has just been dealt with, and here it only spells out changed tokens.
        let config = recording.has_samples().then(|| companions::config_in(&export.folder, CONFIG).ok()).flatten();
        let tokenizer = config.and_then(|config| companions::tokenizer_in(&export.folder, &config).ok().flatten());
        let subject = Subject { export: &export, runtime: &runtime, precisions: stated.precisions };
        graph_check::note_that_it_is_left_out(subject, report);
        recording.check(subject, tokenizer.as_ref(), settings, report)?;
        stated.explain(report);
        advice::for_recording(report, &record_again());
        Ok(())
    }

    fn against_undefined(
        &self,
        undefined: Undefined,
        runtime: Runtime,
        export: Export,
        stated: Stated,
        report: &mut Report,
    ) -> Result<()> {
        let Undefined { started, tokenizer, notes, files } = undefined;
        report.notes.extend(notes);
        let interface = started.interface.clone();
        let proof = self.proof(started, runtime, stated.precisions);
        proof.run(&files.for_interface(&interface), tokenizer.as_ref(), report, || Ok(export))?;
        stated.explain(report);
        advice::for_other_reference(report);
        Ok(())
    }

    fn stated(&self, export: &Export) -> Result<Stated> {
        Stated::find(self.options, None, export)
    }

    fn runtime(&self) -> Result<Runtime> {
        engines::onnx_runtime(&self.options.runtime, self.model.source.progress)
    }

    fn proof(&self, started: Started, runtime: Runtime, precisions: Precisions) -> Proof<'a> {
        Proof { started, runtime, options: self.options, settings: self.settings.clone(), precisions }
    }
}
