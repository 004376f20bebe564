//! A recording: the cases, a sample of the reference's outputs and their rounding errors, in one safetensors file.
//!
//! Users commit these, so every released format version must keep opening. `docs/formats.md` describes it.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_graph::{Array, Backend, names};
use lockstep_onnx::{Axis, Signature, Value};
use lockstep_text::Fingerprint;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::cases::{Step, groups, run_all};
use crate::frame::Frame;
use crate::judge::{Pair, key};
use crate::report::{Blame, Report};
use crate::score::Score;
use crate::{Case, CaseKind, Interface, Live, Settings, Subject, compare, diagnose};

const VERSION: u32 = 1;
const METADATA_KEY: &str = "lockstep.recording";
/// How many elements are kept of an output of one call: of the task's own, and of each cache or layer.
const KEPT: [usize; 2] = [8192, 128];

pub struct Recording {
    pub header: Header,
    /// Of each kept element, its index in its output, its f32 value and its f64 value.
    indices: Vec<u32>,
    singles: Vec<f32>,
    doubles: Vec<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Header {
    version: u32,
    /// What computed the values.
    reference: String,
    pub interface: Interface,
    /// Of each file.
    signatures: Vec<Signature>,
    /// From conventional names to those of the signatures.
    pub renames: BTreeMap<String, String>,
    pub tokenizer: Option<Fingerprint>,
    skipped: Vec<CaseKind>,
    cases: Vec<(Case, Vec<Entry>)>,
}

/// An output of one call.
#[derive(Serialize, Deserialize)]
struct Entry {
    step: usize,
    output: String,
    shape: Vec<usize>,
    /// Its part of the file's tensors.
    kept: Range<usize>,
    /// The largest distance of f32 from f64, over all compared elements.
    floor: f64,
}

impl Recording {
    pub fn record(mut live: Live<'_>, signatures: Vec<Signature>, renames: BTreeMap<String, String>) -> Result<Self> {
        let (interface, settings) = (live.plan.interface, live.plan.settings);
        let header = Header {
            version: VERSION,
            reference: live.reference.describe(),
            interface: interface.clone(),
            signatures,
            renames,
            tokenizer: live.plan.tokenizer.map(Fingerprint::of).transpose()?,
            skipped: settings.skip.clone(),
            cases: Vec::new(),
        };
        let mut recording = Self { header, indices: Vec::new(), singles: Vec::new(), doubles: Vec::new() };
        let mut random = ChaCha8Rng::seed_from_u64(settings.seed);
        // A group at a time, so that whole outputs do not pile up over many texts.
        for group in groups(&mut live.plan.cases.clone()) {
            let singles = run_all(group, live.reference, interface)?;
            let doubles =
                live.in_f64(group)?.ok_or_else(|| Error::input("a recording needs a reference that runs in f64"))?;
            for (case, (single, double)) in group.iter().zip(singles.iter().zip(&doubles)) {
                recording.add(case, single, double, &mut random)?;
            }
        }
        Ok(recording)
    }

    /// Keeps a sample of each output of a case, from its steps in f32 and in f64.
    fn add(&mut self, case: &Case, single: &[Step], double: &[Step], random: &mut ChaCha8Rng) -> Result<()> {
        let interface = &self.header.interface;
        let mut entries = Vec::new();
        for (step, ((feed, single), (_, double))) in single.iter().zip(double).enumerate() {
            let frame = Frame::of(feed, interface.facts.blind_padding);
            for output in interface.outputs_of(feed.stage) {
                let (Some(Array::F32(single)), Some(Array::F64(double))) =
                    (single.get(&output.name), double.get(&output.name))
                else {
                    continue;
                };
                let (shape, blocks) = (single.shape().to_vec(), frame.blocks(&output.axes, single.shape()));
                let (single, double) = (single.as_slice().unwrap_or_default(), double.as_slice().unwrap_or_default());
                let floor = compare::distance(single, double, &blocks);
                if !floor.is_finite() || u32::try_from(single.len()).is_err() {
                    return Err(Error::input(format!(
                        "the model's {} is not finite or too large with {}",
                        output.name, case.name
                    )));
                }
                let is_per_layer = names::per_layer(&output.name).is_some();
                let start = self.indices.len();
                for at in spread_over(&blocks, KEPT[usize::from(is_per_layer)], random) {
                    self.indices.push(at as u32);
                    self.singles.push(single[at]);
                    self.doubles.push(double[at]);
                }
                entries.push(Entry {
                    step,
                    output: output.name.clone(),
                    shape,
                    kept: start..self.indices.len(),
                    floor,
                });
            }
        }
        self.header.cases.push((case.clone(), entries));
        Ok(())
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let view = |dtype, bytes| TensorView::new(dtype, vec![self.indices.len()], bytes).map_err(Error::environment);
        let tensors = [
            ("index", view(Dtype::U32, bytemuck::cast_slice(&self.indices))?),
            ("f32", view(Dtype::F32, bytemuck::cast_slice(&self.singles))?),
            ("f64", view(Dtype::F64, bytemuck::cast_slice(&self.doubles))?),
        ];
        let header = serde_json::to_string(&self.header).map_err(Error::environment)?;
        safetensors::serialize(tensors, Some(HashMap::from([(METADATA_KEY.into(), header)])))
            .map_err(Error::environment)
    }

