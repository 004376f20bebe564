//! The samples on which the two sides decide differently, worst first.

use lockstep_error::Result;
use lockstep_text::Tokenizer;
use serde::Serialize;
use serde_json::Value;

use crate::labels::{self, Classes};
use crate::{Decision, Goal, Item, answers, cosine, sigmoid, softmax};

/// How many are kept.
const MAX_LISTED: usize = 50;
const MAX_TEXT_CHARS: usize = 2000;
/// How many of a sample's changed tokens are spelled out.
const MAX_TOKENS: usize = 3;
/// A score has changed if it moves by over this much, or over this share of its size if that is more.
const SCORE_CHANGE: f32 = 0.01;
/// An embedding has changed if its cosine with the reference's is under this.
const SAME_EMBEDDING: f64 = 0.999;

/// A sample on which the export decides otherwise than the reference.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChangedSample {
    /// Its place among the samples, from 1.
    pub row: usize,
    /// Its text, or the start of a very long one.
    pub text: String,
    /// The same of its second text.
    pub pair: Option<String>,
    /// What the reference decides.
    pub reference: String,
    /// What the export decides.
    pub onnx: String,
    /// Its label: the name of a class, or else as the file has it.
    pub label: Value,
}

pub struct Changes<'a> {
    goal: Goal,
    class_names: &'a [String],
    /// To spell out tokens. Without it they go by their ids.
    tokenizer: Option<&'a Tokenizer>,
    /// Worst first.
    listed: Vec<(Severity, ChangedSample)>,
    count: usize,
}

/// The greater is the worse.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Severity {
    /// By how much the reference does better than the export against the label.
    harm: f64,
    /// How far apart the sides are.
    distance: f64,
}

struct Change {
    severity: Severity,
    /// The reference's, then the export's.
    decisions: [String; 2],
    /// The label, where it has a better name than in the file.
    label: Option<String>,
}

impl<'a> Changes<'a> {
    pub fn new(goal: Goal, class_names: &'a [String], tokenizer: Option<&'a Tokenizer>) -> Self {
        Self { goal, class_names, tokenizer, listed: Vec::new(), count: 0 }
    }

    /// `sides` are the reference's and the export's.
    pub fn observe(&mut self, row: usize, item: &Item, sides: [&Decision; 2]) -> Result<()> {
        let change = match self.goal {
            Goal::Label | Goal::Choice => self.of_label(item, sides)?,
            Goal::Labels => self.of_labels(item, sides)?,
            Goal::Score => of_score(sides),
            Goal::Tags | Goal::Tokens | Goal::NextTokens | Goal::TargetTokens => self.of_tokens(item, sides),
            Goal::Answer => of_answer(item, sides)?,
            Goal::Embedding | Goal::Values => of_embedding(item, sides),
        };
        let Some(Change { severity, decisions: [reference, onnx], label }) = change else { return Ok(()) };
        self.count += 1;
        let place = self.listed.partition_point(|(earlier, _)| *earlier >= severity);
        if place < MAX_LISTED {
            let start = |text: &String| text.chars().take(MAX_TEXT_CHARS).collect();
            let (text, pair) = (start(&item.text().first), item.text().second.as_ref().map(start));
            let label = label.map_or_else(|| item.sample.label.clone(), Value::from);
            self.listed.insert(place, (severity, ChangedSample { row, text, pair, reference, onnx, label }));
            self.listed.truncate(MAX_LISTED);
        }
        Ok(())
    }

    /// How many changed, and the worst of them.
    pub fn finish(self) -> (usize, Vec<ChangedSample>) {
        (self.count, self.listed.into_iter().map(|(_, sample)| sample).collect())
    }

    fn class_name(&self, item: &Item, class: usize) -> String {
        let names = if self.goal == Goal::Choice { &item.sample.choices } else { self.class_names };
        names.get(class).cloned().unwrap_or_else(|| class.to_string())
    }

    fn of_label(&self, item: &Item, sides: [&Decision; 2]) -> Result<Option<Change>> {
        let [reference, onnx] = sides.map(Decision::top_class);
        if reference == onnx {
            return Ok(None);
        }
        let gold = Classes { names: self.class_names, count: sides[0].values.len() }.single(&item.sample.label)?;
        let harm = f64::from(gold == Some(reference)) - f64::from(gold == Some(onnx));
        let [before, after] = sides.map(|side| softmax(&side.values));
        let distance = before.iter().zip(after).map(|(before, after)| (before - after).abs()).sum();
        Ok(Some(Change {
            severity: Severity { harm, distance },
            decisions: [reference, onnx].map(|class| self.class_name(item, class)),
            label: gold.map(|class| self.class_name(item, class)),
        }))
    }

    fn of_labels(&self, item: &Item, sides: [&Decision; 2]) -> Result<Option<Change>> {
        if sides[0].classes().eq(sides[1].classes()) {
            return Ok(None);
        }
        let gold = Classes { names: self.class_names, count: sides[0].values.len() }.several(&item.sample.label)?;
        let [reference_errors, export_errors] = sides.map(|side| {
            gold.as_ref().map_or(0, |gold| gold.symmetric_difference(&side.classes().collect()).count()) as f64
        });
        let logits = sides[0].values.iter().zip(&sides[1].values);
        let distance = logits.map(|(&before, &after)| (sigmoid(before) - sigmoid(after)).abs()).sum();
        let names = |classes: Vec<usize>| match &classes[..] {
            [] => "no label".to_owned(),
            classes => classes.iter().map(|&class| self.class_name(item, class)).collect::<Vec<_>>().join(", "),
        };
        Ok(Some(Change {
            severity: Severity { harm: export_errors - reference_errors, distance },
            decisions: sides.map(|side| names(side.classes().collect())),
            label: gold.map(|gold| names(gold.into_iter().collect())),
        }))
    }

