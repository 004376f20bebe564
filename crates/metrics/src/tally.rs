//! Running totals over a stream of samples.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_error::{Error, Result};

use crate::item::{class, plain};
use crate::statistics::{cosine, pearson, spearman};
use crate::{Both, Goal, Item, Reading, Scores, answers, entities, top};

pub struct Scorer {
    goal: Goal,
    labels: Vec<String>,
    /// Sums and counts.
    agreement: BTreeMap<&'static str, (f64, f64)>,
    /// For each side, a numerator and a denominator.
    metrics: BTreeMap<&'static str, [(f64, f64); 2]>,
    /// Each side's score, and the label. Ranks need them all.
    scores: Vec<([f64; 2], Option<f64>)>,
    /// Whether any question had no answer, as in SQuAD v2, so that a model may give none.
    may_abstain: bool,
}

impl Scorer {
    pub fn new(goal: Goal, labels: Vec<String>) -> Self {
        Self {
            goal,
            labels,
            agreement: BTreeMap::new(),
            metrics: BTreeMap::new(),
            scores: Vec::new(),
            may_abstain: false,
        }
    }

    /// `sides` are the reference's and the export's readings of the item's rows.
    pub fn observe(&mut self, item: &Item, sides: [&[Reading]; 2]) -> Result<()> {
        let values = sides.map(|rows| rows.iter().flat_map(|row| row.values.iter().copied()).collect::<Vec<_>>());
        let label = Some(&item.sample.label).filter(|label| !label.is_null()).map(plain);
        match self.goal {
            Goal::Label | Goal::Choice => {
                let tops = values.each_ref().map(|logits| top(logits.iter().copied()));
                self.agree("top_label", tops[0] == tops[1]);
                // Test sets mark their hidden labels so.
                if let Some(label) = label.filter(|label| label != "-1") {
                    let right = class(&label, &self.labels, values[0].len())?;
                    self.add("accuracy", tops.map(|top| (f64::from(top == right), 1.0)));
                }
            }
            Goal::Labels => self.labels(item, &values)?,
            Goal::Score => {
                let number = |label: String| {
                    label
                        .replace(',', ".")
                        .parse()
                        .map_err(|_| Error::input(format!("the label {label:?} is not a number")))
                };
                self.scores.push((
                    values.map(|score| score.first().copied().unwrap_or(0.0).into()),
                    label.map(number).transpose()?,
                ));
            }
            Goal::Tags | Goal::Tokens => {
                let tops = sides.map(|rows| rows.iter().flat_map(|row| row.tops.iter().copied()).collect::<Vec<_>>());
                let name = if self.goal == Goal::Tags { "tags" } else { "top_token" };
                tops[0].iter().zip(&tops[1]).for_each(|(ours, theirs)| self.agree(name, ours == theirs));
                if self.goal == Goal::Tags && label.is_some() {
                    self.tags(item, &tops)?;
                }
            }
            Goal::Answer => self.answer(item, sides),
            Goal::Embedding => self.agree("cosine", cosine(&values[0], &values[1])),
        }
        Ok(())
    }

    pub fn finish(mut self) -> Scores {
        let side = |at: usize, labelled: bool| -> Vec<f64> {
            self.scores.iter().filter(|(_, label)| !labelled || label.is_some()).map(|(sides, _)| sides[at]).collect()
        };
        let labels: Vec<_> = self.scores.iter().filter_map(|(_, label)| *label).collect();
        let alike = spearman(&side(0, false), &side(1, false));
        let correlations = [("pearson", pearson as fn(&[f64], &[f64]) -> Option<f64>), ("spearman", spearman)].map(
            |(name, correlation)| {
                (name, correlation(&side(0, true), &labels).zip(correlation(&side(1, true), &labels)))
            },
        );
        alike.into_iter().for_each(|alike| self.agree("rank_correlation", alike));
        for (name, sides) in correlations {
            sides.into_iter().for_each(|(reference, onnx)| self.add(name, [(reference, 1.0), (onnx, 1.0)]));
        }
        for (name, abstaining) in [("exact_match", "exact_match or none"), ("f1", "f1 or none")] {
            if let Some(sides) = self.metrics.remove(abstaining).filter(|_| self.may_abstain) {
                self.metrics.insert(name, sides);
            }
        }
        let share = |(part, whole): (f64, f64)| if whole == 0.0 { 1.0 } else { part / whole };
        let both = |[reference, onnx]: [(f64, f64); 2]| Both { reference: share(reference), onnx: share(onnx) };
        Scores {
            agreement: self.agreement.into_iter().map(|(name, sums)| (name.into(), share(sums))).collect(),
            metrics: self.metrics.into_iter().map(|(name, sides)| (name.into(), both(sides))).collect(),
        }
    }

