//! Dimensions: sums of products of symbols, such as `past + sequence` or `batch * choices`, with floor division.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

/// The length of an axis. Equal polynomials compare equal.
///
/// After an overflow or a division by zero it is undefined, and the builder refuses every op that has it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Option<Vec<Term>>", into = "Option<Vec<Term>>")]
pub struct Dim(Form);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Form {
    Constant(i64),
    /// In order, with no two terms of the same factors and no coefficient of zero. See [`intern`].
    Symbolic(&'static [Term]),
    Undefined,
}

/// A coefficient times a product of factors.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Term {
    pub coefficient: i64,
    /// In order, and once for each power.
    pub factors: Vec<Factor>,
}

/// No factor is ever negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Factor {
    Symbol(Symbol),
    /// The dividend is never negative either, so rounding down and rounding towards zero give the same.
    Quotient {
        dividend: Dim,
        divisor: i64,
    },
}

/// A length that is known only when the graph runs. Its text is the axis's label in an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
pub enum Symbol {
    #[strum(to_string = "batch_size")]
    Batch,
    #[strum(to_string = "num_choices")]
    Choices,
    /// Tokens already in the cache.
    #[strum(to_string = "past_sequence_length")]
    Past,
    /// Tokens in this run's `input_ids`.
    #[strum(to_string = "sequence_length")]
    Sequence,
    /// The encoder's tokens, as a decoder sees them.
    #[strum(to_string = "encoder_sequence_length")]
    Source,
    /// The positions that XLNet's query stream predicts.
    #[strum(to_string = "num_predict")]
    Targets,
    /// The tokens in the `mems` that XLNet is given.
    #[strum(to_string = "memory_length")]
    Memory,
    /// The tokens in those that it gives.
    #[strum(to_string = "new_memory_length")]
    NewMemory,
    /// The tokens of a batch that are left once padding is skipped.
    #[strum(to_string = "kept_tokens")]
    KeptTokens,
    /// The columns of a batch that are left once padding is trimmed.
    #[strum(to_string = "kept_columns")]
    KeptColumns,
    /// The columns of one row, from the first that it keeps to the last.
    #[strum(to_string = "row_length")]
    RowLength,
    /// Any number of further lengths, which have no conventional label.
    #[strum(to_string = "length_{0}")]
    Numbered(u32),
}

/// The value of each symbol in one run.
pub type Sizes = BTreeMap<Symbol, i64>;

impl Dim {
    pub(crate) const UNDEFINED: Self = Self(Form::Undefined);

    /// The terms that it is the sum of, unless it is undefined. Zero has none.
    pub fn terms(self) -> Option<Vec<Term>> {
        match self.0 {
            Form::Constant(0) => Some(Vec::new()),
            Form::Constant(coefficient) => Some(vec![Term { coefficient, factors: Vec::new() }]),
            Form::Symbolic(terms) => Some(terms.to_vec()),
            Form::Undefined => None,
        }
    }

    pub fn is_defined(self) -> bool {
        self != Self::UNDEFINED
    }

