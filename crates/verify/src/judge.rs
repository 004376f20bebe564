//! The verdict: running totals for each output, and the rule that they are held to.

use std::collections::BTreeMap;
use std::ops::Range;

use lockstep_graph::{Stage, names};
use lockstep_metrics::top;
use lockstep_onnx::Element;

use crate::compare::{self, Differences};
use crate::interface::Output;
use crate::report::{OutputReport, Rounding, WorstElement};
use crate::{Settings, Tolerance};

/// A right export is within this many times libtorch's own f32 rounding error of the f64 result.
pub const ROUNDING_FACTOR: f64 = 8.0;

/// With fewer elements, such as a few classes' logits near a tie, a call's cosine says little.
const TELLING_ELEMENTS: u64 = 128;

/// What an export of a smaller type must reach, since it cannot meet fp32 tolerances.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub name: &'static str,
    pub cosine: f64,
    /// For caches and other outputs of single layers, which only feed what is served.
    pub layer_cosine: f64,
    /// How far the length of an output's values may be off.
    pub scale: f64,
    /// The share of clear decisions, and of samples, on which both sides must agree.
    pub agreement: f64,
}

impl Thresholds {
    pub fn of(element: Element) -> Self {
        match element {
            Element::Float16 => {
                Self { name: "fp16", cosine: 0.9995, layer_cosine: 0.999, scale: 0.01, agreement: 0.99 }
            }
            _ => Self { name: "int8", cosine: 0.95, layer_cosine: 0.85, scale: 0.15, agreement: 0.9 },
        }
    }
}

/// An output of one call, from both sides.
pub struct Pair<'a> {
    pub output: &'a Output,
    pub shape: &'a [usize],
    pub onnx: &'a [f32],
    pub reference: &'a [f32],
    pub blocks: &'a [Range<usize>],
    /// Where the values are a sample, the index of each in the whole output.
    pub sampled: Option<&'a [u32]>,
}

/// Outputs of an encoder and its decoder may share a name, and the decoder's stages share their outputs.
pub type Key = (bool, String);

pub fn key(output: &Output) -> Key {
    (output.stage == Stage::Encoder, output.name.clone())
}

#[derive(Default)]
struct Tally {
    differences: Differences,
    worst: Option<WorstElement>,
    /// The lowest cosine of a call that was large enough to have a telling one.
    lowest_cosine: Option<f64>,
    /// Clear decisions that agree, and all of them.
    decisions: (u64, u64),
    /// How far libtorch's f32 got from its f64.
    floor: Option<f64>,
    /// How far the export got from f64, in the calls that were beyond tolerance.
    distance: f64,
    /// Such calls that have no f64 result.
    unexplained: usize,
}

pub struct Judge<'a> {
    settings: &'a Settings,
    pub reduced: Option<Thresholds>,
    order: Vec<Key>,
    tallies: BTreeMap<Key, Tally>,
}

impl<'a> Judge<'a> {
    pub fn new(settings: &'a Settings, reduced: Option<Thresholds>) -> Self {
        Self { settings, reduced, order: Vec::new(), tallies: BTreeMap::new() }
    }

    fn tolerance(&self, name: &str) -> Tolerance {
        self.settings.tolerance_of(name)
    }

    /// The thresholds that take the place of an output's tolerance, if any do.
    fn thresholds(&self, name: &str) -> Option<Thresholds> {
        self.reduced.filter(|_| !self.tolerance(name).is_given())
    }

    pub fn measure(&self, pair: &Pair<'_>) -> Differences {
        Differences::of(pair.onnx, pair.reference, pair.blocks, self.tolerance(&pair.output.name).values())
    }

    /// A quick look at whether every element is within tolerance, or need not be.
    pub fn is_close(&self, pair: &Pair<'_>) -> bool {
        let tolerance = self.tolerance(&pair.output.name).values();
        self.thresholds(&pair.output.name).is_some()
            || compare::count_beyond(pair.onnx, pair.reference, pair.blocks, tolerance) == 0
    }

    /// Returns the largest difference, and whether any element is beyond tolerance.
    pub fn observe(&mut self, case: &str, pair: &Pair<'_>) -> (f64, bool) {
        let (found, is_reduced) = (self.measure(pair), self.thresholds(&pair.output.name).is_some());
        let (largest, is_beyond) = (found.max_abs, found.failed > 0 && !is_reduced);
        if !self.tallies.contains_key(&key(pair.output)) {
            self.order.push(key(pair.output));
        }
        let tally = self.tallies.entry(key(pair.output)).or_default();
        if let Some(worst) = found.worst.filter(|_| found.is_worse_than(&tally.differences)) {
            let index = unravel(pair.sampled.map_or(worst.index, |indices| indices[worst.index] as usize), pair.shape);
            tally.worst = Some(WorstElement { case: case.into(), index, onnx: worst.onnx, reference: worst.reference });
        }
        if is_reduced && pair.sampled.is_none() && pair.output.name == names::LOGITS {
            let clear = pair
                .blocks
                .iter()
                .filter_map(|block| agrees(&pair.onnx[block.clone()], &pair.reference[block.clone()]));
            tally.decisions = clear.fold(tally.decisions, |(same, all), agrees| (same + u64::from(agrees), all + 1));
        }
        if found.compared >= TELLING_ELEMENTS {
            tally.lowest_cosine = Some(found.cosine().min(tally.lowest_cosine.unwrap_or(1.0)));
        }
        tally.differences = std::mem::take(&mut tally.differences).merge(found);
        tally.unexplained += usize::from(is_beyond);
        (largest, is_beyond)
    }

