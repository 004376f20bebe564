//! `bench`: times exports on the same texts, taking turns so that a noisy machine slows them alike.

use std::path::Path;
use std::time::Instant;

use lockstep_error::{Error, Result};
use lockstep_interface::{Chain, Interface, Side, TokenBatch, TokenRow, names};
use lockstep_session::{Loaded, Part, Placement, Runtime};
use lockstep_text::Text;
use serde::{Deserialize, Serialize};

use crate::options::require_positive;
use crate::served::Served;
use crate::{RuntimeOptions, TextOptions, engines};

/// All batches are held in memory, and run several times.
const DEFAULT_SAMPLES: usize = 256;
const DEFAULT_LENGTH: usize = 512;
const CACHED_STEPS: usize = 8;
/// A decoder takes as long for any token.
const FED_TOKEN: u32 = 0;
const BUILT_IN_TEXTS: usize = 32;
const BUILT_IN_WORDS: &str =
    "We watched the boats come in while the market closed, and then we walked the long way home through the old town.";

/// How exports are timed.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct BenchOptions {
    /// Texts in a batch. The default is 8.
    pub batch_size: usize,
    /// Cuts texts to this many tokens, 512 unless given.
    pub max_length: Option<usize>,
    /// How often each export runs all batches, after one round to warm up. The default is 3.
    pub rounds: usize,
    /// How the exports are run.
    pub runtime: RuntimeOptions,
    /// Shows the fetching of ONNX Runtime on standard error.
    #[serde(skip)]
    pub progress: bool,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { batch_size: 8, max_length: None, rounds: 3, runtime: RuntimeOptions::default(), progress: false }
    }
}

/// One export's figures.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// As the caller named it.
    pub export: String,
    /// The size of its ONNX files, with their weights.
    pub bytes: u64,
    /// The time that ONNX Runtime took to load it.
    pub load_seconds: f64,
    /// The median time of a batch.
    pub median_ms: f64,
    /// The time that 95% of batches stayed under.
    pub p95_ms: f64,
    /// Over all batches.
    pub texts_per_second: f64,
    /// Where there is a cache, the median time of one more token for each row of a batch.
    pub step_ms: Option<f64>,
    /// How much of it ran on the provider that was asked for.
    pub provider: Option<Placement>,
}

/// Times each of `exports`, which are folders or ONNX files with their tokenizers beside them.
///
/// Of a file of samples it takes the first 256 unless that has a limit. With no texts it uses built-in sentences.
pub fn bench(exports: &[impl AsRef<Path>], texts: &TextOptions, options: &BenchOptions) -> Result<Vec<Timing>> {
    require_positive("--batch-size", Some(options.batch_size))?;
    require_positive("--rounds", Some(options.rounds))?;
    require_positive("--max-length", options.max_length)?;
    let texts = read_texts(texts)?;
    let served =
        exports.iter().map(|path| Served::open(path.as_ref(), options.progress)).collect::<Result<Vec<_>>>()?;
    let runtime = engines::onnx_runtime(&options.runtime, options.progress)?.loading_plainly();

    let mut runners = Vec::new();
    for served in &served {
        runners.push(Runner::warmed_up(served, &runtime, batches(served, &texts, options)?)?);
    }
    for _ in 0..options.rounds {
        for runner in &mut runners {
            runner.run_round()?;
        }
    }
    let texts_run = texts.len() * options.rounds;
    runners.into_iter().zip(exports).map(|(runner, path)| runner.into_timing(path.as_ref(), texts_run)).collect()
}

fn read_texts(options: &TextOptions) -> Result<Vec<Text>> {
    if options.is_empty() {
        options.check_combination()?;
        let words: Vec<_> = BUILT_IN_WORDS.split(' ').collect();
        // From three words to all of them, in no order, so that batches need padding.
        let length = |at: usize| 3 + at * 7 % (words.len() - 2);
        return Ok((0..BUILT_IN_TEXTS).map(|at| Text::single(words[..length(at)].join(" "))).collect());
    }
    let mut source = options.to_texts()?;
    if let Some(file) = &mut source.file {
        file.limit.get_or_insert(DEFAULT_SAMPLES);
    }
    let mut texts = Vec::new();
    source.for_each(&mut |sample| {
        texts.push(sample.text);
        Ok(())
    })?;
    Ok(texts)
}

