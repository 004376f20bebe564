//! What `run` gives for a text, in JSON and in words.

use std::fmt::{self, Display};

use lockstep_text::Text;
use lockstep_verify::report::{count, printable, with_digits};
use serde::Serialize;

/// How many of an embedding's numbers are printed for a person. JSON has them all.
const SHOWN_VALUES: usize = 6;

/// What an export makes of one text. It serializes with the keys of transformers' pipelines, and prints as one line.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// The text.
    pub text: String,
    /// The second text of a pair, such as a question's context.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair: Option<String>,
    /// Whether the text was cut to fit the model.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// What the export gives.
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// A prediction of each kind of task.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Outcome {
    /// A class, a score or a choice.
    Label {
        /// The likeliest.
        #[serde(flatten)]
        best: ScoredLabel,
        /// Where any number of labels may apply, those that do.
        #[serde(skip_serializing_if = "Option::is_none")]
        labels: Option<Vec<ScoredLabel>>,
    },
    /// Tagged words.
    Entities {
        /// In the order of the text.
        entities: Vec<Entity>,
    },
    /// A piece of the context.
    Answer(Answer),
    /// What stands in a mask's place.
    Masks {
        /// The likeliest for the first mask.
        #[serde(flatten)]
        best: Filling,
        /// For each mask, the five likeliest.
        masks: Vec<Vec<Filling>>,
    },
    /// A vector for the text.
    Embedding {
        /// That of the first text.
        embedding: Vec<f32>,
        /// That of the second, for a pair.
        #[serde(skip_serializing_if = "Option::is_none")]
        pair_embedding: Option<Vec<f32>>,
        /// The cosine between the two.
        #[serde(skip_serializing_if = "Option::is_none")]
        similarity: Option<f64>,
    },
    /// A vector for each token.
    TokenEmbeddings {
        /// In the order of the tokens.
        embedding: Vec<Vec<f32>>,
    },
    /// A greedy continuation.
    Text {
        /// It starts with the prompt, unless the model has an encoder.
        generated_text: String,
    },
    /// The first output of a home-made head or the like.
    Values {
        /// In row-major order.
        values: Vec<f32>,
    },
}

/// A class of the model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ScoredLabel {
    /// Its name.
    pub label: String,
    /// Its probability, or for a regression the output itself.
    pub score: f64,
}

/// A run of words that have the same tag.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Entity {
    /// The tag, without `B-` or `I-`.
    pub entity_group: String,
    /// The mean over its words, of each one's first token.
    pub score: f64,
    /// As the tokenizer spells it.
    pub word: String,
    /// Its first character in the text.
    pub start: usize,
    /// The character after its last.
    pub end: usize,
}

/// The answer to a question.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// Whole words of the context.
    pub answer: String,
    /// Its probability.
    pub score: f64,
    /// Its first character in the context.
    pub start: usize,
    /// The character after its last.
    pub end: usize,
}

/// A token for a mask.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Filling {
    /// Its probability.
    pub score: f64,
    /// Its id.
    pub token: u32,
    /// Its text.
    pub token_str: String,
    /// The whole text with it.
    pub sequence: String,
}

impl Prediction {
    pub(super) fn new(text: &Text, truncated: bool, outcome: Outcome) -> Self {
        Self { text: text.first.clone(), pair: text.second.clone(), truncated, outcome }
    }
}

impl Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scored = |label: &ScoredLabel| format!("{} ({})", label.label, with_digits(label.score, 4));
        let line = match &self.outcome {
            Outcome::Label { best, labels: None } => scored(best),
            Outcome::Label { labels: Some(labels), .. } => joined(labels.iter().map(scored), "no label"),
            Outcome::Entities { entities } => {
                let entity = |each: &Entity| format!("{}: {} ({:.4})", each.entity_group, each.word.trim(), each.score);
                joined(entities.iter().map(entity), "no entity")
            }
            Outcome::Answer(Answer { answer, score, .. }) => format!("{answer} ({score:.4})"),
            Outcome::Masks { masks, .. } => {
                let filling = |each: &Filling| format!("{} ({:.4})", each.token_str.trim(), each.score);
                masks.iter().map(|mask| joined(mask.iter().map(filling), "")).collect::<Vec<_>>().join("; ")
            }
            Outcome::Embedding { similarity: Some(similarity), .. } => format!("similarity {similarity:.4}"),
            Outcome::Embedding { embedding: values, .. } | Outcome::Values { values } => vector(values),
            Outcome::TokenEmbeddings { embedding } => {
                let first = embedding.first().map(|first| vector(first)).unwrap_or_default();
                format!("{}, the first {first}", count(embedding.len(), "vector"))
            }
            Outcome::Text { generated_text } => generated_text.clone(),
        };
        f.write_str(&printable(&line))
    }
}

fn joined(items: impl Iterator<Item = String>, if_none: &str) -> String {
    items.reduce(|all, item| format!("{all}, {item}")).unwrap_or_else(|| if_none.into())
}

fn vector(values: &[f32]) -> String {
    let shown = joined(values.iter().take(SHOWN_VALUES).map(|value| format!("{value:.4}")), "");
    match values.len() {
        ..=SHOWN_VALUES => format!("[{shown}]"),
        length => format!("[{shown}, ...] ({length} numbers; --json prints all)"),
    }
}
