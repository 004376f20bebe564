//! `lockstep bench`.

use std::path::PathBuf;

use lockstep::{BenchOptions, Result, TextOptions, Timing};
use lockstep_verify::report::printable;

use crate::console::megabytes;
use crate::flags::{RuntimeFlags, TextFlags};
use crate::{Console, Exit};

/// Compare exports' speed on your samples, taking turns
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lockstep bench plain/ optimized/ --samples dev.tsv --batch-size 32
  lockstep bench out/ --text \"Hello, my dog is cute\" --threads 1 --json")]
pub struct Bench {
    /// Folders or .onnx files, each with its tokenizer
    #[arg(required = true, value_name = "EXPORT")]
    exports: Vec<PathBuf>,
    /// Texts in a batch
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().batch_size)]
    batch_size: usize,
    /// Cut texts to this many tokens, 512 unless given
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// How often each export runs all batches, after one round to warm up
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().rounds)]
    rounds: usize,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    texts: TextFlags,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

impl Bench {
    pub fn run(self, console: &Console) -> Result<Exit> {
        let texts = TextOptions::from(self.texts);
        if texts.is_empty() {
            console.status("note: these are built-in sentences; pass --samples for figures that hold for your texts");
        }
        let options = BenchOptions {
            batch_size: self.batch_size,
            max_length: self.max_length,
            rounds: self.rounds,
            runtime: self.runtime.into(),
            progress: console.shows_progress(),
        };
        let timings = lockstep::bench(&self.exports, &texts, &options)?;
        console.result(if self.json { format!("{:#}", serde_json::json!(timings)) } else { table(&timings) })?;
        Ok(Exit::Done)
    }
}

/// Speeds are relative to the first export's.
fn table(timings: &[Timing]) -> String {
    let width = timings.iter().map(|timing| timing.export.chars().count()).fold("export".len(), usize::max);
    let mut table = format!("{:width$}      size  load s  median ms   p95 ms   texts/s   speed", "export");
    if timings.iter().any(|timing| timing.step_ms.is_some()) {
        table += "  step ms";
    }
    for timing in timings {
        table += &format!(
            "\n{:width$} {:>9} {:>7.2} {:>10.1} {:>8.1} {:>9.1} {:>6.2}x",
            printable(&timing.export),
            megabytes(timing.bytes),
            timing.load_seconds,
            timing.median_ms,
            timing.p95_ms,
            timing.texts_per_second,
            timing.texts_per_second / timings[0].texts_per_second,
        );
        if let Some(step) = timing.step_ms {
            table += &format!(" {step:>8.2}");
        }
        if let Some(placement) = &timing.provider {
            table += &format!("  {placement}");
        }
    }
    table
}