    /// Whether a file starts as a recording does.
    pub fn is_at(path: &Path) -> bool {
        let mut start = Vec::new();
        File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
            && String::from_utf8_lossy(&start).contains(METADATA_KEY)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
        Self::parse(&bytes).map_err(|problem| {
            Error::input(problem).within(path.display()).with_hint("make it again with `lockstep record`")
        })
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        fn damaged(cause: impl std::fmt::Display) -> String {
            format!("the recording is cut short or damaged: {cause}")
        }
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let header = metadata
            .metadata()
            .as_ref()
            .and_then(|all| all.get(METADATA_KEY))
            .ok_or_else(|| damaged("it has no header"))?;
        let header: serde_json::Value = serde_json::from_str(header).map_err(damaged)?;
        if header["version"] != VERSION {
            return Err(format!(
                "the recording has format version {}, and this Lockstep reads {VERSION}; upgrade Lockstep",
                header["version"]
            ));
        }
        let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?;
        let data = |name| tensors.tensor(name).map(|tensor| tensor.data()).map_err(damaged);
        let recording = Self {
            header: serde_json::from_value(header).map_err(damaged)?,
            indices: bytemuck::pod_collect_to_vec(data("index")?),
            singles: bytemuck::pod_collect_to_vec(data("f32")?),
            doubles: bytemuck::pod_collect_to_vec(data("f64")?),
        };
        if recording.is_sound() { Ok(recording) } else { Err(damaged("its header does not fit its tensors")) }
    }

