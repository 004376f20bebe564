//! What a sample's label means for each kind of model, and whether it only marks the sample as unlabelled.

use std::collections::BTreeSet;

use lockstep_error::{Error, Result};
use serde_json::Value;

/// What test sets, spreadsheets, databases and pandas write in place of a label, in lower case.
const UNLABELLED: [&str; 13] =
    ["", "-", "_", "?", "nan", "na", "n/a", "#n/a", "<na>", "none", "null", "unlabeled", "unlabelled"];
/// The ids that `datasets` gives a hidden label, and that PyTorch's losses ignore.
const UNLABELLED_IDS: [f64; 2] = [-1.0, -100.0];

/// A model's classes.
#[derive(Clone, Copy)]
pub struct Classes<'a> {
    /// By id. A multiple-choice model has none.
    pub names: &'a [String],
    pub count: usize,
}

impl Classes<'_> {
    /// One class's id.
    pub fn single(self, label: &Value) -> Result<Option<usize>> {
        if self.is_unlabelled(label) { Ok(None) } else { self.id(&text(label)).map(Some) }
    }

    /// Any number of classes, as a list of them or as a 0 or 1 for each.
    pub fn several(self, label: &Value) -> Result<Option<BTreeSet<usize>>> {
        let parts = parts(label);
        if self.is_unlabelled(label) || (!parts.is_empty() && parts.iter().all(|part| self.is_unlabelled(part))) {
            return Ok(None);
        }
        let flag = |part: &Value| text(part).parse().ok().filter(|flag| [0.0, 1.0].contains(flag));
        match parts.iter().map(flag).collect::<Option<Vec<f64>>>() {
            Some(flags) if flags.len() == self.count => {
                Ok(Some((0..self.count).filter(|&id| flags[id] == 1.0).collect()))
            }
            _ => parts.iter().map(|part| self.id(&text(part))).collect::<Result<_>>().map(Some),
        }
    }

    /// A class for each of `words` words that is labelled.
    pub fn tags(self, label: &Value, words: usize) -> Result<Vec<Option<usize>>> {
        if self.is_unlabelled(label) {
            return Ok(vec![None; words]);
        }
        let parts = parts(label);
        if parts.len() != words {
            return Err(Error::input(format!("there are {} tags for {words} words", parts.len())));
        }
        parts.iter().map(|part| self.single(part)).collect()
    }

    /// A class that is really called "none" or "-1" stays a class.
    fn is_unlabelled(self, label: &Value) -> bool {
        let text = text(label);
        let is_unlabelled_id = text.parse().is_ok_and(|id| UNLABELLED_IDS.contains(&id));
        label.is_null() || ((is_unlabelled_mark(&text) || is_unlabelled_id) && self.named(&text).is_none())
    }

    fn named(self, label: &str) -> Option<usize> {
        let exactly = self.names.iter().position(|name| name == label);
        let in_any_case = || self.names.iter().position(|name| name.to_lowercase() == label.to_lowercase());
        // pandas writes -1 as -1.0 once its column has a gap.
        let as_negative_number = || {
            let number = label.parse::<f64>().ok().filter(|&number| number < 0.0)?;
            self.names.iter().position(|name| name.parse() == Ok(number))
        };
        exactly.or_else(in_any_case).or_else(as_negative_number)
    }

    /// From a name in any letter case, a number, or true or false.
    fn id(self, label: &str) -> Result<usize> {
        if let Some(id) = self.named(label) {
            return Ok(id);
        }
        let truth = label.to_lowercase().parse::<bool>().ok().map(f64::from);
        match label.parse::<f64>().ok().or(truth) {
            Some(id) if id.fract() == 0.0 && (0.0..self.count as f64).contains(&id) => Ok(id as usize),
            _ => Err(Error::input(format!(
                "the label {label:?} is neither a number below {} nor one of {:?}",
                self.count, self.names
            ))
            .with_hint(self.hint())),
        }
    }

    fn hint(self) -> String {
        let is_numbered = |(id, name): (usize, &String)| *name == format!("LABEL_{id}");
        if self.names.is_empty() {
            "label each sample with the number of its right choice, from 0".into()
        } else if self.names.iter().enumerate().all(is_numbered) {
            "the model has no names for its classes: label the samples with their numbers, or name them in order with \
             --set 'id2label=[\"FIRST\", \"SECOND\"]'"
                .into()
        } else {
            "use those names or their numbers in the file, or pick another column with --label-column".into()
        }
    }
}

