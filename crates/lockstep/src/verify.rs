//! `verify` and `record`.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::{self, ScopedJoinHandle};

use lockstep_error::{Error, Result};
use lockstep_graph::{Backend, names};
use lockstep_onnx::Value;
use lockstep_session::{Export, Part, Runtime};
use lockstep_text::{Fingerprint, Tokenizer};
use lockstep_verify::report::Report;
use lockstep_verify::{Interface, Live, Plan, Recording, Settings, Subject};
use lockstep_worker::Worker;

use crate::metadata::Metadata;
use crate::opened::{self, Opened};
use crate::{CheckOptions, ExportOptions, Model, companions, engines, foreign, publish};

/// So small an export loads while libtorch starts. A larger one waits, and reuses the memory that libtorch frees.
const LOADS_EARLY_UP_TO: u64 = 128 << 20;

/// Holds `export`, an ONNX file or a folder from any tool, to `model`, which may be a recording.
///
/// An export that is not in parity is no error: look at [`Report::passed`].
pub fn verify(model: &Model, export: impl AsRef<Path>, options: &CheckOptions) -> Result<Report> {
    let mut report = Report::about(&model.source.name, export.as_ref());
    let mut export = Export::open(export.as_ref())?;
    if !export.ignored.is_empty() {
        report.notes.push(format!("not checked: {}", export.ignored.join(", ")));
    }
    if Recording::is_at(Path::new(&model.source.name)) {
        return against_recording(model, export, options, report);
    }

    let metadata = Metadata::of(export.first())?;
    let stored = metadata.iter().flat_map(|metadata| metadata.options.renames.clone());
    export.match_names(&stored.chain(model.renames.clone()).collect())?;
    let checkpoint = opened::open(&model.source)?;
    let request = match metadata {
        Some(metadata) => foreign::stored_request(metadata.request, model.request(), &checkpoint),
        None => foreign::infer_request(&export, model.request(), &checkpoint, &mut report.notes)?,
    };
    let opened = Opened::new(&model.source, checkpoint, &request)?;
    let proof = Proof::start(&opened, options)?;
    let tokenizer = opened.tokenizer()?;
    report.notes.extend(opened.warnings(tokenizer.as_ref()));

    let (ids, facts) = (export.first().input(names::INPUT_IDS).cloned(), &opened.definition.model.facts);
    proof.run(ids.as_ref(), tokenizer.as_ref(), &mut report, |report| {
        let fingerprint = tokenizer.as_ref().map(Fingerprint::of).transpose()?;
        report.problems.extend(companions::disagreements(&export.folder, facts, fingerprint.as_ref())?);
        Ok(export)
    })?;
    opened::discard(tokenizer);
    Ok(report)
}

fn against_recording(model: &Model, mut export: Export, options: &CheckOptions, mut report: Report) -> Result<Report> {
    let settings = options.settings(false)?;
    let usual = Settings::default();
    let adds_cases = !settings.texts.is_empty() || settings.samples.is_some() || settings.kept_case.is_some();
    if adds_cases
        || (settings.seed, settings.longest) != (usual.seed, usual.longest)
        || model.request() != Default::default()
    {
        return Err(Error::input("a recording fixes its task and its cases, and cannot compute others")
            .with_hint("pass those options to `lockstep record`, or verify against the model"));
    }
    let recording = Recording::read(Path::new(&model.source.name))?;
    let (header, runtime) = (&recording.header, engines::onnx_runtime(&options.runtime, model.source.progress)?);
    let renames: BTreeMap<_, _> = header.renames.clone().into_iter().chain(model.renames.clone()).collect();
    if !recording.pin(&export.parts.iter().map(|part| &part.signature).collect::<Vec<_>>(), &mut report) {
        report.start(header.interface.task, &runtime);
        report.reference = "a recording".into();
        return Ok(report);
    }
    export.match_names(&renames)?;
    match header.interface.bind_outputs(&mut export) {
        Ok(notes) => report.notes.extend(notes),
        Err(unmatched) => report.problem(unmatched.to_string()),
    }
    report.problems.extend(companions::disagreements(
        &export.folder,
        &header.interface.facts,
        header.tokenizer.as_ref(),
    )?);
    recording.check(&Subject { export: &export, runtime: &runtime }, &settings, &mut report)?;
    Ok(report)
}

