//! Streams a user's samples through both sides, for parity and for metrics.

use lockstep_error::{Error, Result};
use lockstep_interface::{Arithmetic, Axis, Backend, Interface, Meaning, Port, Stage, Task, TokenRow};
use lockstep_metrics::{Goal, Item, Lengths, Reading, Scorer};
use lockstep_progress::{Progress, ProgressUnit};
use ndarray::{ArrayD, ArrayViewD, Slice};

use crate::cases::Step;
use crate::findings::Findings;
use crate::judge::Budget;
use crate::{CaseKind, LiveCheck, Samples};

/// Rows are sorted by length within this many batches, which spares most padding.
const SORTED_BATCHES: usize = 16;
const QUESTION_WINDOW: usize = 384;
/// A batch is cut short where its output for the vocabulary would pass this many elements.
const MAX_LOGITS: usize = 1 << 26;
const MAX_TOKENS: usize = 1 << 14;

pub fn check<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    samples: &Samples,
    findings: &mut Findings<'a>,
) -> Result<()> {
    let (interface, tokenizer, settings) = (check.plan.interface, check.plan.require_tokenizer()?, check.plan.settings);
    let goal = goal(interface);
    let usual = if goal == Goal::Answer { QUESTION_WINDOW } else { usize::MAX };
    let longest = samples.max_length.unwrap_or(usual).min(check.plan.limit);
    let lengths = Lengths { longest, window_overlap: samples.window_overlap, question: samples.question_length };
    let bar = Progress::start(settings.progress, "samples", ProgressUnit::Samples);
    let scorer = Scorer::new(goal, interface.facts.labels.clone());
    let mut stream = Stream { check, export, findings, samples, goal, scorer, bar, items: Vec::new(), done: 0 };
    samples.file.for_each(&mut |sample| {
        let place = stream.place(stream.items.len());
        stream.items.push(Item::new(goal, sample, tokenizer, lengths).map_err(|error| error.within(place))?);
        if stream.items.len() < SORTED_BATCHES.saturating_mul(samples.batch_size) { Ok(()) } else { stream.flush() }
    })?;
    stream.flush()?;

    let (scores, done) = (stream.scorer.finish(), stream.done);
    let precision = findings.subject().precisions.whole;
    let report = &mut *findings.report;
    report.samples = done;
    for (name, share) in &scores.agreement {
        if let Some(budget) = Budget::of(precision).filter(|budget| *share < budget.agreement) {
            report.problem(format!(
                "the sides agree on {share:.4} in {name}, and {precision} needs {}",
                budget.agreement
            ));
        }
    }
    if let Some(share) = settings.min_share {
        if scores.metrics.is_empty() && report.problems.is_empty() {
            return Err(Error::input("--min-share needs samples with labels, and these have none")
                .with_hint("pass --label-column"));
        }
        for (name, both) in
            scores.metrics.iter().filter(|(_, both)| both.onnx < both.reference - (1.0 - share) * both.reference.abs())
        {
            report
                .problem(format!("{name} is {:.4}, under {share} of the reference's {:.4}", both.onnx, both.reference));
        }
    }
    report.agreement.extend(scores.agreement);
    report.metrics = scores.metrics;
    Ok(())
}

fn goal(interface: &Interface) -> Goal {
    match interface.task {
        Task::TextClassification if interface.facts.labels.len() == 1 => Goal::Score,
        Task::TextClassification if interface.facts.multi_label => Goal::Labels,
        Task::TextClassification | Task::NextSentencePrediction => Goal::Label,
        Task::TokenClassification => Goal::Tags,
        Task::QuestionAnswering => Goal::Answer,
        Task::MultipleChoice => Goal::Choice,
        Task::FeatureExtraction | Task::SentenceEmbedding | Task::Custom => Goal::Embedding,
        Task::FillMask | Task::TextGeneration | Task::TextGenerationWithPast | Task::Text2textGenerationWithPast => {
            Goal::Tokens
        }
    }
}

