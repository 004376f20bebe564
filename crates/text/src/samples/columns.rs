//! Which of a record's fields hold the text, its pair and its label.

use lockstep_error::{Error, Result};
use serde_json::Value;

use super::{Sample, SampleFile};
use crate::Text;

/// In order of preference, without case, spaces, hyphens or underscores.
const PAIRS: [(&str, &str); 11] = [
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
];
const TEXTS: [&str; 11] =
    ["text", "sentence", "tokens", "words", "prompt", "input", "content", "review", "question", "query", "document"];
const LABELS: [&str; 13] = [
    "label",
    "labels",
    "goldlabel",
    "nertags",
    "tags",
    "answers",
    "answer",
    "score",
    "target",
    "class",
    "sentiment",
    "category",
    "isduplicate",
];
/// Those of [`TEXTS`] that say that a list is one text's words.
const WORDS: [&str; 2] = ["tokens", "words"];
const CHOICES: [&str; 3] = ["choices", "endings", "options"];

/// A name as the lists above spell it.
fn normalize(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-', '_', '"'], "")
}

pub fn is_known_name(name: &str) -> bool {
    let name = normalize(name);
    let in_pairs = PAIRS.iter().any(|&(first, second)| name == first || name == second);
    in_pairs || [&TEXTS[..], &LABELS, &CHOICES].iter().any(|names| names.contains(&name.as_str()))
}

/// Whether a table's only column is headed as labels, and so does not hold texts.
pub fn is_label_heading(name: &str) -> bool {
    ["label", "labels"].contains(&normalize(name).as_str())
}

/// The index of a column that is given as a number from 1 to `width`.
pub fn position(column: &str, width: usize) -> Option<usize> {
    column.parse::<usize>().ok()?.checked_sub(1).filter(|&index| index < width)
}

/// Indices among a record's fields. The default is a text in the first field, and nothing else.
#[derive(Clone, Default)]
pub struct Columns {
    pub text: usize,
    pub pair: Option<usize>,
    pub label: Option<usize>,
    pub choices: Option<usize>,
    /// Whether the text's column is named as a list of words.
    pub holds_words: bool,
}

impl Columns {
    /// Fails with what is missing from `names`.
    pub fn find(file: &SampleFile, names: &[impl AsRef<str>]) -> Result<Self, String> {
        let names: Vec<_> = names.iter().map(|name| normalize(name.as_ref())).collect();
        let index_of = |wanted: &str| names.iter().position(|name| name == wanted);
        let first_of = |wanted: &[&str]| wanted.iter().find_map(|name| index_of(name));
        let chosen = |column: &Option<String>| {
            let Some(column) = column else { return Ok(None) };
            match index_of(&normalize(column)).or_else(|| position(column, names.len())) {
                Some(index) => Ok(Some(index)),
                None => Err(format!("there is no column {column:?}")),
            }
        };

        let known_pair = PAIRS.iter().find_map(|(first, second)| index_of(first).zip(index_of(second)));
        let (text, pair) = match (chosen(&file.text_column)?, known_pair) {
            (Some(text), _) => (text, None),
            (None, Some((first, second))) => (first, Some(second)),
            (None, None) => (first_of(&TEXTS).ok_or("no column has a name such as text or sentence")?, None),
        };
        Ok(Self {
            text,
            pair: chosen(&file.pair_column)?.or(pair),
            label: chosen(&file.label_column)?.or_else(|| first_of(&LABELS)),
            choices: first_of(&CHOICES),
            holds_words: WORDS.contains(&names[text].as_str()),
        })
    }

    /// For `width` columns that have no names.
    pub fn by_number(file: &SampleFile, width: usize) -> Result<Self, String> {
        Self::find(file, &vec![""; width])
    }

    /// The index of the last field that a sample cannot do without.
    pub fn last_text(&self) -> usize {
        self.pair.map_or(self.text, |pair| pair.max(self.text))
    }

    pub fn sample(&self, field: impl Fn(usize) -> Value) -> Result<Sample> {
        let text = if self.holds_words { list_in_cell(field(self.text))? } else { field(self.text) };
        let (first, words) = match text {
            Value::Array(words) => {
                let words = strings(words)?;
                (words.join(" "), words)
            }
            text => (string(text)?, Vec::new()),
        };
        let second = self.pair.map(|pair| string(field(pair))).transpose()?;
        let label = self.label.map_or(Value::Null, |label| simplify_label(field(label)));
        // Such a column may be about something else, and only a multiple-choice model reads it.
        let choices = self.choices.and_then(|choices| serde_json::from_value(field(choices)).ok()).unwrap_or_default();
        Ok(Sample { text: Text { first, second }, label, words, choices })
    }
}

fn string(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Ok(String::new()),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(not_a_text()),
    }
}

fn strings(values: Vec<Value>) -> Result<Vec<String>> {
    serde_json::from_value(values.into()).map_err(|_| not_a_text())
}

fn not_a_text() -> Error {
    Error::input("its text is not a string or a list of words")
}

/// A table's cell can hold a list only as text. Split at its spaces, it would give words with quotes and commas.
fn list_in_cell(value: Value) -> Result<Value> {
    match value.as_str().map(str::trim) {
        Some(text) if (text.starts_with("['") || text.starts_with("[\"")) && text.ends_with(']') => {
            serde_json::from_str(text).map_err(|_| {
                Error::input("its words are a list as Python prints it").with_hint("save the samples as JSON Lines")
            })
        }
        _ => Ok(value),
    }
}

fn simplify_label(label: Value) -> Value {
    match label {
        Value::String(label) if label.trim().is_empty() => Value::Null,
        Value::String(label) => label.trim().into(),
        // A question's answers, as `datasets` has them and as SQuAD does.
        Value::Object(mut answers) => answers.remove("text").unwrap_or_default(),
        Value::Array(items) => items.into_iter().map(|item| item.get("text").cloned().unwrap_or(item)).collect(),
        other => other,
    }
}
