//! The whole rule by which an export passes. `docs/verdict.md` says the same in words.
//!
//! Each output of each call is judged on its own measurement, and one failure fails the export. So a further case, text
//! or sample can only add failures. The one thing that a measurement borrows is its [`Baseline`], which comes from
//! the built-in cases.

use lockstep_interface::{Meaning, Port, Precision};

use crate::measure::{Measurement, Moments, Rounding, RowMeasurement};
use crate::report::{Criterion, Figure, number, with_digits};
use crate::{Settings, Tolerance};

/// A right export is within this many times the reference's own f32 rounding error of the f64 result.
pub const ROUNDING_FACTOR: f64 = 8.0;
/// However badly the reference rounds, no more than this share of the values' size is put down to rounding.
pub const ROUNDING_CEILING: f64 = 0.01;
/// With fewer elements, such as a few classes' logits near a tie, a cosine says little.
const FEW_ELEMENTS: u64 = 128;
/// In fp32, the relative error up to which a module's outputs are the same but for rounding.
const SAME_MODULE: f64 = 2e-5;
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
    pub unusual_inputs: UnusualInputs,
    /// The share of clear decisions, and of samples, on which both sides must agree.
    pub agreement: f64,
}

/// What a built-in case other than the first is held to. On random tokens and odd masks, rounding alone may change a
/// row beyond recognition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnusualInputs {
    /// All of the budget.
    InFull,
    /// The cosine and the norm of each call as a whole, but no row or decision.
    ByCall,
    /// The limit for a row, and that for each call as a whole.
    Loosely,
}

/// What the reference gave for an output in the first case, a short text, and in the other built-in ones.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Baseline {
    /// The root mean square of its values. It tells how large they usually are, which a row near a tie does not.
    pub size: f64,
    /// The largest distance of f32 from f64. A row of a few numbers may round well by luck, so none gets less.
    pub rounding: f64,
    /// The root mean square of its largest row in any of them. A trained classifier swings across that whole range near
    /// its boundary, which some of many samples are sure to be near.
    pub range: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Passes,
    /// Elements are beyond the tolerance, but no further from f64 than rounding takes them.
    PassesAsRounding,
    Fails,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Judgement {
    pub verdict: Verdict,
    /// What decided it. Nothing if there was nothing to compare.
    pub figure: Option<Figure>,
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

    /// Unusual inputs are there to find faults, and in a graph that has passed them in fp32 there are none.
    pub fn for_proven_graph(self) -> Self {
        match self {
            Self::Lossy(budget) => Self::Lossy(Budget { unusual_inputs: UnusualInputs::Loosely, ..budget }),
            Self::Elementwise(_) => self,
        }
    }

    pub fn in_words(&self, precision: Precision) -> String {
        let percent = |share: f64| with_digits(100.0 * share, 3);
        match self {
            Self::Lossy(Budget { cosine, layer_cosine, norm, agreement, unusual_inputs }) => format!(
                "the {precision} rule asks for a cosine of at least {cosine} ({layer_cosine} for a cache or a layer) \
                 and a norm within {0}%, or of a few numbers an error within {0}%; for no row to be off by over {1}%; \
                 and for {2}% of clear decisions to agree{3}",
                percent(*norm),
                number(100.0 * ROW_FACTOR * error_at(*cosine)),
                percent(*agreement),
                match unusual_inputs {
                    UnusualInputs::InFull => "",
                    UnusualInputs::ByCall => "; of an unusual case, only the cosine and the norm count",
                    UnusualInputs::Loosely => "; an unusual case as a whole need only be as near as a row",
                }
            ),
            Self::Elementwise(tolerance) => format!(
                "each element is within {} + {} × |reference|{}",
                number(tolerance.absolute()),
                number(tolerance.relative()),
                if tolerance.is_given() { "" } else { ", or no further off than rounding explains" }
            ),
        }
    }
}

impl Budget {
    pub fn of(precision: Precision) -> Option<Self> {
        match precision {
            Precision::Fp32 => None,
            Precision::Fp16 => Some(Self {
                cosine: 0.9995,
                layer_cosine: 0.999,
                norm: 0.01,
                unusual_inputs: UnusualInputs::InFull,
                agreement: 0.99,
            }),
            Precision::Int8 => Some(Self {
                cosine: 0.95,
                layer_cosine: 0.85,
                norm: 0.15,
                unusual_inputs: UnusualInputs::InFull,
                agreement: 0.9,
            }),
            Precision::Int4 => Some(Self {
                cosine: 0.85,
                layer_cosine: 0.7,
                norm: 0.3,
                unusual_inputs: UnusualInputs::ByCall,
                agreement: 0.75,
            }),
        }
    }
}

