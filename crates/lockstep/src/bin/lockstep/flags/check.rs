//! How an export is checked.

use std::path::PathBuf;

use lockstep::{CaseKind, CheckOptions, Level, Provider, ReferenceKind, RuntimeOptions, Tolerance};
use strum::VariantNames;

use super::texts::SampleFlags;
use super::{assignment, one_of};

pub const CHECK_HEADING: &str = "The check";
pub const RUNTIME_HEADING: &str = "The runtimes";

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = CHECK_HEADING)]
pub struct CheckFlags {
    /// A text to check, on top of the built-in cases
    #[arg(long = "text", value_name = "TEXT", allow_hyphen_values = true)]
    texts: Vec<String>,
    /// The relative tolerance, 1e-4 unless given. Tolerances that you give are final
    #[arg(long)]
    rtol: Option<f64>,
    /// The absolute tolerance, 1e-4 unless given
    #[arg(long)]
    atol: Option<f64>,
    /// One output's tolerances. Its name may end in *, and either number may be left out
    #[arg(long = "tolerance", value_name = "OUTPUT=RTOL,ATOL", value_parser = tolerance)]
    tolerances: Vec<(String, Tolerance)>,
    /// Switch off kinds of cases that you never serve
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    #[arg(value_parser = one_of::<CaseKind>(&CaseKind::OPTIONAL.map(<&str>::from)))]
    skip: Vec<CaseKind>,
    /// The most tokens in a built-in case, 512 unless given
    #[arg(long, value_name = "N")]
    longest: Option<usize>,
    /// Seeds the built-in cases
    #[arg(long, default_value_t)]
    seed: u64,
    /// Run a failing case again, from the file that an earlier check kept
    #[arg(long, value_name = "FILE")]
    case: Option<PathBuf>,
    /// Inputs for the model, in safetensors or npz, in place of seeded values. Repeat it for more cases
    #[arg(long, value_name = "FILE")]
    tensors: Vec<PathBuf>,
    /// What runs a checkpoint: Lockstep's own definition on libtorch, the default, or your transformers
    #[arg(long, value_name = "NAME", value_parser = one_of::<ReferenceKind>(ReferenceKind::VARIANTS))]
    reference: Option<ReferenceKind>,
    /// The Python that runs transformers or your module. Unless given, that of the active environment
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Let transformers run code that comes with the model
    #[arg(long)]
    trust_remote_code: bool,
    /// Take a TorchScript archive's own forward as the reference
    #[arg(long)]
    archive_forward: bool,
    #[command(flatten)]
    runtime: RuntimeFlags,
    #[command(flatten)]
    samples: SampleFlags,
    /// Put the model's prompt of this name before each sample, in place of its default one
    #[arg(long, value_name = "NAME")]
    prompt: Option<String>,
    /// Samples that are run at a time, 16 unless given
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Cut samples to this many tokens. For questions it is the window, 384 unless given
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// Tokens that a question's windows share, 128 unless given
    #[arg(long, value_name = "N")]
    window_overlap: Option<usize>,
    /// Cut questions to this many tokens, 64 unless given
    #[arg(long, value_name = "N")]
    question_length: Option<usize>,
    /// Fail unless the export reaches this share of the reference's score, such as 0.99
    #[arg(long, value_name = "SHARE")]
    min_share: Option<f64>,
    /// Fail if this metric or agreement of the export is lower, as in accuracy=0.9
    #[arg(long, value_name = "NAME=X", value_parser = bound)]
    min: Vec<(String, f64)>,
    /// Fail if it is higher, as in perplexity=30
    #[arg(long, value_name = "NAME=X", value_parser = bound)]
    max: Vec<(String, f64)>,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = RUNTIME_HEADING)]
pub struct RuntimeFlags {
    /// Threads for each runtime. Unless given, one for each core
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// How far ONNX Runtime optimises the graph
    #[arg(long, default_value_t, value_parser = one_of::<Level>(Level::VARIANTS))]
    level: Level,
    /// Your own ONNX Runtime library
    #[arg(long, value_name = "FILE")]
    ort_library: Option<PathBuf>,
    /// Run the export on this execution provider of that library, such as cuda, tensorrt, coreml or openvino
    #[arg(long, value_name = "NAME", default_value_t, value_parser = |name: &str| Provider::try_from(name.to_owned()))]
    provider: Provider,
    /// An option of that provider
    #[arg(long = "provider-option", value_name = "KEY=VALUE", value_parser = assignment)]
    provider_options: Vec<(String, String)>,
}

impl From<CheckFlags> for CheckOptions {
    fn from(flags: CheckFlags) -> Self {
        Self {
            texts: flags.texts,
            rtol: flags.rtol,
            atol: flags.atol,
            tolerances: flags.tolerances,
            skip: flags.skip,
            longest: flags.longest,
            seed: flags.seed,
            case: flags.case,
            tensors: flags.tensors,
            reference: flags.reference,
            python: flags.python,
            trust_remote_code: flags.trust_remote_code,
            archive_forward: flags.archive_forward,
            runtime: flags.runtime.into(),
            samples: flags.samples.into(),
            prompt: flags.prompt,
            batch_size: flags.batch_size,
            max_length: flags.max_length,
            window_overlap: flags.window_overlap,
            question_length: flags.question_length,
            min_share: flags.min_share,
            min: flags.min,
            max: flags.max,
            // Each command that has these sets them itself.
            by_layer: false,
            hashes: false,
            dtype: None,
            onnx_file: None,
        }
    }
}

impl From<RuntimeFlags> for RuntimeOptions {
    fn from(flags: RuntimeFlags) -> Self {
        let RuntimeFlags { threads, level, ort_library, provider, provider_options } = flags;
        Self { threads, level, ort_library, provider, provider_options }
    }
}

fn bound(text: &str) -> Result<(String, f64), &'static str> {
    let (name, number) = assignment(text)?;
    Ok((name, number.trim().parse().map_err(|_| "a bound is a number, such as 0.9")?))
}

fn tolerance(text: &str) -> Result<(String, Tolerance), &'static str> {
    let (output, numbers) = assignment(text)?;
    let (rtol, atol) = numbers.split_once(',').ok_or("it needs a comma between rtol and atol")?;
    let number = |text: &str| match text {
        "" => Ok(None),
        _ => text.parse().map(Some).map_err(|_| "a tolerance is a number"),
    };
    Ok((output, Tolerance { rtol: number(rtol)?, atol: number(atol)? }))
}
