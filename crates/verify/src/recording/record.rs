//! Runs the cases on the reference, and chooses what to keep of each output.

use std::collections::BTreeSet;

use lockstep_error::{Error, Result};
use lockstep_interface::{Arithmetic, Array, Axis, Port, Positions, Stage};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Header, Infinities, Pinned, RecordedCase, RecordedOutput, Recording, Summary};
use crate::cases::{Step, groups};
use crate::check::NO_F64;
use crate::measure::{self, Comparison, FiniteRange};
use crate::rejections::unless_rejected;
use crate::tables::TableDigest;
use crate::{Case, LiveCheck, Tolerance};

/// How many elements are sampled from one call's output for each token: the task's own, and each cache or layer.
const SAMPLED: usize = 8192;
const SAMPLED_OF_LAYER: usize = 128;
/// How many are kept for each sample, of the outputs that decide it.
const SAMPLED_OF_SAMPLE: usize = 32;

pub(super) struct Recorder {
    pub recording: Recording,
    random: ChaCha8Rng,
    /// The outputs of which every column has been kept once.
    covered: BTreeSet<(Stage, String)>,
}

impl Recording {
    /// `left_out` is what the model was defined without.
    pub fn record(mut check: LiveCheck<'_>, pinned: Pinned, left_out: Vec<String>) -> Result<Self> {
        let abilities = check.reference.abilities();
        let rerun = abilities.rerun.ok_or_else(|| Error::input("a recording needs a reference that runs in f64"))?;
        if abilities.may_reject {
            check.run_accepted_cases()?;
        }
        let tables = check.reference.tables()?;
        let header = Header {
            reference: check.reference.describe(),
            interface: check.plan.interface.clone(),
            pinned,
            skipped: check.plan.settings.skip.clone(),
            notes: check.plan.notes(),
            untried: check.plan.rejected.clone(),
            rerun,
            left_out,
            tables: tables.iter().map(|table| TableDigest::of(table.as_ref())).collect::<Result<_>>()?,
            weights: check.reference.weights()?,
            cases: Vec::new(),
            samples_file: None,
        };
        let mut recorder = Recorder {
            recording: Self {
                header,
                indices: Vec::new(),
                values: Vec::new(),
                exact: Vec::new(),
                summaries: Vec::new(),
                chunks: Vec::new(),
                decisions: Vec::new(),
            },
            random: ChaCha8Rng::seed_from_u64(check.plan.settings.seed),
            covered: BTreeSet::new(),
        };
        // A group at a time, so that whole outputs do not pile up over many texts.
        for group in groups(&mut check.plan.cases.clone()) {
            let [singles, doubles] = recorder.run(&mut check, group)?;
            for ((case, singles), doubles) in group.iter().zip(&singles).zip(&doubles) {
                let mut outputs = Vec::new();
                for (step, (single, double)) in singles.iter().zip(doubles).enumerate() {
                    for port in &check.plan.interface.ports(single.call.stage)?.outputs {
                        outputs.push(recorder.keep(case, step, port, single, double)?);
                    }
                }
                recorder.recording.header.cases.push(RecordedCase { case: case.clone(), outputs });
            }
        }
        if let Some(samples) = &check.plan.settings.samples {
            recorder.add_samples(&mut check, samples)?;
        }
        Ok(recorder.recording)
    }
}

impl Recorder {
    /// Each case's steps in f32, and then in f64.
    pub fn run(&mut self, check: &mut LiveCheck<'_>, cases: &mut [Case]) -> Result<[Vec<Vec<Step>>; 2]> {
        let singles = check.run_reference(cases, Arithmetic::Single)?;
        let doubles = unless_rejected(check.run_reference(cases, Arithmetic::Double))?.unwrap_or_else(|| {
            let notes = &mut self.recording.header.notes;
            notes.extend((!notes.iter().any(|note| note == NO_F64)).then(|| NO_F64.into()));
            singles.iter().map(|steps| steps.iter().map(widened).collect()).collect()
        });
        Ok([singles, doubles])
    }

