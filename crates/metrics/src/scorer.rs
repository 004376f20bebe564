//! Running totals over a stream of samples. An array of two holds the reference's value, then the export's.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_error::{Error, Result};

use crate::labels::{self, Classes};
use crate::statistics::{cosine, pearson, spearman};
use crate::{Both, Goal, Item, Reading, Scores, answers, entities, top};

pub struct Scorer {
    goal: Goal,
    class_names: Vec<String>,
    agreement: Agreement,
    metrics: Metrics,
    /// Ranks need them all.
    regressions: Vec<Regression>,
    /// The metrics of questions if a model may give no answer. They count once a question has none, as in SQuAD v2.
    metrics_with_abstaining: Metrics,
    has_impossible_question: bool,
}

struct Regression {
    predicted: [f64; 2],
    label: Option<f64>,
}

impl Scorer {
    pub fn new(goal: Goal, class_names: Vec<String>) -> Self {
        Self {
            goal,
            class_names,
            agreement: Agreement::default(),
            metrics: Metrics::default(),
            regressions: Vec::new(),
            metrics_with_abstaining: Metrics::default(),
            has_impossible_question: false,
        }
    }

    /// `sides` are the reference's and the export's readings of the item's rows.
    pub fn observe(&mut self, item: &Item, sides: [&[Reading]; 2]) -> Result<()> {
        let values: [Vec<f32>; 2] = sides.map(|rows| rows.iter().flat_map(|row| &row.values).copied().collect());
        let top_classes = || sides.map(|rows| rows.iter().flat_map(|row| &row.top_classes).copied().collect());
        match self.goal {
            Goal::Label | Goal::Choice => self.single_label(item, &values)?,
            Goal::Labels => self.multi_label(item, &values)?,
            Goal::Score => self.regression(item, &values)?,
            Goal::Tags => {
                let predicted = top_classes();
                self.agreement.add_each("tags", &predicted);
                self.entities(item, &predicted)?;
            }
            Goal::Tokens => self.agreement.add_each("top_token", &top_classes()),
            Goal::Answer => self.answer(item, sides)?,
            Goal::Embedding => self.agreement.add("cosine", cosine(&values[0], &values[1])),
        }
        Ok(())
    }

    pub fn finish(mut self) -> Scores {
        self.add_correlations();
        let metrics = if self.has_impossible_question { self.metrics_with_abstaining } else { self.metrics };
        let both = |[reference, onnx]: [Ratio; 2]| Both { reference: reference.value(), onnx: onnx.value() };
        Scores {
            agreement: self.agreement.0.into_iter().map(|(name, ratio)| (name.into(), ratio.value())).collect(),
            metrics: metrics.0.into_iter().map(|(name, sides)| (name.into(), both(sides))).collect(),
        }
    }

