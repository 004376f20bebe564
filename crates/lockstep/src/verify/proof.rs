//! A check against a checkpoint, as `convert` and `verify` both run it.

use std::thread::{self, ScopedJoinHandle};

use lockstep_error::{Error, Result};
use lockstep_interface::{Backend, Interface, Meaning, Reference};
use lockstep_onnx::Value;
use lockstep_reference::Libtorch;
use lockstep_session::{Export, Part, Runtime};
use lockstep_text::{Text, Texts, Tokenizer};
use lockstep_verify::report::Report;
use lockstep_verify::{LiveCheck, Plan, Precisions, Settings, Subject};

use crate::opened::Opened;
use crate::{CheckOptions, companions, engines};

/// So small an export loads while libtorch starts. A larger one waits, and reuses the memory that libtorch frees.
const LOADS_EARLY_UP_TO: u64 = 128 << 20;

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
        let runtime = engines::onnx_runtime(&options.runtime, opened.source.progress)?;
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

    /// The reference computes while `export` gets the export ready. `ids` is how that will declare `input_ids`.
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
        thread::scope(|scope| {
            let prepared = scope.spawn(move || check.prepare());
            let mut export = export()?;
            super::bind_outputs(&mut export, &interface, report)?;
            let subject = Subject { export: &export, runtime: &runtime, precisions };
            for folder in export.folders() {
                companions::compare_with_source(folder, opened, tokenizer, &users_texts(&settings), report)?;
            }
            lockstep_verify::check_tables(&tables, subject, &settings, report)?;

            let is_small = export.parts.iter().map(Part::size).sum::<u64>() <= LOADS_EARLY_UP_TO;
            let early = is_small.then(|| export.load(&runtime));
            let prepared = joined(prepared)?;
            let mut loaded = early.unwrap_or_else(|| export.load(&runtime));
            let loaded = loaded.as_mut().map(|loaded| loaded as &mut dyn Backend).map_err(|error| error.clone());
            prepared.check(subject, loaded, report)
        })
    }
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
