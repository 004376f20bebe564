//! All that a check has found so far.

use lockstep_error::{Error, Result};
use lockstep_graph::{Array, Backend, Stage, names};

use crate::cases::{Step, next_tokens};
use crate::frame::Frame;
use crate::judge::{Judge, Key, Pair, ROUNDING_FACTOR, Thresholds, key};
use crate::report::{CaseReport, Report};
use crate::{Case, CaseKind, Interface, Settings, Subject, compare, settings};

/// A call whose output was beyond tolerance, or that went wrong in another way.
#[derive(Clone)]
pub struct Suspect {
    pub case: Case,
    pub step: usize,
    /// Nothing if the call gave no values to compare.
    pub key: Option<Key>,
    /// From the f64 result.
    distance: f64,
}

/// The same against a live reference and a recording.
pub struct Score<'a> {
    interface: &'a Interface,
    pub judge: Judge<'a>,
    pub report: &'a mut Report,
    suspects: Vec<Suspect>,
}

impl<'a> Score<'a> {
    pub fn new(
        interface: &'a Interface,
        settings: &'a Settings,
        subject: &Subject<'_>,
        report: &'a mut Report,
    ) -> Result<Self> {
        let is_known =
            |pattern: &&String| interface.outputs.iter().any(|output| settings::names(pattern, &output.name));
        if let Some(pattern) = settings.output_tolerances.keys().find(|pattern| !is_known(pattern)) {
            return Err(Error::input(format!("there is a tolerance for {pattern:?}, which names no output")));
        }
        let reduced = subject
            .export
            .parts
            .iter()
            .filter_map(|part| part.reduced_precision())
            .min_by_key(|element| element.size())
            .map(Thresholds::of);
        report.start(interface.task, subject.runtime);
        report.skipped.clone_from(&settings.skip);
        if let Some(least) = reduced {
            report.precision = least.name.into();
            report.notes.push(format!(
                "{} cannot meet fp32 tolerances, so unless you give some, each output needs a cosine of {} ({} for a layer's) and a length within {}%, and {}% of clear decisions must agree",
                least.name, least.cosine, least.layer_cosine, 100.0 * least.scale, 100.0 * least.agreement,
            ));
        }
        let masks = [(Stage::Whole, names::ATTENTION_MASK), (Stage::FirstStep, names::ENCODER_ATTENTION_MASK)];
        for (stage, mask) in masks.into_iter().take(if interface.has_encoder() { 2 } else { 1 }) {
            if settings.serves_padding() && subject.export.part(stage).input(mask).is_none() {
                report.problem(format!("the graph has no {mask} input, so padding changes its results; if you never pad, pass --skip padding"));
            }
        }
        Ok(Self { interface, judge: Judge::new(settings, reduced), report, suspects: Vec::new() })
    }

    /// The export's side of a case. If the graph fails on it, that is noted and there are no steps.
    pub fn run(&mut self, case: &mut Case, onnx: &mut dyn Backend) -> Vec<Step> {
        if self.report.cases.last().is_none_or(|last| last.name != case.name) {
            let (name, shape, text) = (case.name.clone(), case.shape(), case.text.clone());
            self.report.cases.push(CaseReport { name, kind: case.kind, shape, text, passed: true, max_abs: 0.0 });
        }
        case.run(onnx, self.interface).unwrap_or_else(|error| {
            self.fault(case, 0, None, format!("with {} at {:?}: {error}", case.name, case.shape()));
            Vec::new()
        })
    }

