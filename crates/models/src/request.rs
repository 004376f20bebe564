//! What a user asks of a checkpoint.

use std::str::FromStr;

use lockstep_error::Error;
use lockstep_interface::Task;
use serde::{Deserialize, Serialize};

use crate::heads::home_made;

/// The choices that shape a model's graphs. Exports and recordings store it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    /// Unless given, it comes from the config and the tensors.
    pub task: Option<Task>,
    pub outputs: Vec<Extra>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<ExtraInput>,
    /// In place of the task's outputs.
    pub heads: Vec<Head>,
    /// Picks one trunk where a file has several: how its tensors' names start.
    pub prefix: Option<String>,
    /// Whether `position_ids` is an input, where another tool's export departs from the convention.
    pub position_ids: Option<bool>,
    /// The same for `token_type_ids`.
    pub token_type_ids: Option<bool>,
    /// Computes a decoder's logits for the last position only.
    pub last_logits: bool,
    /// Keeps only so many of an embedding's first dimensions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncate_dim: Option<u32>,
    /// The modules whose trained tensors the export is meant to do without. One that is not left over is an error.
    pub leave_out: Vec<String>,
    /// The same, where the checkpoint need not have them: an export may be held to a tidier one than it was made from.
    #[serde(skip)]
    pub leave_out_if_present: Vec<String>,
}

/// An output beyond the task's own.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Extra {
    /// The pooler's view of the first token.
    PoolerOutput,
    /// The embeddings, and each layer's output.
    HiddenStates,
    /// Each layer's attention probabilities.
    Attentions,
}

/// An input beyond the task's own. XLNet has these.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ExtraInput {
    /// Which tokens each one may not see.
    PermMask,
    /// The positions that the query stream predicts. The outputs are then for those alone.
    TargetMapping,
    /// Each layer's inputs from earlier calls. They become outputs too.
    Mems,
}

/// A head of a home-made module, written `NAME=STEPS:INPUT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// The output's name.
    pub name: String,
    /// A linear layer's name in the checkpoint, without `.weight`; or a chain of such layers, norms and activations
    /// with commas between them, such as `head.0,gelu,head.3`.
    pub prefix: String,
    /// What the first layer is applied to.
    pub input: HeadInput,
}

/// What a [`Head`] is applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum HeadInput {
    /// The first token.
    Cls,
    /// The pooler's output.
    Pooler,
    /// The mean of the real tokens.
    Mean,
    /// Every token.
    Tokens,
}

impl FromStr for Head {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::input(format!("{text:?} is not of the form NAME=STEPS:cls|pooler|mean|tokens"));
        let (name, rest) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or_else(malformed)?;
        let (chain, input) = rest.rsplit_once(':').ok_or_else(malformed)?;
        home_made::steps(chain)?;
        let prefix = chain.trim_end_matches(".weight").trim_end_matches('.');
        Ok(Self { name: name.into(), prefix: prefix.into(), input: input.parse().map_err(|_| malformed())? })
    }
}
