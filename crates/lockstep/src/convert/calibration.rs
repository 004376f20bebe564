//! Runs a little text through libtorch, so that int8 and int4 can be rounded by what matters to the model.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_interface::{
    Arrays, Calibration, Chain, Facts, Interface, LayerStatistics, Loss, Side, Stage, Task, TokenBatch, TokenRow,
};
use lockstep_reference::Libtorch;
use lockstep_text::{SampleFile, Text, Tokenizer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::RuntimeOptions;
use crate::opened::Opened;
use crate::references::libtorch_for;

/// A text to a line. A tab parts the two texts of a pair, and `\n` stands for a line break.
const BUILT_IN_TEXT: &str = include_str!("calibration.txt");
/// Texts are taken until they have so many tokens.
const TOKENS: usize = 1536;
const MAX_TOKENS_OF_A_TEXT: usize = 192;
/// However short they are, since each is a call of its own.
const MAX_SAMPLES: usize = 128;
/// The rows and lengths of batches of random tokens. They reach ranges that prose does not, and have no other say.
const RANDOM_BATCHES: [[usize; 2]; 3] = [[32, 1], [16, 2], [2, 32]];
/// Without a tokenizer, so many random tokens stand in for each text.
const TOKENS_FOR_A_TEXT: usize = 48;

/// libtorch, which is starting, and the texts for it.
pub struct Calibrator {
    reference: Libtorch,
    /// The user's first, and then the built-in ones, which fill up a short file.
    texts: Vec<Text>,
    /// Whether the range of each layer's input is wanted, as it is for int8's products.
    needs_ranges: bool,
}

impl Calibrator {
    pub fn start(opened: &Opened<'_>, file: Option<&Path>, needs_ranges: bool) -> Result<Self> {
        let mut texts = Vec::new();
        if let Some(path) = file {
            SampleFile { path: path.into(), limit: Some(MAX_SAMPLES), ..SampleFile::default() }.for_each(
                &mut |sample| {
                    texts.push(sample.text);
                    Ok(())
                },
            )?;
        }
        texts.extend(BUILT_IN_TEXT.lines().map(|line| line.replace("\\n", "\n")).map(
            |line| match line.split_once('\t') {
                Some((first, second)) => Text::pair(first, second),
                None => Text::single(line),
            },
        ));
        // The check's `--threads` must not change the export.
        let mut reference = libtorch_for(opened, &opened.definition.interface.facts, &RuntimeOptions::default())?;
        reference.warm_up()?;
        Ok(Self { reference, texts, needs_ranges })
    }

    pub fn run(mut self, interface: &Interface, tokenizer: Option<&Tokenizer>) -> Result<Calibration> {
        let rows = self.rows(interface, tokenizer)?;
        tracing::info!("calibrating on {} tokens", rows.iter().map(TokenRow::len).sum::<usize>());
        let (mut first_calls, mut decoder_calls) = (Vec::new(), Vec::new());
        for row in rows {
            let mut chain = Chain::new(interface);
            first_calls.push(chain.next_call(inputs(vec![row.clone()], interface)?)?.inputs);
            if interface.has_encoder() {
                // The decoder is fed the same text, a token behind.
                chain.step(&mut self.reference, inputs(vec![row.clone()], interface)?)?;
                let mut behind = TokenRow::new(&[interface.facts.first_decoder_token()], &[]);
                row.input_ids[..row.len() - 1].iter().for_each(|&id| behind.push(id));
                decoder_calls.push(chain.next_call(inputs(vec![behind], interface)?)?.inputs);
            }
        }

        let mut calibration = self.measure(interface, interface.first_stage(), &first_calls)?;
        if interface.has_encoder() {
            calibration.extend(self.measure(interface, Stage::FirstStep, &decoder_calls)?);
        }
        if self.needs_ranges {
            self.widen_ranges(interface, &mut calibration)?;
        }
        if let Some((name, _)) = calibration.iter().find(|(_, statistics)| !is_finite(statistics)) {
            return Err(Error::input(format!(
                "on the calibration text, the model gives NaN or infinity around {name}"
            ))
            .with_hint("leave out --dtype, and see whether the check passes"));
        }
        Ok(calibration)
    }

    fn widen_ranges(&mut self, interface: &Interface, calibration: &mut Calibration) -> Result<()> {
        let (facts, mut any_token) = (&interface.facts, random_tokens(&interface.facts));
        let mut calls = Vec::new();
        for [rows, tokens] in RANDOM_BATCHES {
            let rows = (0..rows).map(|_| fitted(&(0..tokens).map(|_| any_token()).collect::<Vec<_>>(), &[], facts));
            calls.push(inputs(rows.collect(), interface)?);
        }
        for (name, random) in self.measure(interface, Stage::Whole, &calls)? {
            let ranges = calibration.get_mut(&name).into_iter().flat_map(|statistics| &mut statistics.input_range);
            for (range, other) in ranges.zip(random.input_range) {
                *range = range.max(other);
            }
        }
        Ok(())
    }

    fn measure(&mut self, interface: &Interface, stage: Stage, calls: &[Arrays]) -> Result<Calibration> {
        let outputs = interface.ports(stage)?.outputs.iter();
        let losses = outputs.filter_map(|port| Some((port.name.clone(), Loss::of(port, interface.task)?)));
        self.reference.calibrate(stage, losses.collect(), calls)
    }

    fn rows(&self, interface: &Interface, tokenizer: Option<&Tokenizer>) -> Result<Vec<TokenRow>> {
        let (facts, mut any_token) = (&interface.facts, random_tokens(&interface.facts));
        let (mut rows, mut tokens) = (Vec::new(), 0);
        for text in &self.texts {
            let (mut ids, mut segments) = match tokenizer {
                Some(tokenizer) => {
                    tokenizer.encode(text, Some(MAX_TOKENS_OF_A_TEXT)).map(|row| (row.ids, row.type_ids))?
                }
                None => ((0..TOKENS_FOR_A_TEXT).map(|_| any_token()).collect(), Vec::new()),
            };
            // A tokenizer may have more tokens or segments than the model.
            ids.iter_mut().filter(|id| **id as usize >= facts.vocabulary).for_each(|id| *id = any_token());
            if segments.iter().any(|&segment| segment as usize >= facts.segments) {
                segments.clear();
            }
            let row = fitted(&ids, &segments, facts);
            tokens += row.len();
            rows.extend((!row.is_empty()).then_some(row));
            if tokens >= TOKENS {
                break;
            }
        }
        Ok(rows)
    }
}

fn random_tokens(facts: &Facts) -> impl FnMut() -> u32 {
    let (mut random, vocabulary) = (ChaCha8Rng::seed_from_u64(0), facts.vocabulary.max(1) as u32);
    move || random.random_range(0..vocabulary)
}

/// No longer than the model takes, and with the token that it requires.
fn fitted(ids: &[u32], segments: &[u32], facts: &Facts) -> TokenRow {
    let mut row = TokenRow::new(ids, segments);
    row.pad(facts.min_tokens.unwrap_or(0), 0, 0, Side::Left);
    row.truncate(facts.positions.unwrap_or(usize::MAX), facts.required_token);
    row
}

fn inputs(rows: Vec<TokenRow>, interface: &Interface) -> Result<Arrays> {
    let batch = TokenBatch::new(rows)?;
    let mut inputs = if interface.task == Task::MultipleChoice { batch.with_choices(1)? } else { batch }.inputs();
    interface.ports(interface.first_stage())?.add_defaults(&mut inputs)?;
    Ok(inputs)
}

fn is_finite(statistics: &LayerStatistics) -> bool {
    let LayerStatistics { input_range, input_importance, output_sensitivity, input_sensitivity, .. } = statistics;
    let vectors = [input_range, input_importance, output_sensitivity, input_sensitivity];
    vectors.into_iter().flatten().chain([&statistics.token_sensitivity]).all(|value| value.is_finite())
}
