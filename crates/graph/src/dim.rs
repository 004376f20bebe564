//! Dimensions: small sums of products of symbols, such as `past + sequence` or `batch * choices`.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Add, Mul, Sub};

use serde::{Deserialize, Serialize};
use strum::VariantArray;

/// The length of an axis. Equal polynomials compare equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim([Term; MAX_TERMS]);

/// A length that is known only when the graph runs. Its text is the axis's label in an export.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display, VariantArray,
)]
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
    /// The tokens of a batch that are left once padding is skipped.
    #[strum(to_string = "kept_tokens")]
    KeptTokens,
    /// The columns of a batch that are left once padding is trimmed.
    #[strum(to_string = "kept_columns")]
    KeptColumns,
}

/// The value of each symbol in one run.
pub type Sizes = BTreeMap<Symbol, i64>;

const MAX_TERMS: usize = 4;
const BITS_PER_POWER: usize = 8;

/// `factor` times a product of symbols. Powers are packed, so that multiplying terms adds them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Term {
    powers: u64,
    factor: i64,
}

impl Term {
    fn symbols(self) -> impl Iterator<Item = Symbol> {
        Symbol::VARIANTS.iter().flat_map(move |&symbol| {
            let power = (self.powers >> (symbol as usize * BITS_PER_POWER)) as u8;
            std::iter::repeat_n(symbol, power.into())
        })
    }
}

impl Dim {
    fn sum(terms: impl Iterator<Item = Term>) -> Self {
        let mut factors = BTreeMap::<u64, i64>::new();
        for term in terms {
            let factor = factors.entry(term.powers).or_default();
            *factor = factor.saturating_add(term.factor);
        }
        factors.retain(|_, factor| *factor != 0);
        if factors.len() > MAX_TERMS {
            // No architecture comes near this. A negative length fails the builder's shape check.
            return Self::from(-1_i64);
        }
        let mut sum = [Term::default(); MAX_TERMS];
        for (slot, (powers, factor)) in sum.iter_mut().zip(factors) {
            *slot = Term { powers, factor };
        }
        Self(sum)
    }

    /// Each term, as a factor and the symbols that it multiplies.
    pub fn terms(self) -> impl Iterator<Item = (i64, Vec<Symbol>)> {
        self.0.into_iter().filter(|term| term.factor != 0).map(|term| (term.factor, term.symbols().collect()))
    }

    /// The value, if no symbol is involved.
    pub fn constant(self) -> Option<i64> {
        self.0.iter().all(|term| term.powers == 0).then_some(self.0[0].factor)
    }

    /// The symbol, if this is exactly one symbol.
    pub fn symbol(self) -> Option<Symbol> {
        Symbol::VARIANTS.iter().copied().find(|&symbol| self == symbol.into())
    }

    pub fn depends_on(self, symbol: Symbol) -> bool {
        self.0.iter().any(|term| term.symbols().any(|each| each == symbol))
    }

    /// The value in one run, if every symbol involved has one.
    pub fn evaluate(self, sizes: &Sizes) -> Option<i64> {
        self.terms().try_fold(0_i64, |sum, (factor, symbols)| {
            sum.checked_add(
                symbols.iter().try_fold(factor, |product, symbol| product.checked_mul(*sizes.get(symbol)?))?,
            )
        })
    }

    pub fn product(dims: &[Dim]) -> Self {
        dims.iter().fold(1.into(), |product, &dim| product * dim)
    }
}

impl From<i64> for Dim {
    fn from(factor: i64) -> Self {
        Self::sum([Term { powers: 0, factor }].into_iter())
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<Symbol> for Dim {
    fn from(symbol: Symbol) -> Self {
        Self::sum([Term { powers: 1 << (symbol as usize * BITS_PER_POWER), factor: 1 }].into_iter())
    }
}

impl<T: Into<Dim>> Add<T> for Dim {
    type Output = Self;
    fn add(self, other: T) -> Self {
        Self::sum(self.0.into_iter().chain(other.into().0))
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
        let other = other.into();
        Self::sum(self.0.into_iter().flat_map(|a| {
            other
                .0
                .map(|b| Term { powers: a.powers.saturating_add(b.powers), factor: a.factor.saturating_mul(b.factor) })
        }))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.constant() {
            return write!(f, "{value}");
        }
        let term = |(factor, symbols): (i64, Vec<Symbol>)| {
            let factor = (factor != 1 || symbols.is_empty()).then(|| factor.to_string());
            factor.into_iter().chain(symbols.iter().map(Symbol::to_string)).collect::<Vec<_>>().join(" * ")
        };
        f.write_str(&self.terms().map(term).collect::<Vec<_>>().join(" + "))
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn arithmetic_agrees_with_integers(a in -9_i64..9, b in -9_i64..9, batch in 0_i64..99, past in 0_i64..99) {
            let sizes = Sizes::from([(Symbol::Batch, batch), (Symbol::Past, past)]);
            let dim = (Dim::from(Symbol::Batch) * a + b) * (Dim::from(Symbol::Past) - a);
            prop_assert_eq!(dim.evaluate(&sizes), Some((batch * a + b) * (past - a)));
        }
    }
}
