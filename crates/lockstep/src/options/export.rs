//! How an export is written.

use std::path::PathBuf;

use lockstep_convert::{BLOCKS_OPSET, OPSETS};
use lockstep_error::{Error, Result};
use lockstep_interface::Interface;
use lockstep_interface::names::{LAST_HIDDEN_STATE, SENTENCE_EMBEDDING, TOKEN_EMBEDDINGS};
use serde::Deserialize;

use crate::{InputType, Model, Precision};

/// How an export is written.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ExportOptions {
    /// From 11, the default, to 23. int4 has at least 21.
    pub opset: Option<i64>,
    /// Fixes the sequence axis at this length.
    pub sequence_length: Option<usize>,
    /// The type of the integer inputs.
    pub input_type: InputType,
    /// Skips the work on padding, with the same answers at real tokens.
    pub optimize: bool,
    /// The type of the weights.
    pub dtype: Precision,
    /// In the place of `dtype`, several types side by side, each with its suffix on the files' names.
    pub dtypes: Vec<Precision>,
    /// A file of samples, to measure a model on for int4 and int8 in the place of the built-in text.
    pub calibration: Option<PathBuf>,
    /// Where in the folder the ONNX files go.
    pub layout: Layout,
    /// Replaces files that are in the way, though Lockstep did not write them or they were changed since.
    pub force: bool,
}

/// How an export's folder is arranged.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Layout {
    /// Beside the config, as optimum has them.
    #[default]
    Flat,
    /// In `onnx/`, as transformers.js and sentence-transformers look for them.
    Hub,
}

impl ExportOptions {
    /// Each type that is asked for, once.
    pub(crate) fn precisions(&self) -> Result<Vec<Precision>> {
        if !self.dtypes.is_empty() && self.dtype != Precision::default() {
            return Err(Error::input("dtype and dtypes both give the export's type").with_hint("leave out one of them"));
        }
        let mut precisions = if self.dtypes.is_empty() { vec![self.dtype] } else { self.dtypes.clone() };
        precisions.sort_unstable();
        precisions.dedup();
        Ok(precisions)
    }

    fn opset_for(&self, precision: Precision) -> i64 {
        let opset = self.opset.unwrap_or(*OPSETS.start());
        // One that is out of range is refused later.
        if precision == Precision::Int4 && OPSETS.contains(&opset) { opset.max(BLOCKS_OPSET) } else { opset }
    }

    pub(crate) fn for_model(
        &self,
        model: &Model,
        interface: &Interface,
        precision: Precision,
    ) -> lockstep_convert::Options {
        let mut renames = std::collections::BTreeMap::new();
        let gives = |name: &str| interface.outputs().any(|port| port.name == name);
        if self.layout == Layout::Hub && gives(TOKEN_EMBEDDINGS) && gives(SENTENCE_EMBEDDING) {
            // sentence-transformers does its own pooling, and reads the tokens under the trunk's name.
            renames.insert(TOKEN_EMBEDDINGS.into(), LAST_HIDDEN_STATE.into());
        }
        renames.extend(model.renames.clone());
        lockstep_convert::Options {
            opset: self.opset_for(precision),
            renames,
            sequence_length: self.sequence_length,
            input_type: self.input_type,
            optimize: self.optimize,
            precision,
        }
    }
}
