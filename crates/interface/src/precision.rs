//! The types that an export can compute in.

use serde::{Deserialize, Serialize};

/// How an export stores and multiplies its matrices. Inputs and outputs are fp32 in every case.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Precision {
    /// Unchanged.
    #[default]
    Fp32,
    /// Half the size.
    Fp16,
    /// A quarter of the size, with activations quantized at run time.
    Int8,
    /// About a fifth of the size: most matrices have 4 bits, and those that matter most 8.
    Int4,
}

impl Precision {
    /// What transformers.js expects before `.onnx` in the name of a file of this type.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Fp32 => "",
            Self::Fp16 => "_fp16",
            Self::Int8 => "_quantized",
            Self::Int4 => "_q4",
        }
    }
}
