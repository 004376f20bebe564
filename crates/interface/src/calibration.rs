//! What a little text shows of a model's linear layers, from which the cost of rounding in each can be estimated.
//!
//! A gradient here is that of a [`Loss`]: rounding that moves a value by `d` costs about `(gradient * d)²` of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Meaning, Port, Task};

/// By the name of each layer's matrix in the checkpoint.
pub type Calibration = BTreeMap<String, LayerStatistics>;

/// Its sums run over the tokens of a text, and are means over the texts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LayerStatistics {
    /// How many vectors went through the layer.
    pub vectors: usize,
    /// For each input channel, its largest magnitude.
    pub input_range: Vec<f32>,
    /// For each input channel, the sum of its square times the squared norm of the output's gradient.
    pub input_importance: Vec<f32>,
    /// For each output channel, the sum of its squared gradient.
    pub output_sensitivity: Vec<f32>,
    /// The same for each input channel.
    pub input_sensitivity: Vec<f32>,
    /// The sum of the squared norm of the input's gradient, times the square of the token's largest magnitude.
    pub token_sensitivity: f32,
}

/// How a change in an output counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Loss {
    /// By the KL divergence of the next token.
    NextToken,
    /// By the squared error over the squared norm.
    Values,
    /// The same, without an offset that a softmax does not see.
    Logits,
}

impl Loss {
    /// Nothing for an output that only feeds others, or that holds indices.
    pub fn of(output: &Port, task: Task) -> Option<Self> {
        match &output.meaning {
            meaning if meaning.is_per_layer() || output.dtype != crate::Dtype::Float => None,
            Meaning::SoftmaxLogits if task.generates() => Some(Self::NextToken),
            Meaning::SoftmaxLogits => Some(Self::Logits),
            _ => Some(Self::Values),
        }
    }
}
