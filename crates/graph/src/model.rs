//! A model, as everything after its definition sees it.

use serde::{Deserialize, Serialize};

use crate::Graph;

/// The graphs of one task, and what it takes to feed them.
#[derive(Clone, Debug)]
pub struct Model {
    pub task: Task,
    /// [`Stage::Whole`] alone, or the other three in order.
    pub graphs: Vec<(Stage, Graph)>,
    pub facts: Facts,
}

/// Which part of a model a graph computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    Whole,
    /// `input_ids`, `attention_mask` to `last_hidden_state`.
    Encoder,
    /// A decoder with no cache yet: `encoder_attention_mask`, `input_ids`, `encoder_hidden_states` to `logits` and,
    /// for each layer, `present.{i}.decoder.key`, `.decoder.value`, `.encoder.key` and `.encoder.value`.
    FirstStep,
    /// The same inputs, then the caches in the same order, to `logits` and the `.decoder.` caches.
    NextStep,
}

/// What inputs make sense for a model, and what its outputs mean.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// Rows of the token embedding table.
    pub vocabulary: usize,
    /// How many values `token_type_ids` can take; zero where it is not an input.
    pub segments: usize,
    /// The most tokens that fit in a row, where there is a limit.
    pub positions: Option<usize>,
    pub pad_token: Option<u32>,
    /// A token that every row must hold, because the head reads it.
    pub required_token: Option<u32>,
    /// The first token that an encoder-decoder's decoder is fed.
    pub decoder_start_token: Option<u32>,
    /// Whether a padded token may have no key to see. Implementations disagree on what it then holds.
    pub blind_padding: bool,
    /// Class names by id; empty where the config has none.
    pub labels: Vec<String>,
    pub multi_label: bool,
}

/// What an export computes. It also parses from optimum's other names for a task.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(ascii_case_insensitive)]
pub enum Task {
    #[strum(to_string = "feature-extraction", serialize = "default")]
    FeatureExtraction,
    #[strum(to_string = "fill-mask", serialize = "masked-lm")]
    FillMask,
    #[strum(to_string = "text-classification", serialize = "sequence-classification")]
    #[strum(serialize = "zero-shot-classification", serialize = "sentiment-analysis")]
    TextClassification,
    #[strum(to_string = "token-classification", serialize = "ner")]
    TokenClassification,
    #[strum(to_string = "question-answering")]
    QuestionAnswering,
    #[strum(to_string = "multiple-choice")]
    MultipleChoice,
    #[strum(to_string = "next-sentence-prediction")]
    NextSentencePrediction,
    #[strum(to_string = "sentence-embedding", serialize = "sentence-similarity")]
    SentenceEmbedding,
    #[strum(to_string = "text-generation", serialize = "causal-lm")]
    TextGeneration,
    #[strum(to_string = "text-generation-with-past", serialize = "causal-lm-with-past")]
    TextGenerationWithPast,
    #[strum(to_string = "text2text-generation-with-past", serialize = "text2text-generation")]
    #[strum(serialize = "seq2seq-lm", serialize = "seq2seq-lm-with-past")]
    #[strum(serialize = "summarization", serialize = "translation")]
    #[strum(serialize = "summarization-with-past", serialize = "translation-with-past")]
    Text2textGenerationWithPast,
}

impl Task {
    /// Whether its logits are for the next token.
    pub fn generates(self) -> bool {
        self == Self::TextGeneration || self.has_cache()
    }

    /// Whether it is fed its own keys and values from earlier steps.
    pub fn has_cache(self) -> bool {
        matches!(self, Self::TextGenerationWithPast | Self::Text2textGenerationWithPast)
    }
}
