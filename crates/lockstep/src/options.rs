//! The options. Each is written once, for the library, the command line and `lockstep.toml`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use lockstep_convert::{InputType, Precision};
use lockstep_error::{Error, Result};
use lockstep_interface::Task;
use lockstep_models::{Extra, Head, Request};
use lockstep_session::Level;
use lockstep_text::SampleFile;
use lockstep_verify::{CaseKind, Samples, Settings, Tolerance};
use strum::{VariantArray, VariantNames};

/// Where a model's files are.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None, next_help_heading = "Finding the model")]
pub struct Source {
    /// A Hub id, a folder, or a weights file with its config and tokenizer beside it
    #[arg(value_name = "MODEL", help_heading = None)]
    pub name: String,
    /// A branch, tag or commit on the Hub
    #[arg(long)]
    pub revision: Option<String>,
    /// The config: a file, a folder or a Hub id
    #[arg(long, value_name = "SOURCE")]
    pub config: Option<String>,
    /// The tokenizer: a file, a folder or a Hub id
    #[arg(long, value_name = "SOURCE")]
    pub tokenizer: Option<String>,
    /// Override a key of the config. The value is JSON, or else a string
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    pub set: Vec<(String, String)>,
    /// The model to merge a LoRA adapter into, in place of the one that it names
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// How the names of the trunk's tensors start, where a file has several trunks
    #[arg(long)]
    pub prefix: Option<String>,
    /// Whether the tokenizer lowers the case, where its files do not say or are wrong
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub lowercase: Option<bool>,
    /// Show downloads and samples as progress bars on a terminal
    #[arg(skip)]
    pub progress: bool,
}

/// A checkpoint, and what its export computes.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None)]
pub struct Model {
    /// Where its files are
    #[command(flatten)]
    pub source: Source,
    /// What the export computes, such as text-classification. Unless given, it comes from the model
    #[arg(long, value_parser = task, help_heading = SIGNATURE)]
    pub task: Option<Task>,
    /// Further outputs
    #[arg(long, value_delimiter = ',', value_parser = one_of::<Extra>(Extra::VARIANTS), help_heading = SIGNATURE)]
    pub outputs: Vec<Extra>,
    /// Export a home-made linear layer as the output NAME, in place of the task's outputs
    #[arg(long = "head", value_name = "NAME=PREFIX:cls|pooler|mean|tokens", conflicts_with = "task", help_heading = SIGNATURE)]
    pub heads: Vec<Head>,
    /// The export's name for an input or output, after its conventional name
    #[arg(long = "rename", value_name = "OLD=NEW", value_parser = assignment, help_heading = SIGNATURE)]
    pub renames: Vec<(String, String)>,
    /// Compute a decoder's logits for the last position only
    #[arg(long, help_heading = SIGNATURE)]
    pub last_logits: bool,
    /// Do without the trained tensors whose names start so
    #[arg(long, value_name = "PREFIX", help_heading = SIGNATURE)]
    pub leave_out: Vec<String>,
}

const SIGNATURE: &str = "Inputs and outputs";

/// How an export is written.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None, next_help_heading = "The export")]
pub struct ExportOptions {
    /// From 11, the default, to 23
    #[arg(long)]
    pub opset: Option<i64>,
    /// Fix the sequence axis at this length
    #[arg(long, value_name = "N")]
    pub sequence_length: Option<usize>,
    /// The type of the integer inputs
    #[arg(long, default_value_t, value_name = "TYPE", value_parser = one_of::<InputType>(InputType::VARIANTS))]
    pub input_type: InputType,
    /// Skip the work on padding, with the same answers at real tokens
    #[arg(long)]
    pub optimize: bool,
    /// The type of the weights
    #[arg(long, default_value_t, value_parser = one_of::<Precision>(Precision::VARIANTS))]
    pub dtype: Precision,
    /// Where in the folder the ONNX files go
    #[arg(long, value_enum, default_value_t)]
    pub layout: Layout,
    /// Replace files that are in the way, though Lockstep did not write them or they have changed since
    #[arg(long)]
    pub force: bool,
}

/// How an export's folder is arranged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Layout {
    /// Beside the config, as optimum has them
    #[default]
    Flat,
    /// In onnx/, as transformers.js and sentence-transformers look for them
    Hub,
}