struct Stream<'s, 'a> {
    check: &'s mut LiveCheck<'a>,
    export: &'s mut dyn Backend,
    findings: &'s mut Findings<'a>,
    samples: &'s Samples,
    goal: Goal,
    scorer: Scorer,
    bar: Progress,
    items: Vec<Item>,
    done: usize,
}

impl Stream<'_, '_> {
    fn place(&self, item: usize) -> String {
        format!("{}: sample {}", self.samples.file.path.display(), self.done + item + 1)
    }

    /// Runs the samples that have piled up, and scores them in their order.
    fn flush(&mut self) -> Result<()> {
        let items = std::mem::take(&mut self.items);
        let mut rows = Vec::new();
        for (item, sample) in items.iter().enumerate() {
            self.findings.report.truncated += usize::from(sample.rows.iter().any(|row| row.truncated));
            for (part, encoded) in sample.rows.iter().enumerate() {
                let tokens = self.check.plan.users_row(encoded).map_err(|error| error.within(self.place(item)))?;
                rows.push(SampleRow { item, part, tokens });
            }
        }
        rows.sort_by_key(|row| std::cmp::Reverse(row.tokens.len()));

        let mut readings: Vec<Vec<Option<Readings>>> = items.iter().map(|item| vec![None; item.rows.len()]).collect();
        let mut waiting = &rows[..];
        while let Some(longest) = waiting.first() {
            let batch;
            (batch, waiting) = waiting.split_at(self.batch_size(longest.tokens.len(), waiting));
            for (row, found) in batch.iter().zip(self.run(batch, &items[longest.item].text().first)?) {
                readings[row.item][row.part] = Some(found);
            }
            self.bar.update((self.done + items.len() * (rows.len() - waiting.len()) / rows.len()) as u64, None);
        }

        for (at, (item, readings)) in items.iter().zip(readings).enumerate() {
            // A sample on which the graph failed has already failed the check.
            let Some(readings) = readings.into_iter().collect::<Option<Vec<_>>>() else { continue };
            let (reference, export): (Vec<_>, Vec<_>) =
                readings.into_iter().map(|both| (both.reference, both.export)).unzip();
            self.scorer.observe(item, [&reference, &export]).map_err(|error| error.within(self.place(at)))?;
        }
        self.done += items.len();
        Ok(())
    }

    /// How many of the `waiting` rows go into the next batch. The first has this `length`.
    fn batch_size(&self, length: usize, waiting: &[SampleRow]) -> usize {
        let plan = &self.check.plan;
        let width = if self.goal == Goal::Tokens { plan.interface.facts.vocabulary } else { 1 };
        let wanted = self.samples.batch_size.min(MAX_LOGITS / (length * width)).min(MAX_TOKENS / length).max(1);
        let may_pad = plan.allows(CaseKind::RightPadding) || plan.allows(CaseKind::LeftPadding);
        let size = plan.batch_size().unwrap_or(wanted) * plan.fixed_choices().unwrap_or(1);
        waiting.iter().take(size).take_while(|row| may_pad || row.tokens.len() == length).count()
    }

    /// Each row's readings, or none if the graph fails.
    fn run(&mut self, batch: &[SampleRow], text: &str) -> Result<Vec<Readings>> {
        let (interface, mut readings) = (self.check.plan.interface, Vec::new());
        for mut case in self.check.plan.users_cases("samples", batch.iter().map(|row| row.tokens.clone()).collect())? {
            (case.text, case.is_batch_of_samples) = (Some(text.into()), true);
            let mut expected = self.check.run_case(&mut case, Arithmetic::Fast)?;
            let actual = self.findings.run_export(&mut case, self.export);
            let outcomes = self.check.compare(self.findings, &mut case, &mut expected, &actual)?;
            let is_readable = !actual.is_empty() && outcomes.iter().all(|outcome| outcome.measured.is_ok());
            self.findings.add(&case, outcomes);
            if !is_readable {
                return Ok(Vec::new());
            }
            let ports = deciding_ports(interface, self.goal, &actual)?;
            let reference = read(interface, self.goal, &ports, case.shape[0], &expected)?;
            let export = read(interface, self.goal, &ports, case.shape[0], &actual)?;
            readings
                .extend(reference.into_iter().zip(export).map(|(reference, export)| Readings { reference, export }));
        }
        Ok(readings)
    }
}

