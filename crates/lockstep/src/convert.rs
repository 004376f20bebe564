//! `convert`: write an export, check it, and only then put it in place.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use lockstep_error::{Error, Result};
use lockstep_interface::{Precision, WeightSummary, names};
use lockstep_models::Request;
use lockstep_session::{Export, SUBFOLDER};
use lockstep_verify::Precisions;
use lockstep_verify::report::Report;

use crate::metadata::Metadata;
use crate::opened::{self, Opened};
use crate::publish::{self, Preview, Scratch, Sealing, Staging};
use crate::references::{LazyPython, ModelKind, declared_by_signature, start_defined};
use crate::verify::{Proof, joined};
use crate::{CheckOptions, ExportOptions, Layout, Model, Task, companions, engines};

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

/// A conversion whose options have been accepted, and whose reference is already starting.
struct Job<'a> {
    opened: &'a Opened<'a>,
    metadata: Metadata,
    layout: Layout,
    proof: Option<Proof<'a>>,
}

impl<'a> Job<'a> {
    fn start(
        model: &Model,
        opened: &'a Opened<'a>,
        options: &ExportOptions,
        check: Option<&'a CheckOptions>,
    ) -> Result<Self> {
        let definition = &opened.definition;
        let task = definition.interface.task;
        let metadata = Metadata::new(Request { task: Some(task), ..model.request() }, options.for_model(model, task));
        let files = lockstep_convert::signatures(&definition.interface, &definition.graphs, &metadata.options)?;
        let mut proof = None;
        if let Some(check) = check {
            check.refuse_options_for_existing_exports(options.dtype)?;
            let settings = check.settings(opened.source.progress)?;
            let declared = declared_by_signature(&definition.interface, files.first().map(|(_, signature)| signature))?;
            let started =
                start_defined(opened, definition.interface.clone(), declared, check, &mut LazyPython::default())?;
            let runtime = engines::onnx_runtime(&check.runtime, opened.source.progress)?;
            proof =
                Some(Proof { started, runtime, options: check, settings, precisions: Precisions::all(options.dtype) });
        }
        Ok(Self { opened, metadata, layout: options.layout, proof })
    }

    /// Writes the export into `folder`, and checks it there under the name `shown_as`.
    ///
    /// The graphs are written on a thread of their own, while this one loads the tokenizer and starts the cases.
    fn run(
        self,
        folder: &Path,
        shown_as: &Path,
        before_check: impl FnOnce() -> Result<Option<Preview>>,
    ) -> Result<Conversion> {
        let Self { opened, metadata, layout, proof } = self;
        let files = opened.files();
        let graph_folder = match layout {
            Layout::Flat => folder.to_owned(),
            Layout::Hub => folder.join(SUBFOLDER),
        };
        thread::scope(|scope| {
            let graphs = scope.spawn(|| write_graphs(opened, &metadata, &graph_folder));
            let (tokenizer, tokenizer_warnings) = companions::load_tokenizer(&files)?;
            publish::uninterrupted(|| companions::write(&files, tokenizer.as_ref(), folder))?;
            let mut conversion = Conversion {
                task: opened.definition.interface.task,
                files: Vec::new(),
                warnings: [opened.warnings(), tokenizer_warnings].concat(),
                report: None,
            };
            let Some(proof) = proof else {
                opened::discard(tokenizer);
                return joined(graphs).map(|()| conversion);
            };

            let report = conversion.report.insert(Report::about(&opened.source.name, shown_as));
            proof.run(&files, tokenizer.as_ref(), report, || {
                joined(graphs)?;
                let preview = before_check()?;
                tracing::info!("checking the export");
                let mut export = Export::open(&graph_folder)?;
                export.match_names(&metadata.options.renames)?;
                if let Some(Preview { folder, staying }) = preview {
                    export.use_companions_in(folder);
                    let (names, out) = (staying.join(", "), shown_as.display());
                    conversion
                        .warnings
                        .push(format!("these files stay in {out}, and are checked with the export: {names}"));
                }
                Ok(export)
            })?;
            opened::discard(tokenizer);
            Ok(conversion)
        })
    }
}

fn write_graphs(opened: &Opened<'_>, metadata: &Metadata, folder: &Path) -> Result<()> {
    let Opened { definition, checkpoint, .. } = opened;
    tracing::info!("writing the graphs for {} into {}", definition.interface.task, folder.display());
    publish::uninterrupted(|| fs::create_dir_all(folder)).map_err(|cause| Error::writing(folder, cause))?;
    let (options, mut entries) = (&metadata.options, Vec::from(metadata.entries()?));
    if options.precision != Precision::Fp32 {
        let names = definition.graphs.values().flat_map(|graph| graph.weights()).map(|(name, _)| name);
        let summaries = serde_json::to_string(&checkpoint.weights.summaries(names)?).map_err(Error::environment)?;
        entries.push((WeightSummary::METADATA_KEY, summaries));
    }
    lockstep_convert::write(&definition.interface, &definition.graphs, &checkpoint.weights, options, &entries, folder)
}
