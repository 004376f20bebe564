//! Adds up both sides' decisions on the samples, whether the reference's are live or recorded.

use lockstep_error::Result;
use lockstep_interface::Interface;
use lockstep_metrics::{Changes, Decision, Scorer};
use lockstep_progress::{Progress, ProgressUnit};
use lockstep_text::Tokenizer;

use super::{Batch, Chunk, goal};
use crate::report::{Report, count};

pub struct Totals<'a> {
    /// What messages call the samples' file.
    source: String,
    scorer: Scorer,
    changes: Changes<'a>,
    samples: usize,
    truncated: usize,
    bar: Progress,
    /// How many samples have had their first row run.
    started: usize,
}

impl<'a> Totals<'a> {
    pub fn new(interface: &'a Interface, tokenizer: Option<&'a Tokenizer>, source: String, progress: bool) -> Self {
        let (goal, labels) = (goal(interface), &interface.facts.labels);
        Self {
            source,
            scorer: Scorer::new(goal, labels.clone()),
            changes: Changes::new(goal, labels, tokenizer),
            samples: 0,
            truncated: 0,
            bar: Progress::start(progress, "samples", ProgressUnit::Samples),
            started: 0,
        }
    }

    /// Shows that a batch has been run.
    pub fn advance(&mut self, batch: &Batch) {
        self.started += batch.rows.iter().filter(|place| place.part == 0).count();
        self.bar.update(self.started as u64, None);
    }

    pub fn add_divergences(&mut self, by_token: Vec<f64>) {
        for divergence in by_token {
            self.scorer.observe_divergence(divergence);
        }
    }

    /// Each side has a decision for each item, unless the graph failed on it, which has already failed the check.
    pub fn add(&mut self, chunk: &Chunk, reference: Vec<Option<Decision>>, onnx: Vec<Option<Decision>>) -> Result<()> {
        for (item, sides) in chunk.items.iter().zip(reference.iter().zip(&onnx)) {
            self.samples += 1;
            self.truncated += usize::from(item.rows.iter().any(|row| row.truncated));
            let (Some(reference), Some(onnx)) = sides else { continue };
            self.scorer
                .observe(item, [reference, onnx])
                .and_then(|()| self.changes.observe(self.samples, item, [reference, onnx]))
                .map_err(|error| error.within(format!("{}: sample {}", self.source, self.samples)))?;
        }
        Ok(())
    }

    pub fn finish(self, report: &mut Report) {
        let scores = self.scorer.finish();
        report.samples = self.samples;
        report.truncated += self.truncated;
        report.agreement.extend(scores.agreement);
        report.metrics = scores.metrics;
        (report.changed, report.changed_samples) = self.changes.finish();
        if scores.unscored > 0 {
            let pairs = count(scores.unscored, "pair");
            report.notes.push(format!("no metric counts {pairs} whose label is not a number"));
        }
    }
}
