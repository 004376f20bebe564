//! After a failure: the smallest case that shows it, whether the graph or the optimiser is at fault, and where.

use lockstep_error::{Error, ErrorKind, Result};
use lockstep_interface::{Arithmetic, Backend};
use lockstep_session::Runtime;

use crate::findings::{Failure, Findings};
use crate::report::{Blame, Divergence, Report};
use crate::{Case, CaseKind, LiveCheck, Subject, locate};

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

pub fn explain<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    failure: Option<Failure>,
    findings: &mut Findings<'a>,
) -> Result<()> {
    let subject = findings.subject();
    let Some(mut failure) = failure else {
        if check.plan.settings.by_layer
            && let Some(mut case) = check.plan.cases.first().cloned()
            && let Some(step) = check.run_case(&mut case, Arithmetic::Single)?.first()
        {
            findings.report.layers = locate::compare_modules(check.reference, subject, &step.call)?.layers;
        }
        return Ok(());
    };
    findings.report.condition = condition(findings.report);
    if failure.case.kind == CaseKind::Longest
        && !check.plan.has_fixed_length()
        && let Some(shortest) = shortest_failing(check, export, &failure.case, findings)?
    {
        findings.report.condition = Some(format!("only past {} tokens", shortest.shape[1] - 1));
        findings.report.failing_case = Some(shortest.clone());
        failure.step = failure.step.min(shortest.calls.len() - 1);
        failure.case = shortest;
    }

    let unoptimised = subject.runtime.unoptimised();
    let blame = blame(subject, |other| passes(check, other, &mut failure.case, findings))?;
    findings.report.blame = Some(blame);
    if blame == Blame::Graph
        && let Some(output) = failure.output
        && let Some(step) = check.run_case(&mut failure.case, Arithmetic::Single)?.get(failure.step)
    {
        let found = locate::compare_modules(check.reference, Subject { runtime: &unoptimised, ..subject }, &step.call)?;
        let (module, node) = found.first_divergence.map_or((output, None), |first| (first.module, first.value));
        findings.report.first_divergence = Some(Divergence { module, node, case: failure.case.name });
        findings.report.layers = found.layers;
    }
    Ok(())
}

/// What the failing cases have in common, if the plainest passes.
pub fn condition(report: &Report) -> Option<String> {
    let failing: Vec<_> = report.cases.iter().filter(|case| !case.passed).collect();
    if failing.is_empty() || failing.iter().any(|case| case.kind == CaseKind::Plain) {
        return None;
    }
    // The longest case also has holes and segments, so it fails along with the short cases that have those.
    let telling = failing.iter().filter(|case| case.kind != CaseKind::Longest || failing.len() == 1);
    Some(format!("only with {}", telling.map(|case| case.name.as_str()).collect::<Vec<_>>().join(", ")))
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