    fn classes(&self, count: usize) -> Classes<'_> {
        Classes { names: &self.class_names, count }
    }

    fn single_label(&mut self, item: &Item, logits: &[Vec<f32>; 2]) -> Result<()> {
        let predicted = logits.each_ref().map(|logits| top(logits.iter().copied()));
        self.agreement.add("top_label", predicted[0] == predicted[1]);
        if let Some(gold) = self.classes(logits[0].len()).single(&item.sample.label)? {
            self.metrics.add("accuracy", predicted.map(|class| Ratio::of_one(class == gold)));
        }
        Ok(())
    }

    fn multi_label(&mut self, item: &Item, logits: &[Vec<f32>; 2]) -> Result<()> {
        let predicted: [BTreeSet<usize>; 2] =
            logits.each_ref().map(|logits| (0..logits.len()).filter(|&id| logits[id] > 0.0).collect());
        self.agreement.add("labels", predicted[0] == predicted[1]);
        if let Some(gold) = self.classes(logits[0].len()).several(&item.sample.label)? {
            self.metrics.add("multi_label_f1", predicted.map(|predicted| Ratio::f1(&predicted, &gold)));
        }
        Ok(())
    }

    fn regression(&mut self, item: &Item, outputs: &[Vec<f32>; 2]) -> Result<()> {
        let [Some(&reference), Some(&onnx)] = outputs.each_ref().map(|output| output.first()) else {
            return Err(Error::input("the model gave no score"));
        };
        let label = labels::score(&item.sample.label)?;
        self.regressions.push(Regression { predicted: [reference.into(), onnx.into()], label });
        Ok(())
    }

    fn add_correlations(&mut self) {
        let [reference, onnx]: [Vec<f64>; 2] =
            [0, 1].map(|side| self.regressions.iter().map(|sample| sample.predicted[side]).collect());
        if let Some(correlation) = spearman(&reference, &onnx) {
            self.agreement.add("rank_correlation", correlation);
        }

        self.regressions.retain(|sample| sample.label.is_some());
        let gold: Vec<f64> = self.regressions.iter().filter_map(|sample| sample.label).collect();
        let predicted: [Vec<f64>; 2] =
            [0, 1].map(|side| self.regressions.iter().map(|sample| sample.predicted[side]).collect());
        let pearsons = predicted.each_ref().map(|side| pearson(side, &gold));
        let spearmans = predicted.each_ref().map(|side| spearman(side, &gold));
        for (name, correlations) in [("pearson", pearsons), ("spearman", spearmans)] {
            // An export that gives every sample the same score has no correlation, and must not escape the gate by that.
            if let [Some(reference), onnx] = correlations {
                self.metrics.add(name, [reference, onnx.unwrap_or(0.0)].map(Ratio::of_one));
            }
        }
    }

    /// `top_classes` are by token.
    fn entities(&mut self, item: &Item, top_classes: &[Vec<usize>; 2]) -> Result<()> {
        let tags = self.classes(self.class_names.len()).tags(&item.sample.label, item.word_starts.len())?;
        let name = |class: Option<usize>| match class.and_then(|id| self.class_names.get(id)) {
            Some(name) => Ok(name.as_str()),
            None => Err(Error::input("the model gave a word none of the tags that its config names")),
        };
        let (mut gold, mut predicted) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (&tag, &start) in tags.iter().zip(&item.word_starts) {
            // A word that has no tag, or was cut off, counts for nobody.
            let (Some(_), Some(token)) = (tag, start) else { continue };
            gold.push(name(tag)?);
            for (predicted, top_classes) in predicted.iter_mut().zip(top_classes) {
                predicted.push(name(top_classes.get(token).copied())?);
            }
        }
        if !gold.is_empty() {
            let gold = entities::find(&gold);
            self.metrics.add("entity_f1", predicted.map(|tags| Ratio::f1(&entities::find(&tags), &gold)));
        }
        Ok(())
    }

    fn answer(&mut self, item: &Item, sides: [&[Reading]; 2]) -> Result<()> {
        let [reference, onnx] = sides.map(|rows| answers::best(item, rows));
        self.agreement.add("answer_span", reference.span == onnx.span);
        let context = item.sample.text.second.as_deref().unwrap_or_default();
        let Some(gold) = labels::answers(&item.sample.label, context) else { return Ok(()) };
        self.has_impossible_question |= gold.is_empty();

        for (metrics, may_abstain) in [(&mut self.metrics, false), (&mut self.metrics_with_abstaining, true)] {
            let score = |answer: &answers::Answer| {
                let span = if may_abstain && answer.prefers_none { 0..0 } else { answer.span.clone() };
                // A byte-level token may end inside a character.
                let bytes: Vec<u8> = context.bytes().take(span.end).skip(span.start).collect();
                answers::score(&String::from_utf8_lossy(&bytes), &gold)
            };
            let scores = [score(&reference)?, score(&onnx)?];
            metrics.add("exact_match", scores.map(|score| Ratio::of_one(score.exact_match)));
            metrics.add("f1", scores.map(|score| Ratio::of_one(score.f1)));
        }
        Ok(())
    }
}

/// A fraction whose two parts are summed over the samples.
#[derive(Clone, Copy, Default)]
struct Ratio {
    numerator: f64,
    denominator: f64,
}

impl Ratio {
    /// A term of a mean.
    fn of_one(value: impl Into<f64>) -> Self {
        Self { numerator: value.into(), denominator: 1.0 }
    }

    /// A term of a micro-averaged F1.
    fn f1<T: Ord>(predicted: &BTreeSet<T>, gold: &BTreeSet<T>) -> Self {
        let numerator = 2.0 * predicted.intersection(gold).count() as f64;
        Self { numerator, denominator: (predicted.len() + gold.len()) as f64 }
    }

    fn add(&mut self, term: Self) {
        self.numerator += term.numerator;
        self.denominator += term.denominator;
    }

    /// An F1 with nothing to find and nothing found is 0, as in seqeval.
    fn value(self) -> f64 {
        if self.denominator == 0.0 { 0.0 } else { self.numerator / self.denominator }
    }
}

#[derive(Default)]
struct Agreement(BTreeMap<&'static str, Ratio>);

impl Agreement {
    fn add(&mut self, name: &'static str, how_much: impl Into<f64>) {
        self.0.entry(name).or_default().add(Ratio::of_one(how_much));
    }

    fn add_each(&mut self, name: &'static str, [reference, onnx]: &[Vec<usize>; 2]) {
        for (reference, onnx) in reference.iter().zip(onnx) {
            self.add(name, reference == onnx);
        }
    }
}

#[derive(Default)]
struct Metrics(BTreeMap<&'static str, [Ratio; 2]>);

impl Metrics {
    fn add(&mut self, name: &'static str, terms: [Ratio; 2]) {
        for (total, term) in self.0.entry(name).or_default().iter_mut().zip(terms) {
            total.add(term);
        }
    }
}
