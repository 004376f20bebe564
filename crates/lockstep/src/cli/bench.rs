//! `lockstep bench`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use lockstep_error::{Error, Result};
use lockstep_interface::Chain;
use lockstep_interface::{Array, Arrays, names};
use lockstep_session::Loaded;
use lockstep_text::{Encoded, Text, Texts};
use lockstep_verify::report::printable;
use ndarray::ArcArray;
use serde::Serialize;

use super::Console;
use super::console::megabytes;
use super::generate::Served;
use super::tokenize::TextArguments;
use crate::{RuntimeOptions, engines};

/// All batches are held in memory, and run several times.
const DEFAULT_LIMIT: usize = 256;
const CACHED_STEPS: usize = 8;
const DEFAULT_LENGTH: usize = 512;
const WORDS: &str =
    "We watched the boats come in while the market closed, and then we walked the long way home through the old town.";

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
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: u16,
    /// Cut texts to this many tokens, 512 unless given
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// How often each export runs all batches, after one round to warm up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    texts: TextArguments,
    #[command(flatten)]
    runtime: RuntimeOptions,
}

#[derive(Serialize)]
struct Figures {
    export: String,
    bytes: u64,
    load_seconds: f64,
    /// Of a batch.
    median_ms: f64,
    p95_ms: f64,
    texts_per_second: f64,
    /// Of one more token for each row of a batch, where there is a cache.
    step_ms: Option<f64>,
}

struct Runner<'e> {
    served: &'e Served,
    onnx: Loaded<'e>,
    load_seconds: f64,
    batches: Vec<Arrays>,
    /// Seconds of each batch, and of each cached step.
    times: [Vec<f64>; 2],
}

impl Runner<'_> {
    fn round(&mut self) -> Result<()> {
        let export = &self.served.export;
        let interface = export.interface();
        for batch in &self.batches {
            let (mut chain, start) = (Chain::new(&interface), Instant::now());
            let &[rows, length] = batch[names::INPUT_IDS].shape() else { continue };
            let filled = |columns, value| Array::I64(ArcArray::from_elem(vec![rows, columns], value));
            let step = |length: usize| {
                let inputs = [
                    (names::INPUT_IDS, 1, 0),
                    (names::ATTENTION_MASK, length + 1, 1),
                    (names::POSITION_IDS, 1, length as i64),
                ];
                inputs.map(|(name, columns, value)| (name.to_owned(), filled(columns, value))).into()
            };
            if export.has_encoder() {
                chain.step(&mut self.onnx, batch.clone())?;
            }
            chain.step(&mut self.onnx, if export.has_encoder() { step(0) } else { batch.clone() })?;
            self.times[0].push(start.elapsed().as_secs_f64());
            for length in (length..self.served.positions()).take(if export.has_cache() { CACHED_STEPS } else { 0 }) {
                let start = Instant::now();
                chain.step(&mut self.onnx, step(length))?;
                self.times[1].push(start.elapsed().as_secs_f64());
            }
        }
        Ok(())
    }

    fn figures(mut self, path: &Path, texts: usize) -> Figures {
        self.times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        let milliseconds =
            |times: &[f64], percent: usize| times.get(times.len() * percent / 100).map(|seconds| 1e3 * seconds);
        let [batches, steps] = &self.times;
        Figures {
            export: path.display().to_string(),
            bytes: self.served.export.parts.iter().map(|part| part.size()).sum(),
            load_seconds: self.load_seconds,
            median_ms: milliseconds(batches, 50).unwrap_or_default(),
            p95_ms: milliseconds(batches, 95).unwrap_or_default(),
            texts_per_second: texts as f64 / batches.iter().sum::<f64>(),
            step_ms: milliseconds(steps, 50),
        }
    }
}

impl Bench {
    pub fn run(self, console: &Console) -> Result<()> {
        let texts = self.texts(console)?;
        let served = self.exports.iter().map(|path| Served::open(path)).collect::<Result<Vec<_>>>()?;
        let runtime = engines::onnx_runtime(&self.runtime, console.shows_progress())?.loading_plainly();
        let mut runners = Vec::new();
        for served in &served {
            let (batches, start) = (self.batches(served, &texts)?, Instant::now());
            let onnx = served.export.load(&runtime)?;
            let mut runner = Runner {
                served,
                onnx,
                load_seconds: start.elapsed().as_secs_f64(),
                batches,
                times: Default::default(),
            };
            runner.round()?;
            runners.push(Runner { times: Default::default(), ..runner });
        }
        for _ in 0..self.rounds {
            runners.iter_mut().try_for_each(Runner::round)?;
        }
        let count = texts.len() * usize::from(self.rounds);
        let figures: Vec<_> =
            runners.into_iter().zip(&self.exports).map(|(runner, path)| runner.figures(path, count)).collect();
        console.result(if self.json { format!("{:#}", serde_json::json!(figures)) } else { table(&figures) })
    }

