//! The inputs that both sides are given. A case is tensors; text is one source of them.

mod accompanying;
mod built_in;
mod declared;
mod given;
mod plan;
mod run;
mod seeded;
mod tensors;
mod tokens;

use std::collections::BTreeMap;

use lockstep_error::Result;
use lockstep_interface::{Array, Arrays, Interface, Meaning, Port, Stage};
use serde::{Deserialize, Serialize};

use crate::measure::Measurement;
pub(crate) use declared::ASK_FOR_TENSORS;
pub use declared::{Declared, DeclaredInput};
pub use given::GivenTensors;
pub use plan::Plan;
pub(crate) use run::{Step, groups, next_tokens, run_all};
pub(crate) use seeded::Input;
pub(crate) use tokens::TokenCase;

/// The longest that a row may be where a model has no limit. Attention's memory grows with its square.
const MAX_TOKENS: usize = 8192;

/// What a case is there to show.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::IntoStaticStr,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CaseKind {
    /// Every kind that has a zero in its mask.
    Padding,
    /// Shorter rows are filled up at their end.
    RightPadding,
    /// Shorter rows are filled up at their start.
    LeftPadding,
    /// Masked tokens between real ones, and a row with no real token.
    Holes,
    /// More than one row.
    Batch,
    /// A text of a single token.
    OneToken,
    /// Two texts in a row, with segment ids.
    Pairs,
    /// Position ids that are not the default.
    Positions,
    /// Several new tokens at once after a cache.
    Chunks,
    /// As many tokens as the model takes.
    Longest,
    /// Other sizes of an input that is not tokens.
    Sizes,
    /// Another range of such an input's values.
    Values,
    /// A short text, or other inputs at their usual sizes.
    Plain,
    /// Steps that are fed from a cache.
    Cache,
    /// A user's text, samples or tensors.
    Text,
}

impl CaseKind {
    /// The kinds that can be switched off.
    pub const OPTIONAL: [Self; 12] = [
        Self::Padding,
        Self::RightPadding,
        Self::LeftPadding,
        Self::Holes,
        Self::Batch,
        Self::OneToken,
        Self::Pairs,
        Self::Positions,
        Self::Chunks,
        Self::Longest,
        Self::Sizes,
        Self::Values,
    ];
}

/// The calls that are made of each side, in order. Recordings store it, and so does the file of a failing case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub name: String,
    pub kind: CaseKind,
    /// The user's text that it was made of.
    pub text: Option<String>,
    /// Rows, and the tokens or else the elements in each.
    pub shape: [usize; 2],
    /// Each call's inputs, apart from what a side carries over from its own earlier calls.
    pub(crate) calls: Vec<Arrays>,
    /// The first stage's further inputs, which every call of that stage is given.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) others: BTreeMap<String, Input>,
    /// The tokens that it was made of, with which it can be continued or shortened.
    #[serde(skip)]
    tokens: Option<Box<TokenCase>>,
    #[serde(skip)]
    pub(crate) is_batch_of_samples: bool,
}

impl Case {
    /// Says in a measurement what the judge needs to know of its case.
    pub(crate) fn mark(&self, measurement: &mut Measurement) {
        measurement.is_batch_of_samples = self.is_batch_of_samples;
        measurement.is_unusual_input = !matches!(self.kind, CaseKind::Plain | CaseKind::Text);
    }

    pub(crate) fn of_tokens(name: &str, kind: CaseKind, tokens: TokenCase) -> Self {
        let (shape, calls) = (tokens.shape(), tokens.calls());
        Self {
            name: name.into(),
            kind,
            text: None,
            shape,
            calls,
            others: BTreeMap::new(),
            tokens: Some(tokens.into()),
            is_batch_of_samples: false,
        }
    }

