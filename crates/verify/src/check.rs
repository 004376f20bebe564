//! Runs the cases on a live reference and on an export.

use lockstep_error::Result;
use lockstep_graph::{Arithmetic, Array, Backend, Model, Reference};
use lockstep_session::{Export, Runtime};

use crate::cases::Step;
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
    /// The reference's results for the first cases.
    expected: Vec<Vec<Step>>,
}

impl<'a> Live<'a> {
    pub fn new(model: &'a Model, plan: Plan<'a>, reference: &'a mut dyn Reference) -> Self {
        Self { model, plan, reference, expected: Vec::new() }
    }

    /// Computes the reference's side, which needs no export yet.
    pub fn prepare(&mut self) -> Result<()> {
        for at in self.expected.len()..self.plan.cases.len() {
            let mut case = self.plan.cases[at].clone();
            let steps = self.run_fast(&mut case)?;
            self.expected.push(steps);
            // A run may have added generated tokens.
            self.plan.cases[at] = case;
        }
        // It is needed again only for samples or after a failure, and the export needs the memory.
        self.reference.rest();
        Ok(())
    }

    /// Fills in `report`. `loaded` is the subject's sessions, or why there are none.
    pub fn check(mut self, subject: &Subject<'_>, loaded: Result<&mut dyn Backend>, report: &mut Report) -> Result<()> {
        self.prepare()?;
        let mut score = Score::new(self.plan.interface, self.plan.settings, subject, report)?;
        score.report.reference = self.reference.describe();
        score.report.truncated += self.plan.truncated;
        let onnx = match loaded {
            Ok(onnx) => onnx,
            Err(error) => return diagnose::load_failure(subject, &error, score),
        };

        let mut refined = Vec::new();
        for (mut case, expected) in self.plan.cases.clone().into_iter().zip(std::mem::take(&mut self.expected)) {
            let actual = score.run(&mut case, onnx);
            refined.push(self.hold(&mut score, &mut case, &expected, &actual)?);
        }
        self.finish_floors(&mut score, &mut refined)?;
        if let Some(file) = &self.plan.settings.samples {
            samples::check(&mut self, onnx, file, &mut score)?;
            self.finish_floors(&mut score, &mut refined)?;
        }
        let failure = score.conclude();
        diagnose::explain(&mut self, subject, onnx, failure, &mut score)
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
        let exact = if beyond.is_empty() { None } else { self.in_f64(case)? };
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

    pub(crate) fn in_f64(&mut self, case: &mut Case) -> Result<Option<Vec<Step>>> {
        let exact =
            self.reference.compute_in(Arithmetic::Double).then(|| case.run(self.reference, self.plan.interface));
        self.reference.compute_in(Arithmetic::Single);
        exact.transpose()
    }

    pub(crate) fn run_fast(&mut self, case: &mut Case) -> Result<Vec<Step>> {
        self.reference.compute_in(Arithmetic::Fast);
        let steps = case.run(self.reference, self.plan.interface);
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
            let Some(exact) = self.in_f64(&mut case)? else { break };
            score.for_each_pair(&case, &single, &single, |score, step, pair| {
                if let Some(Array::F64(exact)) = exact[step].1.get(&pair.output.name) {
                    score.judge.refine(pair, exact.as_slice().unwrap_or_default(), false);
                }
            });
        }
        Ok(())
    }
}
