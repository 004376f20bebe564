//! `lockstep generate`.

use std::io::IsTerminal;
use std::path::PathBuf;

use lockstep::{GenerateOptions, Generated, Result};

use crate::flags::{RuntimeFlags, TextFlags};
use crate::{Console, Exit};

/// Stream text from an export: greedy, unless a sampling option is given
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep generate out/ --text \"The capital of France is\" --max-new-tokens 12
  lockstep generate out/ --samples prompts.txt --top-p 0.9 --temperature 0.7 --seed 1")]
pub struct Generate {
    /// A folder, a Hub id or an .onnx file, with its tokenizer
    export: PathBuf,
    /// Stop after this many tokens
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().max_new_tokens)]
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
    texts: TextFlags,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

impl Generate {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let options = GenerateOptions {
            max_new_tokens: self.max_new_tokens,
            top_k: self.top_k,
            top_p: self.top_p,
            temperature: self.temperature,
            seed: self.seed,
            runtime: self.runtime.into(),
            progress: console.shows_progress(),
        };
        let on_terminal = std::io::stdout().is_terminal();
        lockstep::generate(&self.export, &self.texts.into(), &options, |generated| match generated {
            Generated::Text(text) if on_terminal => console.stream(without_controls(text).as_bytes()),
            Generated::Text(text) => console.stream(text.as_bytes()),
            Generated::End => console.stream(b"\n"),
            Generated::Note(note) => {
                console.status(format!("note: {note}"));
                Ok(())
            }
        })?;
        Ok(Exit::Done)
    }
}

/// What a model writes must not steer a terminal.
fn without_controls(text: &str) -> String {
    text.replace(|each: char| each.is_control() && each != '\n' && each != '\t', "\u{fffd}")
}
