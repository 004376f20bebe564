//! Runs a recording's cases on an export, and measures it against what was kept.

use std::borrow::Cow;

use lockstep_error::Result;
use lockstep_interface::{Backend, Meaning, Port, Positions, Vector};
use lockstep_text::Tokenizer;

use super::file::damaged;
use super::{RecordedOutput, Recording, Summary};
use crate::cases::Step;
use crate::check::{not_finite_mismatch, wrong_shape};
use crate::findings::{Findings, Outcome};
use crate::gates::Gates;
use crate::judge::Rule;
use crate::measure::{self, CLEAR_MARGIN, Comparison, Decisions, FiniteRange, Measurement};
use crate::report::{Blame, Report};
use crate::{Case, CaseKind, Settings, Subject, diagnose, remedies, tables};

impl Recording {
    /// The `tokenizer` only spells out the tokens of samples that changed.
    pub fn check(
        &self,
        subject: Subject<'_>,
        tokenizer: Option<&Tokenizer>,
        settings: &Settings,
        report: &mut Report,
    ) -> Result<()> {
        let header = &self.header;
        let gates = Gates::new(&header.interface, settings, self.has_samples(), true)?;
        let mut settings = settings.clone();
        settings.skip.retain(|kind| !header.skipped.contains(kind));
        settings.skip.splice(..0, header.skipped.iter().copied());
        report.reference = format!("a recording of {}", header.reference);
        report.notes.extend(header.notes.iter().cloned());
        report.untried.clone_from(&header.untried);
        report.rerun = header.rerun;
        report.samples_file.clone_from(&header.samples_file);
        report.left_out.clone_from(&header.left_out);
        tables::check(&header.tables, subject, &settings, report)?;

        let mut findings = Findings::new(&header.interface, &settings, subject, report)?;
        match subject.export.load(subject.runtime) {
            Ok(mut export) => {
                findings.report.provider.clone_from(&export.placement);
                self.replay(&mut export, &settings, &mut findings)?;
                self.replay_samples(&mut export, tokenizer, &settings, &mut findings)?;
            }
            Err(error) => return diagnose::load_failure(error, &mut findings),
        }
        let failure = findings.conclude();
        gates.apply(subject.precisions.whole, report)?;
        let Some(failure) = failure else {
            return diagnose::require_same_weights(|| Ok(header.weights.clone()), subject, report);
        };

        let passes = |other: &mut dyn Backend| self.passes(other, subject, &settings, failure.case.is_batch_of_samples);
        report.blame = Some(diagnose::blame(subject, passes)?);
        report.condition = diagnose::condition(report);
        if report.blame == Some(Blame::Graph) && failure.output.is_some() {
            diagnose::compare_weights(&header.weights, subject, report)?;
        }
        if report.blame != Some(Blame::Weights) {
            // A recorded case stays as it is, so every kind that fails must go.
            let covers_all =
                |kinds: &Vec<CaseKind>| report.cases.iter().all(|case| case.passed || kinds.contains(&case.kind));
            let kinds = remedies::skips_to_try(report).into_iter().find(covers_all);
            report.advice.extend(kinds.map(|kinds| remedies::skip_advice(&kinds)));
        }
        remedies::advise_on_outputs(report, &settings, subject.precisions.whole);
        Ok(())
    }

    fn passes(
        &self,
        export: &mut dyn Backend,
        subject: Subject<'_>,
        settings: &Settings,
        with_samples: bool,
    ) -> Result<bool> {
        let mut scratch = Report::default();
        let mut findings = Findings::new(&self.header.interface, settings, subject, &mut scratch)?;
        self.replay(export, settings, &mut findings)?;
        if with_samples {
            self.replay_samples(export, None, settings, &mut findings)?;
        }
        Ok(findings.conclude().is_none())
    }

