//! Running totals over a stream of samples. An array of two holds the reference's value, then the export's.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use lockstep_error::{Error, Result};

use crate::answers::Answer;
use crate::labels::{self, Classes};
use crate::ranking::{self, Candidate};
use crate::statistics::{cosine, pearson, spearman};
use crate::{Both, Decision, Goal, Item, Scores, answers, entities};

pub struct Scorer {
    goal: Goal,
    class_names: Vec<String>,
    agreement: Agreement,
    metrics: Metrics,
    /// Ranks need them all.
    scored: Vec<Scored>,
    /// How many pairs of embeddings have a label that is no number.
    unscored: usize,
    /// The metrics of questions if a model may give no answer. They count once a question has none, as in SQuAD v2.
    metrics_with_abstaining: Metrics,
    has_impossible_question: bool,
}

/// A sample to which each side gives one number.
struct Scored {
    predicted: [f64; 2],
    label: Option<f64>,
    /// For a pair, the hash of its first text.
    query: Option<u64>,
    /// The hash of all its text.
    text: u64,
}

impl Scorer {
    pub fn new(goal: Goal, class_names: Vec<String>) -> Self {
        Self {
            goal,
            class_names,
            agreement: Agreement::default(),
            metrics: Metrics::default(),
            scored: Vec::new(),
            unscored: 0,
            metrics_with_abstaining: Metrics::default(),
            has_impossible_question: false,
        }
    }

    /// `sides` are the reference's and the export's.
    pub fn observe(&mut self, item: &Item, sides: [&Decision; 2]) -> Result<()> {
        let top_classes = sides.map(|side| &side.top_classes);
        match self.goal {
            Goal::Label | Goal::Choice => self.single_label(item, sides)?,
            Goal::Labels => self.multi_label(item, sides)?,
            Goal::Score => self.regression(item, sides)?,
            Goal::Tags => {
                self.agreement.add_each("tags", top_classes);
                self.entities(item, top_classes)?;
            }
            Goal::Tokens | Goal::NextTokens | Goal::TargetTokens => {
                self.agreement.add_each("top_token", top_classes);
                self.likelihood(item, sides);
            }
            Goal::Answer => self.answer(item, sides)?,
            Goal::Embedding | Goal::Values => self.embeddings(item, sides),
        }
        Ok(())
    }

    /// Takes in the divergence at one token. It needs both sides' whole distributions, which no decision keeps.
    pub fn observe_divergence(&mut self, divergence: f64) {
        self.agreement.add("kl_divergence", divergence);
    }

    pub fn finish(mut self) -> Scores {
        self.equalise_repeats();
        self.add_correlations();
        self.add_rankings();
        let metrics = if self.has_impossible_question { self.metrics_with_abstaining } else { self.metrics };
        let both = |name: &str, sides: [Ratio; 2]| {
            let means = sides.map(Ratio::value);
            let [reference, onnx] =
                if name == "perplexity" { means.map(|loss| loss.exp().min(f64::MAX)) } else { means };
            Both { reference, onnx }
        };
        Scores {
            agreement: self.agreement.0.into_iter().map(|(name, ratio)| (name.into(), ratio.value())).collect(),
            metrics: metrics.0.into_iter().map(|(name, sides)| (name.into(), both(name, sides))).collect(),
            unscored: self.unscored,
        }
    }

