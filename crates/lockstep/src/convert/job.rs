//! Writes an export of each type into a folder, and checks them there.

use std::path::{Path, PathBuf};
use std::{fs, thread};

use lockstep_convert::{Extras, with_suffix};
use lockstep_error::{Error, Result};
use lockstep_interface::{Calibration, Precision, WeightSummary};
use lockstep_models::Request;
use lockstep_session::{Export, SUBFOLDER};
use lockstep_text::Tokenizer;
use lockstep_verify::report::Report;
use lockstep_verify::{Declared, Precisions, Settings};

use super::calibration::Calibrator;
use super::{Conversion, external_data, genai};
use crate::metadata::Metadata;
use crate::opened::{self, Opened};
use crate::publish::{self, Preview};
use crate::references::{LazyPython, declared_by_signature, start_defined};
use crate::verify::{Proof, joined};
use crate::{CheckOptions, ExportOptions, Layout, Model, companions, engines};

/// A conversion whose options have been accepted, and whose first reference is already starting.
pub struct Job<'a> {
    opened: &'a Opened<'a>,
    /// The widest type first.
    variants: Vec<Variant>,
    layout: Layout,
    calibrator: Option<Calibrator>,
    checker: Option<Checker<'a>>,
    warnings: Vec<String>,
}

/// The export in one type.
struct Variant {
    metadata: Metadata,
    suffix: &'static str,
    /// The names of its ONNX files.
    files: Vec<String>,
}

/// What the checks of all types share.
struct Checker<'a> {
    opened: &'a Opened<'a>,
    options: &'a CheckOptions,
    settings: Settings,
    declared: Declared,
    python: LazyPython,
    /// That of the first type, until it is taken.
    started: Option<Proof<'a>>,
}

impl<'a> Job<'a> {
    pub fn start(
        model: &Model,
        opened: &'a Opened<'a>,
        options: &ExportOptions,
        check: Option<&'a CheckOptions>,
    ) -> Result<Self> {
        let (interface, precisions) = (&opened.definition.interface, options.precisions()?);
        let (mut variants, mut signatures, mut warnings) = (Vec::new(), Vec::new(), opened.warnings());
        for &precision in &precisions {
            let request = Request { task: Some(interface.task), ..model.request() };
            let metadata = Metadata::new(request, options.for_model(model, interface, precision));
            if let Some(given) = options.opset.filter(|&given| given != metadata.options.opset) {
                warnings.push(format!(
                    "{precision} is written at opset {}, since {given} lacks it",
                    metadata.options.opset
                ));
            }
            signatures = lockstep_convert::signatures(interface, &opened.definition.graphs, &metadata.options)?;
            let suffix = if precisions.len() > 1 { precision.suffix() } else { "" };
            let files = signatures.iter().map(|(name, _)| with_suffix(name, suffix)).collect();
            variants.push(Variant { metadata, suffix, files });
        }

        let mut checker = None;
        if let (Some(options), Some(first)) = (check, variants.first()) {
            options.refuse_options_for_existing_exports(&precisions)?;
            let settings = options.settings(opened.source.progress)?;
            let declared = declared_by_signature(interface, signatures.first().map(|(_, signature)| signature))?;
            let python = LazyPython::default();
            let checker = checker.insert(Checker { opened, options, settings, declared, python, started: None });
            checker.started = Some(checker.proof(first)?);
        }
        let calibrated = variants.iter().map(|variant| &variant.metadata.options);
        let calibrated: Vec<_> = calibrated.filter(|options| options.needs_calibration(interface)).collect();
        let needs_ranges = calibrated.iter().any(|options| options.precision == Precision::Int8);
        let calibrator = match &options.calibration {
            file if !calibrated.is_empty() => Some(Calibrator::start(opened, file.as_deref(), needs_ranges)?),
            Some(_) => {
                return Err(Error::input("--calibration is for int4, and for int8 where the model does not generate"));
            }
            None => None,
        };
        Ok(Self { opened, variants, layout: options.layout, calibrator, checker, warnings })
    }

