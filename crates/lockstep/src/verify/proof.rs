//! A check against a checkpoint, as `convert` and `verify` both run it.

use std::thread::{self, ScopedJoinHandle};

use lockstep_error::{Error, Result};
use lockstep_interface::{Backend, Interface, Meaning, Precision, Reference};
use lockstep_onnx::Value;
use lockstep_reference::Libtorch;
use lockstep_session::{Export, Part, Runtime};
use lockstep_text::{Text, Texts, Tokenizer};
use lockstep_verify::report::Report;
use lockstep_verify::{LiveCheck, Plan, Precisions, Settings, Subject};

use crate::opened::Opened;
use crate::{CheckOptions, companions, engines};

/// So small an export loads while libtorch starts. A larger one waits, and reuses the memory that libtorch frees.
const SMALL_EXPORT_BYTES: u64 = 128 << 20;
/// Above this, the memory for a packed copy of the weights costs more than the built-in cases gain by it.
const LARGE_EXPORT_BYTES: u64 = 768 << 20;

/// Both runtimes are found, and libtorch is already loading.
pub(crate) struct Proof<'a> {
    opened: &'a Opened<'a>,
    settings: Settings,
    reference: Libtorch,
    interface: Interface,
    runtime: Runtime,
    precisions: Precisions,
}

impl<'a> Proof<'a> {
    /// The export will be judged by the rules for `precisions`.
    pub fn start(
        opened: &'a Opened<'a>,
        options: &CheckOptions,
        settings: Settings,
        precisions: Precisions,
    ) -> Result<Self> {
        let (reference, interface) = start_reference(opened, options)?;
        // Each case has other sizes, and can use the memory of the results that were compared before it.
        let runtime = engines::onnx_runtime(&options.runtime, opened.source.progress)?.without_arena();
        Ok(Self { opened, settings, reference, interface, runtime, precisions })
    }

    /// For an export that says itself which outputs it has.
    pub fn require_all_outputs(&mut self) {
        for port in self.interface.stages.values_mut().flat_map(|ports| &mut ports.outputs) {
            port.required = true;
        }
    }

    pub fn drop_decoder_cache(&mut self) {
        self.interface.drop_decoder_cache();
    }

    pub fn leave_cache_empty(&mut self) {
        self.interface.leave_cache_empty();
    }

    /// libtorch loads while `export` gets the export ready. `ids` is how that will declare `input_ids`.
    pub fn run(
        self,
        ids: Option<&Value>,
        tokenizer: Option<&Tokenizer>,
        report: &mut Report,
        export: impl FnOnce() -> Result<Export>,
    ) -> Result<()> {
        let Self { opened, settings, mut reference, interface, runtime, precisions } = self;
        report.left_out = opened.left_out();
        let tables = reference.tables();
        let check = LiveCheck::new(Plan::new(&interface, ids, tokenizer, &settings)?, &mut reference);
        // libtorch's threads wait for each other after every operator, so they lose more than the writing would take.
        let mut export = export()?;
        thread::scope(|scope| {
            let prepared = scope.spawn(move || check.prepare());
            super::bind_outputs(&mut export, &interface, report)?;
            let subject = Subject { export: &export, runtime: &runtime, precisions };
            for folder in export.folders() {
                companions::compare_with_source(folder, opened, tokenizer, &users_texts(&settings), report)?;
            }
            lockstep_verify::check_tables(&tables, subject, &settings, report)?;

            let early = runtime_for_early_load(subject, &settings).map(|runtime| export.load(&runtime));
            let prepared = joined(prepared)?;
            let mut loaded = early.unwrap_or_else(|| export.load(&runtime));
            let loaded = loaded.as_mut().map(|loaded| loaded as &mut dyn Backend).map_err(|error| error.clone());
            prepared.check(subject, loaded, report)
        })
    }
}

/// Nothing if the export would take much memory while the reference still has its own.
fn runtime_for_early_load(subject: Subject<'_>, settings: &Settings) -> Option<Runtime> {
    let Subject { export, runtime, precisions } = subject;
    let bytes: u64 = export.parts.iter().map(Part::size).sum();
    if bytes <= SMALL_EXPORT_BYTES {
        return Some(runtime.clone());
    }
    let has_few_calls = settings.samples.is_none() && !export.has_cache();
    // In a smaller type, packing may choose other kernels.
    let is_plain = precisions.whole == Precision::Fp32 && export.parts.iter().all(Part::is_by_lockstep);
    if bytes > LARGE_EXPORT_BYTES && has_few_calls && is_plain {
        tracing::info!("ONNX Runtime keeps no packed copy of the weights");
        return Some(runtime.without_packed_weights());
    }
    None
}

/// The reference, already starting, and what it can be asked.
pub fn start_reference(opened: &Opened<'_>, options: &CheckOptions) -> Result<(Libtorch, Interface)> {
    let (definition, launch) = (&opened.definition, engines::libtorch(&options.runtime, opened.source.progress)?);
    let mut interface = definition.interface.clone();
    let weights = opened.checkpoint.weights.clone();
    let mut reference = Libtorch::new(launch, definition.graphs.clone(), interface.facts.clone(), weights);
    reference.warm_up()?;
    if !options.archive_forward {
        return Ok((reference, interface));
    }

    let archive = opened.checkpoint.archive.as_ref();
    let archive = archive.ok_or_else(|| Error::input("--archive-forward needs a TorchScript archive as MODEL"))?;
    let taken = reference.use_archive(archive)?;
    if interface.has_cache() && !reference.abilities().cache {
        return Err(Error::input("an archive's forward cannot be fed a cache").with_hint("pass --task text-generation"));
    }
    // What its forward does not take can only be checked at its default.
    for ports in interface.stages.values_mut() {
        ports.inputs.retain(|port| taken.contains(&port.name));
    }
    if !interface.takes(&Meaning::SegmentIds) {
        interface.facts.segments = 0;
    }
    Ok((reference, interface))
}

fn users_texts(settings: &Settings) -> Texts {
    let file = settings.samples.as_ref().map(|samples| samples.file.clone());
    Texts { given: settings.texts.iter().map(Text::single).collect(), file }
}

pub(crate) fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
