//! The whole rule by which an export passes. `docs/verdict.md` says the same in words.
//!
//! Each output of each call is judged on its own measurement, and one failure fails the export. So a further case, text
//! or sample can only add failures. The one thing that a measurement borrows is its [`Baseline`], and that comes from a
//! case that every check has.

use lockstep_interface::{Meaning, Port, Precision};

use crate::measure::{Measurement, Moments, Rounding, RowMeasurement};
use crate::{Settings, Tolerance};

/// A right export is within this many times the reference's own f32 rounding error of the f64 result.
pub const ROUNDING_FACTOR: f64 = 8.0;
/// However badly the reference rounds, no more than this share of the values' size is put down to rounding.
pub const ROUNDING_CEILING: f64 = 0.01;
/// With fewer elements, such as a few classes' logits near a tie, a cosine says little.
const FEW_ELEMENTS: u64 = 128;
/// One row may be this many times as far off as a whole call.
const ROW_FACTOR: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Each element is within the tolerance. Unless the user gave that, what rounding explains passes too.
    Elementwise(Tolerance),
    /// For smaller types, which cannot meet such a tolerance.
    Lossy(Budget),
}

/// What an export of a smaller type may lose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub cosine: f64,
    /// For caches and other outputs of single layers, which only feed what is served.
    pub layer_cosine: f64,
    /// How far the norm may be off, as a share of the reference's.
    pub norm: f64,
    /// The share of clear decisions, and of samples, on which both sides must agree.
    pub agreement: f64,
}

/// What the reference gave for an output in the first case, a short text.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Baseline {
    /// The root mean square of its values. It tells how large they usually are, which a row near a tie does not.
    pub size: f64,
    /// The largest distance of f32 from f64. A row of a few numbers may round well by luck, so none gets less.
    pub rounding: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passes,
    /// Elements are beyond the tolerance, but no further from f64 than rounding takes them.
    PassesAsRounding,
    Fails,
}

impl Rule {
    /// A tolerance that the user gives is final, in any type.
    pub fn of(tolerance: Tolerance, precision: Precision) -> Self {
        match Budget::of(precision) {
            Some(budget) if !tolerance.is_given() => Self::Lossy(budget),
            _ => Self::Elementwise(tolerance),
        }
    }

    pub fn for_port(port: &Port, settings: &Settings, precision: Precision) -> Self {
        Self::of(settings.tolerance_of(port), precision)
    }
}

impl Budget {
    pub fn of(precision: Precision) -> Option<Self> {
        match precision {
            Precision::Fp32 => None,
            Precision::Fp16 => Some(Self { cosine: 0.9995, layer_cosine: 0.999, norm: 0.01, agreement: 0.99 }),
            Precision::Int8 => Some(Self { cosine: 0.95, layer_cosine: 0.85, norm: 0.15, agreement: 0.9 }),
        }
    }
}

pub fn judge(port: &Port, rule: &Rule, found: &Measurement, baseline: Baseline) -> Verdict {
    match rule {
        Rule::Elementwise(tolerance)
            if !tolerance.is_given() && found.differences.beyond == 0 && is_too_small_for_atol(found, baseline) =>
        {
            Verdict::Fails
        }
        Rule::Elementwise(_) if found.differences.beyond == 0 => Verdict::Passes,
        Rule::Elementwise(tolerance) if !tolerance.is_given() && first_unexplained_row(found, baseline).is_none() => {
            Verdict::PassesAsRounding
        }
        Rule::Lossy(budget) if is_within_budget(port, budget, found, baseline) => Verdict::Passes,
        _ => Verdict::Fails,
    }
}

/// Values far below the default atol are all within it, whatever they are. So they must agree among themselves.
fn is_too_small_for_atol(found: &Measurement, baseline: Baseline) -> bool {
    let moments = found.moments();
    let size = moments.reference_size().max(baseline.size);
    // Where the reference gives nothing but zeros, there is no size to go by. Sums of squares of huge values overflow.
    size > 0.0 && moments.error().is_finite() && moments.error() > ROUNDING_CEILING * size
}

/// The first row with an element beyond the tolerance that rounding does not explain. Each row has an allowance of its
/// own, so that one which rounds badly excuses no other.
pub fn first_unexplained_row(found: &Measurement, baseline: Baseline) -> Option<usize> {
    let explains = |row: &RowMeasurement, rounding: Rounding| {
        let ceiling = ROUNDING_CEILING * row.moments.reference_size().max(baseline.size);
        let allowance = ROUNDING_FACTOR * rounding.reference.max(baseline.rounding);
        rounding.export <= allowance.min(ceiling)
    };
    found.rows.iter().position(|row| row.beyond > 0 && !row.rounding.is_some_and(|rounding| explains(row, rounding)))
}

