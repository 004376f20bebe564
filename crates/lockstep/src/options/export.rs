//! How an export is written.

use lockstep_interface::Task;
use lockstep_interface::names::{LAST_HIDDEN_STATE, TOKEN_EMBEDDINGS};
use serde::Deserialize;

use crate::{InputType, Model, Precision};

/// How an export is written.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ExportOptions {
    /// From 11, the default, to 23.
    pub opset: Option<i64>,
    /// Fixes the sequence axis at this length.
    pub sequence_length: Option<usize>,
    /// The type of the integer inputs.
    pub input_type: InputType,
    /// Skips the work on padding, with the same answers at real tokens.
    pub optimize: bool,
    /// The type of the weights.
    pub dtype: Precision,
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
    pub(crate) fn for_model(&self, model: &Model, task: Task) -> lockstep_convert::Options {
        let mut renames = std::collections::BTreeMap::new();
        if self.layout == Layout::Hub && task == Task::SentenceEmbedding {
            // sentence-transformers does its own pooling, and reads the tokens under the trunk's name.
            renames.insert(TOKEN_EMBEDDINGS.into(), LAST_HIDDEN_STATE.into());
        }
        renames.extend(model.renames.clone());
        lockstep_convert::Options {
            opset: self.opset.unwrap_or(*lockstep_convert::OPSETS.start()),
            renames,
            sequence_length: self.sequence_length,
            input_type: self.input_type,
            optimize: self.optimize,
            precision: self.dtype,
        }
    }
}
