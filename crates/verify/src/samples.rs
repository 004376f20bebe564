//! Streams a user's samples through both sides, for parity and for metrics.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use lockstep_error::{Error, Result};
use lockstep_graph::{Backend, Task, names};
use lockstep_metrics::{Goal, Item, Lengths, Reading, Scorer};
use ndarray::{ArrayViewD, Axis, Slice};

use crate::cases::{Row, Step};
use crate::interface::Role;
use crate::score::Score;
use crate::{Case, CaseKind, Interface, Live, Samples};

/// Rows are sorted by length within this many batches, which spares most padding.
const SORTED_BATCHES: usize = 16;
const QUESTION_WINDOW: usize = 384;
/// A batch is cut short where its output for the vocabulary would pass this many elements.
const MOST_LOGITS: usize = 1 << 26;
const MOST_TOKENS: usize = 1 << 14;

pub fn check(live: &mut Live<'_>, onnx: &mut dyn Backend, samples: &Samples, score: &mut Score<'_>) -> Result<()> {
    let (interface, tokenizer, settings) = (live.plan.interface, live.plan.require_tokenizer()?, live.plan.settings);
    let goal = goal(interface);
    let usual = if goal == Goal::Answer { QUESTION_WINDOW } else { usize::MAX };
    let longest = samples.max_length.unwrap_or(usual).min(live.plan.limit);
    let lengths = Lengths { longest, window_overlap: samples.window_overlap, question: samples.question_length };
    let bar = if settings.progress { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
    let style = ProgressStyle::with_template("{spinner} {pos} samples, {elapsed}").map_err(Error::environment)?;
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);

    let scorer = Scorer::new(goal, interface.facts.labels.clone());
    let mut stream = Stream { live, onnx, score, samples, goal, scorer, bar, items: Vec::new(), done: 0 };
    samples.file.for_each(&mut |sample| {
        let place = stream.place(stream.items.len());
        stream.items.push(Item::new(goal, sample, tokenizer, lengths).map_err(|error| error.within(place))?);
        if stream.items.len() < SORTED_BATCHES.saturating_mul(samples.batch_size) { Ok(()) } else { stream.flush() }
    })?;
    stream.flush()?;

    let (scores, done) = (stream.scorer.finish(), stream.done);
    let report = &mut *score.report;
    report.samples = done;
    for (name, share) in &scores.agreement {
        if let Some(least) = score.judge.reduced.filter(|least| *share < least.agreement) {
            report.problem(format!(
                "the sides agree on {share:.4} in {name}, and {} needs {}",
                least.name, least.agreement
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
        Task::FeatureExtraction | Task::SentenceEmbedding => Goal::Embedding,
        Task::FillMask | Task::TextGeneration | Task::TextGenerationWithPast | Task::Text2textGenerationWithPast => {
            Goal::Tokens
        }
    }
}

struct Stream<'s, 'l, 'r> {
    live: &'s mut Live<'l>,
    onnx: &'s mut dyn Backend,
    score: &'s mut Score<'r>,
    samples: &'s Samples,
    goal: Goal,
    scorer: Scorer,
    bar: ProgressBar,
    items: Vec<Item>,
    done: usize,
}

impl Stream<'_, '_, '_> {
    fn place(&self, item: usize) -> String {
        format!("{}: sample {}", self.samples.file.path.display(), self.done + item + 1)
    }

    fn flush(&mut self) -> Result<()> {
        let items = std::mem::take(&mut self.items);
        let mut rows = Vec::new();
        for (at, item) in items.iter().enumerate() {
            self.score.report.truncated += usize::from(item.rows.iter().any(|row| row.truncated));
            for (part, encoded) in item.rows.iter().enumerate() {
                rows.push((at, part, self.live.plan.row(encoded).map_err(|error| error.within(self.place(at)))?));
            }
        }
        rows.sort_by_key(|(.., row)| std::cmp::Reverse(row.len()));

        let mut readings: Vec<_> = items.iter().map(|item| [(); 2].map(|()| vec![None; item.rows.len()])).collect();
        let mut rest = &rows[..];
        while let Some((first, _, longest)) = rest.first() {
            let batch;
            (batch, rest) = rest.split_at(self.batch_size(longest.len(), rest));
            let sides = self.run(batch.iter().map(|(.., row)| row.clone()).collect(), &items[*first].text().first)?;
            for (side, found) in sides.into_iter().enumerate() {
                batch
                    .iter()
                    .zip(found)
                    .for_each(|((item, part, _), reading)| readings[*item][side][*part] = Some(reading));
            }
            self.bar.set_position((self.done + items.len() * (rows.len() - rest.len()) / rows.len()) as u64);
        }
        for (at, (item, sides)) in items.iter().zip(readings).enumerate() {
            // A sample on which the graph failed has already failed the check.
            if let [Some(reference), Some(onnx)] = sides.map(|side| side.into_iter().collect::<Option<Vec<_>>>()) {
                self.scorer.observe(item, [&reference, &onnx]).map_err(|error| error.within(self.place(at)))?;
            }
        }
        self.done += items.len();
        Ok(())
    }

    fn batch_size(&self, length: usize, rest: &[(usize, usize, Row)]) -> usize {
        let plan = &self.live.plan;
        let width = if self.goal == Goal::Tokens { plan.interface.facts.vocabulary } else { 1 };
        let wanted = self.samples.batch_size.min(MOST_LOGITS / (length * width)).min(MOST_TOKENS / length).max(1);
        let may_pad = plan.allows(CaseKind::RightPadding) || plan.allows(CaseKind::LeftPadding);
        let size = plan.batch_size().unwrap_or(wanted) * plan.fixed_choices().unwrap_or(1);
        rest.iter().take(size).take_while(|(.., row)| may_pad || row.len() == length).count()
    }

    /// Each side's reading of each row. Every choice is scored on its own, so choices can be batched like any rows.
    fn run(&mut self, rows: Vec<Row>, text: &str) -> Result<[Vec<Reading>; 2]> {
        let plan = &self.live.plan;
        let (interface, choices) = (plan.interface, plan.fixed_choices().unwrap_or(1));
        let mut sides = [Vec::new(), Vec::new()];
        for mut case in plan.batches("samples", CaseKind::Text, rows, choices, plan.pads_left()) {
            case.text = Some(text.into());
            let expected = self.live.run_fast(std::slice::from_mut(&mut case))?.concat();
            let actual = self.score.run(&mut case, self.onnx);
            self.live.hold(self.score, &mut case, &expected, &actual)?;
            for (side, steps) in sides.iter_mut().zip([&expected, &actual]) {
                side.extend(read(self.goal, interface, &case, steps, &expected).unwrap_or_default());
            }
        }
        Ok(sides)
    }
}

/// Nothing if the outputs are missing, or not shaped like the reference's.
fn read(goal: Goal, interface: &Interface, case: &Case, steps: &[Step], expected: &[Step]) -> Option<Vec<Reading>> {
    let ((feed, outputs), (_, expected)) = (steps.last()?, expected.last()?);
    let skipped =
        usize::from(interface.task == Task::SentenceEmbedding && outputs.contains_key(names::SENTENCE_EMBEDDING));
    let deciding = interface.outputs_of(feed.stage).skip(skipped).take(if goal == Goal::Answer { 2 } else { 1 });
    let arrays = deciding.map(|output| {
        let array = outputs
            .get(&output.name)
            .filter(|array| Some(array.shape()) == expected.get(&output.name).map(|theirs| theirs.shape()))?;
        let array = if goal == Goal::Choice {
            array.to_f32().into_shape_with_order(vec![case.rows.len(), 1]).ok()?
        } else {
            array.to_f32()
        };
        Some((array, output.axes.get(1) == Some(&Role::Tokens) && !interface.has_encoder()))
    });
    let arrays: Vec<_> = arrays.collect::<Option<_>>()?;
    let reading = |(at, row): (usize, &Row)| {
        let first = row.attention_mask.iter().position(|&real| real != 0).unwrap_or(0);
        let real = Slice::from(first..first + row.attention_mask.iter().sum::<i64>() as usize);
        let views = arrays.iter().map(|(array, per_token)| {
            let view = array.index_axis(Axis(0), at);
            if *per_token { view.slice_axis_move(Axis(0), real) } else { view }
        });
        Reading::new(goal, &views.collect::<Vec<ArrayViewD<'_, f32>>>())
    };
    Some(case.rows.iter().enumerate().map(reading).collect())
}
