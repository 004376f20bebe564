//! What a user can do about a failure. A flag is offered only where the check would then pass.

use lockstep_interface::Precision;

use crate::report::{Blame, Criterion, OutputReport, Report, list, number};
use crate::{CaseKind, Settings};

/// Where the reference could not be rerun, a difference under this share of the values' size could be rounding.
const SMALL_DIFFERENCE: f64 = 1e-3;
/// A tolerance is rounded to two digits, and must not fall below what is needed.
const HEADROOM: f64 = 1.06;

const MASK_KINDS: [CaseKind; 3] = [CaseKind::RightPadding, CaseKind::LeftPadding, CaseKind::Holes];

/// What a `--skip` might have to name for the failing cases to go away, the least first.
///
/// A case may show more than its own kind, as pairs are padded too, so fewer kinds than have failed may do.
pub fn skips_to_try(report: &Report) -> Vec<Vec<CaseKind>> {
    let has_failed = |kind: &CaseKind| report.cases.iter().any(|case| case.kind == *kind && !case.passed);
    if has_failed(&CaseKind::Plain) || has_failed(&CaseKind::Text) {
        return Vec::new();
    }
    let failing = |kinds: &[CaseKind]| kinds.iter().copied().filter(has_failed).collect::<Vec<_>>();
    let all = failing(&CaseKind::OPTIONAL);
    let with_chunks = [all.clone(), vec![CaseKind::Chunks]].concat();
    let mut tries = vec![failing(&MASK_KINDS), failing(&[CaseKind::Batch]), failing(&[CaseKind::Pairs])];
    tries.extend(has_failed(&CaseKind::Cache).then_some(vec![CaseKind::Chunks]));
    tries.push(all);
    tries.extend(has_failed(&CaseKind::Cache).then_some(with_chunks));
    let is_new = |place: &usize| !tries[*place].is_empty() && !tries[..*place].contains(&tries[*place]);
    (0..tries.len()).filter(is_new).map(|place| tries[place].clone()).collect()
}

pub fn skip_advice(kinds: &[CaseKind]) -> String {
    let inputs: Vec<_> = kinds.iter().map(|&kind| inputs_of(kind)).collect();
    let names: Vec<_> = kinds.iter().map(ToString::to_string).collect();
    format!(
        "if you never feed it {}, pass --skip {}; the export stays wrong for such inputs, and they are no longer tried",
        list(&inputs, "or"),
        names.join(",")
    )
}

pub fn longest_advice(tokens: usize) -> String {
    format!("if you cut every text to {tokens} tokens, pass --longest {tokens}; the export stays wrong for longer ones")
}

fn inputs_of(kind: CaseKind) -> &'static str {
    match kind {
        CaseKind::Padding => "padded rows",
        CaseKind::RightPadding => "rows that are padded on the right",
        CaseKind::LeftPadding => "rows that are padded on the left",
        CaseKind::Holes => "masks with gaps or empty rows",
        CaseKind::Batch => "more than one row at a time",
        CaseKind::OneToken => "a text of one token",
        CaseKind::Pairs => "pairs of texts",
        CaseKind::Positions => "position ids of your own",
        CaseKind::Chunks => "several new tokens at once after a cache",
        CaseKind::Longest => "long texts",
        CaseKind::Sizes => "inputs of other sizes than the usual ones",
        CaseKind::Values => "values in another range than the usual one",
        CaseKind::Plain | CaseKind::Cache | CaseKind::Text => "such inputs",
    }
}

/// Adds the advice that follows from the outputs' figures, once the blame is settled.
pub fn advise_on_outputs(report: &mut Report, settings: &Settings, precision: Precision) {
    let failing: Vec<_> = report.outputs.iter().filter(|output| !output.passed).collect();
    if failing.is_empty() || report.blame == Some(Blame::Weights) {
        return;
    }
    let is_by_tolerance = |output: &&OutputReport| output.criterion() == Some(Criterion::Difference);
    let advice = if precision != Precision::Fp32 && failing.iter().any(is_by_tolerance) {
        format!("{precision} seldom meets a tolerance on each element; without one, the {precision} rule applies")
    } else if precision != Precision::Fp32 && report.graph_check.is_some() {
        let wider = match precision {
            Precision::Int4 => Precision::Int8,
            Precision::Int8 => Precision::Fp16,
            Precision::Fp16 | Precision::Fp32 => Precision::Fp32,
        };
        format!("the graph is right, and this model loses too much in {precision}; try --dtype {wider}")
    } else if precision != Precision::Fp32 && report.blame == Some(Blame::Graph) {
        format!("check the fp32 export too: if that passes, this model loses too much in {precision}")
    } else if failing.iter().all(|output| is_by_tolerance(output) && could_be_rounding(output)) {
        format!("a difference this small could be rounding, and passes with {}", tolerance_flags(report, settings))
    } else {
        return;
    };
    report.advice.push(advice);
}

fn could_be_rounding(output: &OutputReport) -> bool {
    output.rounding.map_or(output.max_abs <= SMALL_DIFFERENCE * output.size, |rounding| rounding.explains)
}

/// A tolerance that is given is final, so it must also cover the outputs that now pass as rounding.
fn tolerance_flags(report: &Report, settings: &Settings) -> String {
    let needed = |output: &OutputReport| output.atol_needed * HEADROOM;
    if settings.output_tolerances.is_empty() {
        return format!("--atol {}", number(report.outputs.iter().map(needed).fold(0.0, f64::max)));
    }
    let flag =
        |output: &OutputReport| format!("--tolerance {}={},{}", output.name, output.rtol, number(needed(output)));
    report.outputs.iter().filter(|output| !output.passed).map(flag).collect::<Vec<_>>().join(" ")
}