    /// One call.
    pub(crate) fn of_tensors(name: &str, kind: CaseKind, others: BTreeMap<String, Input>) -> Self {
        let elements = |shape: &[usize]| shape.iter().fold(1_usize, |count, &length| count.saturating_mul(length));
        let largest = others.values().map(Input::shape).max_by_key(|shape| elements(shape)).unwrap_or_default();
        let shape = largest.split_first().map_or([1, 1], |(&rows, rest)| [rows, elements(rest)]);
        let calls = vec![Arrays::new()];
        Self { name: name.into(), kind, text: None, shape, calls, others, tokens: None, is_batch_of_samples: false }
    }

    /// The inputs of one of its calls.
    pub(crate) fn inputs(&self, call: usize, interface: &Interface) -> Result<Arrays> {
        let mut inputs = self.calls[call].clone();
        if call == 0 || !interface.has_encoder() {
            for (name, input) in &self.others {
                inputs.insert(name.clone(), input.to_array()?);
            }
        }
        Ok(inputs)
    }

    /// The first `length` tokens alone. Nothing unless it was made of tokens, and of nothing else.
    pub(crate) fn shortened(&self, length: usize, interface: &Interface) -> Option<Self> {
        let tokens = self.tokens.as_ref().filter(|_| self.others.is_empty())?;
        let length = length.max(interface.facts.min_tokens.unwrap_or(0));
        Some(Self::of_tokens(&self.name, self.kind, tokens.shortened(length, interface.facts.required_token)))
    }

    /// One row of several, alone. Nothing unless it was made of tokens, and of nothing else.
    pub(crate) fn row(&self, row: usize) -> Option<Self> {
        self.tokens.as_ref().filter(|_| self.others.is_empty() && self.shape[0] > 1)?;
        let row_of = |(name, array): (&String, &Array)| {
            (array.shape().first() > Some(&row)).then(|| (name.clone(), array.select_rows(&[row])))
        };
        let calls = self.calls.iter().map(|call| call.iter().map(row_of).collect()).collect::<Option<_>>()?;
        Some(Self { shape: [1, self.shape[1]], calls, tokens: None, ..self.clone() })
    }

    /// After its last call, adds one with the likeliest tokens, if it is still to be continued.
    fn continue_after(&mut self, last: &Step, interface: &Interface) -> Result<()> {
        if let Some(tokens) = self.tokens.as_mut().filter(|tokens| tokens.greedy_steps > 0)
            && let Some(next) = next_tokens(interface, last)
        {
            tokens.push(&next, interface.has_cache())?;
            (self.shape, self.calls) = (tokens.shape(), tokens.calls());
        }
        Ok(())
    }

    /// Whether the model can take it, which is not sure of a case from a file.
    pub(crate) fn fits(&self, interface: &Interface) -> bool {
        let stage_of =
            |call: usize| if interface.has_encoder() && call > 0 { Stage::FirstStep } else { interface.first_stage() };
        let call_fits = |call: usize| {
            let (Some(ports), Ok(inputs)) = (interface.stages.get(&stage_of(call)), self.inputs(call, interface))
            else {
                return false;
            };
            ports.inputs.iter().all(|port| input_fits(port, inputs.get(&port.name), interface))
        };
        !self.calls.is_empty() && (0..self.calls.len()).all(call_fits)
    }
}

fn input_fits(port: &Port, array: Option<&Array>, interface: &Interface) -> bool {
    let facts = &interface.facts;
    let end_of_values = match port.meaning {
        Meaning::TokenIds => facts.vocabulary,
        Meaning::AttentionMask => 2,
        Meaning::SegmentIds => facts.segments.max(1),
        Meaning::PositionIds => facts.positions.unwrap_or(usize::MAX),
        Meaning::Past(_) | Meaning::EncoderStates | Meaning::EncoderMask => return true,
        _ => return array.is_some() || port.meaning.accompanies_text(),
    };
    let Some(Array::I64(values)) = array else { return false };
    let max_tokens = facts.positions.unwrap_or(MAX_TOKENS);
    (port.axes.is_empty() || values.ndim() == port.axes.len())
        && !values.is_empty()
        && values.shape().last().is_some_and(|&tokens| tokens <= max_tokens)
        && values.iter().all(|&value| usize::try_from(value).is_ok_and(|value| value < end_of_values))
}
