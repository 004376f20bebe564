//! After a failure: the smallest case that shows it, whether the graph or the optimiser is at fault, and where.

use lockstep_error::{Error, Result};
use lockstep_graph::{Array, Backend};

use crate::cases::Step;
use crate::frame::Frame;
use crate::judge::{Pair, key};
use crate::report::{Blame, Divergence, Report};
use crate::score::{Score, Suspect};
use crate::{Case, CaseKind, Live, Subject, locate};

pub fn load_failure(subject: &Subject<'_>, error: &Error, mut score: Score<'_>) -> Result<()> {
    score.report.problem(error.to_string());
    score.report.blame =
        Some(if subject.export.load(&subject.runtime.unoptimised()).is_ok() { Blame::Optimiser } else { Blame::Graph });
    score.conclude();
    Ok(())
}

pub fn explain(
    live: &mut Live<'_>,
    subject: &Subject<'_>,
    onnx: &mut dyn Backend,
    failure: Option<Suspect>,
    score: &mut Score<'_>,
) -> Result<()> {
    let Some(mut suspect) = failure else {
        // Smaller types fail as a whole, with no one call to blame.
        if let Some(mut case) = live.plan.cases.first().cloned().filter(|_| live.plan.settings.by_layer) {
            let steps = case.run(live.reference, live.plan.interface)?;
            for (feed, _) in steps.iter().take(1) {
                score.report.layers = locate::compare_modules(live, subject, feed)?.layers;
            }
        }
        return Ok(());
    };
    score.report.condition = condition(score.report);
    let is_dynamic = subject
        .export
        .first()
        .input(lockstep_graph::names::INPUT_IDS)
        .is_some_and(|ids| ids.fixed(ids.axes.as_ref().map_or(0, Vec::len).saturating_sub(1)).is_none());
    if suspect.case.kind == CaseKind::Longest
        && is_dynamic
        && let Some(length) = shortest_failing(live, onnx, &suspect.case, score)?
    {
        score.report.condition = Some(format!("only past {} tokens", length - 1));
        suspect.case = suspect.case.shortened(length, live.plan.interface);
        suspect.step = suspect.step.min(suspect.case.steps.len() - usize::from(!live.plan.interface.has_encoder()));
        score.report.failing_case = Some(suspect.case.clone());
    }

    let unoptimised = subject.runtime.unoptimised();
    let still_fails = match subject.export.load(&unoptimised) {
        Ok(mut plain) => fails(live, &mut plain, &mut suspect.case, score)?,
        Err(_) => true,
    };
    score.report.blame = Some(if still_fails { Blame::Graph } else { Blame::Optimiser });
    let steps = suspect.case.run(live.reference, live.plan.interface)?;
    if let Some(((feed, _), key)) = steps.get(suspect.step).zip(suspect.key).filter(|_| still_fails) {
        let found = locate::compare_modules(live, &Subject { runtime: &unoptimised, ..*subject }, feed)?;
        let (module, node) = found.first_divergence.unwrap_or((key.1, None));
        score.report.first_divergence = Some(Divergence { module, node, case: suspect.case.name });
        score.report.layers = found.layers;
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

/// By bisection. Nothing if the case passes when it is fed in one step.
fn shortest_failing(
    live: &mut Live<'_>,
    onnx: &mut dyn Backend,
    case: &Case,
    score: &Score<'_>,
) -> Result<Option<usize>> {
    let mut fails_at = |length| {
        let mut shortened = case.shortened(length, live.plan.interface);
        fails(live, onnx, &mut shortened, score)
    };
    let (mut passes, mut fails) = (0, case.shape()[1]);
    if !fails_at(fails)? {
        return Ok(None);
    }
    while fails - passes > 1 {
        let middle = passes.midpoint(fails);
        *if fails_at(middle)? { &mut fails } else { &mut passes } = middle;
    }
    Ok(Some(fails).filter(|&length| length > 1))
}

/// The verdict on one case, from the rounding errors that are known by now.
fn fails(live: &mut Live<'_>, onnx: &mut dyn Backend, case: &mut Case, score: &Score<'_>) -> Result<bool> {
    let interface = live.plan.interface;
    let Ok(actual) = case.run(onnx, interface) else { return Ok(true) };
    let is_wrong = |((feed, expected), (_, actual)): (&Step, &Step)| {
        interface.outputs_of(feed.stage).any(|output| {
            let (Some(Array::F32(reference)), Some(Array::F32(onnx))) =
                (expected.get(&output.name), actual.get(&output.name))
            else {
                return false;
            };
            let shape = reference.shape();
            if onnx.shape() != shape || onnx.iter().any(|value| !value.is_finite()) {
                return true;
            }
            let blocks = &Frame::of(feed, interface.facts.blind_padding).blocks(&output.axes, shape);
            let [onnx, reference] = [onnx, reference].map(|values| values.as_slice().unwrap_or_default());
            let found = score.judge.measure(&Pair { output, shape, onnx, reference, blocks, sampled: None });
            found.failed > 0 && found.max_abs > score.judge.allowance(&key(output))
        })
    };
    Ok(case.run(live.reference, interface)?.iter().zip(&actual).any(is_wrong))
}