    fn texts(&self, console: &Console) -> Result<Vec<Text>> {
        let mut source = if self.texts.is_empty() {
            console.status("note: these are built-in sentences; pass --samples for figures that hold for your texts");
            let words: Vec<_> = WORDS.split(' ').collect();
            Texts {
                given: (0..32).map(|at| Text::single(words[..3 + at * 7 % (words.len() - 2)].join(" "))).collect(),
                file: None,
            }
        } else {
            self.texts.to_texts()?
        };
        source.file.iter_mut().for_each(|file| file.limit = file.limit.or(Some(DEFAULT_LIMIT)));
        let mut texts = Vec::new();
        source.for_each(&mut |sample| {
            texts.push(sample.text);
            Ok(())
        })?;
        Ok(texts)
    }

    /// In the samples' order and padded to their longest, as a server would see them.
    fn batches(&self, served: &Served, texts: &[Text]) -> Result<Vec<Arrays>> {
        let ids = served
            .export
            .first()
            .input(names::INPUT_IDS)
            .filter(|ids| ids.axes.as_ref().is_none_or(|axes| axes.len() == 2));
        let ids =
            ids.ok_or_else(|| Error::input("only an export that takes input_ids as rows of tokens can be timed"))?;
        let (tokenizer, size) = (&served.tokenizer, ids.fixed(0).unwrap_or(self.batch_size.into()));
        let usual = tokenizer.max_length().unwrap_or(DEFAULT_LENGTH).min(DEFAULT_LENGTH).min(served.positions());
        let most = ids.fixed(1).or(self.max_length).unwrap_or(usual);
        let batch = |texts: &[Text]| {
            let rows = texts.iter().map(|text| tokenizer.encode(text, Some(most))).collect::<Result<Vec<_>>>()?;
            let shape = (
                ids.fixed(0).unwrap_or(rows.len()),
                ids.fixed(1).unwrap_or(rows.iter().map(|row| row.ids.len()).fold(1, usize::max)),
            );
            let array = |value: &dyn Fn(&Encoded, usize) -> Option<u32>| {
                Array::I64(
                    ArcArray::from_shape_fn(shape, |(row, at)| value(&rows[row % rows.len()], at).unwrap_or(0).into())
                        .into_dyn(),
                )
            };
            Ok(Arrays::from([
                (names::INPUT_IDS.into(), array(&|row, at| row.ids.get(at).copied().or(tokenizer.pad_id()))),
                (names::ATTENTION_MASK.into(), array(&|row, at| row.ids.get(at).map(|_| 1))),
                (names::TOKEN_TYPE_IDS.into(), array(&|row, at| row.type_ids.get(at).copied())),
                (names::POSITION_IDS.into(), array(&|_, at| Some(at as u32))),
            ]))
        };
        texts.chunks(size).map(batch).collect()
    }
}

fn table(all: &[Figures]) -> String {
    let width = all.iter().map(|figures| figures.export.chars().count()).fold("export".len(), usize::max);
    let row = |Figures { export, bytes, load_seconds, median_ms, p95_ms, texts_per_second, step_ms }: &Figures| {
        let (name, size, gain) = (printable(export), megabytes(*bytes), texts_per_second / all[0].texts_per_second);
        let step = step_ms.map(|step| format!(" {step:>8.2}")).unwrap_or_default();
        format!(
            "\n{name:width$} {size:>9} {load_seconds:>7.2} {median_ms:>10.1} {p95_ms:>8.1} {texts_per_second:>9.1} {gain:>6.2}x{step}"
        )
    };
    let step = if all.iter().any(|figures| figures.step_ms.is_some()) { "  step ms" } else { "" };
    format!(
        "{:width$}      size  load s  median ms   p95 ms   texts/s   speed{step}{}",
        "export",
        all.iter().map(row).collect::<String>()
    )
}