/// How an export is checked.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None, next_help_heading = "The check")]
pub struct CheckOptions {
    /// A text to check, on top of the built-in cases
    #[arg(long = "text", value_name = "TEXT", allow_hyphen_values = true)]
    pub texts: Vec<String>,
    /// The relative tolerance, 1e-4 unless given. Tolerances that you give are final
    #[arg(long)]
    pub rtol: Option<f64>,
    /// The absolute tolerance, 1e-4 unless given
    #[arg(long)]
    pub atol: Option<f64>,
    /// One output's tolerances. Its name may end in *, and either number may be left out
    #[arg(long = "tolerance", value_name = "OUTPUT=RTOL,ATOL", value_parser = tolerance)]
    pub tolerances: Vec<(String, Tolerance)>,
    /// Switch off kinds of cases that you never serve
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = one_of::<CaseKind>(&CaseKind::OPTIONAL.map(<&str>::from)))]
    pub skip: Vec<CaseKind>,
    /// The most tokens in a built-in case, 512 unless given
    #[arg(long, value_name = "N")]
    pub longest: Option<usize>,
    /// Seeds the built-in cases
    #[arg(long, default_value_t)]
    pub seed: u64,
    /// Run a failing case again, from the file that an earlier check kept
    #[arg(long, value_name = "FILE")]
    pub case: Option<PathBuf>,
    /// Take a TorchScript archive's own forward as the reference
    #[arg(long)]
    pub archive_forward: bool,
    /// For `verify`, the type whose rule the export is judged by. Unless given, a recording or the export says
    #[arg(skip)]
    pub dtype: Option<Precision>,
    /// For `verify`, the one ONNX file of a folder to check
    #[arg(skip)]
    pub onnx_file: Option<PathBuf>,
    /// Measure the error at each module even if the check passes
    #[arg(skip)]
    pub by_layer: bool,
    /// How the export is run
    #[command(flatten)]
    pub runtime: RuntimeOptions,
    /// A file of texts to check too
    #[command(flatten)]
    pub samples: SampleOptions,
    /// Samples that are run at a time, 16 unless given
    #[arg(long, value_name = "N", requires = "file")]
    pub batch_size: Option<usize>,
    /// Cut samples to this many tokens. For questions it is the window, 384 unless given
    #[arg(long, value_name = "N", requires = "file")]
    pub max_length: Option<usize>,
    /// Tokens that a question's windows share, 128 unless given
    #[arg(long, value_name = "N", requires = "file")]
    pub window_overlap: Option<usize>,
    /// Cut questions to this many tokens, 64 unless given
    #[arg(long, value_name = "N", requires = "file")]
    pub question_length: Option<usize>,
    /// Fail unless the export reaches this share of the reference's score, such as 0.99
    #[arg(long, value_name = "SHARE", requires = "file")]
    pub min_share: Option<f64>,
}

/// How ONNX Runtime is run.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None, next_help_heading = "The runtimes")]
pub struct RuntimeOptions {
    /// Threads for each runtime. Unless given, one for each core
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,
    /// How far ONNX Runtime optimises the graph
    #[arg(long, default_value_t, value_parser = one_of::<Level>(Level::VARIANTS))]
    pub level: Level,
    /// Your own ONNX Runtime library
    #[arg(long, value_name = "FILE")]
    pub ort_library: Option<PathBuf>,
}

/// A file of samples. A column is a name or, in a table, a number from 1.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None, next_help_heading = "Samples")]
pub struct SampleOptions {
    /// Text, TSV, CSV, JSON Lines or SQuAD
    #[arg(long = "samples", value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// The column with the texts, where its name does not tell
    #[arg(long, value_name = "COLUMN", requires = "file")]
    pub text_column: Option<String>,
    /// The column with the second text of each pair
    #[arg(long, value_name = "COLUMN", requires = "file")]
    pub pair_column: Option<String>,
    /// The column with the labels
    #[arg(long, value_name = "COLUMN", requires = "file")]
    pub label_column: Option<String>,
    /// Stop after this many samples
    #[arg(long, value_name = "N", requires = "file")]
    pub limit: Option<usize>,
}

impl Model {
    /// A Hub id, a folder, a weights file, or for [`verify`](crate::verify) a recording.
    pub fn new(name: impl AsRef<Path>) -> Self {
        Self { source: Source { name: name.as_ref().to_string_lossy().into(), ..Source::default() }, ..Self::default() }
    }

