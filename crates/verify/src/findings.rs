//! Adds up the verdict on each measurement into a report. It is the same against a live reference and a recording.

use lockstep_error::{Error, Result};
use lockstep_interface::{Backend, Interface, Meaning, Port, Stage};
use lockstep_session::Part;

use crate::cases::{Step, next_tokens};
use crate::gates::GREEDY_CONTINUATION;
use crate::judge::{self, Baseline, Judgement, Loss, ROUNDING_FACTOR, Rule, Verdict};
use crate::measure::{Differences, Measurement, Rounding};
use crate::report::{self, CaseReport, Figure, OutputReport, Report, WorstElement};
use crate::{Case, CaseKind, Settings, Subject};

/// What became of one output of one call.
pub struct Outcome<'a> {
    /// The call's place in its case.
    pub step: usize,
    pub stage: Stage,
    pub port: &'a Port,
    /// Or why there was nothing to measure: a wrong shape, or values that are not finite.
    pub measured: Result<Measurement, String>,
}

/// A call that fails.
#[derive(Clone)]
pub struct Failure {
    pub case: Case,
    pub step: usize,
    /// Nothing if the graph did not run.
    pub output: Option<String>,
}

pub struct Findings<'a> {
    interface: &'a Interface,
    settings: &'a Settings,
    subject: Subject<'a>,
    pub report: &'a mut Report,
    /// In the order in which the outputs were first seen.
    totals: Vec<Totals<'a>>,
    smallest_failure: Option<Failure>,
}

/// One output, over all cases. A decoder's stages share their outputs, while an encoder's may only have the same names.
struct Totals<'a> {
    port: &'a Port,
    /// The first in which it was seen.
    stage: Stage,
    baseline: Baseline,
    differences: Differences,
    worst: Option<WorstElement>,
    has_failed: bool,
    /// The figure that decides its verdict, with the name of its case.
    deciding: Option<(Figure, String)>,
    rounding: Option<report::Rounding>,
    lowest_cosine: f64,
    furthest_norm_ratio: f64,
    lowest_agreement: Option<f64>,
    /// On the built-in cases.
    loss: Loss,
}

impl<'a> Findings<'a> {
    pub fn new(
        interface: &'a Interface,
        settings: &'a Settings,
        subject: Subject<'a>,
        report: &'a mut Report,
    ) -> Result<Self> {
        if let Some(pattern) = settings.unmatched_pattern(interface) {
            return Err(Error::input(format!("there is a tolerance for {pattern:?}, which names no output")));
        }
        report.start(interface.task, subject.runtime, subject.precisions.whole);
        report.bytes = subject.export.parts.iter().map(Part::size).sum();
        report.skipped.clone_from(&settings.skip);
        let precision = subject.precisions.whole;
        report.rule = after_graph_check(Rule::of(settings.tolerance, precision), report).in_words(precision);
        if !settings.output_tolerances.is_empty() {
            let outputs = report::list(&settings.output_tolerances.keys().collect::<Vec<_>>(), "and");
            report.rule += &format!("; you gave tolerances of their own for {}", report::printable(&outputs));
        }
        let mut findings = Self { interface, settings, subject, report, totals: Vec::new(), smallest_failure: None };
        if settings.serves_padding() {
            findings.require_masks();
        }
        Ok(findings)
    }

    fn require_masks(&mut self) {
        for (&stage, ports) in self.interface.stages.iter().filter(|(stage, _)| **stage != Stage::NextStep) {
            let is_mask = |port: &&Port| matches!(port.meaning, Meaning::AttentionMask | Meaning::EncoderMask);
            for mask in ports.inputs.iter().filter(is_mask).map(|port| &port.name) {
                if self.subject.export.part(stage).input(mask).is_none() {
                    self.report.problem(format!(
                        "the graph has no {mask} input, so padding changes its results; if you never pad, pass --skip padding"
                    ));
                }
            }
        }
    }

    pub fn note_once(&mut self, note: &str) {
        if !self.report.notes.iter().any(|known| known == note) {
            self.report.notes.push(note.into());
        }
    }

