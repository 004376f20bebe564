//! A check against a reference that runs now, as `convert`, `verify` and `compare` all make it.

use std::thread::{self, ScopedJoinHandle};

use lockstep_error::Result;
use lockstep_interface::{Backend, Precision};
use lockstep_session::{Export, Part, Runtime};
use lockstep_text::{Text, Texts, Tokenizer};
use lockstep_verify::report::{FileHash, Report};
use lockstep_verify::{LiveCheck, Plan, Precisions, Settings, Subject};

use super::graph_check::{self, Cases};
use crate::CheckOptions;
use crate::companions::{self, ModelFiles};
use crate::exports::hash_files;
use crate::references::Started;

/// So small an export loads while libtorch starts. A larger one waits, and reuses the memory that libtorch frees.
const SMALL_EXPORT_BYTES: u64 = 128 << 20;
/// Above this, the memory for a packed copy of the weights costs more than the built-in cases gain by it.
const LARGE_EXPORT_BYTES: u64 = 768 << 20;

/// Both sides' runtimes are found, and the reference is starting or has started.
pub(crate) struct Proof<'a> {
    pub started: Started,
    pub runtime: Runtime,
    pub options: &'a CheckOptions,
    pub settings: Settings,
    /// The types whose rules the export is judged by.
    pub precisions: Precisions,
}

impl Proof<'_> {
    /// The reference loads while `export` gets the export ready.
    pub fn run(
        self,
        files: &ModelFiles<'_>,
        tokenizer: Option<&Tokenizer>,
        report: &mut Report,
        export: impl FnOnce() -> Result<Export>,
    ) -> Result<()> {
        let Self { started, runtime, options, mut settings, precisions } = self;
        let Started { mut reference, interface, declared, left_out, transformers, spare } = started;
        report.left_out = left_out;
        let texts = users_texts(&settings);
        if let (Some(python), Some(tokenizer)) = (&transformers, tokenizer) {
            companions::compare_with_transformers(python, options.trust_remote_code, files, tokenizer, &texts, report)?;
        }
        let tables = reference.tables()?;
        // libtorch's threads wait for each other after every operator, so they lose more than the writing would take.
        let mut export = export()?;
        settings.has_cases_for_each_branch = export.parts.iter().any(|part| part.has_operator("Loop"));
        let check = LiveCheck::new(Plan::new(&interface, &declared, tokenizer, &settings)?, reference.as_mut());
        // Each case has other sizes, and can use the memory of the results that were compared before it.
        let runtime = runtime.without_arena();
        super::bind_outputs(&mut export, &interface, report)?;
        let subject = Subject { export: &export, runtime: &runtime, precisions };
        let cases = Cases { interface: &interface, declared: &declared, tokenizer, settings: &settings };
        let measures_loss = graph_check::run(spare, subject, &cases, report)?;
        thread::scope(|scope| {
            let prepared = measures_loss.then(|| scope.spawn(move || check.prepare()));
            for folder in export.folders() {
                companions::compare_with_source(folder, files, tokenizer, &texts, report)?;
            }
            lockstep_verify::check_tables(&tables, subject, &settings, report)?;
            drop(tables);
            if options.hashes {
                report.export_files = hash_files(&export)?;
                let samples = settings.samples.as_ref().map(|samples| FileHash::if_file(&samples.file.path));
                report.samples_file = samples.transpose()?.flatten();
            }

            let Some(prepared) = prepared else { return Ok(()) };
            let early = runtime_for_early_load(subject, &settings).map(|runtime| export.load(&runtime));
            let prepared = joined(prepared)?;
            let mut loaded = early.unwrap_or_else(|| export.load(&runtime));
            report.provider = loaded.as_ref().ok().and_then(|loaded| loaded.placement.clone());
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
    // A merged decoder would pack each matrix twice, once for each branch.
    let is_packing_costly = export.has_encoder() || (bytes > LARGE_EXPORT_BYTES && !export.has_cache());
    // In a smaller type, packing may choose other kernels.
    let is_plain = precisions.whole == Precision::Fp32 && export.parts.iter().all(Part::is_by_lockstep);
    if is_packing_costly && settings.samples.is_none() && is_plain && runtime.is_on_cpu() {
        tracing::info!("ONNX Runtime keeps no packed copy of the weights");
        return Some(runtime.without_packed_weights());
    }
    None
}

pub(super) fn users_texts(settings: &Settings) -> Texts {
    let file = settings.samples.as_ref().map(|samples| samples.file.clone());
    Texts { given: settings.texts.iter().map(Text::single).collect(), file }
}

pub(crate) fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