    /// Adds the f64 result of a call. Returns the export's distance from it.
    pub fn refine(&mut self, pair: &Pair<'_>, exact: &[f64], was_beyond: bool) -> f64 {
        self.raise_floor(&key(pair.output), compare::distance(pair.reference, exact, pair.blocks));
        let Some(tally) = self.tallies.get_mut(&key(pair.output)).filter(|_| was_beyond) else { return 0.0 };
        let distance = compare::distance(pair.onnx, exact, pair.blocks);
        (tally.distance, tally.unexplained) = (tally.distance.max(distance), tally.unexplained.saturating_sub(1));
        distance
    }

    pub fn raise_floor(&mut self, key: &Key, floor: f64) {
        // A reference that is not finite excuses nothing.
        if let Some(tally) = self.tallies.get_mut(key).filter(|_| floor.is_finite()) {
            tally.floor = Some(tally.floor.unwrap_or(0.0).max(floor));
        }
    }

    /// How far from f64 an output may be.
    pub fn allowance(&self, key: &Key) -> f64 {
        let floor = self.tallies.get(key).and_then(|tally| tally.floor);
        floor.filter(|_| !self.tolerance(&key.1).is_given()).map_or(0.0, |floor| ROUNDING_FACTOR * floor)
    }

    /// Whether f64 results of further cases could still change the verdict or its diagnosis.
    pub fn is_in_doubt(&self) -> bool {
        self.tallies.values().any(|tally| tally.distance > ROUNDING_FACTOR * tally.floor.unwrap_or(0.0))
    }

    pub fn reports(&self) -> Vec<OutputReport> {
        let shares_name = |key: &Key| key.0 && self.tallies.contains_key(&(false, key.1.clone()));
        let report = |key: &Key| {
            let (tally, tolerance) = (self.tallies.get(key)?, self.tolerance(&key.1));
            let (found, (rtol, atol)) = (&tally.differences, tolerance.values());
            let rounding =
                tally.floor.filter(|_| found.failed > 0 && tally.unexplained == 0 && self.thresholds(&key.1).is_none());
            let rounding = rounding.map(|floor| Rounding {
                onnx: tally.distance,
                reference: floor,
                explains: tally.distance <= ROUNDING_FACTOR * floor,
            });
            let agreement = (tally.decisions.1 > 0).then(|| tally.decisions.0 as f64 / tally.decisions.1 as f64);
            // The longest case would drown a fault that only a short one shows.
            let cosine = found.cosine().min(tally.lowest_cosine.unwrap_or(1.0));
            let passed = match self.thresholds(&key.1) {
                Some(least) => {
                    cosine >= if names::per_layer(&key.1).is_some() { least.layer_cosine } else { least.cosine }
                        && (found.scale() - 1.0).abs() <= least.scale
                        && agreement.is_none_or(|share| share >= least.agreement)
                }
                None => {
                    found.failed == 0 || (!tolerance.is_given() && rounding.is_some_and(|rounding| rounding.explains))
                }
            };
            Some(OutputReport {
                name: if shares_name(key) { format!("encoder.{}", key.1) } else { key.1.clone() },
                passed: passed && found.compared > 0,
                compared: found.compared,
                beyond_tolerance: found.failed,
                max_abs: found.max_abs,
                max_rel: found.max_rel,
                rtol,
                atol,
                atol_needed: found.worst.map_or(0.0, |worst| worst.needs()),
                worst: tally.worst.clone(),
                rounding,
                cosine,
                scale: found.scale(),
                agreement,
                histogram: found.histogram.into(),
            })
        };
        self.order.iter().filter_map(report).collect()
    }
}

/// Whether both sides have the same top. Nothing if the reference's runner-up is over a third as likely.
fn agrees(onnx: &[f32], reference: &[f32]) -> Option<bool> {
    let best = top(reference.iter().copied());
    let others = reference.iter().enumerate().filter(|(at, _)| *at != best).map(|(_, &logit)| logit);
    (reference[best] - others.reduce(f32::max)? > 3_f32.ln()).then(|| top(onnx.iter().copied()) == best)
}

fn unravel(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (at, &length) in index.iter_mut().zip(shape).rev() {
        (*at, flat) = (flat % length.max(1), flat / length.max(1));
    }
    index
}
