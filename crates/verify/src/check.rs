//! Runs the cases on a live reference and on an export.

use std::slice;

use lockstep_error::Result;
use lockstep_graph::{Arithmetic, Array, Backend, Model, Reference};
use lockstep_session::{Export, Runtime};

use crate::cases::{Step, run_all};
use crate::judge::key;
use crate::report::Report;
use crate::score::Score;
use crate::{Case, CaseKind, Plan, diagnose, samples};

/// The export under test.
pub struct Subject<'a> {
    pub export: &'a Export,
    pub runtime: &'a Runtime,
}

/// A check against a reference that runs now.
pub struct Live<'a> {
    pub(crate) model: &'a Model,
    pub(crate) plan: Plan<'a>,
    pub(crate) reference: &'a mut dyn Reference,
}

/// Such a check, once the reference has run the cases.
pub struct Prepared<'a> {
    live: Live<'a>,
    expected: Vec<Vec<Step>>,
}

impl Prepared<'_> {
    /// Fills in `report`. `loaded` is the subject's sessions, or why there are none.
    pub fn check(self, subject: &Subject<'_>, loaded: Result<&mut dyn Backend>, report: &mut Report) -> Result<()> {
        let Self { mut live, expected } = self;
        let mut score = Score::new(live.plan.interface, live.plan.settings, subject, report)?;
        score.report.reference = live.reference.describe();
        score.report.truncated += live.plan.truncated;
        let onnx = match loaded {
            Ok(onnx) => onnx,
            Err(error) => return diagnose::load_failure(subject, &error, score),
        };

        let mut refined = Vec::new();
        for (mut case, expected) in live.plan.cases.clone().into_iter().zip(expected) {
            let actual = score.run(&mut case, onnx);
            refined.push(live.hold(&mut score, &mut case, &expected, &actual)?);
        }
        live.finish_floors(&mut score, &mut refined)?;
        if let Some(file) = &live.plan.settings.samples {
            samples::check(&mut live, onnx, file, &mut score)?;
            live.finish_floors(&mut score, &mut refined)?;
        }
        let failure = score.conclude();
        diagnose::explain(&mut live, subject, onnx, failure, &mut score)
    }
}

impl<'a> Live<'a> {
    pub fn new(model: &'a Model, plan: Plan<'a>, reference: &'a mut dyn Reference) -> Self {
        Self { model, plan, reference }
    }

    /// Computes the reference's side, which needs no export yet.
    pub fn prepare(mut self) -> Result<Prepared<'a>> {
        let mut cases = std::mem::take(&mut self.plan.cases);
        let expected = self.run_fast(&mut cases)?;
        // A run may have added generated tokens.
        self.plan.cases = cases;
        // It is needed again only for samples or after a failure, and the export needs the memory.
        self.reference.rest();
        Ok(Prepared { live: self, expected })
    }

    /// Compares one case. If it is beyond tolerance, the reference runs it again in plain f32, and if need be in f64.
    /// Returns whether it came to that.
    pub(crate) fn hold(
        &mut self,
        score: &mut Score<'_>,
        case: &mut Case,
        expected: &[Step],
        actual: &[Step],
    ) -> Result<bool> {
        let mut is_close = true;
        score.for_each_pair(case, expected, actual, |score, _, pair| is_close = is_close && score.judge.is_close(pair));
        let careful = if is_close { None } else { Some(case.run(self.reference, self.plan.interface)?) };
        let (expected, mut beyond) = (careful.as_deref().unwrap_or(expected), Vec::new());
        score.for_each_pair(case, expected, actual, |score, step, pair| {
            beyond.extend(score.observe(case, pair).then(|| (step, key(pair.output))));
        });
        if case.kind == CaseKind::Cache {
            score.compare_continuations(expected, actual);
        }
        let exact =
            if beyond.is_empty() { None } else { self.in_f64(slice::from_mut(case))?.map(|steps| steps.concat()) };
        let Some(exact) = exact else {
            beyond.into_iter().for_each(|(step, key)| score.suspect(case, step, key, f64::INFINITY));
            return Ok(false);
        };
        score.for_each_pair(case, expected, actual, |score, step, pair| {
            let was_beyond = beyond.contains(&(step, key(pair.output)));
            if let Some(Array::F64(exact)) = exact[step].1.get(&pair.output.name) {
                let distance = score.judge.refine(pair, exact.as_slice().unwrap_or_default(), was_beyond);
                if was_beyond {
                    score.suspect(case, step, key(pair.output), distance);
                }
            }
        });
        Ok(true)
    }

    pub(crate) fn in_f64(&mut self, cases: &mut [Case]) -> Result<Option<Vec<Vec<Step>>>> {
        let exact =
            self.reference.compute_in(Arithmetic::Double).then(|| run_all(cases, self.reference, self.plan.interface));
        self.reference.compute_in(Arithmetic::Single);
        exact.transpose()
    }

    pub(crate) fn run_fast(&mut self, cases: &mut [Case]) -> Result<Vec<Vec<Step>>> {
        self.reference.compute_in(Arithmetic::Fast);
        let steps = run_all(cases, self.reference, self.plan.interface);
        self.reference.compute_in(Arithmetic::Single);
        steps
    }

    /// An output's rounding error is the largest over all cases. More cases can only raise it, so they are run only
    /// while that could matter.
    fn finish_floors(&mut self, score: &mut Score<'_>, refined: &mut [bool]) -> Result<()> {
        for (mut case, is_refined) in self.plan.cases.clone().into_iter().zip(refined) {
            if !score.judge.is_in_doubt() || std::mem::replace(is_refined, true) {
                continue;
            }
            let single = case.run(self.reference, self.plan.interface)?;
            let Some(exact) = self.in_f64(slice::from_mut(&mut case))?.map(|steps| steps.concat()) else { break };
            score.for_each_pair(&case, &single, &single, |score, step, pair| {
                if let Some(Array::F64(exact)) = exact[step].1.get(&pair.output.name) {
                    score.judge.refine(pair, exact.as_slice().unwrap_or_default(), false);
                }
            });
        }
        Ok(())
    }
}
