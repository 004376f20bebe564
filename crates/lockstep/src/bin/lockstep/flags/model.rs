//! Which model, and what its export computes.

use lockstep::{Extra, ExtraInput, Head, Model, Source, Task};
use strum::VariantNames;

use super::{assignment, one_of};
use crate::Console;

const SIGNATURE_HEADING: &str = "Inputs and outputs";

#[derive(clap::Args)]
#[command(about = None, long_about = None, next_help_heading = "Finding the model")]
pub struct SourceFlags {
    /// A Hub id, a folder, or a weights file with its config and tokenizer beside it
    #[arg(value_name = "MODEL", help_heading = None)]
    name: String,
    /// A branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,
    /// The config: a file, a folder or a Hub id
    #[arg(long, value_name = "SOURCE")]
    config: Option<String>,
    /// The tokenizer: a file, a folder or a Hub id
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
    /// Override a key of the config. The value is JSON, or else a string
    #[arg(long, value_name = "KEY=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// The model to merge a LoRA adapter into, in place of the one that it names
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,
    /// How the names of the trunk's tensors start, where a file has several trunks
    #[arg(long)]
    prefix: Option<String>,
    /// Whether the tokenizer lowers the case, where its files do not say or are wrong
    #[arg(long, value_name = "true|false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    lowercase: Option<bool>,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ModelFlags {
    #[command(flatten)]
    source: SourceFlags,
    /// What the export computes, such as text-classification. Unless given, it comes from the model
    #[arg(long, value_parser = lockstep::parse_task, help_heading = SIGNATURE_HEADING)]
    task: Option<Task>,
    /// Further outputs
    #[arg(long, value_delimiter = ',', value_parser = one_of::<Extra>(Extra::VARIANTS))]
    #[arg(help_heading = SIGNATURE_HEADING)]
    outputs: Vec<Extra>,
    /// Further inputs, which XLNet has
    #[arg(long, value_delimiter = ',', value_parser = one_of::<ExtraInput>(ExtraInput::VARIANTS))]
    #[arg(help_heading = SIGNATURE_HEADING)]
    inputs: Vec<ExtraInput>,
    /// Keep only the first N dimensions of an embedding, as Matryoshka models allow
    #[arg(long, value_name = "N", help_heading = SIGNATURE_HEADING)]
    truncate_dim: Option<u32>,
    /// Export a home-made head as the output NAME, in place of the task's outputs. STEPS are linear layers, norms and
    /// activations, as in logits=head.0,gelu,head.3:mean
    #[arg(long = "head", value_name = "NAME=STEPS:cls|pooler|mean|tokens")]
    #[arg(conflicts_with = "task", help_heading = SIGNATURE_HEADING)]
    heads: Vec<Head>,
    /// Export without the trained weights of this module
    #[arg(long, value_name = "MODULE", help_heading = SIGNATURE_HEADING)]
    leave_out: Vec<String>,
    /// The export's name for an input or output, after its conventional name
    #[arg(long = "rename", value_name = "OLD=NEW", value_parser = assignment, help_heading = SIGNATURE_HEADING)]
    renames: Vec<(String, String)>,
    /// Compute a decoder's logits for the last position only
    #[arg(long, help_heading = SIGNATURE_HEADING)]
    last_logits: bool,
}

/// For a command whose first argument may be more than a checkpoint. Any other `flag` stays as it is.
pub fn describe_model(flag: clap::Arg, value_name: &'static str, help: &'static str) -> clap::Arg {
    if flag.get_id() == "name" { flag.value_name(value_name).help(help) } else { flag }
}

impl SourceFlags {
    pub fn into_options(self, console: &Console) -> Source {
        let Self { name, revision, config, tokenizer, set, base, prefix, lowercase } = self;
        Source {
            name,
            revision,
            config,
            tokenizer,
            set,
            base,
            prefix,
            lowercase,
            progress: console.shows_progress(),
            live: None,
        }
    }
}

impl ModelFlags {
    pub fn into_options(self, console: &Console) -> Model {
        let Self { source, task, outputs, inputs, truncate_dim, heads, leave_out, renames, last_logits } = self;
        Model {
            source: source.into_options(console),
            task,
            outputs,
            inputs,
            truncate_dim,
            heads,
            leave_out,
            renames,
            last_logits,
        }
    }
}
