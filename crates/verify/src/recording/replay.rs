//! Runs a recording's cases on an export, and measures it against what was kept.

use std::borrow::Cow;

use lockstep_error::Result;
use lockstep_interface::{Backend, Meaning, Port, Positions, Vector};

use super::file::damaged;
use super::{RecordedOutput, Recording, Summary};
use crate::cases::Step;
use crate::check::{not_finite_mismatch, wrong_shape};
use crate::findings::{Findings, Outcome};
use crate::judge::Rule;
use crate::measure::{self, CLEAR_MARGIN, Comparison, Decisions, FiniteRange, Measurement};
use crate::report::Report;
use crate::{CaseKind, Settings, Subject, diagnose, tables};

impl Recording {
    pub fn check(&self, subject: Subject<'_>, settings: &Settings, report: &mut Report) -> Result<()> {
        let header = &self.header;
        let mut settings = settings.clone();
        settings.skip.retain(|kind| !header.skipped.contains(kind));
        settings.skip.splice(..0, header.skipped.iter().copied());
        report.reference = format!("a recording of {}", header.reference);
        report.notes.extend(header.notes.iter().cloned());
        report.untried.clone_from(&header.untried);
        report.rerun = header.rerun;
        report.left_out.clone_from(&header.left_out);
        tables::check(&header.tables, subject, &settings, report)?;

        let mut findings = Findings::new(&header.interface, &settings, subject, report)?;
        match subject.export.load(subject.runtime) {
            Ok(mut export) => {
                findings.report.provider.clone_from(&export.placement);
                self.replay(&mut export, &settings, &mut findings)?;
            }
            Err(error) => return diagnose::load_failure(error, &mut findings),
        }
        if findings.conclude().is_some() {
            report.blame = Some(diagnose::blame(subject, |other| self.passes(other, subject, &settings))?);
            report.condition = diagnose::condition(report);
            report
                .notes
                .push("to find the module that diverges, verify against the model in place of the recording".into());
        }
        Ok(())
    }

    fn passes(&self, export: &mut dyn Backend, subject: Subject<'_>, settings: &Settings) -> Result<bool> {
        let mut scratch = Report::default();
        let mut findings = Findings::new(&self.header.interface, settings, subject, &mut scratch)?;
        self.replay(export, settings, &mut findings)?;
        Ok(findings.conclude().is_none())
    }

    fn replay<'a>(&'a self, export: &mut dyn Backend, settings: &Settings, findings: &mut Findings<'a>) -> Result<()> {
        for recorded in self.header.cases.iter().filter(|recorded| settings.allows(recorded.case.kind)) {
            let steps = findings.run_export(&mut recorded.case.clone(), export);
            let mut outcomes = Vec::new();
            for output in &recorded.outputs {
                // The graph failed, or its signature lacks the output. Either is in the report already.
                let Some(step) = steps.get(output.step).filter(|step| step.outputs.contains_key(&output.name)) else {
                    continue;
                };
                let stage = step.call.stage;
                let port = self.header.interface.ports(stage)?.output(&output.name);
                let port = port.ok_or_else(|| damaged(format!("{} is not among its outputs", output.name)))?;
                let measured = self.measure(output, port, step, settings, &findings.rule(stage, port))?;
                outcomes.push(Outcome { step: output.step, stage, port, measured });
            }
            if recorded.case.kind == CaseKind::Plain {
                findings.set_baselines(&outcomes);
            }
            findings.add(&recorded.case, outcomes);
        }
        Ok(())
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
