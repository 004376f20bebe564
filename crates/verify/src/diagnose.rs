//! After a failure: the smallest case that shows it, whose fault it is, where it starts, and what would avoid it.

use lockstep_error::{Error, ErrorKind, Result};
use lockstep_interface::{Arithmetic, Backend, Call, Precision, Stage, WeightSummary};
use lockstep_session::{Part, Runtime};

use crate::findings::{Failure, Findings};
use crate::report::{Blame, Report, count, list};
use crate::{Case, CaseKind, LiveCheck, Settings, Subject, locate, remedies, weights};

/// A provider's failure is no verdict on the export.
pub fn load_failure(error: Error, findings: &mut Findings<'_>) -> Result<()> {
    if error.kind() == ErrorKind::Environment {
        return Err(error);
    }
    let Subject { export, runtime, .. } = findings.subject();
    findings.report.problem(error.to_string());
    findings.report.blame = Some(Blame::of(export.load(&runtime.unoptimised()).is_ok()));
    findings.conclude();
    Ok(())
}

/// Whose fault a failure is, by whether it goes away on the CPU, and then without optimisations.
pub fn blame(subject: Subject<'_>, mut passes: impl FnMut(&mut dyn Backend) -> Result<bool>) -> Result<Blame> {
    let mut passes_on =
        |runtime: Runtime| subject.export.load(&runtime).map_or(Ok(false), |mut loaded| passes(&mut loaded));
    if !subject.runtime.is_on_cpu() && passes_on(subject.runtime.on_cpu())? {
        return Ok(Blame::Provider);
    }
    Ok(Blame::of(passes_on(subject.runtime.unoptimised())?))
}

/// For values that are wrong however the export is run: the fault may be in its weights, and not its graph.
pub fn compare_weights(expected: &[WeightSummary], subject: Subject<'_>, report: &mut Report) -> Result<()> {
    let found = weights::compare(expected, subject.export)?;
    if !found.differing.is_empty() {
        report.blame = Some(Blame::Weights);
    }
    report.weights = Some(found);
    Ok(())
}

/// A smaller type's rule can pass a model that was trained a little further, but our exports state what they were made
/// from.
pub fn require_same_weights(
    expected: impl FnOnce() -> Result<Vec<WeightSummary>>,
    subject: Subject<'_>,
    report: &mut Report,
) -> Result<()> {
    if subject.precisions.whole == Precision::Fp32 || !subject.export.parts.iter().all(Part::is_by_lockstep) {
        return Ok(());
    }
    let found = weights::compare_exact(&expected()?, subject.export)?;
    if !found.differing.is_empty() {
        report.problem("its outputs are close to the model's, but it was not made from the same weights".into());
        (report.blame, report.weights) = (Some(Blame::Weights), Some(found));
    }
    Ok(())
}

pub fn explain<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    failure: Option<Failure>,
    findings: &mut Findings<'a>,
) -> Result<()> {
    let subject = findings.subject();
    let Some(mut failure) = failure else {
        require_same_weights(|| check.reference.weights(), subject, findings.report)?;
        if check.plan.settings.by_layer
            && let Some(call) = plain_call(check, check.plan.interface.first_stage())?
        {
            findings.report.layers = locate::measure_passing(check.reference, subject, &call)?;
        }
        return Ok(());
    };
    findings.report.condition = condition(findings.report);
    let longest_passing = shorten(check, export, &mut failure, findings)?;

    let blame = blame(subject, |other| passes(check, other, &mut failure.case, findings))?;
    findings.report.blame = Some(blame);
    if let Some(output) = failure.output.as_ref().filter(|_| blame == Blame::Graph) {
        compare_weights(&check.reference.weights()?, subject, findings.report)?;
        let steps = check.run_case(&mut failure.case, Arithmetic::Single)?;
        if let Some(call) = steps.into_iter().nth(failure.step).map(|step| step.call) {
            let passing = if findings.report.condition.is_some() { plain_call(check, call.stage)? } else { None };
            let subject = Subject { runtime: &subject.runtime.unoptimised(), ..subject };
            let found = locate::find_divergence(check.reference, subject, &call, passing.as_ref())?;
            findings.report.first_divergence = Some(found.divergence(output, &failure.case.name));
            findings.report.layers = found.layers();
        }
    }
    if findings.report.blame != Some(Blame::Weights) {
        let advice = find_way_around(check, export, longest_passing, findings)?;
        findings.report.advice.extend(advice);
    }
    remedies::advise_on_outputs(findings.report, check.plan.settings, subject.precisions.whole);
    Ok(())
}