fn is_within_budget(port: &Port, budget: &Budget, found: &Measurement, baseline: Baseline) -> bool {
    let least_cosine = if port.meaning.is_per_layer() { budget.layer_cosine } else { budget.cosine };
    let row_is_close = |row: &RowMeasurement| {
        row.moments.error() <= ROW_FACTOR * error_at(least_cosine) * size(port, &row.moments, baseline)
    };
    if !found.rows.iter().all(row_is_close) {
        return false;
    }
    // Which samples share a batch is an accident. Their decisions are counted over the whole file.
    if found.is_batch_of_samples {
        return true;
    }
    let whole = found.moments();
    let is_aligned = whole.cosine() >= least_cosine && (whole.norm_ratio() - 1.0).abs() <= budget.norm;
    let is_near = whole.count < FEW_ELEMENTS && whole.error() <= budget.norm * size(port, &whole, baseline);
    let decides_alike = found.decisions.agreement().is_none_or(|share| share >= budget.agreement);
    (is_aligned || is_near) && decides_alike
}

/// What an error is compared with: the values' own size, or where they are few, their usual size if that is larger.
fn size(port: &Port, moments: &Moments, baseline: Baseline) -> f64 {
    if moments.count >= FEW_ELEMENTS {
        return moments.reference_size();
    }
    // Logits have a unit: a change well under 1 moves no probability far.
    let unit = if matches!(port.meaning, Meaning::SoftmaxLogits | Meaning::SigmoidLogits) { 1.0 } else { 0.0 };
    moments.reference_size().max(baseline.size).max(unit)
}

/// The distance between two unit vectors that have this cosine.
fn error_at(cosine: f64) -> f64 {
    (2.0 * (1.0 - cosine)).sqrt()
}

/// How far a row of an export's embedding table may be from the checkpoint's, whose row has this `norm`.
pub fn table_row_limit(rule: &Rule, columns: usize, norm: f64, usual_norm: f64) -> f64 {
    match rule {
        Rule::Elementwise(tolerance) if tolerance.is_given() => {
            tolerance.absolute() * (columns as f64).sqrt() + tolerance.relative() * norm
        }
        // Nothing is computed on the way into a table, so there is no rounding to add up.
        Rule::Elementwise(tolerance) => tolerance.absolute() + tolerance.relative() * norm,
        // One scale may serve the whole table, so a small row is as far off as any.
        Rule::Lossy(budget) => error_at(budget.cosine) * norm.max(usual_norm / 2.0),
    }
}

#[cfg(test)]
mod tests {
    use lockstep_interface::{Arrays, Axis, Dtype};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::measure::Comparison;

    const DEFAULT: Rule = Rule::Elementwise(Tolerance { rtol: None, atol: None });

    fn int8() -> Rule {
        Rule::of(Tolerance::default(), Precision::Int8)
    }

    /// Each slice is a row. `exact` is the f64 result.
    fn verdict(meaning: Meaning, rule: Rule, export: &[&[f32]], reference: &[&[f32]], exact: &[&[f64]]) -> Verdict {
        let shape = [export.len(), export[0].len()];
        let axes = vec![Axis::Batch, Axis::Fixed(shape[1])];
        let port = Port { name: "y".into(), dtype: Dtype::Float, axes, meaning, mask: None, required: true };
        let (export, reference, exact) = (export.concat(), reference.concat(), exact.concat());
        let positions = port.positions(&Arrays::new(), &shape).unwrap();
        let comparison =
            Comparison { port: &port, shape: &shape, positions: &positions, export: &export, reference: &reference };
        let tolerance = if let Rule::Elementwise(tolerance) = rule { tolerance } else { Tolerance::default() };
        let mut found = comparison.measure(tolerance, (!exact.is_empty()).then_some(&exact[..]));
        found.decisions = comparison.decisions();
        judge(&port, &rule, &found, Baseline::default())
    }

