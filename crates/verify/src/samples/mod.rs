//! Streams a user's samples through both sides, for parity and for metrics.

mod batches;
mod outputs;
mod totals;

use std::convert::identity;

use lockstep_error::Result;
use lockstep_interface::{Arithmetic, Backend, Interface, Task};
use lockstep_metrics::{Goal, Item, Reading, kl_divergence};
use lockstep_text::{Sample, Texts};
use ndarray::ArrayViewD;
use rayon::prelude::*;

pub(crate) use batches::{Batch, Chunk, for_each_chunk};
pub(crate) use outputs::{Outputs, deciding_ports};
pub(crate) use totals::Totals;

use crate::findings::Findings;
use crate::{Batching, LiveCheck, Plan, Samples};

/// The name of every case that is made of samples.
pub const CASE_NAME: &str = "samples";

pub fn goal(interface: &Interface) -> Goal {
    match interface.task {
        Task::TextClassification if interface.facts.labels.len() == 1 => Goal::Score,
        Task::TextClassification if interface.facts.multi_label => Goal::Labels,
        Task::TextClassification | Task::NextSentencePrediction => Goal::Label,
        Task::TokenClassification => Goal::Tags,
        Task::QuestionAnswering => Goal::Answer,
        Task::MultipleChoice => Goal::Choice,
        Task::FeatureExtraction | Task::SentenceEmbedding => Goal::Embedding,
        Task::Custom => Goal::Values,
        Task::FillMask => Goal::Tokens,
        Task::TextGeneration | Task::TextGenerationWithPast => Goal::NextTokens,
        Task::Text2textGenerationWithPast => Goal::TargetTokens,
    }
}

pub(crate) fn check<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    samples: &Samples,
    findings: &mut Findings<'a>,
) -> Result<()> {
    let plan = check.plan.clone();
    let source = samples.file.path.display().to_string();
    let mut totals = Totals::new(plan.interface, plan.tokenizer, source, plan.settings.progress);
    for_each_chunk(&plan, &samples.texts(), samples.batching, identity, |mut chunk| {
        let (mut expected, mut actual) = (chunk.slots(), chunk.slots());
        for batch in &mut chunk.batches {
            let Some([reference, export]) = run_both(check, export, batch, findings)? else { continue };
            if goal(plan.interface).generates() {
                totals.add_divergences(divergences(batch, &chunk.items, [&reference, &export])?);
            }
            expected.fill(batch, reference.read(batch, &chunk.items, read(plan.interface))?);
            actual.fill(batch, export.read(batch, &chunk.items, read(plan.interface))?);
            totals.advance(batch);
        }
        let goal = goal(plan.interface);
        totals.add(&chunk, expected.decide(goal, &chunk.items), actual.decide(goal, &chunk.items))
    })?;
    totals.finish(findings.report);
    Ok(())
}

/// Judges a batch. Gives the reference's outputs and the export's, unless the graph fails on it.
fn run_both<'a>(
    check: &mut LiveCheck<'a>,
    export: &mut dyn Backend,
    batch: &mut Batch,
    findings: &mut Findings<'a>,
) -> Result<Option<[Outputs; 2]>> {
    let (interface, case) = (check.plan.interface, &mut batch.case);
    let mut expected = check.run_case(case, Arithmetic::Fast)?;
    let actual = findings.run_export(case, export);
    let outcomes = check.compare(findings, case, &mut expected, &actual)?;
    let is_readable = !actual.is_empty() && outcomes.iter().all(|outcome| outcome.measured.is_ok());
    findings.add(case, outcomes);
    if !is_readable {
        return Ok(None);
    }
    let ports = deciding_ports(interface, &actual)?;
    Ok(Some([Outputs::of(interface, &ports, &expected)?, Outputs::of(interface, &ports, &actual)?]))
}

pub(crate) fn read(interface: &Interface) -> impl Fn(&Item, usize, &[ArrayViewD<'_, f32>]) -> Reading + Sync + use<> {
    let goal = goal(interface);
    move |item, _, outputs| Reading::new(goal, item, outputs)
}

/// At each real token of the batch.
fn divergences(batch: &Batch, items: &[Item], [reference, export]: [&Outputs; 2]) -> Result<Vec<f64>> {
    let of_row = |(row, place): (usize, &batches::RowPlace)| {
        let (reference, export) = (reference.row(row, &items[place.item])?, export.row(row, &items[place.item])?);
        Ok(reference.iter().zip(&export).flat_map(|(reference, export)| kl_divergence(reference, export)).collect())
    };
    Ok(batch.rows.par_iter().enumerate().map(of_row).collect::<Result<Vec<Vec<f64>>>>()?.concat())
}

/// Runs `texts` on an export alone, batched as a check would.
///
/// `read` picks from the outputs that decide the task, at the real tokens of an item's row of that number. `emit` then
/// gets each item in turn, with what was picked for each of its rows.
pub fn run_texts<T: Send>(
    plan: &Plan<'_>,
    export: &mut dyn Backend,
    texts: &Texts,
    batching: Batching,
    read: impl Fn(&Item, usize, &[ArrayViewD<'_, f32>]) -> T + Sync,
    mut emit: impl FnMut(&Item, Vec<T>) -> Result<()>,
) -> Result<()> {
    for_each_chunk(plan, texts, batching, as_a_pipeline_takes_it, |mut chunk| {
        let mut slots = chunk.slots();
        for batch in &mut chunk.batches {
            let steps = batch.case.run(export, plan.interface)?;
            let outputs = Outputs::of(plan.interface, &deciding_ports(plan.interface, &steps)?, &steps)?;
            slots.fill(batch, outputs.read(batch, &chunk.items, &read)?);
        }
        for (at, (item, rows)) in chunk.items.iter().zip(slots.into_items().flatten()).enumerate() {
            emit(item, rows).map_err(|error| error.within(batches::place(texts, chunk.start + at)))?;
        }
        Ok(())
    })
}

/// Tags would split the text into words. And for transformers, an empty second text is none.
fn as_a_pipeline_takes_it(mut sample: Sample) -> Sample {
    sample.label = Default::default();
    sample.text.second.take_if(|second| second.is_empty());
    sample
}
