//! The types of a tensor's elements.

use serde::{Deserialize, Serialize};

/// The types that models compute in, by the schema's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::FromRepr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[repr(i32)]
pub enum Element {
    /// Strings, complex numbers, floats of 8 bits or fewer, and whatever is no tensor.
    Other = 0,
    Float32 = 1,
    Uint8 = 2,
    Int8 = 3,
    Uint16 = 4,
    Int16 = 5,
    Int32 = 6,
    Int64 = 7,
    Bool = 9,
    Float16 = 10,
    Float64 = 11,
    Uint32 = 12,
    Uint64 = 13,
    Bfloat16 = 16,
    Uint4 = 21,
    Int4 = 22,
    Uint2 = 25,
    Int2 = 26,
}

impl Element {
    pub fn of(number: i32) -> Self {
        Self::from_repr(number).unwrap_or(Self::Other)
    }

    /// In bytes, for a known type whose elements do not share a byte.
    pub fn size(self) -> Option<usize> {
        match self {
            Self::Other | Self::Uint2 | Self::Int2 | Self::Uint4 | Self::Int4 => None,
            Self::Uint8 | Self::Int8 | Self::Bool => Some(1),
            Self::Uint16 | Self::Int16 | Self::Float16 | Self::Bfloat16 => Some(2),
            Self::Uint32 | Self::Int32 | Self::Float32 => Some(4),
            Self::Uint64 | Self::Int64 | Self::Float64 => Some(8),
        }
    }
}
