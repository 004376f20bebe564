//! `lockstep generate`.

use std::io::IsTerminal;
use std::path::PathBuf;

use lockstep::{GenerateOptions, Generated, Result};

use crate::flags::{RuntimeFlags, TextFlags};
use crate::{Console, Exit};

/// Stream text from an export, as its generation config says, but with sampling off unless you ask for it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep generate out/ --text \"The capital of France is\" --max-new-tokens 12
  lockstep generate out/ --chat --system \"Answer in a word.\" --text \"What is the capital of Italy?\"
  lockstep generate out/ --samples prompts.txt --top-p 0.9 --temperature 0.7 --seed 1")]
pub struct Generate {
    /// A folder, a Hub id or an .onnx file, with its tokenizer
    export: PathBuf,
    /// Take each text as a user's message, and apply the model's chat template
    #[arg(long)]
    chat: bool,
    /// The system message of that chat
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The language of the texts, by a translator's own code for it, such as eng_Latn, en_XX or en
    #[arg(long, value_name = "CODE")]
    source_language: Option<String>,
    /// The language to translate into
    #[arg(long, value_name = "CODE")]
    target_language: Option<String>,
    /// Stop after this many tokens. If the model sets no limit either, 64
    #[arg(long, value_name = "N")]
    max_new_tokens: Option<usize>,
    /// Do not stop before this many
    #[arg(long, value_name = "N")]
    min_new_tokens: Option<usize>,
    /// Search with this many beams; 1 is greedy
    #[arg(long, value_name = "N")]
    num_beams: Option<usize>,
    /// Above 0, beams favour longer texts
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    length_penalty: Option<f64>,
    /// Above 1, tokens that have come before are less likely
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// No run of this many tokens comes twice; 0 allows any
    #[arg(long, value_name = "N")]
    no_repeat_ngram_size: Option<usize>,
    /// Sample with the model's own temperature, top-k and top-p
    #[arg(long)]
    sample: bool,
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
            chat: self.chat,
            system: self.system,
            source_language: self.source_language,
            target_language: self.target_language,
            max_new_tokens: self.max_new_tokens,
            min_new_tokens: self.min_new_tokens,
            num_beams: self.num_beams,
            length_penalty: self.length_penalty,
            repetition_penalty: self.repetition_penalty,
            no_repeat_ngram_size: self.no_repeat_ngram_size,
            sample: self.sample,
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