    /// Writes the export into `folder`, and checks it there under the name `shown_as`.
    ///
    /// The graphs are written on a thread of their own, while this one starts the cases. Unless they need it for
    /// calibration, they do not wait for the tokenizer.
    pub fn run(
        self,
        folder: &Path,
        shown_as: &Path,
        before_check: impl FnOnce() -> Result<Option<Preview>>,
    ) -> Result<Conversion> {
        let Self { opened, variants, layout, calibrator, checker, mut warnings } = self;
        let (files, variants, task) = (opened.files(), &variants, opened.definition.interface.task);
        let subfolder = Path::new(if layout == Layout::Hub { SUBFOLDER } else { "" });
        let graph_folder = &if layout == Layout::Hub { folder.join(subfolder) } else { folder.to_owned() };
        let (mut loaded, mut calibration) = (None, Calibration::new());
        if let Some(calibrator) = calibrator {
            let (tokenizer, _) = loaded.insert(companions::load_tokenizer(&files)?);
            calibration = calibrator.run(&opened.definition.interface, tokenizer.as_ref())?;
        }
        thread::scope(|scope| {
            let graphs = scope.spawn(move || write_graphs(opened, variants, calibration, graph_folder));
            let (tokenizer, tokenizer_warnings) = loaded.map_or_else(|| companions::load_tokenizer(&files), Ok)?;
            warnings.extend(tokenizer_warnings);
            publish::uninterrupted(|| companions::write(&files, tokenizer.as_ref(), folder))?;
            if let Some((variant, file)) = variants.first().and_then(|first| Some((first, first.files.first()?))) {
                let (options, file) = (&variant.metadata.options, subfolder.join(file));
                publish::uninterrupted(|| genai::write(&opened.definition.interface, options, &file, folder))?;
            }

            let finish_graphs = || {
                joined(graphs)?;
                let names = variants.iter().flat_map(|variant| &variant.files);
                publish::uninterrupted(|| external_data::state(folder, graph_folder, names))
            };
            let Some(checker) = checker else {
                opened::discard(tokenizer);
                return finish_graphs().map(|()| Conversion { task, files: Vec::new(), warnings, report: None });
            };
            let wait_for_graphs = || {
                finish_graphs()?;
                let Some(Preview { folder, staying }) = before_check()? else { return Ok(None) };
                let (names, out) = (staying.join(", "), shown_as.display());
                warnings.push(format!("these files stay in {out}, and are checked with the export: {names}"));
                Ok(Some(folder))
            };
            let report = checker.run(variants, graph_folder, tokenizer.as_ref(), shown_as, wait_for_graphs)?;
            opened::discard(tokenizer);
            Ok(Conversion { task, files: Vec::new(), warnings, report })
        })
    }
}

impl<'a> Checker<'a> {
    fn proof(&mut self, variant: &Variant) -> Result<Proof<'a>> {
        if let Some(started) = self.started.take() {
            return Ok(started);
        }
        let Self { opened, options, .. } = *self;
        let written = &variant.metadata.options;
        let interface = opened.definition.interface.clone();
        Ok(Proof {
            started: start_defined(opened, interface, self.declared.clone(), options, &mut self.python)?,
            runtime: engines::onnx_runtime(&options.runtime, opened.source.progress)?,
            options,
            settings: self.settings.clone(),
            precisions: Precisions::all(written.precision),
        })
    }

    /// `wait_for_graphs` gives the folder with the config and tokenizer that consumers will find, if that is another.
    fn run(
        mut self,
        variants: &[Variant],
        folder: &Path,
        tokenizer: Option<&Tokenizer>,
        shown_as: &Path,
        wait_for_graphs: impl FnOnce() -> Result<Option<PathBuf>>,
    ) -> Result<Option<Report>> {
        let (mut wait_for_graphs, mut companions_folder, mut reports) = (Some(wait_for_graphs), None, Vec::new());
        for variant in variants {
            let mut report = Report::about(&self.opened.source.name, variant.files.join(", ").as_ref());
            self.proof(variant)?.run(&self.opened.files(), tokenizer, &mut report, || {
                if let Some(wait) = wait_for_graphs.take() {
                    companions_folder = wait()?;
                }
                tracing::info!("checking the export");
                let files: Vec<_> = variant.files.iter().map(|name| folder.join(name)).collect();
                let mut export = Export::read(folder, &files)?;
                export.match_names(&variant.metadata.options.renames)?;
                if let Some(folder) = &companions_folder {
                    export.use_companions_in(folder.clone());
                }
                Ok(export)
            })?;
            reports.push(report);
        }
        Ok(Report::of_folder(shown_as, reports))
    }
}

fn write_graphs(opened: &Opened<'_>, variants: &[Variant], calibration: Calibration, folder: &Path) -> Result<()> {
    let Opened { definition, checkpoint, .. } = opened;
    tracing::info!("writing the graphs for {} into {}", definition.interface.task, folder.display());
    publish::uninterrupted(|| fs::create_dir_all(folder)).map_err(|cause| Error::writing(folder, cause))?;
    let is_rounded = |variant: &Variant| variant.metadata.options.precision != Precision::Fp32;
    let mut summaries = None;
    if variants.iter().any(is_rounded) {
        let names = definition.graphs.values().flat_map(|graph| graph.weights()).map(|(name, _)| name);
        let list = serde_json::to_string(&checkpoint.weights.summaries(names)?).map_err(Error::environment)?;
        summaries = Some((WeightSummary::METADATA_KEY, list));
    }
    let mut extras = Extras { calibration, ..Extras::default() };
    for variant in variants {
        (extras.metadata, extras.suffix) = (variant.metadata.entries()?.into(), variant.suffix);
        extras.metadata.extend(summaries.clone().filter(|_| is_rounded(variant)));
        let options = &variant.metadata.options;
        lockstep_convert::write(
            &definition.interface,
            &definition.graphs,
            &checkpoint.weights,
            options,
            &extras,
            folder,
        )?;
    }
    Ok(())
}