/// The first call of that stage in the plain case.
fn plain_call(check: &mut LiveCheck<'_>, stage: Stage) -> Result<Option<Call>> {
    let Some(mut case) = check.plan.cases.first().cloned() else { return Ok(None) };
    let steps = check.run_case(&mut case, Arithmetic::Single)?;
    Ok(steps.into_iter().map(|step| step.call).find(|call| call.stage == stage))
}

/// What the failing cases have in common, if the plainest passes.
pub fn condition(report: &Report) -> Option<String> {
    let failing: Vec<_> = report.cases.iter().filter(|case| !case.passed).collect();
    if failing.is_empty() || failing.iter().any(|case| case.kind == CaseKind::Plain) {
        return None;
    }
    // The longest case also has gaps and segments, so it fails along with the short cases that have those.
    let telling = failing.iter().filter(|case| case.kind != CaseKind::Longest || failing.len() == 1);
    Some(format!("only with {}", list(&telling.map(|case| &case.name).collect::<Vec<_>>(), "and")))
}

/// Where only the longest case fails, puts its shortest failing start in its place. Returns the length before that.
fn shorten<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    failure: &mut Failure,
    findings: &mut Findings<'a>,
) -> Result<Option<usize>> {
    if failure.case.kind != CaseKind::Longest || check.plan.has_fixed_length() {
        return Ok(None);
    }
    let Some(shortest) = shortest_failing(check, export, &failure.case, findings)? else { return Ok(None) };
    let longest_passing = shortest.shape[1] - 1;
    findings.report.condition = Some(format!("only past {}", count(longest_passing, "token")));
    findings.report.failing_case = Some(shortest.clone());
    failure.step = failure.step.min(shortest.calls.len() - 1);
    failure.case = shortest;
    Ok(Some(longest_passing))
}

/// By bisection. Nothing if the case passes when it is fed in one call, or fails with a single token.
fn shortest_failing<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    case: &Case,
    findings: &mut Findings<'a>,
) -> Result<Option<Case>> {
    let interface = check.plan.interface;
    let mut failing_at = |length| -> Result<Option<Case>> {
        let Some(mut shortened) = case.shortened(length, interface) else { return Ok(None) };
        Ok((!passes(check, export, &mut shortened, findings)?).then_some(shortened))
    };
    let Some(mut shortest) = failing_at(case.shape[1])? else { return Ok(None) };
    let mut longest_passing = 0;
    while shortest.shape[1] - longest_passing > 1 {
        let middle = longest_passing.midpoint(shortest.shape[1]);
        match failing_at(middle)? {
            Some(shorter) => shortest = shorter,
            None => longest_passing = middle,
        }
    }
    Ok((longest_passing > 0).then_some(shortest))
}

/// The advice for the first `--longest` or `--skip` under which the cases pass.
fn find_way_around<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    longest_passing: Option<usize>,
    findings: &mut Findings<'a>,
) -> Result<Option<String>> {
    let settings = check.plan.settings;
    let shorter =
        longest_passing.map(|longest| (Settings { longest, ..settings.clone() }, remedies::longest_advice(longest)));
    let skipping = remedies::skips_to_try(findings.report).into_iter().map(|kinds| {
        (Settings { skip: [&settings.skip[..], &kinds].concat(), ..settings.clone() }, remedies::skip_advice(&kinds))
    });
    'tries: for (settings, advice) in shorter.into_iter().chain(skipping) {
        let mut cases = check.plan.cases_under(&settings)?;
        // A try that fails ends soonest with those that failed before.
        cases.sort_by_key(|case| findings.report.cases.iter().all(|old| old.passed || old.name != case.name));
        for mut case in cases {
            if !passes(check, export, &mut case, findings)? {
                continue 'tries;
            }
        }
        return Ok(Some(advice));
    }
    Ok(None)
}

/// The verdict on one case, which does not go into the report.
fn passes<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    case: &mut Case,
    findings: &mut Findings<'a>,
) -> Result<bool> {
    let Some(mut expected) = check.run_unless_rejected(case, Arithmetic::Fast)? else { return Ok(true) };
    let Ok(actual) = case.run(export, check.plan.interface) else { return Ok(false) };
    let outcomes = check.compare(findings, case, &mut expected, &actual)?;
    Ok(findings.all_pass(&outcomes))
}
