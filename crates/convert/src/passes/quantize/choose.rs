//! Chooses each layer's bits and product by what its rounding would cost.
//!
//! Rounding to steps of size `s` is noise with a variance of `s² / 12`. Calibration says how much noise in each place
//! moves the model's outputs, so the loss of every way to round follows without running it.

use std::collections::BTreeMap;

use lockstep_checkpoint::Weights;
use lockstep_error::Result;
use lockstep_graph::{Graph, Layout};
use lockstep_interface::{Calibration, LayerStatistics, Precision, Task};
use rayon::prelude::*;

use super::{Activations, Matrix, Planner, Product, Target};
use crate::lower::Quantizer;
use crate::matrix::{OutputRows, extremes, magnitude};
use crate::payload::Bits;

/// In int4, how many weights get 8 bits, as a share of those that a token goes through. A matrix that several layers
/// share counts for each of them, since its error adds up.
const SHARE_WITH_EIGHT_BITS: f64 = 0.25;
/// In int8, the squared relative error that all integer products together may add.
const LOSS_OF_INTEGER_PRODUCTS: f64 = 0.01;
/// The same for a choice among a whole vocabulary, which has far more near ties.
const LOSS_OF_INTEGER_PRODUCTS_IN_FILL_MASK: f64 = 0.002;
/// Each input is divided by its range to one of these powers, and its weights multiplied by that. So a few large
/// channels do not flatten the others.
const SMOOTHING_POWERS: [f32; 3] = [0.0, 0.5, 0.75];
/// How far an input may go beyond its range on the calibration text before it is cut off.
const HEADROOM: f32 = 1.5;
/// Every input counts at least this share of the mean, since other texts have other channels that matter.
const LEAST_IMPORTANCE: f32 = 0.02;

/// What measuring has decided, by the name of each matrix in the checkpoint.
pub struct Choices<'a> {
    calibration: &'a Calibration,
    by_source: BTreeMap<String, Choice>,
}

#[derive(Clone)]
pub struct Choice {
    pub bits: Bits,
    pub product: Product,
    pub input_scales: Option<Vec<f32>>,
}

/// A matrix, with what was measured of each of its sources.
struct Layer<'a> {
    matrix: Matrix,
    statistics: Vec<&'a LayerStatistics>,
}

impl<'a> Choices<'a> {
    pub fn none(calibration: &'a Calibration) -> Self {
        Self { calibration, by_source: BTreeMap::new() }
    }

    pub fn for_graph(graph: &Graph, target: Target, weights: &Weights, calibration: &'a Calibration) -> Result<Self> {
        let mut choices = Self::none(calibration);
        if !target.is_calibrated() {
            return Ok(choices);
        }
        let planner = Planner::new(graph, target);
        let mut layers = Vec::new();
        for matrix in (0..graph.nodes.len()).filter_map(|id| planner.matrix(id)) {
            let statistics = matrix.sources.iter().map(|source| calibration.get(source)).collect();
            let is_settled = planner.inputs_of(&matrix).is_empty() || (matrix.is_table && target.has_blocks);
            if !is_settled && let Some(statistics) = statistics {
                layers.push(Layer { matrix, statistics });
            }
        }
        let chosen = match target.precision {
            Precision::Int4 => choose_bits(&layers, weights)?,
            _ => choose_products(&planner, &layers, weights)?,
        };
        for (layer, choice) in layers.iter().zip(chosen) {
            tracing::debug!("{}: {:?} bits, {:?}", layer.matrix.sources.join("+"), choice.bits, choice.product);
            choices.by_source.extend(layer.matrix.sources.iter().map(|source| (source.clone(), choice.clone())));
        }
        Ok(choices)
    }

    pub(super) fn of(&self, matrix: &Matrix) -> Option<&Choice> {
        self.by_source.get(matrix.sources.first()?)
    }

    pub fn input_scales(&self, source: &str) -> Option<&[f32]> {
        self.by_source.get(source)?.input_scales.as_deref()
    }

    /// How much the error of a weight counts, for each input. It is about 1 on average.
    pub fn importance(&self, source: &str, inputs: usize) -> Vec<f32> {
        let measured = self.calibration.get(source).map_or(&[][..], |statistics| &statistics.input_importance);
        let mean = sum(measured.iter().copied()) / inputs as f64;
        if measured.len() != inputs || mean == 0.0 {
            return vec![1.0; inputs];
        }
        measured.iter().map(|&importance| (f64::from(importance) / mean) as f32 + LEAST_IMPORTANCE).collect()
    }
}