    fn of_tokens(&self, item: &Item, sides: [&Decision; 2]) -> Option<Change> {
        let [reference, onnx] = sides.map(|side| &side.top_classes);
        let count = reference.len().min(onnx.len());
        let changed: Vec<usize> = (0..count).filter(|&place| reference[place] != onnx[place]).collect();
        if changed.is_empty() {
            return None;
        }
        let token = |id: u32| match self.tokenizer.map(|tokenizer| tokenizer.decode_all(&[id])) {
            Some(Ok(text)) => format!("\"{text}\""),
            _ => format!("id {id}"),
        };
        let describe = |classes: &Vec<usize>| {
            let at = |&place: &usize| match item.rows.first().and_then(|row| row.ids.get(place)) {
                Some(&id) if self.goal == Goal::Tags => {
                    format!("{} is {}", token(id), self.class_name(item, classes[place]))
                }
                _ => format!("{} at token {}", token(classes[place] as u32), place + 1),
            };
            let more = if changed.len() > MAX_TOKENS { ", ..." } else { "" };
            format!("{}{more}", changed.iter().take(MAX_TOKENS).map(at).collect::<Vec<_>>().join(", "))
        };
        Some(Change {
            severity: Severity { harm: 0.0, distance: changed.len() as f64 / count as f64 },
            decisions: [reference, onnx].map(describe),
            label: None,
        })
    }
}

fn of_score(sides: [&Decision; 2]) -> Option<Change> {
    let (reference, onnx) = (*sides[0].values.first()?, *sides[1].values.first()?);
    let distance = (reference - onnx).abs();
    (distance > SCORE_CHANGE * reference.abs().max(1.0)).then(|| Change {
        severity: Severity { harm: 0.0, distance: distance.into() },
        decisions: [reference, onnx].map(|score| format!("{score:.3}")),
        label: None,
    })
}

fn of_answer(item: &Item, sides: [&Decision; 2]) -> Result<Option<Change>> {
    let [Some(reference), Some(onnx)] = sides.map(|side| side.answer.as_ref()) else { return Ok(None) };
    if reference.span == onnx.span {
        return Ok(None);
    }
    let decisions = [reference, onnx].map(|answer| answer.text(item.context()));
    let harm = match labels::answers(&item.sample.label, item.context()) {
        Some(gold) => answers::score(&decisions[0], &gold)?.f1 - answers::score(&decisions[1], &gold)?.f1,
        None => 0.0,
    };
    let distance = 1.0 - answers::score(&decisions[1], &decisions[..1])?.f1;
    Ok(Some(Change { severity: Severity { harm, distance }, decisions, label: None }))
}

fn of_embedding(item: &Item, sides: [&Decision; 2]) -> Option<Change> {
    let both = sides[0].embeddings(item).zip(sides[1].embeddings(item));
    let lowest = both.map(|(reference, onnx)| cosine(reference, onnx)).fold(1.0, f64::min);
    if lowest >= SAME_EMBEDDING {
        return None;
    }
    let decisions = match sides.map(|side| side.similarity(item)) {
        [Some(reference), Some(onnx)] => [reference, onnx].map(|similarity| format!("similarity {similarity:.4}")),
        _ => ["cosine 1".into(), format!("cosine {lowest:.4}")],
    };
    Some(Change { severity: Severity { harm: 0.0, distance: 1.0 - lowest }, decisions, label: None })
}

#[cfg(test)]
mod tests {
    use lockstep_text::{Sample, Text};

    use super::*;

    fn item(label: Value) -> Item {
        Item::without_rows(Sample { label, ..Sample::of(Text::single("a text")) })
    }

    fn logits(lead: f32) -> Decision {
        Decision { values: vec![0.0, lead], ..Decision::default() }
    }

    #[test]
    fn a_right_answer_that_was_lost_comes_before_a_larger_change() {
        let names = ["no", "yes"].map(String::from);
        let mut changes = Changes::new(Goal::Label, &names, None);
        let rows = [(0.into(), 9.0, -9.0), (Value::Null, 1.0, -1.0), (1.into(), 0.1, -0.1), (1.into(), 1.0, 5.0)];
        for (row, (label, reference, onnx)) in rows.into_iter().enumerate() {
            changes.observe(row + 1, &item(label), [&logits(reference), &logits(onnx)]).unwrap();
        }
        let (count, listed) = changes.finish();
        assert_eq!((count, listed.iter().map(|sample| sample.row).collect::<Vec<_>>()), (3, vec![3, 2, 1]));
        assert_eq!((&*listed[0].reference, &*listed[0].onnx, &listed[0].label), ("yes", "no", &"yes".into()));
    }

    #[test]
    fn all_are_counted_and_only_the_worst_are_kept() {
        let mut changes = Changes::new(Goal::Label, &[], None);
        for row in 1..=200 {
            changes.observe(row, &item(Value::Null), [&logits(row as f32 / 100.0), &logits(-1.0)]).unwrap();
        }
        let (count, listed) = changes.finish();
        assert_eq!((count, listed.len(), listed[0].row), (200, MAX_LISTED, 200));
    }
}
