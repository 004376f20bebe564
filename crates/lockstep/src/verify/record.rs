//! `record`.

use std::collections::BTreeMap;
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_interface::Precision;
use lockstep_onnx::Signature;
use lockstep_session::Export;
use lockstep_text::Tokenizer;
use lockstep_verify::report::Report;
use lockstep_verify::{LiveCheck, Pinned, Plan, Recording, Settings};

use super::precision::Stated;
use super::proof::users_texts;
use crate::companions::{self, ModelFiles};
use crate::exports::Exports;
use crate::opened::{self, Opened};
use crate::references::{ForExport, LazyPython, ModelKind, Started, Undefined, declared_by_signature, start_defined};
use crate::{CheckOptions, ExportOptions, Model, engines, publish};

/// Saves what a check needs of `model` in the file `to`, so that [`verify`](crate::verify) needs neither the model nor
/// what runs it.
///
/// For a checkpoint, the recording pins the signature and the precision that `export` gives. An export as `model` pins
/// its own, and a module needs [`record_for_export`]. `check` shapes the cases. Returns what was left out or assumed.
pub fn record(
    model: &Model,
    to: impl AsRef<Path>,
    export: &ExportOptions,
    check: &CheckOptions,
) -> Result<Vec<String>> {
    let recorder = Recorder::new(model, to.as_ref(), check)?;
    match ModelKind::of(&model.source)? {
        ModelKind::Export if *export == ExportOptions::default() => {
            return record_for_export(model, to, &model.source.name, check);
        }
        ModelKind::Export => {
            return Err(Error::input("an export is recorded as it is, so the flags that shape one do not apply"));
        }
        ModelKind::Module(_) => {
            return Err(
                Error::input("a module has no signature to record").with_hint("pass --export with an export of it")
            );
        }
        ModelKind::Checkpoint | ModelKind::Recording => {}
    }

    let opened =
        Opened::new(&model.source, opened::open(&model.source)?, &model.request()).map_err(|error| {
            match error.hint() {
                Some(hint) if hint.contains("--reference transformers") => {
                    let hint = format!("{hint}; to record it, also pass --export with that export");
                    error.with_hint(hint)
                }
                _ => error,
            }
        })?;
    let definition = &opened.definition;
    let [precision] = export.precisions()?[..] else {
        return Err(Error::input("a recording pins one type").with_hint("pass a single --dtype"));
    };
    if export.calibration.is_some() {
        return Err(Error::input("a recording holds no weights, so --calibration does not apply"));
    }
    let options = export.for_model(model, &definition.interface, precision);
    let files = lockstep_convert::signatures(&definition.interface, &definition.graphs, &options)?;
    let signatures: Vec<_> = files.into_iter().map(|(_, signature)| signature).collect();
    let declared = declared_by_signature(&definition.interface, signatures.first())?;
    let started = start_defined(&opened, definition.interface.clone(), declared, check, &mut LazyPython::default())?;
    let pins = Pins { signatures, renames: options.renames, precision: options.precision };
    recorder.write_defined(&opened, started, pins)
}

/// Like [`record`], with the signature and the precision of an existing `export`, from any tool.
///
/// The export's values play no part, unless it is the `model` too.
pub fn record_for_export(
    model: &Model,
    to: impl AsRef<Path>,
    export: impl AsRef<Path>,
    check: &CheckOptions,
) -> Result<Vec<String>> {
    let recorder = Recorder::new(model, to.as_ref(), check)?;
    let (settings, mut python) = (&recorder.settings, LazyPython::default());
    let mut export = Exports::find(export.as_ref(), None, model.source.progress)?.read_default()?;
    let mut precisions = Stated::find(check, None, &export)?;
    let undefined = match super::kind_of(model, check)? {
        ModelKind::Module(source) => Undefined::module(model, &source, &mut export, check, settings, &mut python)?,
        ModelKind::Export => {
            let old = super::open_reference_export(model)?;
            precisions = precisions.or_smaller(Stated::find(check, None, &old)?);
            let runtime = engines::onnx_runtime(&check.runtime, model.source.progress)?;
            Undefined::export(model, old, Some(&mut export), runtime, settings)?
        }
        ModelKind::Checkpoint | ModelKind::Recording => {
            let checkpoint = opened::open(&model.source)?.into();
            match ForExport::start(model, &checkpoint, &mut export, check, settings, &mut python)? {
                ForExport::Undefined(undefined) => *undefined,
                ForExport::Defined { opened, started, notes } => {
                    let pins = Pins::of(&mut export, &started, precisions.precisions.whole)?;
                    return Ok([notes, recorder.write_defined(&opened, *started, pins)?].concat());
                }
            }
        }
    };
    let Undefined { started, tokenizer, notes, files } = undefined;
    let pins = Pins::of(&mut export, &started, precisions.precisions.whole)?;
    let interface = started.interface.clone();
    Ok([notes, recorder.write(started, &files.for_interface(&interface), tokenizer.as_ref(), pins)?].concat())
}

