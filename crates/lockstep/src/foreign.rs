//! Works out what an export computes: from its metadata if it is ours, and otherwise from its signature.

use lockstep_checkpoint::Checkpoint;
use lockstep_error::Result;
use lockstep_graph::{Model, Stage, Task, names};
use lockstep_models::{Extra, Family, Request, survey};
use lockstep_session::{Export, Part};

/// What the export was made with, unless the user says otherwise.
pub fn stored_request(mut stored: Request, given: Request, checkpoint: &Checkpoint) -> Request {
    // The export may be held to a checkpoint that is wrapped differently.
    let still_applies = |prefix: &String| checkpoint.weights.iter().any(|(name, _)| name.starts_with(prefix));
    stored.prefix = given.prefix.or(stored.prefix.filter(still_applies));
    if given.task.is_some() || !given.heads.is_empty() {
        (stored.task, stored.heads) = (given.task, given.heads);
    }
    stored
}

pub fn infer_request(
    export: &Export,
    given: Request,
    checkpoint: &Checkpoint,
    notes: &mut Vec<String>,
) -> Result<Request> {
    let part = export.first();
    let is_complete = |request: &Request| {
        survey(checkpoint, request).ok().filter(|found| found.audit.missing.is_empty()).map(|found| found.model)
    };
    let mut request = given;
    if request.task.is_none() && request.heads.is_empty() {
        let own = survey(checkpoint, &request).ok().map(|found| found.model.task);
        let all = own.into_iter().chain(Family::of(&checkpoint.description)?.tasks()).chain([Task::SentenceEmbedding]);
        let named: Vec<_> = all.filter(|&task| names_allow(export, task)).collect();
        let models: Vec<_> =
            named.iter().filter_map(|&task| is_complete(&Request { task: Some(task), ..request.clone() })).collect();
        let best = models.iter().find(|model| shapes_allow(part, model)).or(models.first());
        request.task = best
            .map(|model| model.task)
            .or(named.first().copied())
            .or(export.has_encoder().then_some(Task::Text2textGenerationWithPast));
    }
    // optimum's name for a task leaves it open whether there is a cache.
    if request.task == Some(Task::TextGeneration) && export.has_cache() {
        request.task = Some(Task::TextGenerationWithPast);
    }

    let extras = [
        (Extra::PoolerOutput, names::POOLER_OUTPUT),
        (Extra::HiddenStates, names::HIDDEN_STATES),
        (Extra::Attentions, names::ATTENTIONS),
    ];
    for (extra, _) in
        extras.into_iter().filter(|(_, start)| part.outputs.iter().flatten().any(|name| name.starts_with(start)))
    {
        let with_extra = Request { outputs: [&request.outputs[..], &[extra]].concat(), ..request.clone() };
        if is_complete(&with_extra).is_some() {
            request = with_extra;
        }
    }

    let usual = is_complete(&request).and_then(|model| Some(model.graphs.first()?.1.input_ports())).unwrap_or_default();
    let mut takes = |name| {
        if part.input(name).is_none() && usual.iter().any(|port| port.name == name) {
            notes.push(format!("the graph has no {name} input, so the reference takes its default too"));
        }
        Some(part.input(name).is_some())
    };
    Ok(Request { token_type_ids: takes(names::TOKEN_TYPE_IDS), position_ids: takes(names::POSITION_IDS), ..request })
}

fn names_allow(export: &Export, task: Task) -> bool {
    let part = export.first();
    let gives = |name| part.output(name).is_some();
    let has_choices =
        part.input(names::INPUT_IDS).and_then(|ids| ids.axes.as_ref()).is_some_and(|axes| axes.len() == 3);
    let settled = [
        (export.has_encoder(), Task::Text2textGenerationWithPast),
        (export.has_cache(), Task::TextGenerationWithPast),
        (has_choices, Task::MultipleChoice),
        (gives(names::START_LOGITS) || gives(names::END_LOGITS), Task::QuestionAnswering),
        (gives(names::SENTENCE_EMBEDDING) || gives(names::TOKEN_EMBEDDINGS), Task::SentenceEmbedding),
        (gives(names::LAST_HIDDEN_STATE) && !gives(names::LOGITS), Task::FeatureExtraction),
    ];
    match settled.iter().find(|(is_so, _)| *is_so) {
        Some((_, only)) => task == *only,
        None if gives(names::LOGITS) => settled.iter().all(|(_, other)| task != *other),
        None => settled[..3].iter().all(|(_, other)| task != *other),
    }
}

/// Whether the export's main output has the rank and the fixed lengths of the model's.
fn shapes_allow(part: &Part, model: &Model) -> bool {
    let Some(port) = model
        .graphs
        .iter()
        .find(|(stage, _)| *stage == Stage::Whole)
        .and_then(|(_, graph)| graph.output_ports().into_iter().next())
    else {
        return true;
    };
    let Some(value) = part.output(&port.name).or(part.signature.outputs.first()) else { return false };
    let agrees = |(axis, dim): (usize, &lockstep_graph::Dim)| {
        value.fixed(axis).zip(dim.constant()).is_none_or(|(theirs, ours)| theirs as i64 == ours)
    };
    value.axes.as_ref().is_none_or(|axes| axes.len() == port.ty.shape.len())
        && port.ty.shape.iter().enumerate().all(agrees)
}
