//! Runs the cases on a live reference and on an export.

use std::borrow::Cow;
use std::slice;

use lockstep_error::{Error, Result};
use lockstep_interface::{Arithmetic, Array, Arrays, Backend, Port, Reference};

use crate::cases::{Step, run_all};
use crate::findings::{Findings, Outcome};
use crate::gates::Gates;
use crate::judge::Rule;
use crate::measure::{self, Comparison, FiniteRange, Measurement};
use crate::rejections::reject_nan;
use crate::report::Report;
use crate::ties;
use crate::{Case, CaseKind, Plan, Subject, Tolerance, diagnose, samples};

pub(crate) const NO_F64: &str =
    "the model does not run in f64, so rounding cannot be told from a fault; --verbose shows why";

/// A check against a reference that runs now.
pub struct LiveCheck<'a> {
    pub(crate) plan: Plan<'a>,
    pub(crate) reference: &'a mut (dyn Reference + 'static),
    /// Whether the findings know how the first case rounds. That costs a run in f64, which most checks never need.
    pub(crate) has_rounding_baseline: bool,
}

/// Such a check, once the reference has run the cases.
pub struct Prepared<'a> {
    check: LiveCheck<'a>,
    expected: Vec<Vec<Step>>,
    gates: Gates<'a>,
}

impl<'a> Prepared<'a> {
    /// Fills in `report`. `loaded` is the subject's sessions, or why there are none.
    pub fn check(self, subject: Subject<'a>, loaded: Result<&mut dyn Backend>, report: &'a mut Report) -> Result<()> {
        let Self { mut check, expected, gates } = self;
        let mut findings = Findings::new(check.plan.interface, check.plan.settings, subject, report)?;
        findings.report.reference = check.reference.describe();
        findings.report.rerun = check.reference.abilities().rerun.unwrap_or_default();
        findings.report.untried.clone_from(&check.plan.rejected);
        findings.report.truncated += check.plan.truncated;
        findings.report.notes.extend(check.plan.notes());
        let export = match loaded {
            Ok(export) => export,
            Err(error) => return diagnose::load_failure(error, &mut findings),
        };
        for (mut case, mut expected) in check.plan.cases.clone().into_iter().zip(expected) {
            let actual = findings.run_export(&mut case, export);
            let outcomes = check.compare(&mut findings, &mut case, &mut expected, &actual)?;
            findings.add(&case, outcomes);
            if case.kind == CaseKind::Cache {
                findings.compare_continuations(&expected, &actual);
            }
        }
        if let Some(file) = &check.plan.settings.samples {
            samples::check(&mut check, export, file, &mut findings)?;
        }
        let failure = findings.conclude();
        gates.apply(subject.precisions.whole, findings.report)?;
        diagnose::explain(&mut check, export, failure, &mut findings)
    }
}

impl<'a> LiveCheck<'a> {
    pub fn new(plan: Plan<'a>, reference: &'a mut (dyn Reference + 'static)) -> Self {
        Self { plan, reference, has_rounding_baseline: false }
    }

    /// Computes the reference's side, which needs no export yet.
    pub fn prepare(mut self) -> Result<Prepared<'a>> {
        let gates = Gates::new(self.plan.interface, self.plan.settings, self.plan.settings.samples.is_some(), false)?;
        if self.reference.abilities().may_reject {
            return self.run_accepted_cases().map(|expected| Prepared { check: self, expected, gates });
        }
        let mut cases = std::mem::take(&mut self.plan.cases);
        let expected = self.run_reference(&mut cases, Arithmetic::FastAtRealTokens)?;
        // A run may have added generated tokens.
        self.plan.cases = cases;
        // It is needed again only for samples or after a failure, and the export needs the memory.
        self.reference.release();
        Ok(Prepared { check: self, expected, gates })
    }