/// Gives 8 bits to the layers that gain most for their size.
fn choose_bits(layers: &[Layer<'_>], weights: &Weights) -> Result<Vec<Choice>> {
    let gains = layers.par_iter().map(|layer| Ok(layer.loss_in_four_bits(weights)? / layer.size()));
    let gains = gains.collect::<Result<Vec<_>>>()?;
    let mut order: Vec<usize> = (0..layers.len()).collect();
    order.sort_by(|&a, &b| gains[b].total_cmp(&gains[a]));

    let mut choices = vec![Choice { bits: Bits::Four, product: Product::Blocks, input_scales: None }; layers.len()];
    let mut room =
        SHARE_WITH_EIGHT_BITS * layers.iter().map(|layer| layer.size() * layer.matrix.layers.len() as f64).sum::<f64>();
    for place in order {
        if layers[place].size() <= room {
            room -= layers[place].size();
            choices[place].bits = Bits::Eight;
        }
    }
    Ok(choices)
}

/// Starts with each layer's fastest product. While they lose too much, it takes the slower one that saves most for its
/// time.
fn choose_products(planner: &Planner<'_>, layers: &[Layer<'_>], weights: &Weights) -> Result<Vec<Choice>> {
    let candidates = layers.par_iter().map(|layer| layer.candidates(planner, weights)).collect::<Result<Vec<_>>>()?;
    let in_fp32: f64 = candidates.iter().filter_map(|own| own.last()).map(|candidate| candidate.loss).sum();
    let allowance = match planner.target.task {
        Task::FillMask => LOSS_OF_INTEGER_PRODUCTS_IN_FILL_MASK,
        _ => LOSS_OF_INTEGER_PRODUCTS,
    };
    let mut chosen: Vec<&Candidate> = candidates.iter().filter_map(|own| own.first()).collect();
    while chosen.iter().map(|candidate| candidate.loss).sum::<f64>() > in_fp32 + allowance {
        let (mut best, mut best_gain) = (None, 0.0);
        for (place, (layer, own)) in layers.iter().zip(&candidates).enumerate() {
            for slower in own.iter().filter(|other| other.time() > chosen[place].time()) {
                let gain = (chosen[place].loss - slower.loss) / ((slower.time() - chosen[place].time()) * layer.work());
                if gain > best_gain {
                    (best, best_gain) = (Some((place, slower)), gain);
                }
            }
        }
        let Some((place, slower)) = best else { break };
        chosen[place] = slower;
    }
    Ok(chosen.into_iter().map(|candidate| candidate.choice.clone()).collect())
}

struct Candidate {
    choice: Choice,
    loss: f64,
}

impl Candidate {
    /// How long it takes on whole texts, as measured against the fastest.
    fn time(&self) -> f64 {
        match self.choice.product {
            Product::Integer(Activations::Calibrated) => 1.0,
            Product::Integer(_) => 1.2,
            _ => 3.5,
        }
    }
}

fn least_loss(candidates: impl Iterator<Item = Candidate>) -> Option<Candidate> {
    candidates.min_by(|a, b| a.loss.total_cmp(&b.loss))
}

struct Smoothing {
    /// What each input is divided by.
    divisors: Vec<f32>,
    /// The loss of rounding each output's weights in steps as large as the largest of them.
    loss_of_weights: f64,
}

impl Smoothing {
    fn loss_in(&self, bits: Bits) -> f64 {
        self.loss_of_weights / f64::from(bits.limit()).powi(2)
    }

    fn in_fp32(&self) -> Candidate {
        let is_smoothed = self.divisors.iter().any(|&divisor| divisor != 1.0);
        let input_scales = is_smoothed.then(|| self.divisors.iter().map(|divisor| divisor.recip()).collect());
        Candidate {
            choice: Choice { bits: Bits::Eight, product: Product::Fp32, input_scales },
            loss: self.loss_in(Bits::Eight),
        }
    }
}