    pub fn keep(
        &mut self,
        case: &Case,
        step: usize,
        port: &Port,
        single: &Step,
        double: &Step,
    ) -> Result<RecordedOutput> {
        let unrecordable = |why| Error::input(format!("the model's {} {why} with {}", port.name, case.name));
        let (shape, exact) = (single.output(&port.name)?.shape(), double.doubles(&port.name)?);
        if u32::try_from(exact.len()).is_err() {
            return Err(unrecordable("is too large to record"));
        }
        let positions = port.positions(&single.call.inputs, shape)?;
        let mut values: Vec<f32> = exact.iter().map(|&value| value as f32).collect();
        let infinities =
            take_infinities(&mut values, shape, &positions).ok_or_else(|| unrecordable("is not finite"))?;
        let rounding = rounding_by_row(port, shape, &positions, single.floats(&port.name)?, exact);
        let rounding = rounding.ok_or_else(|| unrecordable("is not finite in f32"))?;

        // An output with one vector for each text is small, and decides the most.
        let is_kept_whole = shape.len() <= 2;
        let mut indices = BTreeSet::new();
        if case.is_batch_of_samples {
            indices.extend(self.sample(&positions, SAMPLED_OF_SAMPLE * case.shape[0]));
        } else if is_kept_whole {
            indices.extend(positions.array_indices());
        } else {
            indices
                .extend(self.sample(&positions, if port.meaning.is_per_layer() { SAMPLED_OF_LAYER } else { SAMPLED }));
            if self.covered.insert((single.call.stage, port.name.clone())) {
                indices.extend(every_column(port, shape, &positions));
            }
        }

        let recording = &mut self.recording;
        let (first_kept, first_summary) = (recording.indices.len(), recording.summaries.len());
        for index in indices {
            recording.indices.push(index as u32);
            recording.values.push(values[index]);
            recording.exact.push(values[index].into());
        }
        if !is_kept_whole && !port.meaning.is_per_layer() && !case.is_batch_of_samples {
            let selected = positions.select(&values);
            recording
                .summaries
                .extend(positions.vectors.iter().map(|vector| Summary::of(&selected[vector.range.clone()])));
        }
        Ok(RecordedOutput {
            step,
            name: port.name.clone(),
            shape: shape.into(),
            kept: first_kept..recording.indices.len(),
            summaries: first_summary..recording.summaries.len(),
            rounding,
            infinities,
        })
    }

    /// Up to `count` indices: one at random from each of as many equal stretches, so that every token has its share.
    fn sample(&mut self, positions: &Positions, count: usize) -> Vec<usize> {
        let Some(first) = positions.vectors.first() else { return Vec::new() };
        let (width, total) = (first.range.len(), positions.count());
        let count = count.min(total);
        let pick = |part: usize| {
            let at = self.random.random_range(part * total / count..(part + 1) * total / count);
            positions.array_index(positions.vectors[at / width].range.start + at % width)
        };
        (0..count).map(pick).collect()
    }
}

/// For a model that does not run in f64. No rounding is then allowed for.
fn widened(step: &Step) -> Step {
    let outputs = step.outputs.iter().map(|(name, array)| (name.clone(), Array::F64(array.to_f64())));
    Step { call: step.call.clone(), outputs: outputs.collect() }
}

/// The indices of all that the output has for its last token that counts: each class, or each channel of each head.
fn every_column(port: &Port, shape: &[usize], positions: &Positions) -> Vec<usize> {
    let Some(last) = positions.vectors.last() else { return Vec::new() };
    let token_of = |selected: usize| -> Vec<usize> {
        let index = measure::unravel(positions.array_index(selected), shape).into_iter().zip(&port.axes);
        index.filter(|(_, axis)| !matches!(axis, Axis::Fixed(_))).map(|(at, _)| at).collect()
    };
    let token = token_of(last.range.start);
    let vectors = positions.vectors.iter().filter(|vector| token_of(vector.range.start) == token);
    vectors.flat_map(|vector| vector.range.clone()).map(|selected| positions.array_index(selected)).collect()
}

/// Nothing if the f32 result is not finite where the f64 result is.
fn rounding_by_row(
    port: &Port,
    shape: &[usize],
    positions: &Positions,
    single: &[f32],
    exact: &[f64],
) -> Option<Vec<f32>> {
    if positions.array_indices().any(|index| !single[index].is_finite() && f64::from(single[index]) != exact[index]) {
        return None;
    }
    let (single, exact) = (positions.select(single), positions.select(exact));
    let found = Comparison { port, shape, positions, export: &single, reference: &single }
        .measure(Tolerance::default(), Some(&exact));
    Some(found.rows.iter().map(|row| row.rounding.map_or(0.0, |rounding| rounding.reference as f32)).collect())
}

/// Makes `values` finite, and says which columns were infinite. Nothing if they are not the same columns in every vector
/// that counts, or if there is a NaN.
fn take_infinities(values: &mut [f32], shape: &[usize], positions: &Positions) -> Option<Option<Infinities>> {
    if positions.array_indices().all(|index| values[index].is_finite()) {
        return Some(None);
    }
    let width = shape.last().copied().unwrap_or(1);
    let columns_with = |infinity: f32| {
        let indices = positions.array_indices().filter(|&index| values[index] == infinity);
        indices.map(|index| index % width).collect::<BTreeSet<_>>().into_iter().collect()
    };
    let (negative, positive) = (columns_with(f32::NEG_INFINITY), columns_with(f32::INFINITY));
    let infinities = Infinities { negative, positive, range: FiniteRange::of(values) };
    let by_column = infinities.by_column();
    let not_finite = |index: usize| by_column.get(&(index % width)).copied();
    let finite = measure::replace_infinities(values, not_finite, positions.array_indices(), infinities.range).ok()?;
    values.copy_from_slice(&finite);
    Some(Some(infinities))
}
