//! The choices that shape an export, whatever the model.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Meaning, Precision};
use serde::{Deserialize, Serialize};

use crate::passes::quantize::{BLOCKS_OPSET, Target};

pub const OPSETS: RangeInclusive<i64> = 11..=23;
/// For a model that has no limit of its own.
const MAX_SEQUENCE_LENGTH: usize = 1 << 16;

/// Exports and recordings store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    pub opset: i64,
    /// From conventional names to the export's.
    pub renames: BTreeMap<String, String>,
    /// Fixes the sequence axis.
    pub sequence_length: Option<usize>,
    pub input_type: InputType,
    pub optimize: bool,
    pub precision: Precision,
}

/// The type of an export's integer inputs.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum InputType {
    /// As PyTorch has them.
    #[default]
    Int64,
    /// For runtimes without 64-bit integers at their interface.
    Int32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            opset: *OPSETS.start(),
            renames: BTreeMap::new(),
            sequence_length: None,
            input_type: InputType::default(),
            optimize: false,
            precision: Precision::default(),
        }
    }
}

impl Options {
    /// The export's name for an input or an output.
    pub fn rename<'a>(&'a self, name: &'a str) -> &'a str {
        self.renames.get(name).map_or(name, String::as_str)
    }

    pub(crate) fn target(&self, interface: &Interface) -> Target {
        Target::new(self.precision, self.opset, interface.task, interface.facts.vocabulary)
    }

    /// Whether the export is better for [`Extras::calibration`](crate::Extras::calibration).
    pub fn needs_calibration(&self, interface: &Interface) -> bool {
        self.target(interface).is_calibrated()
    }

    /// Refuses what cannot be written for this model.
    pub fn check(&self, interface: &Interface) -> Result<()> {
        if !OPSETS.contains(&self.opset) {
            return Err(Error::input(format!(
                "opset {} is not from {} to {}",
                self.opset,
                OPSETS.start(),
                OPSETS.end()
            )));
        }
        if self.precision == Precision::Int4 && self.opset < BLOCKS_OPSET {
            return Err(Error::input(format!("int4 needs opset {BLOCKS_OPSET} or higher")));
        }
        if let Some(length) = self.sequence_length {
            let max = interface.facts.positions.unwrap_or(MAX_SEQUENCE_LENGTH);
            if !(1..=max).contains(&length) {
                return Err(Error::input(format!("--sequence-length {length} is not from 1 to the model's {max}")));
            }
            if interface.task.has_cache() {
                return Err(Error::input("a model with a cache cannot have a fixed --sequence-length")
                    .with_hint("leave it out, or for a decoder pass --task text-generation"));
            }
        }

        self.check_renames(interface)
    }

    fn check_renames(&self, interface: &Interface) -> Result<()> {
        let mut meanings = BTreeMap::new();
        for ports in interface.stages.values() {
            let mut taken = BTreeSet::new();
            for port in ports.inputs.iter().chain(&ports.outputs) {
                let name = self.rename(&port.name);
                if name.is_empty() || !taken.insert(name) {
                    return Err(Error::input(format!(
                        "each input and output needs a name of its own, and {name:?} is not one"
                    )));
                }
                meanings.insert(port.name.as_str(), &port.meaning);
            }
        }
        if let Some(old) = self.renames.keys().find(|old| !meanings.contains_key(old.as_str())) {
            meanings
                .retain(|_, meaning| !meaning.is_per_layer() && !matches!(meaning, Meaning::Past(_) | Meaning::Memory));
            let names = Vec::from_iter(meanings.into_keys()).join(", ");
            return Err(Error::input(format!("--rename {old}=... names no input or output"))
                .with_hint(format!("the form is OLD=NEW, and the model has {names}")));
        }
        Ok(())
    }
}