    fn classes(&self, count: usize) -> Classes<'_> {
        Classes { names: &self.class_names, count }
    }

    fn single_label(&mut self, item: &Item, sides: [&Decision; 2]) -> Result<()> {
        let predicted = sides.map(Decision::top_class);
        self.agreement.add("top_label", predicted[0] == predicted[1]);
        if let Some(gold) = self.classes(sides[0].values.len()).single(&item.sample.label)? {
            self.metrics.add("accuracy", predicted.map(|class| Ratio::of_one(class == gold)));
        }
        Ok(())
    }

    fn multi_label(&mut self, item: &Item, sides: [&Decision; 2]) -> Result<()> {
        let predicted: [BTreeSet<usize>; 2] = sides.map(|side| side.classes().collect());
        self.agreement.add("labels", predicted[0] == predicted[1]);
        if let Some(gold) = self.classes(sides[0].values.len()).several(&item.sample.label)? {
            self.metrics.add("multi_label_f1", predicted.map(|predicted| Ratio::f1(&predicted, &gold)));
        }
        Ok(())
    }

    fn regression(&mut self, item: &Item, sides: [&Decision; 2]) -> Result<()> {
        let [Some(&reference), Some(&onnx)] = sides.map(|side| side.values.first()) else {
            return Err(Error::input("the model gave no score"));
        };
        self.add_scored(item, [reference.into(), onnx.into()], labels::score(&item.sample.label)?);
        Ok(())
    }

    fn embeddings(&mut self, item: &Item, sides: [&Decision; 2]) {
        for (reference, onnx) in sides[0].embeddings(item).zip(sides[1].embeddings(item)) {
            self.agreement.add("cosine", cosine(reference, onnx));
        }
        let [Some(reference), Some(onnx)] = sides.map(|side| side.similarity(item)) else { return };
        match labels::score(&item.sample.label) {
            Ok(None) => {}
            Ok(label) => self.add_scored(item, [reference, onnx], label),
            // Any file of pairs serves to check embeddings, whatever its labels are for.
            Err(_) => self.unscored += 1,
        }
    }

    fn likelihood(&mut self, item: &Item, sides: [&Decision; 2]) {
        if let [Some(reference), Some(onnx)] = sides.map(|side| side.loss) {
            let denominator = item.predicted_tokens(self.goal).len() as f64;
            self.metrics.add("perplexity", [reference, onnx].map(|numerator| Ratio { numerator, denominator }));
        }
    }

    fn add_scored(&mut self, item: &Item, predicted: [f64; 2], label: Option<f64>) {
        let text = item.text();
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let query = text.second.as_ref().map(|_| hasher.hash_one(&text.first));
        self.scored.push(Scored { predicted, label, query, text: hasher.hash_one((&text.first, &text.second)) });
    }

    /// A sample that stands twice ties with itself. Rounding would break that tie, and differently on each side.
    fn equalise_repeats(&mut self) {
        self.scored.sort_by_key(|sample| sample.text);
        for repeats in self.scored.chunk_by_mut(|a, b| a.text == b.text) {
            let count = repeats.len() as f64;
            let mean = [0, 1].map(|side| repeats.iter().map(|sample| sample.predicted[side]).sum::<f64>() / count);
            repeats.iter_mut().for_each(|sample| sample.predicted = mean);
        }
    }

    fn add_correlations(&mut self) {
        let predicted = |scored: &[Scored]| -> [Vec<f64>; 2] {
            [0, 1].map(|side| scored.iter().map(|sample| sample.predicted[side]).collect())
        };
        let [reference, onnx] = predicted(&self.scored);
        if self.goal == Goal::Score && spearman(&reference, &reference).is_some() {
            self.agreement.add("rank_correlation", spearman(&reference, &onnx).unwrap_or(0.0));
        }

        self.scored.retain(|sample| sample.label.is_some());
        let gold: Vec<f64> = self.scored.iter().filter_map(|sample| sample.label).collect();
        let predicted = predicted(&self.scored);
        let pearsons = predicted.each_ref().map(|side| pearson(side, &gold));
        let spearmans = predicted.each_ref().map(|side| spearman(side, &gold));
        for (name, correlations) in [("pearson", pearsons), ("spearman", spearmans)] {
            // An export that gives every sample the same score has no correlation, and must not escape a gate by that.
            if let [Some(reference), onnx] = correlations
                && self.goal.metrics().contains(&name)
            {
                self.metrics.add(name, [reference, onnx.unwrap_or(0.0)].map(Ratio::of_one));
            }
        }
    }

    /// Only for a file of queries: one where most pairs share their first text with another, and no label is negative.
    fn add_rankings(&mut self) {
        self.scored.sort_by_key(|sample| sample.query);
        let groups = self.scored.chunk_by(|a, b| a.query.is_some() && a.query == b.query);
        let queries: Vec<_> = groups.filter(|candidates| candidates.len() > 1).collect();
        let ranked: usize = queries.iter().map(|candidates| candidates.len()).sum();
        if 2 * ranked <= self.scored.len() || self.scored.iter().any(|sample| sample.label < Some(0.0)) {
            return;
        }
        for query in queries {
            let sides: [Vec<Candidate>; 2] = [0, 1].map(|side| {
                let candidate = |each: &Scored| Some(Candidate { score: each.predicted[side], relevance: each.label? });
                query.iter().filter_map(candidate).collect()
            });
            self.metrics.add("ndcg@10", sides.each_ref().map(|side| Ratio::of_one(ranking::ndcg(side))));
            self.metrics.add("mrr@10", sides.each_ref().map(|side| Ratio::of_one(ranking::reciprocal_rank(side))));
        }
    }

    /// `top_classes` are by token.
    fn entities(&mut self, item: &Item, top_classes: [&Vec<usize>; 2]) -> Result<()> {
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

    fn answer(&mut self, item: &Item, sides: [&Decision; 2]) -> Result<()> {
        let [Some(reference), Some(onnx)] = sides.map(|side| side.answer.as_ref()) else {
            return Err(Error::input("the model gave no answer"));
        };
        self.agreement.add("answer_span", reference.span == onnx.span);
        let Some(gold) = labels::answers(&item.sample.label, item.context()) else { return Ok(()) };
        self.has_impossible_question |= gold.is_empty();

        for (metrics, may_abstain) in [(&mut self.metrics, false), (&mut self.metrics_with_abstaining, true)] {
            let score = |answer: &Answer| {
                let abstains = may_abstain && answer.prefers_none;
                answers::score(&if abstains { String::new() } else { answer.text(item.context()) }, &gold)
            };
            let scores = [score(reference)?, score(onnx)?];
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

    fn add_each(&mut self, name: &'static str, [reference, onnx]: [&Vec<usize>; 2]) {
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

#[cfg(test)]
mod tests {
    use lockstep_text::{Sample, Text};

    use super::*;

    #[test]
    fn rounding_does_not_rank_a_repeated_sample() {
        let mut scorer = Scorer::new(Goal::Score, Vec::new());
        for (text, label, scores) in [("a", 0, [1.0, 1.000_001]), ("a", 1, [1.000_001, 1.0]), ("b", 2, [2.0, 2.0])] {
            let item = Item::without_rows(Sample { label: label.into(), ..Sample::of(Text::pair("query", text)) });
            let sides = scores.map(|score| Decision { values: vec![score], ..Decision::default() });
            scorer.observe(&item, sides.each_ref()).unwrap();
        }
        let metrics = scorer.finish().metrics;
        assert_eq!(["spearman", "ndcg@10"].map(|name| metrics[name].onnx == metrics[name].reference), [true; 2]);
    }
}