    fn replay<'a>(&'a self, export: &mut dyn Backend, settings: &Settings, findings: &mut Findings<'a>) -> Result<()> {
        for recorded in self.header.cases.iter().filter(|recorded| settings.allows(recorded.case.kind)) {
            let steps = findings.run_export(&mut recorded.case.clone(), export);
            let outcomes = self.measure_case(&recorded.case, &recorded.outputs, &steps, settings, findings)?;
            if recorded.case.kind == CaseKind::Plain {
                findings.set_baselines(&outcomes);
            }
            findings.add(&recorded.case, outcomes);
        }
        Ok(())
    }

    /// `steps` are the export's.
    pub(super) fn measure_case<'a>(
        &'a self,
        case: &Case,
        outputs: &[RecordedOutput],
        steps: &[Step],
        settings: &Settings,
        findings: &Findings<'a>,
    ) -> Result<Vec<Outcome<'a>>> {
        let mut outcomes = Vec::new();
        for output in outputs {
            // The graph failed, or its signature lacks the output. Either is in the report already.
            let Some(step) = steps.get(output.step).filter(|step| step.outputs.contains_key(&output.name)) else {
                continue;
            };
            let stage = step.call.stage;
            let port = self.header.interface.ports(stage)?.output(&output.name);
            let port = port.ok_or_else(|| damaged(format!("{} is not among its outputs", output.name)))?;
            let mut measured = self.measure(output, port, step, settings, &findings.rule(stage, port))?;
            if let Ok(found) = &mut measured {
                case.mark(found);
            }
            outcomes.push(Outcome { step: output.step, stage, port, measured });
        }
        Ok(outcomes)
    }

    /// The inner error is the export's fault.
    fn measure(
        &self,
        output: &RecordedOutput,
        port: &Port,
        step: &Step,
        settings: &Settings,
        rule: &Rule,
    ) -> Result<Result<Measurement, String>> {
        let shape = step.output(&port.name)?.shape();
        if shape != output.shape {
            return Ok(Err(wrong_shape(port, shape, &output.shape)));
        }
        let positions = port.positions(&step.call.inputs, shape)?;
        let values = match finite_values(output, port, &positions, step.floats(&port.name)?) {
            Ok(values) => values,
            Err(problem) => return Ok(Err(problem)),
        };

        let mut sample = KeptElements::default();
        let (width, row_length) =
            (shape.last().copied().unwrap_or(1), values.len() / shape.first().map_or(1, |&rows| rows.max(1)));
        let mut kept = output.kept.clone().peekable();
        while let Some(&first) = kept.peek() {
            let vector = self.indices[first] as usize / width;
            while let Some(at) = kept.next_if(|&at| self.indices[at] as usize / width == vector) {
                let index = self.indices[at] as usize;
                sample.push(index, values[index], self.values[at], self.exact[at]);
            }
            sample.end_vector(vector * width / row_length);
        }
        let is_whole = output.kept.len() == positions.count();
        let is_lossy = matches!(rule, Rule::Lossy(_));
        let mut decisions = Decisions::default();
        if is_lossy && (is_whole || port.meaning == Meaning::SigmoidLogits) {
            decisions = sample.comparison(port, shape, &sample.positions()).decisions();
        }

        let selected = positions.select(&values);
        for (vector, expected) in positions.vectors.iter().zip(&self.summaries[output.summaries.clone()]) {
            let actual = Summary::of(&selected[vector.range.clone()]);
            if !is_lossy {
                // If every element is within a tolerance, so are these. They are reported at the vector's top.
                let index = positions.array_index(vector.range.start + actual.top as usize);
                for (actual, expected) in
                    [(actual.max, expected.max), (actual.min, expected.min), (actual.mean_abs, expected.mean_abs)]
                {
                    sample.push(index, actual, expected, expected.into());
                }
                sample.end_vector(vector.row);
            } else if !is_whole && matches!(port.meaning, Meaning::SoftmaxLogits | Meaning::Scores) {
                decisions.add(expected.margin > CLEAR_MARGIN, actual.top == expected.top);
            }
        }

        let tolerance = settings.tolerance_of(port);
        let mut found = sample.comparison(port, shape, &sample.positions()).measure(tolerance, Some(&sample.exact));
        found.decisions = decisions;
        for (row, &reference) in found.rows.iter_mut().zip(&output.rounding) {
            if let Some(rounding) = &mut row.rounding {
                rounding.reference = reference.into();
            }
        }
        Ok(Ok(found))
    }
}

fn finite_values<'v>(
    output: &RecordedOutput,
    port: &Port,
    positions: &Positions,
    values: &'v [f32],
) -> Result<Cow<'v, [f32]>, String> {
    if output.infinities.is_none() && measure::is_finite(values) {
        return Ok(Cow::Borrowed(values));
    }
    let width = output.shape.last().copied().unwrap_or(1);
    let by_column = output.infinities.as_ref().map(|infinities| infinities.by_column()).unwrap_or_default();
    let range = output.infinities.as_ref().map_or(FiniteRange::of(&[]), |infinities| infinities.range);
    let not_finite = |index: usize| by_column.get(&(index % width)).copied();
    measure::replace_infinities(values, not_finite, positions.array_indices(), range)
        .map(Cow::Owned)
        .map_err(|index| not_finite_mismatch(port, &output.shape, index, values[index], not_finite(index)))
}

/// The kept elements of an output with the export's, grouped by the vector that they are from.
#[derive(Default)]
struct KeptElements {
    indices: Vec<usize>,
    export: Vec<f32>,
    reference: Vec<f32>,
    exact: Vec<f64>,
    vectors: Vec<Vector>,
}

impl KeptElements {
    fn push(&mut self, index: usize, export: f32, reference: f32, exact: f64) {
        self.indices.push(index);
        self.export.push(export);
        self.reference.push(reference);
        self.exact.push(exact);
    }

    /// Makes one vector of what was pushed since the last.
    fn end_vector(&mut self, row: usize) {
        let start = self.vectors.last().map_or(0, |last| last.range.end);
        self.vectors.push(Vector { row, range: start..self.indices.len() });
    }

    fn positions(&self) -> Positions {
        Positions { vectors: self.vectors.clone(), indices: Some(self.indices.clone()) }
    }

    fn comparison<'a>(&'a self, port: &'a Port, shape: &'a [usize], positions: &'a Positions) -> Comparison<'a> {
        Comparison { port, shape, positions, export: &self.export, reference: &self.reference }
    }
}
