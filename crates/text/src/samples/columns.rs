//! Which of a record's fields hold the text, its pair and its label.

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
const CHOICES: [&str; 3] = ["choices", "endings", "options"];

fn plain(name: &str) -> String {
    name.to_lowercase().replace([' ', '-', '_'], "")
}

/// Whether a table's only column is headed as labels, and so does not hold texts.
pub fn is_label(name: &str) -> bool {
    plain(name).starts_with("label") && LABELS.contains(&plain(name).as_str())
}

/// Places among a record's fields.
pub struct Columns {
    text: usize,
    pair: Option<usize>,
    label: Option<usize>,
    choices: Option<usize>,
}

impl Columns {
    /// Fails with what is missing from `names`.
    pub fn find(file: &SampleFile, names: &[&str]) -> Result<Self, String> {
        let plain_names: Vec<_> = names.iter().map(|name| plain(name.trim())).collect();
        let place = |wanted: &str| plain_names.iter().position(|name| *name == plain(wanted));
        let any = |wanted: &[&str]| wanted.iter().find_map(|name| place(name));
        let chosen = |column: &Option<String>| {
            let by_number = |column: &str| column.parse::<usize>().ok()?.checked_sub(1).filter(|at| *at < names.len());
            let find = |column: &String| {
                place(column).or_else(|| by_number(column)).ok_or_else(|| format!("there is no column {column:?}"))
            };
            column.as_ref().map(find).transpose()
        };

        let known_pair = PAIRS.iter().find_map(|(first, second)| place(first).zip(place(second)));
        let (text, pair) = match (chosen(&file.text_column)?, known_pair) {
            (Some(text), _) => (text, None),
            (None, Some((first, second))) => (first, Some(second)),
            (None, None) => (any(&TEXTS).ok_or("no column has a name such as text or sentence")?, None),
        };
        let (pair, label) = (chosen(&file.pair_column)?.or(pair), chosen(&file.label_column)?.or_else(|| any(&LABELS)));
        Ok(Self { text, pair, label, choices: any(&CHOICES) })
    }

    /// Nothing if the text is not a string or a list of words.
    pub fn sample(&self, field: impl Fn(usize) -> Value) -> Option<Sample> {
        let strings = |value: Value| serde_json::from_value::<Vec<String>>(value).ok();
        let string = |value: Value| match value {
            Value::String(text) => Some(text.trim().to_owned()),
            Value::Null => Some(String::new()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        };
        let words = strings(field(self.text)).unwrap_or_default();
        let first = if words.is_empty() { string(field(self.text))? } else { words.join(" ") };
        let second = match self.pair {
            Some(pair) => Some(string(field(pair))?),
            None => None,
        };
        let label = match self.label.map(&field).unwrap_or_default() {
            Value::String(label) if label.trim().is_empty() => Value::Null,
            Value::String(label) => label.trim().into(),
            // The two spellings of a question's answers.
            Value::Object(mut answers) => answers.remove("text").unwrap_or_default(),
            Value::Array(items) => items.into_iter().map(|item| item.get("text").cloned().unwrap_or(item)).collect(),
            other => other,
        };
        let choices = self.choices.and_then(|choices| strings(field(choices))).unwrap_or_default();
        Some(Sample { text: Text { first, second }, label, words, choices })
    }
}