pub fn judge(port: &Port, rule: &Rule, found: &Measurement, baseline: Baseline) -> Judgement {
    match rule {
        Rule::Elementwise(tolerance) => judge_elements(*tolerance, found, baseline),
        Rule::Lossy(budget) => {
            let figure = deciding(lossy_figures(port, budget, found, baseline));
            let verdict = if figure.is_none_or(|figure| figure.holds()) { Verdict::Passes } else { Verdict::Fails };
            Judgement { verdict, figure }
        }
    }
}

fn judge_elements(tolerance: Tolerance, found: &Measurement, baseline: Baseline) -> Judgement {
    let difference = found.differences.worst.map(|worst| {
        let limit = tolerance.absolute() + tolerance.relative() * f64::from(worst.reference.abs());
        Figure::new(Criterion::Difference, (worst.export - worst.reference).abs().into(), limit)
    });
    let (is_default, is_within) = (!tolerance.is_given(), found.differences.beyond == 0);
    let (verdict, figure) = match error_of_small_values(found, baseline) {
        Some(error) if is_default && is_within && !error.holds() => (Verdict::Fails, Some(error)),
        _ if is_within => (Verdict::Passes, difference),
        _ if is_default && first_unexplained_row(found, baseline).is_none() => {
            let rows = found.rows.iter().filter(|row| row.beyond > 0);
            (Verdict::PassesAsRounding, deciding(rows.filter_map(|row| rounding(row, baseline))))
        }
        _ => (Verdict::Fails, difference),
    };
    Judgement { verdict, figure }
}

/// One that fails, or else the nearest to its limit.
fn deciding(figures: impl IntoIterator<Item = Figure>) -> Option<Figure> {
    figures.into_iter().max_by(|a, b| b.holds().cmp(&a.holds()).then(a.load().total_cmp(&b.load())))
}

/// Values far below the default atol are all within it, whatever they are. So they must agree among themselves.
fn error_of_small_values(found: &Measurement, baseline: Baseline) -> Option<Figure> {
    let moments = found.moments();
    let size = moments.reference_size().max(baseline.size);
    // Where the reference gives nothing but zeros, there is no size to go by. Sums of squares of huge values overflow.
    let has_size = size > 0.0 && moments.error().is_finite();
    has_size.then(|| Figure::new(Criterion::Error, moments.error() / size, ROUNDING_CEILING))
}

/// The first row with an element beyond the tolerance that rounding does not explain.
pub fn first_unexplained_row(found: &Measurement, baseline: Baseline) -> Option<usize> {
    found.rows.iter().position(|row| row.beyond > 0 && !rounding(row, baseline).is_some_and(|figure| figure.holds()))
}

/// Each row has an allowance of its own, so that one which rounds badly excuses no other.
fn rounding(row: &RowMeasurement, baseline: Baseline) -> Option<Figure> {
    let Rounding { export, reference } = distances_from_exact(row, baseline)?;
    let ceiling = ROUNDING_CEILING * row.moments.reference_size().max(baseline.size);
    let allowance = ROUNDING_FACTOR * reference.max(baseline.rounding);
    Some(Figure::new(Criterion::Rounding, export, allowance.min(ceiling)))
}

/// A row that has not run in f64 is taken to round as the first case does. Were it to round worse, its allowance would
/// grow by more than its distance could, so what passes this way needs no such run.
pub fn distances_from_exact(row: &RowMeasurement, baseline: Baseline) -> Option<Rounding> {
    let estimate = Rounding { export: row.largest_beyond + baseline.rounding, reference: baseline.rounding };
    row.rounding.or((baseline.rounding > 0.0).then_some(estimate))
}

/// All must hold.
fn lossy_figures(port: &Port, budget: &Budget, found: &Measurement, baseline: Baseline) -> Vec<Figure> {
    let least_cosine = if port.meaning.is_per_layer() { budget.layer_cosine } else { budget.cosine };
    let usual_size = if found.is_batch_of_samples { baseline.size.max(baseline.range) } else { baseline.size };
    let error = |moments: &Moments| match moments.error() {
        0.0 => 0.0,
        error => error / size(port, moments, usual_size),
    };
    let row_limit = ROW_FACTOR * error_at(least_cosine);
    let strictness = if found.is_unusual_input { budget.unusual_inputs } else { UnusualInputs::InFull };
    let rows = found.rows.iter().map(|row| Figure::new(Criterion::RowError, error(&row.moments), row_limit));
    let mut figures = match strictness {
        UnusualInputs::InFull => rows.collect(),
        UnusualInputs::ByCall => Vec::new(),
        UnusualInputs::Loosely => return vec![Figure::new(Criterion::Error, error(&found.moments()), row_limit)],
    };
    // Which samples share a batch is an accident. Their decisions are counted over the whole file.
    if found.is_batch_of_samples {
        return figures;
    }

    let whole = found.moments();
    let cosine = Figure::new(Criterion::Cosine, whole.cosine(), least_cosine);
    let norm = Figure::new(Criterion::Norm, (whole.norm_ratio() - 1.0).abs(), budget.norm);
    let nearness = Figure::new(Criterion::Error, error(&whole), budget.norm);
    if whole.count < FEW_ELEMENTS && nearness.holds() && !(cosine.holds() && norm.holds()) {
        figures.push(nearness);
    } else {
        figures.extend([cosine, norm]);
    }
    let agreement = found.decisions.agreement().filter(|_| strictness == UnusualInputs::InFull);
    figures.extend(agreement.map(|share| Figure::new(Criterion::Decisions, share, budget.agreement)));
    figures
}

