//! `lockstep generate`.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use lockstep_session::{Export, Generation, Sampling};
use lockstep_text::Tokenizer;

use super::Console;
use super::tokenize::TextArguments;
use crate::metadata::Metadata;
use crate::{RuntimeOptions, companions, engines};

/// Stream text from an export: greedy, unless a sampling option is given
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep generate out/ --text \"The capital of France is\" --max-new-tokens 12
  lockstep generate out/ --samples prompts.txt --top-p 0.9 --temperature 0.7 --seed 1")]
pub struct Generate {
    /// A folder or an .onnx file, with its tokenizer
    export: PathBuf,
    /// Stop after this many tokens
    #[arg(long, value_name = "N", default_value_t = 64)]
    max_new_tokens: usize,
    /// Sample among the likeliest K tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens that make up this probability; 0 for all
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Sample at this temperature; 0 is greedy
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Seeds the sampling
    #[arg(long, default_value_t)]
    seed: u64,
    #[command(flatten)]
    texts: TextArguments,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

/// An export with what it takes to feed it text.
pub struct Served {
    pub export: Export,
    pub tokenizer: Tokenizer,
    config: Json,
}

impl Served {
    pub fn open(path: &Path) -> Result<Self> {
        let mut export = Export::open(path)?;
        export
            .match_names(&Metadata::of(export.first())?.map(|metadata| metadata.options.renames).unwrap_or_default())?;
        let config = companions::config_in(&export.folder, "config.json")?;
        let tokenizer = companions::tokenizer_in(&export.folder, &config)?;
        let missing = || {
            Error::input(format!("there is no tokenizer in {}", export.folder.display()))
                .with_hint("copy the model's tokenizer.json there")
        };
        Ok(Self { tokenizer: tokenizer.ok_or_else(missing)?, export, config })
    }

    fn size(&self, keys: &[&str]) -> usize {
        keys.iter().find_map(|key| self.config.get(*key)?.as_u64()).map_or(usize::MAX, |size| size as usize)
    }

    pub fn positions(&self) -> usize {
        self.size(&["max_position_embeddings", "n_positions"])
    }
}

impl Generate {
    pub fn run(self, console: &Console) -> Result<()> {
        let (texts, sampling, served) = (self.texts.to_texts()?, self.sampling()?, Served::open(&self.export)?);
        let Served { export, tokenizer, config } = &served;
        let own = companions::config_in(&export.folder, "generation_config.json")?;
        let generation = Generation::new(if own.is_empty() { config } else { &own });
        if !generation.not_applied.is_empty() {
            console.status(format!(
                "note: these settings of the model are not applied: {}",
                generation.not_applied.join(", ")
            ));
        }
        let mut onnx = export.load(&engines::onnx_runtime(&self.runtime, console.shows_progress())?)?;
        // What a model writes must not steer a terminal.
        let is_unsafe = |each: char| each.is_control() && !"\n\t".contains(each);
        let on_terminal = std::io::stdout().is_terminal();
        let show = |text: Option<String>| {
            console
                .stream(text.unwrap_or_default().replace(|each| on_terminal && is_unsafe(each), "\u{fffd}").as_bytes())
        };

        texts.for_each(&mut |sample| {
            let prompt = tokenizer.encode(&sample.text, None)?.ids;
            tokenizer.check_ids(&prompt, served.size(&["vocab_size"]))?;
            let room = served
                .positions()
                .checked_sub(prompt.len())
                .map(|room| if export.has_encoder() { served.positions() } else { room + 1 });
            let room = room.ok_or_else(|| {
                Error::input(format!(
                    "a prompt has {} tokens, and the model takes {}",
                    prompt.len(),
                    served.positions()
                ))
            })?;
            if room < self.max_new_tokens {
                console.status(format!("note: the model has room for only {room} new tokens"));
            }
            let mut stream = tokenizer.stream(if export.has_encoder() { &[] } else { &prompt });
            generation.run(export, &mut onnx, &prompt, self.max_new_tokens.min(room), sampling, &mut |id| {
                show(stream.push(id)?)
            })?;
            show(stream.finish()?)?;
            console.stream(b"\n")
        })
    }

    fn sampling(&self) -> Result<Sampling> {
        let (top_k, top_p) = (self.top_k.unwrap_or(0), self.top_p.unwrap_or(0.0));
        let temperature = self.temperature.unwrap_or(if top_k > 0 || top_p > 0.0 { 1.0 } else { 0.0 });
        if !(0.0..=1.0).contains(&top_p) || !(0.0..f64::INFINITY).contains(&temperature) {
            return Err(Error::input("--top-p is from 0 to 1, and --temperature from 0 up"));
        }
        Ok(Sampling { top_k, top_p, temperature, seed: self.seed })
    }
}
