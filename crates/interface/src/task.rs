//! The tasks, by optimum's names.

use serde::{Deserialize, Serialize};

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
    /// Whatever a model that Lockstep does not define computes. Its outputs are taken as they come.
    #[strum(to_string = "custom")]
    Custom,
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
