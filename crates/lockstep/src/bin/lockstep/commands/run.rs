//! `lockstep run`.

use std::path::PathBuf;

use lockstep::{Error, Result, RunOptions, Task};
use lockstep_verify::report::count;

use crate::flags::{RuntimeFlags, TextFlags, assignment};
use crate::{Console, Exit};

/// Print an export's prediction for each text
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep run out/ --text \"A patient, wonderful film.\"
  lockstep run out/ --text \"Who came?\" --pair \"Only Ada came.\"
  lockstep run out/ --samples dev.csv --json > predictions.jsonl")]
pub struct Run {
    /// A folder, a Hub id or an .onnx file, with its tokenizer
    export: PathBuf,
    /// Print a JSON object a line, with the values of transformers' pipelines
    #[arg(long)]
    pub json: bool,
    /// Run this ONNX file of the folder
    #[arg(long = "file", value_name = "NAME")]
    onnx_file: Option<PathBuf>,
    /// What the export computes, where neither it nor its config says
    #[arg(long, value_parser = lockstep::parse_task)]
    task: Option<Task>,
    /// The export's name for an input or output, after its conventional name
    #[arg(long = "rename", value_name = "OLD=NEW", value_parser = assignment)]
    renames: Vec<(String, String)>,
    /// The most texts that are run at a time, 16 unless given
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Cut texts to this many tokens. For questions it is the window, 384 unless given
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// Put the model's prompt of this name before each text, in place of its default one
    #[arg(long, value_name = "NAME")]
    prompt: Option<String>,
    #[command(flatten)]
    texts: TextFlags,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

impl Run {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let options = RunOptions {
            task: self.task,
            renames: self.renames,
            onnx_file: self.onnx_file,
            batch_size: self.batch_size,
            max_length: self.max_length,
            prompt: self.prompt,
            runtime: self.runtime.into(),
            progress: console.shows_progress(),
        };
        let mut truncated = 0;
        let mut notes = lockstep::run(&self.export, &self.texts.into(), &options, |prediction| {
            truncated += usize::from(prediction.truncated);
            let line = match self.json {
                true => serde_json::to_string(&prediction).map_err(Error::environment)?,
                false => prediction.to_string(),
            };
            console.stream(format!("{line}\n").as_bytes())
        })?;
        notes.extend((truncated > 0).then(|| format!("{} had to be truncated to fit", count(truncated, "text"))));
        for note in notes {
            console.status(format!("note: {note}"));
        }
        Ok(Exit::Done)
    }
}