impl Layer<'_> {
    fn size(&self) -> f64 {
        (self.matrix.outputs * self.matrix.inputs) as f64
    }

    fn work(&self) -> f64 {
        self.size() * self.statistics[0].vectors as f64
    }

    /// Passes each output's weights to `visit`, with its source's place and its share of that source's sensitivity.
    fn for_each_output(&self, weights: &Weights, mut visit: impl FnMut(usize, f64, &[f32])) -> Result<()> {
        let Matrix { sources, inputs, layout, .. } = &self.matrix;
        for (place, (source, statistics)) in sources.iter().zip(&self.statistics).enumerate() {
            let total = sum(statistics.output_sensitivity.iter().copied()).max(f64::MIN_POSITIVE);
            let mut shares = statistics.output_sensitivity.iter().map(|&own| f64::from(own) / total);
            OutputRows::open(weights.require(source)?, *inputs, *layout == Layout::InputsFirst)?.for_each(
                |_, weights| {
                    if let Some(share) = shares.next() {
                        visit(place, share, weights);
                    }
                },
            )?;
        }
        Ok(())
    }

    fn loss_in_four_bits(&self, weights: &Weights) -> Result<f64> {
        let by_block = |statistics: &&LayerStatistics| -> Vec<f64> {
            statistics.input_importance.chunks(Bits::Four.block()).map(|block| sum(block.iter().copied())).collect()
        };
        let (importance, mut loss): (Vec<_>, _) = (self.statistics.iter().map(by_block).collect(), 0.0);
        self.for_each_output(weights, |source, share, weights| {
            for (block, importance) in weights.chunks(Bits::Four.block()).zip(&importance[source]) {
                let (lowest, highest) = extremes(block);
                loss += share * importance * noise((highest - lowest) / Bits::Four.limit());
            }
        })?;
        Ok(loss)
    }

    /// Of each input. A channel that stayed small on the calibration text is taken to be as large as most.
    fn ranges(&self) -> Vec<f32> {
        let mut sorted = self.statistics[0].input_range.clone();
        sorted.sort_by(f32::total_cmp);
        let least = sorted[sorted.len() / 2].max(1e-6);
        self.statistics[0].input_range.iter().map(|range| range.max(least)).collect()
    }

    /// The first divides by 1. A table has no other, since its rows are looked up as they are.
    fn smoothings(&self, weights: &Weights) -> Result<Vec<Smoothing>> {
        let (ranges, count) = (self.ranges(), if self.matrix.is_table { 1 } else { SMOOTHING_POWERS.len() });
        let (mut smoothings, mut importance) = (Vec::new(), Vec::new());
        for power in &SMOOTHING_POWERS[..count] {
            let divisors: Vec<f32> = ranges.iter().map(|range| range.powf(*power)).collect();
            let of_source = |statistics: &&LayerStatistics| {
                sum(statistics.input_importance.iter().zip(&divisors).map(|(own, divisor)| own / (divisor * divisor)))
            };
            importance.push(self.statistics.iter().map(of_source).collect::<Vec<_>>());
            smoothings.push(Smoothing { divisors, loss_of_weights: 0.0 });
        }
        self.for_each_output(weights, |source, share, weights| {
            for (smoothing, importance) in smoothings.iter_mut().zip(&importance) {
                let largest =
                    magnitude(weights.iter().zip(&smoothing.divisors).map(|(weight, divisor)| weight * divisor));
                smoothing.loss_of_weights += share * importance[source] * noise(largest);
            }
        })?;
        Ok(smoothings)
    }

    /// The best of each kind of product, from the fastest to fp32.
    fn candidates(&self, planner: &Planner<'_>, weights: &Weights) -> Result<Vec<Candidate>> {
        let (smoothings, is_table) = (self.smoothings(weights)?, self.matrix.is_table);
        let has_range = planner.inputs_of(&self.matrix).into_iter().all(|input| planner.has_steady_range(input));
        let calibrated =
            smoothings.iter().filter(|_| has_range && !is_table).map(|smoothing| self.calibrated(smoothing));
        let bits: &[Bits] = if is_table { &[Bits::Eight] } else { &[Bits::Seven, Bits::Eight] };
        let per_token = bits.iter().map(|&bits| self.per_token(&smoothings[0], bits, planner.per_token(&self.matrix)));
        let in_fp32 = smoothings.iter().map(Smoothing::in_fp32);
        Ok([least_loss(calibrated), least_loss(per_token), least_loss(in_fp32)].into_iter().flatten().collect())
    }

    fn calibrated(&self, smoothing: &Smoothing) -> Candidate {
        let (bits, activations) = (Bits::Seven, Activations::Calibrated);
        let largest = magnitude(self.ranges().iter().zip(&smoothing.divisors).map(|(range, divisor)| range / divisor));
        let step = HEADROOM * largest / Quantizer::of(activations, bits).steps;
        let mut loss = smoothing.loss_in(bits);
        for statistics in &self.statistics {
            for (&sensitivity, divisor) in statistics.input_sensitivity.iter().zip(&smoothing.divisors) {
                loss += f64::from(sensitivity) * noise(step * divisor);
            }
        }
        let input_scales = Some(smoothing.divisors.iter().map(|divisor| (step * divisor).recip()).collect());
        Candidate { choice: Choice { bits, product: Product::Integer(activations), input_scales }, loss }
    }

    fn per_token(&self, unsmoothed: &Smoothing, bits: Bits, activations: Activations) -> Candidate {
        let Quantizer { steps, least_magnitude, .. } = Quantizer::of(activations, bits);
        let mut loss = unsmoothed.loss_in(bits);
        for statistics in &self.statistics {
            let at_least = sum(statistics.input_sensitivity.iter().copied()) * noise(least_magnitude / steps);
            loss += at_least.max(f64::from(statistics.token_sensitivity) * noise(steps.recip()));
        }
        Candidate { choice: Choice { bits, product: Product::Integer(activations), input_scales: None }, loss }
    }
}

/// The variance of rounding to steps of this size.
fn noise(step: f32) -> f64 {
    f64::from(step).powi(2) / 12.0
}

fn sum(values: impl Iterator<Item = f32>) -> f64 {
    values.map(f64::from).sum()
}