/// What a recording requires of an export's graphs.
struct Pins {
    signatures: Vec<Signature>,
    renames: BTreeMap<String, String>,
    precision: Precision,
}

impl Pins {
    fn of(export: &mut Export, started: &Started, precision: Precision) -> Result<Self> {
        // No export could pass a recording that pins a signature without an output which it needs.
        if let Some(missing) = export.bind_outputs(&started.interface)?.missing.first() {
            return Err(Error::input(format!("the export lacks the model's output {missing}")));
        }
        let signatures = export.parts.iter().map(|part| part.signature.clone()).collect();
        Ok(Self { signatures, renames: export.matched_names(), precision })
    }
}

struct Recorder<'a> {
    to: &'a Path,
    options: &'a CheckOptions,
    settings: Settings,
}

impl<'a> Recorder<'a> {
    fn new(model: &Model, to: &'a Path, options: &'a CheckOptions) -> Result<Self> {
        model.check_combination()?;
        // This only fails sooner: the file is looked at again when it is replaced.
        if to.metadata().is_ok_and(|file| file.len() > 0) && !Recording::is_at(to) {
            return Err(Error::input(format!("{} exists and is not a recording", to.display()))
                .with_hint("name a new file, such as baseline.safetensors"));
        }
        // It may be held against any export.
        let settings = Settings { has_cases_for_each_branch: true, ..options.settings(model.source.progress)? };
        if settings.min_share.is_some() || !settings.bounds.is_empty() {
            return Err(Error::input("a recording holds no gates").with_hint("pass them to `lockstep verify`"));
        }
        if settings.tolerance != Default::default() || !settings.output_tolerances.is_empty() {
            return Err(Error::input("a recording holds no tolerances").with_hint("pass them to `lockstep verify`"));
        }
        Ok(Self { to, options, settings })
    }

    fn write_defined(&self, opened: &Opened<'_>, started: Started, pins: Pins) -> Result<Vec<String>> {
        let (tokenizer, warnings) = companions::load_tokenizer(&opened.files())?;
        Ok([opened.warnings(), warnings, self.write(started, &opened.files(), tokenizer.as_ref(), pins)?].concat())
    }

    fn write(
        &self,
        started: Started,
        files: &ModelFiles<'_>,
        tokenizer: Option<&Tokenizer>,
        pins: Pins,
    ) -> Result<Vec<String>> {
        let Started { mut reference, interface, declared, left_out, transformers, .. } = started;
        let mut findings = Report::default();
        if let (Some(python), Some(tokenizer)) = (&transformers, tokenizer) {
            let (trusts, texts) = (self.options.trust_remote_code, users_texts(&self.settings));
            companions::compare_with_transformers(python, trusts, files, tokenizer, &texts, &mut findings)?;
        }
        if let Some(problem) = findings.problems.first() {
            return Err(
                Error::input(problem).with_hint("pass --tokenizer with a tokenizer.json that gives the right ids")
            );
        }
        let companions =
            serde_json::to_value(companions::Expected::of(files, tokenizer)?).map_err(Error::environment)?;
        let pinned =
            Pinned { signatures: pins.signatures, renames: pins.renames, precision: Some(pins.precision), companions };
        let plan = Plan::new(&interface, &declared, tokenizer, &self.settings)?;
        let recording = Recording::record(LiveCheck::new(plan, reference.as_mut()), pinned, left_out)?;
        findings.notes.extend(recording.untried().iter().map(ToString::to_string));
        publish::write_whole(self.to, &recording.into_bytes()?)?;
        Ok(findings.notes)
    }
}