    fn is_sound(&self) -> bool {
        let fits = |entry: &Entry| {
            let count = entry.shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length));
            self.indices.get(entry.kept.clone()).is_some_and(|kept| kept.iter().all(|&at| Some(at as usize) < count))
        };
        [self.singles.len(), self.doubles.len()] == [self.indices.len(); 2]
            && self.header.interface.is_sound()
            && self
                .header
                .cases
                .iter()
                .all(|(case, entries)| case.is_sound(&self.header.interface) && entries.iter().all(fits))
    }

    /// Notes in `report` how the export's signatures differ from the pinned ones. Returns whether its inputs do not.
    pub fn pin(&self, actual: &[&Signature], report: &mut Report) -> bool {
        let pinned = &self.header.signatures;
        if actual.len() != pinned.len() {
            report.problem(format!(
                "the export has {} ONNX files, and the recording pins {}",
                actual.len(),
                pinned.len()
            ));
            return false;
        }
        let mut can_run = true;
        for (pinned, actual) in pinned.iter().zip(actual) {
            let inputs = changes("input", &pinned.inputs, &actual.inputs);
            can_run &= inputs.is_empty();
            inputs
                .into_iter()
                .chain(changes("output", &pinned.outputs, &actual.outputs))
                .for_each(|change| report.problem(change));
        }
        can_run
    }

    pub fn check(&self, subject: &Subject<'_>, settings: &Settings, report: &mut Report) -> Result<()> {
        let skip =
            self.header.skipped.iter().chain(settings.skip.iter().filter(|kind| !self.header.skipped.contains(kind)));
        let settings = &Settings { skip: skip.copied().collect(), ..settings.clone() };
        let mut score = Score::new(&self.header.interface, settings, subject, report)?;
        score.report.reference = format!("a recording of {}", self.header.reference);
        match subject.export.load(subject.runtime) {
            Ok(mut onnx) => self.replay(&mut onnx, settings, &mut score),
            Err(error) => return diagnose::load_failure(subject, &error, score),
        }
        if score.conclude().is_some() {
            let mut scratch = Report::default();
            let mut again = Score::new(&self.header.interface, settings, subject, &mut scratch)?;
            subject
                .export
                .load(&subject.runtime.unoptimised())
                .into_iter()
                .for_each(|mut plain| self.replay(&mut plain, settings, &mut again));
            again.conclude();
            score.report.blame = Some(if scratch.passed { Blame::Optimiser } else { Blame::Graph });
            score.report.condition = diagnose::condition(score.report);
            score
                .report
                .notes
                .push("to find the module that diverges, verify against the model in place of the recording".into());
        }
        Ok(())
    }

    fn replay(&self, onnx: &mut dyn Backend, settings: &Settings, score: &mut Score<'_>) {
        for (case, entries) in self.header.cases.iter().filter(|(case, _)| settings.allows(case.kind)) {
            let steps = score.run(&mut case.clone(), onnx);
            for entry in entries {
                let Some((feed, outputs)) = steps.get(entry.step) else { continue };
                let output = self.header.interface.outputs_of(feed.stage).find(|output| output.name == entry.output);
                let Some((output, array)) = output.zip(outputs.get(&entry.output)) else { continue };
                let Some(values) = score.usable(case, entry.step, &key(output), array, &entry.shape) else { continue };
                let indices = &self.indices[entry.kept.clone()];
                let onnx: Vec<_> = indices.iter().map(|&at| values[at as usize]).collect();
                let (reference, all) = (&self.singles[entry.kept.clone()], 0..onnx.len());
                let pair = Pair {
                    output,
                    shape: &entry.shape,
                    onnx: &onnx,
                    reference,
                    blocks: std::slice::from_ref(&all),
                    sampled: Some(indices),
                };
                let is_beyond = score.observe(case, &pair);
                let distance = score.judge.refine(&pair, &self.doubles[entry.kept.clone()], is_beyond);
                score.judge.raise_floor(&key(output), entry.floor);
                if is_beyond {
                    score.suspect(case, entry.step, key(output), distance);
                }
            }
        }
    }
}

/// Up to `count` elements: one at random from each of as many equal stretches, so that every token has its share.
fn spread_over(blocks: &[Range<usize>], count: usize, random: &mut ChaCha8Rng) -> Vec<usize> {
    let length = blocks.first().map_or(0, Range::len);
    let (total, count) = (blocks.len() * length, count.min(blocks.len() * length));
    let picks = (0..count).map(|part| random.random_range(part * total / count..(part + 1) * total / count));
    picks.map(|at| blocks[at / length].start + at % length).collect()
}

/// Axes compare as fixed or dynamic. An output may leave open what is pinned, since tracers infer few shapes.
fn changes(side: &str, pinned: &[Value], actual: &[Value]) -> Vec<String> {
    let same_axis = |(old, new): (&Axis, &Axis)| match (old, new) {
        (Axis::Fixed(old), Axis::Fixed(new)) => old == new,
        (Axis::Fixed(_), Axis::Dynamic(_)) => side == "output",
        (Axis::Dynamic(_), new) => matches!(new, Axis::Dynamic(_)),
    };
    let same = |old: &Value, new: &Value| {
        let axes = old.axes.as_ref().zip(new.axes.as_ref());
        old.element == new.element
            && axes.map_or(side == "output", |(old, new)| old.len() == new.len() && old.iter().zip(new).all(same_axis))
    };
    let changed = pinned.iter().filter_map(|old| match actual.iter().find(|new| new.name == old.name) {
        None => Some(format!("the pinned {side} {old} is gone")),
        Some(new) => (!same(old, new)).then(|| format!("the pinned {side} {old} is now {new}")),
    });
    let added = actual.iter().filter(|new| pinned.iter().all(|old| old.name != new.name));
    changed.chain(added.map(|new| format!("the {side} {new} is not in the pinned signature"))).collect()
}
