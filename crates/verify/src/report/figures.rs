//! The figures that decide a verdict, each with its limit: one for each output, and the gates on the samples.

use std::fmt::{self, Display};

use serde::Serialize;

use super::words::{number_beside, with_digits};

/// The measurement that decided an output's verdict: the one that fails, or else the one nearest to its limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Figure {
    /// What was measured.
    pub criterion: Criterion,
    /// What it came to.
    pub value: f64,
    /// The most that passes; or for a cosine or a share of decisions, the least.
    pub limit: f64,
}

/// A part of the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Criterion {
    /// An element's difference, against `atol + rtol * |reference|`.
    Difference,
    /// An element's distance from the reference's most exact result, against what rounding explains.
    Rounding,
    /// The error of a call, as a share of the values' size.
    Error,
    /// The same of one row.
    RowError,
    /// The cosine between the sides.
    Cosine,
    /// How far the norm is off, as a share of the reference's.
    Norm,
    /// The share of clear decisions that agree.
    Decisions,
}

impl Figure {
    pub(crate) fn new(criterion: Criterion, value: f64, limit: f64) -> Self {
        // A sum that has overflowed fails, and JSON has no word for it.
        let worst = if criterion.limit() == Limit::Min { 0.0 } else { f64::MAX };
        Self { criterion, value: if value.is_finite() { value } else { worst }, limit }
    }

    pub(crate) fn holds(&self) -> bool {
        self.criterion.limit().admits(self.value, self.limit)
    }

    /// How much of its allowance it uses. Over 1, it fails.
    pub(crate) fn load(&self) -> f64 {
        let (used, allowed) = match self.criterion.limit() {
            Limit::Min => (1.0 - self.value, 1.0 - self.limit),
            Limit::Max => (self.value, self.limit),
        };
        if used <= 0.0 { 0.0 } else { used / allowed }
    }

    /// The value alone.
    pub(super) fn shown(&self) -> String {
        self.show(self.value, self.limit)
    }

    /// What was measured, with the value.
    pub(crate) fn measured(&self) -> String {
        let value = self.shown();
        match self.criterion {
            Criterion::Difference => format!("an element is off by {value}"),
            Criterion::Rounding => format!("an element is {value} from the exact result"),
            Criterion::Error => format!("the error is {value} of the values' size"),
            Criterion::RowError => format!("one row's error is {value} of its norm"),
            Criterion::Cosine => format!("the cosine is {value}"),
            Criterion::Norm => format!("the norm is off by {value}"),
            Criterion::Decisions => format!("{value} of the clear decisions agree"),
        }
    }

    /// Such as "at most 0.0001".
    pub(crate) fn allowed(&self) -> String {
        format!("{} {}", self.criterion.limit().words(), self.show(self.limit, self.value))
    }

    fn show(&self, shown: f64, other: f64) -> String {
        match self.criterion {
            Criterion::Difference | Criterion::Rounding => number_beside(shown, other, 2),
            Criterion::Cosine => number_beside(shown, other, 5),
            _ => number_beside(100.0 * shown, 100.0 * other, 2) + "%",
        }
    }
}

impl Criterion {
    fn limit(self) -> Limit {
        if matches!(self, Self::Cosine | Self::Decisions) { Limit::Min } else { Limit::Max }
    }
}

/// The side from which a figure is bounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    /// It must be at least the bound.
    Min,
    /// It must be at most the bound.
    Max,
}

impl Limit {
    pub(crate) fn flag(self) -> &'static str {
        if self == Self::Min { "--min" } else { "--max" }
    }

    fn words(self) -> &'static str {
        if self == Self::Min { "at least" } else { "at most" }
    }

    fn admits(self, value: f64, bound: f64) -> bool {
        if self == Self::Min { value >= bound } else { value <= bound }
    }
}

/// A bound on a metric or an agreement of the export, with its result.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gate {
    /// Of the metric or the agreement.
    pub name: String,
    /// The export's.
    pub value: f64,
    /// From which side it is bounded.
    pub limit: Limit,
    /// The least or the most that passes.
    pub bound: f64,
    /// The flag that asks for it, or a rule such as "the int8 rule".
    pub source: String,
    /// Whether the value is within the bound.
    pub passed: bool,
}

impl Gate {
    pub(crate) fn new(name: &str, value: f64, limit: Limit, bound: f64, source: String) -> Self {
        Self { name: name.into(), value, limit, bound, source, passed: limit.admits(value, bound) }
    }

    pub(super) fn measured(&self) -> String {
        number_beside(self.value, self.bound, METRIC_DIGITS)
    }

    /// Such as "at least 0.85".
    pub(super) fn allowed(&self) -> String {
        format!("{} {}", self.limit.words(), number_beside(self.bound, self.value, METRIC_DIGITS + 2))
    }
}

impl Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}, and {} asks for {}", self.name, self.measured(), self.source, self.allowed())
    }
}

const METRIC_DIGITS: usize = 4;

pub(super) fn metric(value: f64) -> String {
    // An agreement that is not complete must not look so.
    if value < 1.0 { number_beside(value, 1.0, METRIC_DIGITS) } else { with_digits(value, METRIC_DIGITS + 1) }
}