/// A regression's target, for which -1 is a value like any other.
pub fn score(label: &Value) -> Result<Option<f64>> {
    let text = text(label);
    if label.is_null() || is_unlabelled_mark(&text) {
        return Ok(None);
    }
    match text.replace(',', ".").parse::<f64>() {
        // Infinity in JSON is read as a number that no f32 holds.
        Ok(score) if (score as f32).is_finite() => Ok(Some(score)),
        _ => Err(Error::input(format!("the label {text:?} is not a finite number"))
            .with_hint("check --label-column, and leave the label empty where there is no score")),
    }
}

/// A question's right answers. An empty list says that it has none.
pub fn answers(label: &Value, context: &str) -> Option<Vec<String>> {
    match label {
        Value::Null => None,
        Value::Array(all) => Some(all.iter().map(text).collect()),
        // An answer is a piece of its context, so "None" is one only if the context has it.
        Value::String(one) if is_unlabelled_mark(one) && !context.contains(one) => None,
        one => Some(vec![text(one)]),
    }
}

/// The text that an encoder-decoder should write.
pub fn target(label: &Value) -> Option<&str> {
    label.as_str().filter(|text| !is_unlabelled_mark(text))
}

fn is_unlabelled_mark(label: &str) -> bool {
    UNLABELLED.iter().any(|mark| mark.eq_ignore_ascii_case(label))
}

fn text(label: &Value) -> String {
    label.as_str().map_or_else(|| label.to_string(), String::from)
}

/// The items of a list, or of a text with commas, semicolons, bars or spaces between them.
fn parts(label: &Value) -> Vec<Value> {
    if let Value::Array(parts) = label {
        return parts.clone();
    }
    let is_separator = |each: char| ",;|[]'\"".contains(each) || each.is_whitespace();
    text(label).split(is_separator).filter(|part| !part.is_empty()).map(Value::from).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mark_is_no_label_unless_a_class_has_its_name() {
        let [usual, odd] = [["bad", "good", "Good"], ["None", "-1", "null"]].map(|names| names.map(String::from));
        let (usual, odd) = (Classes { names: &usual, count: 3 }, Classes { names: &odd, count: 3 });
        for mark in [json!(null), json!(-1), json!("-1.0"), json!(-100), json!("NaN"), json!("N/A"), json!("none")] {
            assert_eq!(usual.single(&mark).unwrap(), None, "{mark}");
            assert_eq!(usual.several(&mark).unwrap(), None, "{mark}");
        }
        let labels = [json!("none"), json!(-1), json!(-1.0), json!("null"), json!(null), json!("NaN")];
        assert_eq!(labels.map(|label| odd.single(&label).unwrap()), [Some(0), Some(1), Some(1), Some(2), None, None]);
        assert_eq!(["BAD", "Good"].map(|label| usual.single(&label.into()).unwrap()), [Some(0), Some(2)]);
        assert!(usual.single(&json!(-2)).is_err() && usual.single(&json!("unknown")).is_err());
        assert_eq!(usual.several(&json!([])).unwrap(), Some(BTreeSet::new()));
        assert_eq!(usual.tags(&json!([1, -100, "_"]), 3).unwrap(), [Some(1), None, None]);
    }

    #[test]
    fn a_score_is_finite_or_missing() {
        let scores = ["-1", "4,5", "NaN", "n/a"].map(|label| score(&label.into()).unwrap());
        assert_eq!(scores, [Some(-1.0), Some(4.5), None, None]);
        assert!(score(&json!("Infinity")).is_err() && score(&json!(1e308)).is_err());
    }

    #[test]
    fn a_mark_is_an_answer_where_the_context_has_it() {
        assert_eq!(answers(&json!("None"), "None came."), Some(vec!["None".into()]));
        assert_eq!(answers(&json!("None"), "All came."), None);
    }
}
