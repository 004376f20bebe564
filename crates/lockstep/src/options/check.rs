//! How an export is checked.

use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_text::SampleFile;
use lockstep_verify::report::Limit;
use lockstep_verify::{Batching, Bound, GivenTensors, Samples, Settings};
use serde::Deserialize;

use super::require_positive;
use crate::{CaseKind, Level, Precision, Provider, SampleOptions, Tolerance};

pub(crate) const DEFAULT_BATCH_SIZE: usize = 16;
pub(crate) const DEFAULT_WINDOW_OVERLAP: usize = 128;
pub(crate) const DEFAULT_QUESTION_LENGTH: usize = 64;
const MAX_THREADS: usize = 1024;

/// How an export is checked.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct CheckOptions {
    /// Texts to check, on top of the built-in cases.
    #[serde(rename = "text")]
    pub texts: Vec<String>,
    /// The relative tolerance, 1e-4 unless given. Tolerances that you give are final.
    pub rtol: Option<f64>,
    /// The absolute tolerance, 1e-4 unless given.
    pub atol: Option<f64>,
    /// Single outputs' tolerances. A name may end in `*`.
    #[serde(rename = "tolerance")]
    pub tolerances: Vec<(String, Tolerance)>,
    /// Kinds of cases that you never serve, from [`CaseKind::OPTIONAL`].
    pub skip: Vec<CaseKind>,
    /// The most tokens in a built-in case, 512 unless given.
    pub longest: Option<usize>,
    /// Seeds the built-in cases.
    pub seed: u64,
    /// The file in which an earlier check kept a failing case, to run that again.
    pub case: Option<PathBuf>,
    /// Files of inputs for the model, in safetensors or npz. Each is a case, and they take the place of seeded values.
    pub tensors: Vec<PathBuf>,
    /// What runs a checkpoint. Unless given, libtorch.
    pub reference: Option<ReferenceKind>,
    /// The Python that runs transformers or your module, or its environment's folder. Unless given, the active one.
    pub python: Option<PathBuf>,
    /// Lets transformers run code that comes with the model.
    pub trust_remote_code: bool,
    /// Takes a TorchScript archive's own forward as the reference.
    pub archive_forward: bool,
    /// For `verify`, the type whose rule the export is judged by. Unless given, a recording or the export says.
    pub dtype: Option<Precision>,
    /// For `verify`, the one ONNX file of a folder to check.
    #[serde(rename = "file")]
    pub onnx_file: Option<PathBuf>,
    /// Measures the error at each module even if the check passes.
    #[serde(skip)]
    pub by_layer: bool,
    /// Has the report name the export's files and the samples by their SHA-256.
    #[serde(skip)]
    pub hashes: bool,
    /// How the export is run.
    pub runtime: RuntimeOptions,
    /// A file of texts to check too.
    pub samples: SampleOptions,
    /// The name of the model's prompt that goes before each sample. Unless given, its default one does.
    pub prompt: Option<String>,
    /// Samples that are run at a time, 16 unless given.
    pub batch_size: Option<usize>,
    /// Cuts samples to this many tokens. For questions it is the window, 384 unless given.
    pub max_length: Option<usize>,
    /// Tokens that a question's windows share, 128 unless given.
    pub window_overlap: Option<usize>,
    /// Cuts questions to this many tokens, 64 unless given.
    pub question_length: Option<usize>,
    /// Fails unless the export reaches this share of the reference's score, such as 0.99.
    pub min_share: Option<f64>,
    /// The least that a metric or an agreement of the export may be, by its name. It replaces a built-in threshold.
    pub min: Vec<(String, f64)>,
    /// The most that one may be.
    pub max: Vec<(String, f64)>,
}

/// What runs a checkpoint, for its export to be held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display, strum::EnumString, strum::VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum ReferenceKind {
    /// Lockstep's own definition of the model, with no Python.
    Libtorch,
    /// The transformers that you have installed.
    Transformers,
}

/// How ONNX Runtime is run.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RuntimeOptions {
    /// Threads for each runtime. Unless given, one for each core.
    pub threads: Option<usize>,
    /// How far ONNX Runtime optimises the graph.
    pub level: Level,
    /// Your own ONNX Runtime library.
    pub ort_library: Option<PathBuf>,
    /// What it runs the export on. It must be part of that library.
    pub provider: Provider,
    /// That provider's options, by ONNX Runtime's names.
    #[serde(rename = "provider-option")]
    pub provider_options: Vec<(String, String)>,
}

impl RuntimeOptions {
    pub(crate) fn checked_threads(&self) -> Result<Option<usize>> {
        if self.threads.is_some_and(|count| !(1..=MAX_THREADS).contains(&count)) {
            return Err(Error::input(format!("--threads must be from 1 to {MAX_THREADS}")));
        }
        Ok(self.threads)
    }
}