/// In the texts' order and padded to their longest, as a server would see them.
fn batches(served: &Served, texts: &[Text], options: &BenchOptions) -> Result<Vec<TokenBatch>> {
    let ids = served.export.first().input(names::INPUT_IDS);
    let Some(ids) = ids.filter(|ids| ids.axes.as_ref().is_none_or(|axes| axes.len() == 2)) else {
        return Err(Error::input("only an export that takes input_ids as rows of tokens can be timed"));
    };
    let (fixed_rows, fixed_length) = (ids.fixed(0).filter(|&rows| rows > 0), ids.fixed(1));
    let tokenizer = &served.tokenizer;
    let usual_length =
        [tokenizer.max_length(), served.positions()].into_iter().flatten().fold(DEFAULT_LENGTH, usize::min);
    let max_length = fixed_length.or(options.max_length).unwrap_or(usual_length);

    let mut batches = Vec::new();
    for texts in texts.chunks(fixed_rows.unwrap_or(options.batch_size)) {
        let mut rows = Vec::new();
        // A fixed number of rows is filled up with the same texts again.
        for text in texts.iter().cycle().take(fixed_rows.unwrap_or(texts.len())) {
            let encoded = tokenizer.encode(text, Some(max_length))?;
            rows.push(TokenRow::new(&encoded.ids, &encoded.type_ids));
        }
        let length = fixed_length.unwrap_or(rows.iter().map(TokenRow::len).fold(1, usize::max));
        batches.push(TokenBatch::padded(rows, Some(length), tokenizer.pad_id().unwrap_or(FED_TOKEN), Side::Right)?);
    }
    Ok(batches)
}

/// A loaded export, with its times so far.
struct Runner<'e> {
    served: &'e Served,
    interface: Interface,
    onnx: Loaded,
    batches: Vec<TokenBatch>,
    load_seconds: f64,
    batch_seconds: Vec<f64>,
    step_seconds: Vec<f64>,
}

impl<'e> Runner<'e> {
    fn warmed_up(served: &'e Served, runtime: &Runtime, batches: Vec<TokenBatch>) -> Result<Self> {
        let start = Instant::now();
        let onnx = served.export.load(runtime)?;
        let load_seconds = start.elapsed().as_secs_f64();
        let interface = served.export.interface();
        let mut runner = Self {
            served,
            interface,
            onnx,
            batches,
            load_seconds,
            batch_seconds: Vec::new(),
            step_seconds: Vec::new(),
        };
        runner.run_round()?;
        runner.batch_seconds.clear();
        runner.step_seconds.clear();
        Ok(runner)
    }

    fn run_round(&mut self) -> Result<()> {
        let export = &self.served.export;
        for batch in &self.batches {
            let rows = batch.rows().len();
            let mut chain = Chain::new(&self.interface);
            // A batch's time runs to its first logits, so after an encoder it includes the decoder's first token.
            let (encoder_inputs, mut tokens) = if export.has_encoder() {
                (Some(batch.inputs()), TokenBatch::new(vec![TokenRow::new(&[FED_TOKEN], &[]); rows])?)
            } else {
                (None, batch.clone())
            };
            let inputs = tokens.inputs();
            let start = Instant::now();
            if let Some(inputs) = encoder_inputs {
                chain.step(&mut self.onnx, inputs)?;
            }
            chain.step(&mut self.onnx, inputs)?;
            self.batch_seconds.push(start.elapsed().as_secs_f64());

            let room = self.served.positions().map_or(CACHED_STEPS, |limit| limit.saturating_sub(tokens.columns()));
            let steps = if export.has_cache() { room.min(CACHED_STEPS) } else { 0 };
            for _ in 0..steps {
                let cached = tokens.columns();
                tokens.push(&vec![FED_TOKEN.into(); rows])?;
                let inputs = tokens.inputs_of(cached..cached + 1);
                let start = Instant::now();
                chain.step(&mut self.onnx, inputs)?;
                self.step_seconds.push(start.elapsed().as_secs_f64());
            }
        }
        Ok(())
    }

    fn into_timing(mut self, path: &Path, texts_run: usize) -> Result<Timing> {
        let nothing_timed = || Error::input("there is no text to time");
        Ok(Timing {
            export: path.display().to_string(),
            bytes: self.served.export.parts.iter().map(Part::size).sum(),
            load_seconds: self.load_seconds,
            median_ms: percentile_ms(&mut self.batch_seconds, 50).ok_or_else(nothing_timed)?,
            p95_ms: percentile_ms(&mut self.batch_seconds, 95).ok_or_else(nothing_timed)?,
            texts_per_second: texts_run as f64 / self.batch_seconds.iter().sum::<f64>(),
            step_ms: percentile_ms(&mut self.step_seconds, 50),
            provider: self.onnx.placement,
        })
    }
}

fn percentile_ms(seconds: &mut [f64], percent: usize) -> Option<f64> {
    seconds.sort_by(f64::total_cmp);
    seconds.get(seconds.len() * percent / 100).map(|seconds| 1e3 * seconds)
}