    /// The value, if no symbol is involved.
    pub fn constant(self) -> Option<i64> {
        match self.0 {
            Form::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// The same for a value that is not negative, as that of every axis is.
    pub fn fixed(self) -> Option<usize> {
        self.constant()?.try_into().ok()
    }

    /// The symbol, if this is exactly one symbol.
    pub fn symbol(self) -> Option<Symbol> {
        let Form::Symbolic([Term { coefficient: 1, factors }]) = self.0 else { return None };
        match factors[..] {
            [Factor::Symbol(symbol)] => Some(symbol),
            _ => None,
        }
    }

    pub fn depends_on(self, symbol: Symbol) -> bool {
        let Form::Symbolic(terms) = self.0 else { return false };
        terms.iter().flat_map(|term| &term.factors).any(|factor| match *factor {
            Factor::Symbol(own) => own == symbol,
            Factor::Quotient { dividend, .. } => dividend.depends_on(symbol),
        })
    }

    /// The value in one run, if every symbol involved has one.
    pub fn evaluate(self, sizes: &Sizes) -> Option<i64> {
        let Form::Symbolic(terms) = self.0 else { return self.constant() };
        let mut sum = 0_i64;
        for term in terms {
            let mut product = term.coefficient;
            for factor in &term.factors {
                let value = match factor {
                    Factor::Symbol(symbol) => *sizes.get(symbol)?,
                    Factor::Quotient { dividend, divisor } => dividend.evaluate(sizes)?.checked_div(*divisor)?,
                };
                product = product.checked_mul(value)?;
            }
            sum = sum.checked_add(product)?;
        }
        Some(sum)
    }

    pub fn product(dims: &[Dim]) -> Self {
        dims.iter().fold(1.into(), |product, &dim| product * dim)
    }

    /// Divides and rounds down, as Python's `//` does.
    pub fn floor_div(self, divisor: usize) -> Self {
        let (Some(terms), Ok(divisor @ 1..)) = (self.terms(), i64::try_from(divisor)) else { return Self::UNDEFINED };
        // Whole multiples of the divisor come out of the quotient, which leaves no negative coefficient inside it.
        let (mut whole, mut remainder) = (Vec::new(), Vec::new());
        for Term { coefficient, factors } in terms {
            whole.push(Term { coefficient: coefficient.div_euclid(divisor), factors: factors.clone() });
            remainder.push(Term { coefficient: coefficient.rem_euclid(divisor), factors });
        }
        let dividend = Self::sum(remainder);
        if dividend.constant().is_none() {
            whole.push(Term { coefficient: 1, factors: vec![Factor::Quotient { dividend, divisor }] });
        }
        Self::sum(whole)
    }

    /// Brings terms into the one form that makes equal sums compare equal.
    fn sum(terms: Vec<Term>) -> Self {
        // Terms are ordered by their greatest factors first. An export's labels and nodes follow this order.
        let mut coefficients = BTreeMap::<Vec<Factor>, i64>::new();
        for Term { coefficient, mut factors } in terms {
            factors.sort_by(|a, b| b.cmp(a));
            let total = coefficients.entry(factors).or_default();
            let Some(sum) = total.checked_add(coefficient) else { return Self::UNDEFINED };
            *total = sum;
        }
        let mut terms = Vec::new();
        for (mut factors, coefficient) in coefficients {
            if coefficient != 0 {
                factors.reverse();
                terms.push(Term { coefficient, factors });
            }
        }
        match &terms[..] {
            [] => Self(Form::Constant(0)),
            [only] if only.factors.is_empty() => Self(Form::Constant(only.coefficient)),
            _ => Self(Form::Symbolic(intern(terms))),
        }
    }
}

/// Keeps one copy of each sum until the process ends, which lets [`Dim`] be `Copy`. A model has a few dozen.
fn intern(terms: Vec<Term>) -> &'static [Term] {
    static SUMS: Mutex<BTreeSet<&'static [Term]>> = Mutex::new(BTreeSet::new());
    let mut sums = SUMS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = sums.get(terms.as_slice()) {
        return known;
    }
    let kept: &'static [Term] = terms.leak();
    sums.insert(kept);
    kept
}

impl From<Dim> for Option<Vec<Term>> {
    fn from(dim: Dim) -> Self {
        dim.terms()
    }
}

impl From<Option<Vec<Term>>> for Dim {
    fn from(terms: Option<Vec<Term>>) -> Self {
        terms.map_or(Self::UNDEFINED, Self::sum)
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Form::Constant(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or(Self::UNDEFINED, Self::from)
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::sum(vec![Term { coefficient: 1, factors: vec![Factor::Symbol(symbol)] }])
    }
}

impl<T: Into<Dim>> Add<T> for Dim {
    type Output = Self;
    fn add(self, other: T) -> Self {
        let (Some(left), Some(right)) = (self.terms(), other.into().terms()) else { return Self::UNDEFINED };
        Self::sum([left, right].concat())
    }
}

impl<T: Into<Dim>> Sub<T> for Dim {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        self.add(other.into().mul(-1))
    }
}

impl<T: Into<Dim>> Mul<T> for Dim {
    type Output = Self;
    fn mul(self, other: T) -> Self {
        let (Some(left), Some(right)) = (self.terms(), other.into().terms()) else { return Self::UNDEFINED };
        let mut products = Vec::new();
        for a in &left {
            for b in &right {
                let Some(coefficient) = a.coefficient.checked_mul(b.coefficient) else { return Self::UNDEFINED };
                products.push(Term { coefficient, factors: [&a.factors[..], &b.factors].concat() });
            }
        }
        Self::sum(products)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Form::Constant(value) => write!(f, "{value}"),
            Form::Symbolic(terms) => f.write_str(&terms.iter().map(Term::to_string).collect::<Vec<_>>().join(" + ")),
            Form::Undefined => f.write_str("an undefined length"),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        if self.coefficient != 1 || self.factors.is_empty() {
            parts.push(self.coefficient.to_string());
        }
        for factor in &self.factors {
            parts.push(match factor {
                Factor::Symbol(symbol) => symbol.to_string(),
                Factor::Quotient { dividend, divisor } => format!("floor(({dividend}) / {divisor})"),
            });
        }
        f.write_str(&parts.join(" * "))
    }
}

/// A shape from numbers, symbols and dimensions: `shape![Symbol::Batch, heads, past + sequence]`.
#[macro_export]
macro_rules! shape {
    ($($dim:expr),* $(,)?) => { vec![$($crate::Dim::from($dim)),*] };
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn equal_polynomials_are_equal() {
        let (past, sequence) = (Dim::from(Symbol::Past), Dim::from(Symbol::Sequence));
        assert_eq!((sequence + past) - past, sequence);
        assert_eq!((sequence - sequence).constant(), Some(0));
        assert_eq!((sequence + past).to_string(), "past_sequence_length + sequence_length");
    }

    #[test]
    fn any_number_of_symbols_and_terms_stay_apart() {
        let symbols: Vec<_> = (0..40).map(Symbol::Numbered).collect();
        let sum = symbols.iter().fold(Dim::from(0), |sum, &symbol| sum + symbol);
        assert_eq!((sum * sum).evaluate(&symbols.iter().copied().zip(1..).collect()), Some(820 * 820));
        assert!(symbols.iter().all(|&symbol| Dim::from(symbol).symbol() == Some(symbol)));
        assert!(!sum.depends_on(Symbol::Batch));
    }

    #[test]
    fn whole_multiples_come_out_of_a_quotient() {
        let sequence = Dim::from(Symbol::Sequence);
        assert_eq!((sequence * 6 + 5).floor_div(3), sequence * 2 + 1);
        assert_eq!((sequence - 1).floor_div(2) + 1, (sequence + 1).floor_div(2));
        assert_eq!((sequence + 1).floor_div(2).to_string(), "floor((1 + sequence_length) / 2)");
        assert!(sequence.floor_div(2).depends_on(Symbol::Sequence) && sequence.floor_div(2).symbol().is_none());
    }

    #[test]
    fn an_overflow_or_a_division_by_zero_has_no_value() {
        for dim in [Dim::from(i64::MAX) + 1, Dim::from(i64::MAX) * 2, usize::MAX.into(), Dim::from(4).floor_div(0)] {
            assert!(!(dim * Symbol::Batch + 1).is_defined() && dim.evaluate(&Sizes::new()).is_none());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn arithmetic_agrees_with_integers(
            a in -9_i64..9, b in -9_i64..9, divisor in 1_usize..9, batch in 0_i64..99, past in 0_i64..99,
        ) {
            let sizes = Sizes::from([(Symbol::Batch, batch), (Symbol::Past, past)]);
            let (dim, value) = ((Dim::from(Symbol::Batch) * a + b) * (Dim::from(Symbol::Past) - a), (batch * a + b) * (past - a));
            prop_assert_eq!(dim.evaluate(&sizes), Some(value));
            let twice = (dim.floor_div(divisor) * b - Symbol::Past).floor_div(3);
            prop_assert_eq!(twice.evaluate(&sizes), Some((value.div_euclid(divisor as i64) * b - past).div_euclid(3)));
        }
    }
}