    /// Each case's steps. Outside this, the reference is left in plain f32.
    pub(crate) fn run_reference(&mut self, cases: &mut [Case], arithmetic: Arithmetic) -> Result<Vec<Vec<Step>>> {
        self.reference.set_arithmetic(arithmetic);
        let steps = run_all(cases, self.reference, self.plan.interface);
        self.reference.set_arithmetic(Arithmetic::Single);
        let steps = steps?;
        if self.reference.abilities().may_reject {
            reject_nan(steps.iter().flatten())?;
        }
        Ok(steps)
    }

    pub(crate) fn run_case(&mut self, case: &mut Case, arithmetic: Arithmetic) -> Result<Vec<Step>> {
        Ok(self.run_reference(slice::from_mut(case), arithmetic)?.into_iter().flatten().collect())
    }

    /// Measures a case against the `expected` result of a fast run. What fails that way, and by more than the first
    /// case's rounding explains, gets the reference's plain f32, which then takes the place of `expected`. What is
    /// still beyond the tolerance gets its f64 too.
    pub(crate) fn compare(
        &mut self,
        findings: &mut Findings<'a>,
        case: &mut Case,
        expected: &mut Vec<Step>,
        actual: &[Step],
    ) -> Result<Vec<Outcome<'a>>> {
        let outcomes = self.measure_steps(findings, case, expected, actual, None)?;
        if case.kind == CaseKind::Plain && !self.has_rounding_baseline {
            findings.set_baselines(&outcomes);
        }
        if findings.all_pass(&outcomes) {
            return Ok(outcomes);
        }

        if self.may_be_rounding(findings, &outcomes) && !self.has_rounding_baseline {
            self.add_rounding_baseline(findings)?;
            if findings.all_pass(&outcomes) {
                return Ok(outcomes);
            }
        }

        tracing::info!("{} does not pass at once, so the reference computes it again without shortcuts", case.name);
        *expected = self.run_case(case, Arithmetic::Single)?;
        let outcomes = self.measure_steps(findings, case, expected, actual, None)?;
        if !self.may_be_rounding(findings, &outcomes) {
            return Ok(outcomes);
        }

        let Some(exact) = self.run_unless_rejected(case, Arithmetic::Double)? else {
            findings.note_once(NO_F64);
            return Ok(outcomes);
        };
        let mut outcomes = self.measure_steps(findings, case, expected, actual, Some(&exact))?;
        if !findings.all_pass(&outcomes) && !self.has_rounding_baseline {
            self.add_rounding_baseline(findings)?;
        }
        self.add_rounding_of_rows_alone(findings, case, &mut outcomes)?;
        Ok(outcomes)
    }

    /// Whether elements are beyond a tolerance, and the reference can tell how it rounds.
    fn may_be_rounding(&self, findings: &Findings<'a>, outcomes: &[Outcome<'a>]) -> bool {
        let is_beyond_tolerance = |outcome: &Outcome<'_>| {
            matches!(findings.rule(outcome.stage, outcome.port), Rule::Elementwise(_))
                && outcome.measured.as_ref().is_ok_and(|found| found.differences.beyond > 0)
        };
        outcomes.iter().any(is_beyond_tolerance) && self.reference.abilities().rerun.is_some()
    }

    pub(crate) fn measure_steps(
        &self,
        findings: &Findings<'a>,
        case: &Case,
        expected: &[Step],
        actual: &[Step],
        exact: Option<&[Step]>,
    ) -> Result<Vec<Outcome<'a>>> {
        let mut outcomes = Vec::new();
        for (step, (expected, actual)) in expected.iter().zip(actual).enumerate() {
            let stage = expected.call.stage;
            let is_proven = findings.report.has_proven_graph();
            let untied = ties::break_as_reference(&expected.outputs, &actual.outputs, is_proven);
            let untied = untied.map(|outputs| Step { call: actual.call.clone(), outputs });
            let actual = untied.as_ref().unwrap_or(actual);
            for port in &self.plan.interface.ports(stage)?.outputs {
                // An output that the export lacks was dealt with when its names were matched.
                if findings.subject().export.part(stage).output(&port.name).is_none() {
                    continue;
                }
                let sides = Sides {
                    export: actual.floats(&port.name)?,
                    shape: actual.output(&port.name)?.shape(),
                    reference: expected.floats(&port.name)?,
                    expected_shape: expected.output(&port.name)?.shape(),
                    exact: exact.and_then(|steps| steps.get(step)).map(|step| step.doubles(&port.name)).transpose()?,
                };
                let (tolerance, rule) =
                    (self.plan.settings.tolerance_of(port), findings.rule(expected.call.stage, port));
                let mut measured = sides.measure(port, &expected.call.inputs, tolerance, &rule)?;
                if let Ok(found) = &mut measured {
                    case.mark(found);
                }
                outcomes.push(Outcome { step, stage, port, measured });
            }
        }
        Ok(outcomes)
    }
}