    /// The export's values for an output, if they are finite and of the right shape. Otherwise that is noted.
    pub fn usable<'v>(
        &mut self,
        case: &Case,
        step: usize,
        name: &Key,
        array: &'v Array,
        shape: &[usize],
    ) -> Option<&'v [f32]> {
        let Array::F32(values) = array else { return None };
        let values = values.as_slice()?;
        if array.shape() != shape {
            self.fault(
                case,
                step,
                None,
                format!("{} has the shape {:?}, not {shape:?}, with {}", name.1, array.shape(), case.name),
            );
        } else if !compare::is_finite(values) {
            self.fault(case, step, Some(name.clone()), format!("{} holds NaN or infinity with {}", name.1, case.name));
        } else {
            return Some(values);
        }
        None
    }

    pub fn for_each_pair(
        &mut self,
        case: &Case,
        expected: &[Step],
        actual: &[Step],
        mut each: impl FnMut(&mut Self, usize, &Pair<'_>),
    ) {
        let interface = self.interface;
        for (step, ((feed, expected), (_, actual))) in expected.iter().zip(actual).enumerate() {
            let frame = Frame::of(feed, interface.facts.blind_padding);
            for output in interface.outputs_of(feed.stage) {
                let (Some(Array::F32(reference)), Some(array)) = (expected.get(&output.name), actual.get(&output.name))
                else {
                    continue;
                };
                let shape = reference.shape();
                if shape.len() == output.axes.len()
                    && let Some((onnx, reference)) =
                        self.usable(case, step, &key(output), array, shape).zip(reference.as_slice())
                {
                    each(
                        self,
                        step,
                        &Pair {
                            output,
                            shape,
                            onnx,
                            reference,
                            blocks: &frame.blocks(&output.axes, shape),
                            sampled: None,
                        },
                    );
                }
            }
        }
    }

    /// Returns whether any element is beyond tolerance.
    pub fn observe(&mut self, case: &Case, pair: &Pair<'_>) -> bool {
        let (largest, is_beyond) = self.judge.observe(&case.name, pair);
        self.report.cases.last_mut().into_iter().for_each(|last| last.max_abs = last.max_abs.max(largest));
        is_beyond
    }

    /// The export was fed the reference's own continuation, so where each of its tops agrees, it writes the same text.
    /// A top can differ only by a near tie, unless the logits fail too.
    pub fn compare_continuations(&mut self, expected: &[Step], actual: &[Step]) {
        let tops = |steps: &[Step]| steps.iter().flat_map(|(_, outputs)| next_tokens(outputs)).collect::<Vec<_>>();
        let (ours, theirs) = (tops(actual), tops(expected));
        if !ours.is_empty() {
            let same = ours.iter().zip(&theirs).filter(|(ours, theirs)| ours == theirs).count();
            self.report.agreement.insert("greedy_continuation".into(), same as f64 / theirs.len() as f64);
        }
    }

    fn fault(&mut self, case: &Case, step: usize, key: Option<Key>, problem: String) {
        if !self.suspects.iter().any(|suspect| suspect.case.name == case.name && suspect.distance.is_infinite()) {
            self.report.problem(problem);
            self.suspects.push(Suspect { case: case.clone(), step, key, distance: f64::INFINITY });
        }
    }

    /// Only the worst call of a case is kept for each output, so that memory stays flat over samples.
    pub fn suspect(&mut self, case: &Case, step: usize, key: Key, distance: f64) {
        let new = Suspect { case: case.clone(), step, key: Some(key), distance };
        let is_same = |old: &&mut Suspect| (&old.case.name, old.step, &old.key) == (&new.case.name, step, &new.key);
        match self.suspects.iter_mut().find(is_same) {
            Some(old) if old.distance < distance => *old = new,
            Some(_) => {}
            None => self.suspects.push(new),
        }
    }

    /// Settles the verdict. Returns the smallest call that fails.
    pub fn conclude(&mut self) -> Option<Suspect> {
        self.suspects
            .retain(|suspect| suspect.key.as_ref().is_none_or(|key| suspect.distance >= self.judge.allowance(key)));
        for case in &mut self.report.cases {
            case.passed = self.suspects.iter().all(|suspect| suspect.case.name != case.name);
        }
        let report = &mut *self.report;
        report.outputs = self.judge.reports();
        if report.outputs.is_empty() && report.problems.is_empty() {
            report.problem("no output could be compared".into());
        }
        if report.outputs.iter().any(|output| output.passed && output.rounding.is_some()) {
            report.notes.push(format!(
                "some differences are beyond the default tolerances and pass as rounding: the export is at most {ROUNDING_FACTOR} times as far from libtorch's f64 as libtorch's own f32 is"
            ));
        }
        report.passed = report.problems.is_empty() && report.outputs.iter().all(|output| output.passed);
        let size = |suspect: &&Suspect| {
            (suspect.case.kind != CaseKind::Plain, suspect.case.shape().iter().product::<usize>(), suspect.step)
        };
        let smallest = self.suspects.iter().min_by_key(size).cloned().filter(|_| !report.passed);
        report.failing_case = smallest.as_ref().map(|suspect| suspect.case.clone());
        smallest
    }
}