    pub(crate) fn request(&self) -> Request {
        let (outputs, heads, prefix) = (self.outputs.clone(), self.heads.clone(), self.source.prefix.clone());
        Request {
            task: self.task,
            outputs,
            heads,
            prefix,
            last_logits: self.last_logits,
            leave_out: self.leave_out.clone(),
            ..Request::default()
        }
    }
}

impl Source {
    pub(crate) fn files(&self) -> lockstep_checkpoint::Source {
        let Self { name: model, revision, config, tokenizer, set, base, progress, .. } = self.clone();
        lockstep_checkpoint::Source { model, revision, config, tokenizer, base, set, progress }
    }
}

impl ExportOptions {
    pub(crate) fn for_model(&self, model: &Model, task: Task) -> lockstep_convert::Options {
        use lockstep_interface::names::{LAST_HIDDEN_STATE, TOKEN_EMBEDDINGS};
        // sentence-transformers does its own pooling, and reads the tokens under the trunk's name.
        let by_layout = (self.layout == Layout::Hub && task == Task::SentenceEmbedding)
            .then(|| (TOKEN_EMBEDDINGS.into(), LAST_HIDDEN_STATE.into()));
        lockstep_convert::Options {
            opset: self.opset.unwrap_or(*lockstep_convert::OPSETS.start()),
            renames: by_layout.into_iter().chain(model.renames.clone()).collect(),
            sequence_length: self.sequence_length,
            input_type: self.input_type,
            optimize: self.optimize,
            precision: self.dtype,
        }
    }
}

impl SampleOptions {
    pub(crate) fn to_file(&self) -> Option<SampleFile> {
        let Self { file, text_column, pair_column, label_column, limit } = self.clone();
        Some(SampleFile { path: file?, text_column, pair_column, label_column, limit })
    }
}

impl CheckOptions {
    pub(crate) fn settings(&self, progress: bool) -> Result<Settings> {
        let tolerance = Tolerance { rtol: self.rtol, atol: self.atol };
        let numbers =
            self.tolerances.iter().map(|(_, own)| own).chain([&tolerance]).flat_map(|each| [each.rtol, each.atol]);
        if let Some(bad) = numbers.flatten().find(|number| !(0.0..f64::from(f32::MAX)).contains(number)) {
            return Err(Error::input(format!("a tolerance must be a finite number from zero up, not {bad}")));
        }
        if let Some(bad) = self.min_share.filter(|share| !(0.0..=1.0).contains(share)) {
            return Err(Error::input(format!("--min-share is a fraction such as 0.99, not {bad}")));
        }
        let counts =
            [("--longest", self.longest), ("--batch-size", self.batch_size), ("--max-length", self.max_length)];
        if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::input(format!("{flag} must be at least 1")));
        }
        let samples = self.samples.to_file().map(|file| Samples {
            file,
            batch_size: self.batch_size.unwrap_or(16),
            max_length: self.max_length,
            window_overlap: self.window_overlap.unwrap_or(128),
            question_length: self.question_length.unwrap_or(64),
        });
        // A file that cannot be read is refused before any model runs.
        samples
            .iter()
            .try_for_each(|samples| SampleFile { limit: Some(1), ..samples.file.clone() }.for_each(&mut |_| Ok(())))?;
        Ok(Settings {
            tolerance,
            output_tolerances: self.tolerances.iter().cloned().collect(),
            skip: self.skip.clone(),
            longest: self.longest.unwrap_or(Settings::default().longest),
            seed: self.seed,
            texts: self.texts.clone(),
            samples,
            kept_case: self.case.as_deref().map(lockstep_files::read_json).transpose()?,
            min_share: self.min_share,
            by_layer: self.by_layer,
            progress,
        })
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("it needs an = sign")
}

fn tolerance(text: &str) -> Result<(String, Tolerance), &'static str> {
    let (output, numbers) = assignment(text)?;
    let (rtol, atol) = numbers.split_once(',').ok_or("it needs a comma between rtol and atol")?;
    let number =
        |text: &str| (!text.is_empty()).then(|| text.parse().map_err(|_| "a tolerance is a number")).transpose();
    Ok((output, Tolerance { rtol: number(rtol)?, atol: number(atol)? }))
}

fn task(text: &str) -> Result<Task, String> {
    text.parse().map_err(|_| {
        format!("the tasks are {}", Task::VARIANTS.iter().map(Task::to_string).collect::<Vec<_>>().join(", "))
    })
}

fn one_of<T>(names: &[&'static str]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}