/// One output of one call, whole.
struct Sides<'a> {
    export: &'a [f32],
    shape: &'a [usize],
    reference: &'a [f32],
    expected_shape: &'a [usize],
    exact: Option<&'a [f64]>,
}

impl Sides<'_> {
    /// The inner error is the export's fault.
    fn measure(
        &self,
        port: &Port,
        inputs: &Arrays,
        tolerance: Tolerance,
        rule: &Rule,
    ) -> Result<Result<Measurement, String>> {
        let Self { shape, expected_shape, .. } = *self;
        if shape != expected_shape {
            return Ok(Err(wrong_shape(port, shape, expected_shape)));
        }
        let positions = port.positions(inputs, shape)?;
        let (mut export, mut reference) = (Cow::Borrowed(self.export), Cow::Borrowed(self.reference));
        if !measure::is_finite(self.export) || !measure::is_finite(self.reference) {
            let range = FiniteRange::of(self.reference);
            let not_finite = |index: usize| Some(self.reference[index]).filter(|value| !value.is_finite());
            match measure::replace_infinities(self.export, not_finite, positions.array_indices(), range) {
                Ok(finite) => export = finite.into(),
                Err(index) => {
                    return Ok(Err(not_finite_mismatch(port, shape, index, self.export[index], not_finite(index))));
                }
            }
            reference = self.reference.iter().map(|&value| range.clamp(value)).collect();
        }
        let (export, reference) = (positions.select(&export), positions.select(&reference));
        let comparison = Comparison { port, shape, positions: &positions, export: &export, reference: &reference };
        let mut found = comparison.measure(tolerance, self.exact.map(|exact| positions.select(exact)).as_deref());
        if matches!(rule, Rule::Lossy(_)) {
            found.decisions = comparison.decisions();
        }
        Ok(Ok(found))
    }
}

pub(crate) fn wrong_shape(port: &Port, shape: &[usize], expected: &[usize]) -> String {
    format!("{} has the shape {shape:?}, not {expected:?},", port.name)
}

pub(crate) fn not_finite_mismatch(
    port: &Port,
    shape: &[usize],
    index: usize,
    export: f32,
    reference: Option<f32>,
) -> String {
    let (name, index) = (&port.name, measure::unravel(index, shape));
    match reference {
        Some(reference) => format!("{name} holds {export} at {index:?}, where the reference holds {reference},"),
        None => format!("{name} holds NaN or infinity ({export} at {index:?})"),
    }
}

impl Step {
    pub(crate) fn output(&self, name: &str) -> Result<&Array> {
        self.outputs.get(name).ok_or_else(|| Error::environment(format!("one side of the check gave no {name}")))
    }

    pub(crate) fn floats(&self, name: &str) -> Result<&[f32]> {
        let values = if let Array::F32(values) = self.output(name)? { values.as_slice() } else { None };
        values.ok_or_else(|| Error::input(format!("the reference's {name} is not of floats")))
    }

    pub(crate) fn doubles(&self, name: &str) -> Result<&[f64]> {
        let values = if let Array::F64(values) = self.output(name)? { values.as_slice() } else { None };
        values.ok_or_else(|| Error::environment(format!("the reference's {name} is not in f64")))
    }
}
