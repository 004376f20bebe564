//! Groups a stream of samples into batches of like length, so that memory does not grow with their number.

use lockstep_error::Result;
use lockstep_interface::TokenRow;
use lockstep_metrics::{Decision, Goal, Item, Lengths, Reading};
use lockstep_text::{Sample, Texts};
use serde::{Deserialize, Serialize};

use super::{CASE_NAME, goal};
use crate::{Batching, Case, CaseKind, Plan};

/// Rows are sorted by length within this many batches, which spares most padding.
const SORTED_BATCHES: usize = 16;
const QUESTION_WINDOW: usize = 384;
/// A batch is cut short where its output for the vocabulary would pass this many elements.
const MAX_LOGITS: usize = 1 << 26;
const MAX_TOKENS: usize = 1 << 14;
/// How much of a text its case keeps, for reports to show.
const SHOWN_CHARS: usize = 200;

/// A run of samples, and the batches that hold their rows. Recordings store it.
#[derive(Serialize, Deserialize)]
pub struct Chunk {
    /// How many samples came before it.
    pub start: usize,
    pub items: Vec<Item>,
    pub batches: Vec<Batch>,
}

#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub case: Case,
    /// What its first rows are. An export of a fixed batch size gets some of them again after these.
    pub rows: Vec<RowPlace>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RowPlace {
    pub item: usize,
    /// Its place among the item's rows.
    pub part: usize,
}

/// A value for each row of each item of a chunk, which the batches fill in their own order.
pub struct Slots<T>(Vec<Vec<Option<T>>>);

/// Passes the chunks to `take` in the order of the texts.
pub fn for_each_chunk(
    plan: &Plan<'_>,
    texts: &Texts,
    batching: Batching,
    prepare: fn(Sample) -> Sample,
    mut take: impl FnMut(Chunk) -> Result<()>,
) -> Result<()> {
    let (goal, tokenizer) = (goal(plan.interface), plan.require_tokenizer()?);
    let usual = if goal == Goal::Answer { QUESTION_WINDOW } else { usize::MAX };
    let longest = batching.max_length.unwrap_or(usual).min(plan.limit);
    let lengths = Lengths { longest, window_overlap: batching.window_overlap, question: batching.question_length };
    let batcher = Batcher { plan, texts, goal, batch_size: batching.batch_size };
    let prompt = plan.prompt()?;
    let (mut start, mut items) = (0, Vec::new());
    texts.for_each(&mut |sample| {
        let item = Item::new(goal, prepare(sample), tokenizer, prompt, lengths);
        items.push(item.map_err(|error| error.within(place(texts, start + items.len())))?);
        if items.len() < SORTED_BATCHES.saturating_mul(batching.batch_size) {
            return Ok(());
        }
        let chunk = batcher.chunk(start, std::mem::take(&mut items))?;
        start += chunk.items.len();
        take(chunk)
    })?;
    if items.is_empty() { Ok(()) } else { take(batcher.chunk(start, items)?) }
}

/// For a message about the text that has `before` others before it.
pub fn place(texts: &Texts, before: usize) -> String {
    match (&texts.file, before.checked_sub(texts.given.len())) {
        (Some(file), Some(before)) => format!("{}: sample {}", file.path.display(), before + 1),
        _ => format!("text {}", before + 1),
    }
}

struct Batcher<'a> {
    plan: &'a Plan<'a>,
    texts: &'a Texts,
    goal: Goal,
    batch_size: usize,
}

struct WaitingRow<'i> {
    place: RowPlace,
    tokens: TokenRow,
    item: &'i Item,
}

impl Batcher<'_> {
    fn chunk(&self, start: usize, items: Vec<Item>) -> Result<Chunk> {
        let mut rows = Vec::new();
        for (at, item) in items.iter().enumerate() {
            let within = |error: lockstep_error::Error| error.within(place(self.texts, start + at));
            self.plan.check_ids(&item.target).map_err(within)?;
            for (part, encoded) in item.rows.iter().enumerate() {
                let tokens = self.plan.users_row(encoded).map_err(within)?;
                rows.push(WaitingRow { place: RowPlace { item: at, part }, tokens, item });
            }
        }
        rows.sort_by_key(|row| std::cmp::Reverse(row.tokens.len()));

        let (mut batches, mut waiting) = (Vec::new(), &rows[..]);
        while let Some(longest) = waiting.first() {
            let taken;
            (taken, waiting) = waiting.split_at(self.batch_size(longest.tokens.len(), waiting));
            let tokens = taken.iter().map(|row| row.tokens.clone()).collect();
            let targets: Vec<_> = taken.iter().map(|row| &row.item.target[..]).collect();
            let mut places = taken.iter().map(|row| row.place);
            for mut case in self.plan.users_cases(CASE_NAME, tokens, &targets)? {
                case.text = Some(longest.item.text().first.chars().take(SHOWN_CHARS).collect());
                case.is_batch_of_samples = true;
                self.plan.state_prompt_length(&mut case)?;
                batches.push(Batch { rows: places.by_ref().take(case.shape[0]).collect(), case });
            }
        }
        Ok(Chunk { start, items, batches })
    }

    /// How many of the `waiting` rows go into the next batch. The first has this `length`.
    fn batch_size(&self, length: usize, waiting: &[WaitingRow<'_>]) -> usize {
        let plan = self.plan;
        let width = if self.goal.reads_vocabulary() { plan.interface.facts.vocabulary.max(1) } else { 1 };
        let longest = waiting.iter().take(self.batch_size).map(|row| row.item.target.len()).fold(length, usize::max);
        let wanted = self.batch_size.min(MAX_LOGITS / (longest * width)).min(MAX_TOKENS / longest).max(1);
        let may_pad = plan.allows(CaseKind::RightPadding) || plan.allows(CaseKind::LeftPadding);
        let size = plan.batch_size().unwrap_or(wanted) * plan.fixed_choices().unwrap_or(1);
        waiting.iter().take(size).take_while(|row| may_pad || row.tokens.len() == length).count()
    }
}

impl Chunk {
    pub fn slots<T>(&self) -> Slots<T> {
        Slots(self.items.iter().map(|item| item.rows.iter().map(|_| None).collect()).collect())
    }

    /// Whether every batch names rows that exist, which is not sure of a chunk from a file.
    pub fn is_consistent(&self) -> bool {
        let exists = |place: &RowPlace| self.items.get(place.item).is_some_and(|item| place.part < item.rows.len());
        self.batches.iter().flat_map(|batch| &batch.rows).all(exists)
    }
}

impl<T> Slots<T> {
    /// `values` has one for each of the batch's rows.
    pub fn fill(&mut self, batch: &Batch, values: Vec<T>) {
        for (place, value) in batch.rows.iter().zip(values) {
            self.0[place.item][place.part] = Some(value);
        }
    }

    /// Each item's values. It has none if the graph failed on one of its rows.
    pub fn into_items(self) -> impl Iterator<Item = Option<Vec<T>>> {
        self.0.into_iter().map(|rows| rows.into_iter().collect())
    }
}

impl Slots<Reading> {
    pub fn decide(self, goal: Goal, items: &[Item]) -> Vec<Option<Decision>> {
        self.into_items().zip(items).map(|(readings, item)| Some(Decision::new(goal, item, &readings?))).collect()
    }
}
