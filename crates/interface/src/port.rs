//! An input or an output, with what it means.

use lockstep_graph::{Dim, Dtype, Symbol, Type};
use serde::{Deserialize, Serialize};

use crate::{Array, Arrays, Facts, Mask, Stage, Task, names};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    /// The conventional name, whatever an export calls it.
    pub name: String,
    pub dtype: Dtype,
    pub axes: Vec<Axis>,
    pub meaning: Meaning,
    /// Which positions count. All do if there is no mask.
    pub mask: Option<Mask>,
    /// Whether an export that lacks it is wrong.
    pub required: bool,
}

/// What an axis runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Axis {
    /// The rows of the batch. Inside a multiple-choice model, each choice of each question.
    Batch,
    Choices,
    /// The tokens of this call.
    Tokens,
    /// The tokens in the cache.
    Past,
    /// The tokens in the cache, then those of this call.
    Keys,
    /// The encoder's tokens, as a decoder sees them.
    Source,
    Fixed(usize),
    /// Anything else.
    Dynamic,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Meaning {
    TokenIds,
    AttentionMask,
    SegmentIds,
    PositionIds,
    /// A decoder's input: the encoder's output.
    EncoderStates,
    /// A decoder's input: the encoder's attention mask.
    EncoderMask,
    /// Keys or values from earlier calls.
    Past(CacheKind),
    /// Keys or values for later calls, with the input that takes them there.
    Present {
        kind: CacheKind,
        feeds: String,
    },
    /// XLNet's `[rows, queries, keys]`: 1 where a query may not see a key.
    PermutationMask,
    /// XLNet's `[rows, predictions, tokens]`: 1 at the position of each prediction.
    TargetMapping,
    /// XLNet's `[earlier tokens, rows, width]`: what a layer was given in earlier calls.
    Memory,
    /// The same for later calls.
    NewMemory,
    /// `[rows]`: how many real tokens at the start of each row are a prompt, which pooling leaves out.
    PromptLength,
    /// The trunk's vector for each token.
    Hidden,
    /// One vector for each text.
    Embedding,
    /// A softmax reads the last axis, so an offset along it changes nothing.
    SoftmaxLogits,
    /// A sigmoid reads each element.
    SigmoidLogits,
    /// What a consumer may read as it is: a regression, or a home-made head.
    Scores,
    /// The output of one layer.
    LayerHidden,
    /// The attention probabilities of one layer.
    LayerAttention,
    /// Nothing is known of it.
    Opaque,
}

/// The attention that a cache belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheKind {
    /// It grows with each call.
    SelfAttention,
    /// It is computed from the encoder's output, in the first step only.
    CrossAttention,
}

impl Port {
    /// A port of a text model's `stage`, where padding is marked by that stage's attention mask.
    pub fn new(name: &str, dtype: Dtype, axes: Vec<Axis>, meaning: Meaning, stage: Stage, facts: &Facts) -> Self {
        let mask = Mask::of_text_model(&axes, stage, facts);
        // Other tools' exports have some layers' outputs and not others, or pool the tokens and leave them out.
        let is_by_product =
            matches!(meaning, Meaning::LayerHidden | Meaning::LayerAttention) || name == names::TOKEN_EMBEDDINGS;
        let has_default = matches!(meaning, Meaning::SegmentIds | Meaning::PositionIds);
        Self { name: name.into(), dtype, axes, meaning, mask, required: !is_by_product && !has_default }
    }

    /// The same for a value of a graph.
    pub fn of_type(name: &str, ty: &Type, meaning: Meaning, stage: Stage, facts: &Facts) -> Self {
        let axes = ty.shape.iter().map(|&dim| Axis::of(dim)).collect();
        Self::new(name, ty.dtype, axes, meaning, stage, facts)
    }

    /// For a value of which only its `shape` in one call with `inputs` is known. Its first axes are taken for the rows
    /// and the tokens if they are as long.
    pub fn of_shape(name: &str, shape: &[usize], stage: Stage, inputs: &Arrays) -> Self {
        let mut axes = vec![Axis::Dynamic; shape.len()];
        let ids = inputs.get(names::INPUT_IDS).map(Array::shape).filter(|ids| ids.len() == 2);
        let is_masked = matches!(stage, Stage::Whole | Stage::Encoder) && inputs.contains_key(names::ATTENTION_MASK);
        if is_masked && shape.len() == 3 && ids == Some(&shape[..2]) {
            axes[..2].copy_from_slice(&[Axis::Batch, Axis::Tokens]);
        }
        Self::new(name, Dtype::Float, axes, Meaning::Opaque, stage, &Facts::default())
    }