/// One output's error over all calls.
#[derive(Clone, Copy, Default)]
pub struct Loss {
    error_squares: f64,
    size_squares: f64,
}

impl Loss {
    pub fn add(&mut self, port: &Port, found: &Measurement, baseline: Baseline) {
        let whole = found.moments();
        self.error_squares += whole.count as f64 * whole.error().powi(2);
        self.size_squares += whole.count as f64 * size(port, &whole, baseline.size).powi(2);
    }

    pub fn figure(self, budget: &Budget) -> Figure {
        let error = if self.error_squares == 0.0 { 0.0 } else { (self.error_squares / self.size_squares).sqrt() };
        Figure::new(Criterion::Error, error, error_at(budget.cosine))
    }
}

/// What an error is compared with: the values' own size, or where they are few, their usual size if that is larger.
fn size(port: &Port, moments: &Moments, usual_size: f64) -> f64 {
    if moments.count >= FEW_ELEMENTS {
        return moments.reference_size();
    }
    // Logits have a unit: a change well under 1 moves no probability far.
    let unit = if matches!(port.meaning, Meaning::SoftmaxLogits | Meaning::SigmoidLogits) { 1.0 } else { 0.0 };
    moments.reference_size().max(usual_size).max(unit)
}

/// The distance between two unit vectors that have this cosine.
fn error_at(cosine: f64) -> f64 {
    (2.0 * (1.0 - cosine)).sqrt()
}

/// The relative error up to which a module's output counts as right. It locates a fault, and decides no verdict.
pub fn module_allowance(precision: Precision) -> f64 {
    Budget::of(precision).map_or(SAME_MODULE, |budget| error_at(budget.cosine))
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
        judge(&port, &rule, &found, Baseline::default()).verdict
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
    fn without_a_run_in_f64_a_row_passes_only_within_the_first_cases_rounding() {
        let baseline = Baseline { size: 1.0, rounding: 1e-4, range: 1.0 };
        let of = |largest_beyond| {
            let rows = vec![RowMeasurement { beyond: 1, largest_beyond, ..Default::default() }];
            first_unexplained_row(&Measurement { rows, ..Default::default() }, baseline)
        };
        assert_eq!((of(6.9e-4), of(7.1e-4)), (None, Some(0)));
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
    fn a_sample_near_the_boundary_is_held_to_the_range_of_the_logits() {
        let axes = vec![Axis::Batch, Axis::Fixed(2)];
        let meaning = Meaning::SoftmaxLogits;
        let port = Port { name: "y".into(), dtype: Dtype::Float, axes, meaning, mask: None, required: true };
        let of = |export: [f32; 2], reference: [f32; 2]| {
            let rows = vec![RowMeasurement { moments: Moments::of(&export, &reference, true), ..Default::default() }];
            let found = Measurement { rows, is_batch_of_samples: true, ..Default::default() };
            judge(&port, &int8(), &found, Baseline { size: 1.0, range: 4.0, rounding: 0.0 }).verdict
        };
        assert_eq!(of([-0.5, 0.5], [0.8, -0.8]), Verdict::Passes);
        assert_eq!(of([0.0, 0.0], [4.0, -4.0]), Verdict::Fails);
    }

    #[test]
    fn in_int4_an_unusual_input_keeps_its_cosine_unless_the_graph_is_proven() {
        let (axes, meaning) = (vec![Axis::Batch, Axis::Fixed(2)], Meaning::Hidden);
        let port = Port { name: "y".into(), dtype: Dtype::Float, axes, meaning, mask: None, required: true };
        let rows = vec![RowMeasurement { moments: Moments::of(&[0.8, 0.6], &[1.0, 0.0], false), ..Default::default() }];
        let found = Measurement { rows, is_unusual_input: true, ..Default::default() };
        let rule = Rule::of(Tolerance::default(), Precision::Int4);
        assert_eq!(judge(&port, &rule, &found, Baseline::default()).verdict, Verdict::Fails);
        assert_eq!(judge(&port, &rule.for_proven_graph(), &found, Baseline::default()).verdict, Verdict::Passes);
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