    pub fn subject(&self) -> Subject<'a> {
        self.subject
    }

    pub fn rule(&self, stage: Stage, port: &Port) -> Rule {
        after_graph_check(Rule::for_port(port, self.settings, self.subject.precisions.of(stage)), self.report)
    }

    /// The export's side of a case. If the graph fails on it, that is noted and there are no steps.
    pub fn run_export(&mut self, case: &mut Case, export: &mut dyn Backend) -> Vec<Step> {
        // All batches of samples share a line.
        if self.report.cases.last().is_none_or(|last| last.name != case.name) {
            let Case { name, kind, shape, text, .. } = case.clone();
            self.report.cases.push(CaseReport { name, kind, shape, text, passed: true, max_abs: 0.0 });
        }
        case.run(export, self.interface).unwrap_or_else(|error| {
            let problem = format!("with {} at {:?}: {error}", case.name, case.shape);
            self.fail(Failure { case: case.clone(), step: 0, output: None }, Some(problem));
            Vec::new()
        })
    }

    /// Takes each output's baseline from the outcomes of the first case, as far as those have it.
    pub fn set_baselines(&mut self, outcomes: &[Outcome<'a>]) {
        for outcome in outcomes {
            if let Ok(found) = &outcome.measured {
                let rounding = found.rounding().map_or(0.0, |rounding| rounding.reference);
                let baseline = &mut self.totals_mut(outcome).baseline;
                (baseline.size, baseline.rounding) = (found.moments().reference_size(), rounding);
            }
        }
    }

    fn judgement(&self, outcome: &Outcome<'_>) -> Judgement {
        let Ok(found) = &outcome.measured else { return Judgement { verdict: Verdict::Fails, figure: None } };
        judge::judge(outcome.port, &self.rule(outcome.stage, outcome.port), found, self.baseline(outcome))
    }

    pub fn first_unexplained_row(&self, outcome: &Outcome<'_>) -> Option<usize> {
        judge::first_unexplained_row(outcome.measured.as_ref().ok()?, self.baseline(outcome))
    }

    fn baseline(&self, outcome: &Outcome<'_>) -> Baseline {
        self.totals.iter().find(|totals| totals.is_of(outcome)).map(|totals| totals.baseline).unwrap_or_default()
    }

    pub fn all_pass(&self, outcomes: &[Outcome<'_>]) -> bool {
        outcomes.iter().all(|outcome| self.judgement(outcome).verdict != Verdict::Fails)
    }

    /// Enters the outcomes of the case that [`Self::run_export`] ran last.
    pub fn add(&mut self, case: &Case, outcomes: Vec<Outcome<'a>>) {
        for outcome in outcomes {
            let judgement = self.judgement(&outcome);
            if let Ok(found) = &outcome.measured {
                let is_lossy = matches!(self.rule(outcome.stage, outcome.port), Rule::Lossy(_));
                let totals = self.totals_mut(&outcome);
                totals.add(&case.name, found, judgement, is_lossy);
                if case.kind != CaseKind::Text {
                    totals.loss.add(outcome.port, found, totals.baseline);
                    let sizes = found.rows.iter().map(|row| row.moments.reference_size());
                    totals.baseline.range = sizes.fold(totals.baseline.range, f64::max);
                }
                if let Some(line) = self.report.cases.last_mut() {
                    line.max_abs = line.max_abs.max(found.differences.max_abs.into());
                }
            }
            if judgement.verdict == Verdict::Fails {
                let failure =
                    Failure { case: case.clone(), step: outcome.step, output: Some(outcome.port.name.clone()) };
                self.fail(failure, outcome.measured.err().map(|problem| format!("{problem} with {}", case.name)));
            }
        }
    }

    /// The export was fed the reference's own continuation, so where each of its tops agrees, it writes the same text.
    /// A top can differ only by a near tie, unless the logits fail too.
    pub fn compare_continuations(&mut self, expected: &[Step], actual: &[Step]) {
        let tops = |steps: &[Step]| -> Vec<i64> {
            steps.iter().filter_map(|step| next_tokens(self.interface, step)).flatten().collect()
        };
        let (actual, expected) = (tops(actual), tops(expected));
        if !actual.is_empty() {
            let same = actual.iter().zip(&expected).filter(|(actual, expected)| actual == expected).count();
            self.report.agreement.insert(GREEDY_CONTINUATION.into(), same as f64 / expected.len() as f64);
        }
    }

    fn totals_mut(&mut self, outcome: &Outcome<'a>) -> &mut Totals<'a> {
        let known = self.totals.iter().position(|totals| totals.is_of(outcome));
        let place = known.unwrap_or_else(|| {
            self.totals.push(Totals::new(outcome.port, outcome.stage));
            self.totals.len() - 1
        });
        &mut self.totals[place]
    }

    fn fail(&mut self, failure: Failure, problem: Option<String>) {
        let is_cases_first = self.report.cases.last_mut().is_some_and(|line| std::mem::take(&mut line.passed));
        if let Some(problem) = problem.filter(|_| is_cases_first || self.report.problems.is_empty()) {
            self.report.problem(problem);
        }
        let size = |failure: &Failure| {
            (failure.case.kind != CaseKind::Plain, failure.case.shape.iter().product::<usize>(), failure.step)
        };
        if self.smallest_failure.as_ref().is_none_or(|smallest| size(&failure) < size(smallest)) {
            self.smallest_failure = Some(failure);
        }
    }

    /// Settles the verdict as far as the cases decide it. Returns the smallest call that fails.
    pub fn conclude(&mut self) -> Option<Failure> {
        self.report.outputs = self.totals.iter().map(|totals| self.output_report(totals)).collect();
        self.report.looser_rules = self.looser_rules();
        self.report.loss = self.loss();
        let report = &mut *self.report;
        if let Some(loss) =
            report.loss.filter(|loss| !loss.holds() && report.outputs.iter().all(|output| output.passed))
        {
            report.problem(format!(
                "over all cases, {}, and the {} rule asks for {}",
                loss.measured(),
                report.precision,
                loss.allowed()
            ));
        }
        if report.outputs.is_empty() && report.problems.is_empty() {
            report.problem("no output could be compared".into());
        }
        if report.outputs.iter().any(OutputReport::passed_as_rounding) {
            report.notes.push(format!(
                "some differences pass as rounding: they are within {ROUNDING_FACTOR} times the reference's own \
                 rounding error, as found by {}",
                report.rerun_in_words()
            ));
        }
        report.passed = report.problems.is_empty() && report.outputs.iter().all(|output| output.passed);
        report.failing_case = self.smallest_failure.as_ref().map(|failure| failure.case.clone());
        self.smallest_failure.clone()
    }

    /// That of the output that loses most, among those that are served.
    fn loss(&self) -> Option<Figure> {
        let figure = |totals: &Totals<'_>| match self.rule(totals.stage, totals.port) {
            Rule::Lossy(budget) if !totals.port.meaning.is_per_layer() => Some(totals.loss.figure(&budget)),
            _ => None,
        };
        self.totals.iter().filter_map(figure).max_by(|a, b| a.value.total_cmp(&b.value))
    }

    fn looser_rules(&self) -> Vec<String> {
        let rules: Vec<_> = self.totals.iter().map(|totals| self.rule(totals.stage, totals.port)).collect();
        let mut looser = Vec::new();
        if rules.iter().any(|rule| matches!(rule, Rule::Lossy(_))) {
            looser.push(format!("the {} rule", self.subject.precisions.whole));
        }
        if rules.iter().any(|rule| matches!(rule, Rule::Elementwise(tolerance) if tolerance.is_looser_than_default())) {
            looser.push("your looser tolerances".into());
        }
        if self.report.outputs.iter().any(OutputReport::passed_as_rounding) {
            looser.push("the rounding allowance".into());
        }
        looser
    }

    fn output_report(&self, totals: &Totals<'_>) -> OutputReport {
        let (Totals { port, differences, .. }, tolerance) = (totals, self.settings.tolerance_of(totals.port));
        let shares_name = self.totals.iter().any(|other| !other.is_encoders() && other.port.name == port.name);
        OutputReport {
            name: if totals.is_encoders() && shares_name {
                format!("encoder.{}", port.name)
            } else {
                port.name.clone()
            },
            group: port.meaning.layer_group(),
            passed: !totals.has_failed && differences.compared > 0,
            decided_by: totals.deciding.as_ref().map(|(figure, _)| *figure),
            decided_in: totals.deciding.as_ref().map(|(_, case)| case.clone()),
            size: totals.baseline.size,
            compared: differences.compared,
            beyond_tolerance: differences.beyond,
            max_abs: differences.max_abs.into(),
            max_rel: differences.max_rel.into(),
            rtol: tolerance.relative(),
            atol: tolerance.absolute(),
            atol_needed: differences.worst.map_or(0.0, |worst| worst.atol_needed()),
            worst: totals.worst.clone(),
            rounding: totals.rounding,
            cosine: totals.lowest_cosine,
            scale: totals.furthest_norm_ratio,
            agreement: totals.lowest_agreement,
            histogram: differences.histogram.into(),
        }
    }
}

fn after_graph_check(rule: Rule, report: &Report) -> Rule {
    if report.has_proven_graph() { rule.for_proven_graph() } else { rule }
}

impl<'a> Totals<'a> {
    fn new(port: &'a Port, stage: Stage) -> Self {
        Self {
            port,
            stage,
            baseline: Baseline::default(),
            differences: Differences::default(),
            worst: None,
            has_failed: false,
            deciding: None,
            rounding: None,
            lowest_cosine: 1.0,
            furthest_norm_ratio: 1.0,
            lowest_agreement: None,
            loss: Loss::default(),
        }
    }

    fn is_encoders(&self) -> bool {
        self.stage == Stage::Encoder
    }

    fn is_of(&self, outcome: &Outcome<'_>) -> bool {
        self.port.name == outcome.port.name && self.is_encoders() == (outcome.stage == Stage::Encoder)
    }

    fn add(&mut self, case: &str, found: &Measurement, judgement: Judgement, is_lossy: bool) {
        let fails = judgement.verdict == Verdict::Fails;
        let old = self.deciding.as_ref().map(|(figure, _)| (self.has_failed, figure.load()));
        if let Some(figure) = judgement.figure.filter(|figure| Some((fails, figure.load())) > old) {
            self.deciding = Some((figure, case.into()));
        }
        self.has_failed |= fails;
        if let Some(worst) = found.differences.worst.filter(|_| found.differences.is_worse_than(&self.differences)) {
            let (case, index) = (case.into(), found.worst_index.clone());
            self.worst = Some(WorstElement { case, index, onnx: worst.export, reference: worst.reference });
        }
        self.differences.merge(&found.differences);

        let moments = found.moments();
        self.lowest_cosine = self.lowest_cosine.min(moments.cosine());
        if (moments.norm_ratio() - 1.0).abs() > (self.furthest_norm_ratio - 1.0).abs() {
            self.furthest_norm_ratio = moments.norm_ratio();
        }
        self.lowest_agreement = self.lowest_agreement.into_iter().chain(found.decisions.agreement()).reduce(f64::min);

        let unexplained = judge::first_unexplained_row(found, self.baseline);
        let distances = found.rows.iter().filter_map(|row| judge::distances_from_exact(row, self.baseline));
        let rounding = unexplained.map_or(distances.reduce(Rounding::merge), |row| found.rows[row].rounding);
        if let Some(rounding) = rounding.filter(|_| found.differences.beyond > 0 && !is_lossy) {
            let explains = unexplained.is_none();
            let new = report::Rounding { onnx: rounding.export, reference: rounding.reference, explains };
            // The report quotes the furthest call, and one that rounding does not explain before any that it does.
            let rank = |rounding: report::Rounding| (!rounding.explains, rounding.onnx);
            if self.rounding.is_none_or(|old| rank(new) > rank(old)) {
                self.rounding = Some(new);
            }
        }
    }
}