    /// The length of an axis, if it is always the same.
    pub fn fixed(&self, axis: usize) -> Option<usize> {
        match self.axes.get(axis)? {
            Axis::Fixed(length) => Some(*length),
            _ => None,
        }
    }
}

impl Axis {
    pub fn of(dim: Dim) -> Self {
        if let Some(length) = dim.constant().and_then(|length| usize::try_from(length).ok()) {
            return Self::Fixed(length);
        }
        if dim.depends_on(Symbol::Batch) {
            return Self::Batch;
        }
        match dim.symbol() {
            Some(Symbol::Choices) => Self::Choices,
            Some(Symbol::Sequence) => Self::Tokens,
            Some(Symbol::Past) => Self::Past,
            Some(Symbol::Source) => Self::Source,
            _ if dim.depends_on(Symbol::Past) => Self::Keys,
            _ => Self::Dynamic,
        }
    }
}

impl Meaning {
    /// What a conventional name stands for. This is for sources that state no meanings, such as an ONNX signature.
    pub fn by_convention(name: &str, task: Task, facts: &Facts) -> Self {
        let is_cross_attention = name.contains(names::CROSS_ATTENTION);
        let kind = if is_cross_attention { CacheKind::CrossAttention } else { CacheKind::SelfAttention };
        if let Some(layer) = name.strip_prefix(names::PRESENT) {
            return Self::Present { kind, feeds: format!("{}{layer}", names::PAST) };
        }
        match name {
            names::INPUT_IDS => Self::TokenIds,
            names::ATTENTION_MASK => Self::AttentionMask,
            names::TOKEN_TYPE_IDS => Self::SegmentIds,
            names::POSITION_IDS => Self::PositionIds,
            names::ENCODER_HIDDEN_STATES => Self::EncoderStates,
            names::ENCODER_ATTENTION_MASK => Self::EncoderMask,
            names::PERM_MASK => Self::PermutationMask,
            names::TARGET_MAPPING => Self::TargetMapping,
            names::PROMPT_LENGTH => Self::PromptLength,
            names::LAST_HIDDEN_STATE | names::TOKEN_EMBEDDINGS => Self::Hidden,
            names::SENTENCE_EMBEDDING | names::POOLER_OUTPUT => Self::Embedding,
            names::LOGITS | names::START_LOGITS | names::END_LOGITS => Self::of_logits(task, facts),
            _ if name.starts_with(names::PAST) => Self::Past(kind),
            _ if name.starts_with(names::MEMS) => Self::Memory,
            _ if name.starts_with(names::NEW_MEMS) => Self::NewMemory,
            _ if name.starts_with(names::HIDDEN_STATES) => Self::LayerHidden,
            _ if name.starts_with(names::ATTENTIONS) => Self::LayerAttention,
            _ => Self::Opaque,
        }
    }

    /// How consumers read the output of a task's head.
    pub fn of_logits(task: Task, facts: &Facts) -> Self {
        match task {
            Task::FeatureExtraction | Task::SentenceEmbedding | Task::Custom => Self::Scores,
            _ if facts.multi_label => Self::SigmoidLogits,
            _ if facts.labels.len() == 1 => Self::Scores,
            _ => Self::SoftmaxLogits,
        }
    }

    /// For an output that each layer has one of, a name for them all.
    pub fn layer_group(&self) -> Option<String> {
        let start = match self {
            Self::Present { .. } => names::PRESENT,
            Self::NewMemory => names::NEW_MEMS,
            Self::LayerHidden => names::HIDDEN_STATES,
            Self::LayerAttention => names::ATTENTIONS,
            _ => return None,
        };
        Some(format!("{start}*"))
    }

    /// Whether it is the cache that a decoder gives only in its first step.
    pub fn is_cross_attention_output(&self) -> bool {
        matches!(self, Self::Present { kind: CacheKind::CrossAttention, .. })
    }

    /// Whether it is an input that goes with a text's tokens, and is not one of the tokenizer's.
    pub fn accompanies_text(&self) -> bool {
        matches!(self, Self::PermutationMask | Self::TargetMapping | Self::Memory | Self::PromptLength)
    }

    pub fn is_per_layer(&self) -> bool {
        self.layer_group().is_some()
    }
}