/// One of a sample's rows: it has one for each window or choice.
struct SampleRow {
    item: usize,
    part: usize,
    tokens: TokenRow,
}

#[derive(Clone)]
struct Readings {
    reference: Reading,
    export: Reading,
}

/// The outputs that decide the goal, among those that the export gave.
fn deciding_ports<'a>(interface: &'a Interface, goal: Goal, actual: &[Step]) -> Result<Vec<&'a Port>> {
    let Some(last) = actual.last() else { return Ok(Vec::new()) };
    let ports = interface.ports(last.call.stage)?.outputs.iter();
    let mut ports: Vec<_> = ports.filter(|port| last.outputs.contains_key(&port.name)).collect();
    if interface.task == Task::SentenceEmbedding {
        ports.sort_by_key(|port| port.meaning != Meaning::Embedding);
    }
    ports.truncate(if goal == Goal::Answer { 2 } else { 1 });
    Ok(ports)
}

/// What one side gave for each of the batch's `rows`, at its real tokens.
fn read(interface: &Interface, goal: Goal, ports: &[&Port], rows: usize, steps: &[Step]) -> Result<Vec<Reading>> {
    let steps: Vec<_> = steps.iter().filter(|step| step.call.stage != Stage::Encoder).collect();
    let Some(last) = steps.last() else { return Ok(Vec::new()) };
    let mut arrays = Vec::new();
    for port in ports {
        let mut array = last.output(&port.name)?.to_f32();
        if goal == Goal::Choice {
            // Each choice is scored on its own, so choices were batched like any rows.
            array = array.into_shape_with_order(vec![rows, 1]).map_err(Error::input)?;
        } else if port.axes.get(1) == Some(&Axis::Tokens) && interface.has_cache() {
            array = join_tokens(port, &steps)?.into_shared();
        }
        arrays.push(array);
    }

    let mut readings = Vec::new();
    for row in 0..rows {
        let mut views: Vec<ArrayViewD<'_, f32>> = Vec::new();
        for (port, array) in ports.iter().zip(&arrays) {
            let view = array.index_axis(ndarray::Axis(0), row);
            views.push(match real_tokens(port, last, row) {
                Some(real) => view.slice_axis_move(ndarray::Axis(0), real),
                None => view,
            });
        }
        readings.push(Reading::new(goal, &views));
    }
    Ok(readings)
}

/// A port's values for the tokens of all calls.
fn join_tokens(port: &Port, steps: &[&Step]) -> Result<ArrayD<f32>> {
    let pieces = steps.iter().map(|step| Ok(step.output(&port.name)?.to_f32())).collect::<Result<Vec<_>>>()?;
    let views: Vec<_> = pieces.iter().map(|piece| piece.view()).collect();
    ndarray::concatenate(ndarray::Axis(1), &views).map_err(Error::input)
}

/// The run of a row's tokens that is not padding. Nothing if the port has no padded tokens.
fn real_tokens(port: &Port, last: &Step, row: usize) -> Option<Slice> {
    let mask = port.mask.as_ref().filter(|mask| mask.axes == [1])?;
    let lockstep_interface::Array::I64(mask) = last.call.inputs.get(&mask.input)? else { return None };
    let mask = mask.index_axis(ndarray::Axis(0), row);
    let first = mask.iter().position(|&real| real != 0)?;
    Some(Slice::from(first..first + mask.iter().filter(|&&real| real != 0).count()))
}