    #[test]
    fn rounding_passes_only_under_the_default_tolerance() {
        let of = |rule, exact| verdict(Meaning::Hidden, rule, &[&[1.004, 2.0]], &[&[1.001, 2.0]], exact);
        assert_eq!(of(DEFAULT, &[&[1.0, 2.0]]), Verdict::PassesAsRounding);
        assert_eq!(of(DEFAULT, &[&[1.001, 2.0]]), Verdict::Fails);
        assert_eq!(of(DEFAULT, &[]), Verdict::Fails);
        assert_eq!(of(Rule::Elementwise(Tolerance { atol: Some(1e-4), rtol: None }), &[&[1.0, 2.0]]), Verdict::Fails);
        assert_eq!(of(Rule::Elementwise(Tolerance { atol: Some(1e-2), rtol: None }), &[]), Verdict::Passes);
    }

    #[test]
    fn a_row_that_rounds_badly_excuses_no_other() {
        let found = verdict(Meaning::Hidden, DEFAULT, &[&[1.003], &[1.003]], &[&[1.001], &[1.0]], &[&[1.0], &[1.0]]);
        assert_eq!(found, Verdict::Fails);
    }

    #[test]
    fn values_far_below_the_default_atol_must_still_agree() {
        let of = |rule, export: &[f32]| verdict(Meaning::Opaque, rule, &[export], &[&[1e-6, -3e-6]], &[]);
        assert_eq!(of(DEFAULT, &[1.0001e-6, -3e-6]), Verdict::Passes);
        assert_eq!(of(DEFAULT, &[0.0, 0.0]), Verdict::Fails);
        assert_eq!(of(Rule::Elementwise(Tolerance { atol: Some(1e-4), rtol: None }), &[0.0, 0.0]), Verdict::Passes);
    }

    #[test]
    fn the_allowance_has_a_ceiling() {
        assert_eq!(verdict(Meaning::Hidden, DEFAULT, &[&[1.05]], &[&[0.9]], &[&[1.0]]), Verdict::Fails);
    }

    #[test]
    fn only_what_a_softmax_reads_may_be_offset() {
        let of = |meaning| verdict(meaning, int8(), &[&[4.0, 2.0, 3.0]], &[&[1.0, -1.0, 0.0]], &[]);
        assert_eq!(of(Meaning::SoftmaxLogits), Verdict::Passes);
        for meaning in [Meaning::Hidden, Meaning::Embedding, Meaning::SigmoidLogits, Meaning::Scores] {
            assert_eq!(of(meaning), Verdict::Fails);
        }
    }

    #[test]
    fn a_few_logits_are_judged_and_a_near_tie_may_flip() {
        let of =
            |export: &[f32], reference: &[f32]| verdict(Meaning::SoftmaxLogits, int8(), &[export], &[reference], &[]);
        assert_eq!(of(&[0.0, 0.0], &[0.5, -0.5]), Verdict::Fails);
        assert_eq!(of(&[-0.02, 0.02], &[0.02, -0.02]), Verdict::Passes);
    }

    #[test]
    fn a_clear_decision_must_hold_however_good_the_cosine() {
        let reference: &[f32] = &[6.0, 4.0, -9.0, -9.0, -9.0];
        assert_eq!(
            verdict(Meaning::SoftmaxLogits, int8(), &[&[4.0, 6.0, -9.0, -9.0, -9.0]], &[reference], &[]),
            Verdict::Fails
        );
        assert_eq!(verdict(Meaning::SigmoidLogits, int8(), &[&[-0.1, -20.0]], &[&[1.5, -20.0]], &[]), Verdict::Fails);
        assert_eq!(verdict(Meaning::Scores, int8(), &[&[-11.0], &[-9.0]], &[&[-9.0], &[-11.0]], &[]), Verdict::Fails);
    }

    #[test]
    fn a_blank_row_fails_among_many_right_ones() {
        let reference = [&[0.5_f32, -0.5, 1.0][..]; 40];
        let mut export = reference;
        export[7] = &[0.0; 3];
        assert_eq!(verdict(Meaning::Hidden, int8(), &export, &reference, &[]), Verdict::Fails);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_further_row_never_turns_a_failure_into_a_pass(errors in prop::array::uniform4(-3e-3..3e-3_f32)) {
            let [export, reference, other_export, other_reference] = errors.map(|error| [1.0 + error]);
            let alone = verdict(Meaning::Hidden, DEFAULT, &[&export], &[&reference], &[&[1.0]]);
            let both = verdict(Meaning::Hidden, DEFAULT, &[&export, &other_export], &[&reference, &other_reference], &[&[1.0], &[1.0]]);
            prop_assert!(alone != Verdict::Fails || both == Verdict::Fails);
        }
    }
}
