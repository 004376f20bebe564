//! `lockstep tokenize`.

use lockstep::Result;
use lockstep_text::TokenizeOptions;

use crate::flags::{SourceFlags, TextFlags};
use crate::{Console, Exit};

/// Print each text's token ids, as a JSON object a line
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep tokenize google-bert/bert-base-uncased --text \"Hello, my dog is cute\"
  lockstep tokenize my-model/ --samples train.csv --max-length 128 --pad --mask-ratio 0.15 --seed 1")]
#[command(mut_arg("prefix", |arg| arg.hide(true)))]
pub struct Tokenize {
    /// Cut each text or pair to this many tokens
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// Pad to --max-length, or else to the tokenizer's limit
    #[arg(long)]
    pad: bool,
    /// Pad on this side, in place of the tokenizer's own
    #[arg(long, value_name = "SIDE", value_parser = ["left", "right"], requires = "pad")]
    pad_side: Option<String>,
    /// Add masked_positions: this share of the tokens, never a special one
    #[arg(long, value_name = "SHARE")]
    mask_ratio: Option<f64>,
    /// Seeds the choice of positions
    #[arg(long, default_value_t)]
    seed: u64,
    #[command(flatten)]
    texts: TextFlags,
    #[command(flatten)]
    source: SourceFlags,
}

impl Tokenize {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let Self { max_length, pad, pad_side, mask_ratio, seed, texts, source } = self;
        let pad_left = pad_side.map(|side| side == "left");
        let options = TokenizeOptions { max_length, pad, pad_left, mask_ratio, seed };
        lockstep::tokenize(&source.into_options(console), &texts.into(), &options, |lines| console.stream(lines))?;
        Ok(Exit::Done)
    }
}