impl CheckOptions {
    /// Whether any option would be ignored if there were no check.
    pub(crate) fn asks_for_a_check(&self) -> bool {
        let has_cases =
            !self.texts.is_empty() || !self.tensors.is_empty() || self.case.is_some() || self.samples.file.is_some();
        let has_tolerances = self.rtol.is_some() || self.atol.is_some() || !self.tolerances.is_empty();
        let has_reference = self.reference.is_some() || self.archive_forward;
        has_cases
            || has_tolerances
            || has_reference
            || self.min_share.is_some()
            || self.bounds().next().is_some()
            || self.runtime.provider != Provider::Cpu
    }

    pub(crate) fn uses_transformers(&self) -> bool {
        self.reference == Some(ReferenceKind::Transformers)
    }

    /// Refuses options that would have no effect.
    pub(crate) fn check_combination(&self) -> Result<()> {
        if let Some(kind) = self.skip.iter().find(|kind| !CaseKind::OPTIONAL.contains(kind)) {
            let optional = CaseKind::OPTIONAL.map(<&str>::from).join(", ");
            return Err(Error::input(format!("--skip cannot switch off {kind} cases, only {optional}")));
        }
        if self.archive_forward && self.uses_transformers() {
            return Err(Error::input("--archive-forward and --reference transformers name two references"));
        }
        if self.trust_remote_code && !self.uses_transformers() {
            return Err(Error::input(
                "--trust-remote-code needs --reference transformers, since nothing else runs such code",
            ));
        }
        self.samples.check_combination()?;
        self.samples.require_file("--prompt", self.prompt.is_some())?;
        self.samples.require_file("--batch-size", self.batch_size.is_some())?;
        self.samples.require_file("--max-length", self.max_length.is_some())?;
        self.samples.require_file("--window-overlap", self.window_overlap.is_some())?;
        self.samples.require_file("--question-length", self.question_length.is_some())
    }

    fn bounds(&self) -> impl Iterator<Item = Bound> {
        let given =
            self.min.iter().map(|bound| (bound, Limit::Min)).chain(self.max.iter().map(|bound| (bound, Limit::Max)));
        given.map(|((name, value), limit)| Bound {
            name: name.trim().to_lowercase().replace('-', "_"),
            limit,
            value: *value,
        })
    }

    /// A conversion checks all that it writes, by the rule for the type that it writes.
    pub(crate) fn refuse_options_for_existing_exports(&self, written: &[Precision]) -> Result<()> {
        if self.onnx_file.is_some() {
            return Err(Error::input(
                "--file picks a file of an existing export, and a conversion checks all of its own",
            ));
        }
        match self.dtype.and_then(|stated| Some((stated, written.iter().find(|written| **written != stated)?))) {
            Some((stated, written)) => {
                Err(Error::input(format!("an export in {written} cannot be checked as {stated}")))
            }
            None => Ok(()),
        }
    }

    fn check_values(&self) -> Result<()> {
        let mut numbers = vec![self.rtol, self.atol];
        numbers.extend(self.tolerances.iter().flat_map(|(_, tolerance)| [tolerance.rtol, tolerance.atol]));
        for number in numbers.into_iter().flatten() {
            if !(0.0..f64::from(f32::MAX)).contains(&number) {
                return Err(Error::input(format!("a tolerance must be a finite number from zero up, not {number}")));
            }
        }
        if let Some(share) = self.min_share.filter(|share| !(0.0..=1.0).contains(share)) {
            return Err(Error::input(format!("--min-share is a fraction such as 0.99, not {share}")));
        }
        if let Some(bound) = self.bounds().find(|bound| !bound.value.is_finite()) {
            return Err(Error::input(format!("the bound on {} must be a finite number", bound.name)));
        }
        require_positive("--longest", self.longest)?;
        require_positive("--batch-size", self.batch_size)?;
        require_positive("--max-length", self.max_length)
    }

    /// Applies the rules and the defaults.
    pub(crate) fn settings(&self, progress: bool) -> Result<Settings> {
        self.check_combination()?;
        self.check_values()?;
        let samples = self.samples.to_file().map(|file| Samples {
            file,
            batching: Batching {
                batch_size: self.batch_size.unwrap_or(DEFAULT_BATCH_SIZE),
                max_length: self.max_length,
                window_overlap: self.window_overlap.unwrap_or(DEFAULT_WINDOW_OVERLAP),
                question_length: self.question_length.unwrap_or(DEFAULT_QUESTION_LENGTH),
            },
        });
        if let Some(samples) = &samples {
            // A file that cannot be read is refused before any model runs.
            SampleFile { limit: Some(1), ..samples.file.clone() }.for_each(&mut |_| Ok(()))?;
        }
        Ok(Settings {
            tolerance: Tolerance { rtol: self.rtol, atol: self.atol },
            output_tolerances: self.tolerances.iter().cloned().collect(),
            skip: self.skip.clone(),
            longest: self.longest.unwrap_or(Settings::default().longest),
            has_cases_for_each_branch: false,
            seed: self.seed,
            texts: self.texts.clone(),
            samples,
            prompt: self.prompt.clone(),
            tensors: self.tensors.iter().map(|path| GivenTensors::read(path)).collect::<Result<_>>()?,
            kept_case: self.case.as_deref().map(lockstep_files::read_json).transpose()?,
            min_share: self.min_share,
            bounds: self.bounds().collect(),
            by_layer: self.by_layer,
            progress,
        })
    }
}