    fn labels(&mut self, item: &Item, logits: &[Vec<f32>; 2]) -> Result<()> {
        let chosen =
            logits.each_ref().map(|logits| (0..logits.len()).filter(|&id| logits[id] > 0.0).collect::<BTreeSet<_>>());
        self.agree("labels", chosen[0] == chosen[1]);
        if item.sample.label.is_null() {
            return Ok(());
        }
        let (parts, count) = (item.label_parts(), logits[0].len());
        let flags: Option<Vec<f64>> =
            parts.iter().map(|part| part.parse().ok().filter(|flag| [0.0, 1.0].contains(flag))).collect();
        let right: BTreeSet<_> = match flags.filter(|flags| flags.len() == count) {
            Some(flags) => (0..count).filter(|&id| flags[id] == 1.0).collect(),
            None => parts.iter().map(|part| class(part, &self.labels, count)).collect::<Result<_>>()?,
        };
        self.add("multi_label_f1", chosen.map(|chosen| f1_terms(&chosen, &right)));
        Ok(())
    }

    fn tags(&mut self, item: &Item, tops: &[Vec<usize>; 2]) -> Result<()> {
        let parts = item.label_parts();
        if parts.len() != item.words.len() {
            return Err(Error::input(format!("there are {} tags for {} words", parts.len(), item.words.len())));
        }
        // A word that was cut off counts for nobody.
        let kept = || parts.iter().zip(&item.words).filter_map(|(tag, start)| Some((tag, (*start)?)));
        let name = |id: usize| self.labels.get(id).map_or("O", String::as_str);
        let right: Vec<_> =
            kept().map(|(tag, _)| class(tag, &self.labels, self.labels.len()).map(name)).collect::<Result<_>>()?;
        let found = tops
            .each_ref()
            .map(|tops| kept().map(|(_, start)| tops.get(start).map_or("O", |&id| name(id))).collect::<Vec<_>>());
        let terms = found.map(|found| f1_terms(&entities::of(&found), &entities::of(&right)));
        self.add("entity_f1", terms);
        Ok(())
    }

    fn answer(&mut self, item: &Item, sides: [&[Reading]; 2]) {
        let answers = sides.map(|rows| answers::best(item, rows));
        self.agree("answer_span", answers[0].span == answers[1].span);
        let right: Vec<String> = match &item.sample.label {
            serde_json::Value::Null => return,
            serde_json::Value::Array(all) => all.iter().map(plain).collect(),
            one => vec![plain(one)],
        };
        self.may_abstain |= right.is_empty();
        let context = item.sample.text.second.as_deref().unwrap_or_default();
        for (names, may_abstain) in [(["exact_match", "f1"], false), (["exact_match or none", "f1 or none"], true)] {
            let text = |answer: &answers::Answer| {
                context.get(answer.span.clone()).filter(|_| !(may_abstain && answer.prefers_none))
            };
            let scores = answers.each_ref().map(|answer| answers::score(text(answer).unwrap_or_default(), &right));
            (0..2).for_each(|at| self.add(names[at], scores.map(|score| (score[at], 1.0))));
        }
    }

    fn agree(&mut self, name: &'static str, how_much: impl Into<f64>) {
        let (sum, count) = self.agreement.entry(name).or_default();
        (*sum, *count) = (*sum + how_much.into(), *count + 1.0);
    }

    fn add(&mut self, name: &'static str, terms: [(f64, f64); 2]) {
        for (total, term) in self.metrics.entry(name).or_default().iter_mut().zip(terms) {
            *total = (total.0 + term.0, total.1 + term.1);
        }
    }
}

/// Summed over samples, the first over the second is the micro F1.
fn f1_terms<T: Ord>(found: &BTreeSet<T>, right: &BTreeSet<T>) -> (f64, f64) {
    (2.0 * found.intersection(right).count() as f64, (found.len() + right.len()) as f64)
}