/// Saves what a check needs of `model` in the file `to`, so that [`verify`] needs neither the checkpoint nor libtorch.
///
/// The recording pins the signature that `export` gives. `check` shapes its cases. Returns what was left out or assumed.
pub fn record(
    model: &Model,
    to: impl AsRef<Path>,
    export: &ExportOptions,
    check: &CheckOptions,
) -> Result<Vec<String>> {
    let to = to.as_ref();
    if to.exists() && !Recording::is_at(to) {
        return Err(Error::input(format!("{} exists and is not a recording", to.display()))
            .with_hint("name a new file, such as baseline.safetensors"));
    }
    let settings = check.settings(false)?;
    if settings.samples.is_some() {
        return Err(Error::input("a recording cannot hold samples").with_hint("add a few texts with --text"));
    }
    if settings.tolerance != Default::default() || !settings.output_tolerances.is_empty() {
        return Err(Error::input("a recording holds no tolerances").with_hint("pass them to `lockstep verify`"));
    }
    let opened = Opened::new(&model.source, opened::open(&model.source)?, &model.request())?;
    let defined = &opened.definition.model;
    let options = export.for_model(model, defined.task);
    let signatures: Vec<_> =
        lockstep_convert::signatures(defined, &options)?.into_iter().map(|(_, signature)| signature).collect();
    let ((mut worker, interface), tokenizer) = (opened.reference(check)?, opened.tokenizer()?);
    let plan = Plan::new(
        &interface,
        signatures.first().and_then(|signature| signature.inputs.first()),
        tokenizer.as_ref(),
        &settings,
    )?;
    let recording = Recording::record(Live::new(defined, plan, &mut worker), signatures, options.renames)?;
    publish::write_whole(to, &recording.to_bytes()?)?;
    Ok(opened.warnings(tokenizer.as_ref()))
}

/// A check against a checkpoint, with both runtimes found and libtorch already loading.
pub(crate) struct Proof<'a> {
    model: &'a lockstep_graph::Model,
    settings: Settings,
    worker: Worker,
    interface: Interface,
    runtime: Runtime,
}

impl<'a> Proof<'a> {
    pub fn start(opened: &'a Opened<'_>, options: &CheckOptions) -> Result<Self> {
        let settings = options.settings(opened.source.progress)?;
        let (worker, interface) = opened.reference(options)?;
        let runtime = engines::onnx_runtime(&options.runtime, opened.source.progress)?;
        Ok(Self { model: &opened.definition.model, settings, worker, interface, runtime })
    }

    /// The reference computes while `export` gets the export ready. `ids` is how that will declare `input_ids`.
    pub fn run(
        mut self,
        ids: Option<&Value>,
        tokenizer: Option<&Tokenizer>,
        report: &mut Report,
        export: impl FnOnce(&mut Report) -> Result<Export>,
    ) -> Result<()> {
        let live = Live::new(self.model, Plan::new(&self.interface, ids, tokenizer, &self.settings)?, &mut self.worker);
        thread::scope(|scope| {
            let prepared = scope.spawn(move || live.prepare());
            let mut export = export(report)?;
            report.notes.extend(self.interface.bind_outputs(&mut export)?);
            let is_small = export.parts.iter().map(Part::size).sum::<u64>() <= LOADS_EARLY_UP_TO;
            let early = is_small.then(|| export.load(&self.runtime));
            let prepared = joined(prepared)?;
            let mut loaded = early.unwrap_or_else(|| export.load(&self.runtime));
            let loaded = loaded.as_mut().map(|loaded| loaded as &mut dyn Backend).map_err(|error| error.clone());
            prepared.check(&Subject { export: &export, runtime: &self.runtime }, loaded, report)
        })
    }
}

pub(crate) fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
