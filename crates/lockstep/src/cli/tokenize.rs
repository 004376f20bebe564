//! `lockstep tokenize`, and the texts that other commands take in the same way.

use lockstep_error::{Error, Result};
use lockstep_text::{Text, Texts, TokenizeOptions, Tokenizer};

use super::Console;
use crate::{SampleOptions, Source};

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
    texts: TextArguments,
    #[command(flatten)]
    source: Source,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct TextArguments {
    /// A text. Repeat it for more
    #[arg(long = "text", value_name = "TEXT", allow_hyphen_values = true)]
    texts: Vec<String>,
    /// The second text of a pair: one for each --text
    #[arg(long = "pair", value_name = "TEXT", allow_hyphen_values = true)]
    pairs: Vec<String>,
    #[command(flatten)]
    samples: SampleOptions,
}

impl TextArguments {
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty() && self.samples.file.is_none()
    }

    pub fn to_texts(&self) -> Result<Texts> {
        if self.is_empty() {
            return Err(Error::input("there is no text").with_hint("pass --text or --samples"));
        }
        if ![0, self.texts.len()].contains(&self.pairs.len()) {
            return Err(Error::input(format!(
                "there are {} of --pair for {} of --text",
                self.pairs.len(),
                self.texts.len()
            )));
        }
        let given = self
            .texts
            .iter()
            .enumerate()
            .map(|(at, text)| Text { first: text.clone(), second: self.pairs.get(at).cloned() });
        Ok(Texts { given: given.collect(), file: self.samples.to_file() })
    }
}

impl Tokenize {
    pub fn run(mut self, console: &Console) -> Result<()> {
        let texts = self.texts.to_texts()?;
        self.source.progress = console.shows_progress();
        let description = self.source.files().describe()?;
        let tokenizer = Tokenizer::load(&description.files, &description.config, self.source.lowercase)?;
        let tokenizer = tokenizer.ok_or_else(|| {
            Error::input(format!("{} has no tokenizer", self.source.name)).with_hint("pass --tokenizer")
        })?;
        let Self { max_length, pad, mask_ratio, seed, .. } = self;
        let options =
            TokenizeOptions { max_length, pad, pad_left: self.pad_side.map(|side| side == "left"), mask_ratio, seed };
        lockstep_text::tokenize(&tokenizer, &texts, &options, &mut |lines| console.stream(lines))
    }
}
