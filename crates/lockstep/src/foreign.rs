//! Works out what an export computes: from its metadata if it is ours, and otherwise from its signature.

use lockstep_checkpoint::Checkpoint;
use lockstep_error::Result;
use lockstep_interface::{Interface, Meaning, Task, names};
use lockstep_models::{Extra, ExtraInput, Family, Request, survey};
use lockstep_session::Export;

/// What the export was made with, unless the user says otherwise.
pub fn stored_request(export: &Export, mut stored: Request, given: Request, checkpoint: &Checkpoint) -> Request {
    // The export may be held to a checkpoint that is wrapped differently.
    let still_applies = |prefix: &String| checkpoint.weights.iter().any(|(name, _)| name.starts_with(prefix));
    stored.prefix = given.prefix.or(stored.prefix.filter(still_applies));
    stored.leave_out_if_present = std::mem::replace(&mut stored.leave_out, given.leave_out);
    stored.truncate_dim = given.truncate_dim.or(stored.truncate_dim);
    // A tokenizer that `convert` was given may have added the input, which must then be checked without it too.
    let signature = export.interface();
    if signature.takes(&Meaning::SegmentIds) {
        stored.token_type_ids = Some(true);
    }
    if given.task.is_some() || !given.heads.is_empty() {
        (stored.task, stored.heads) = (given.task, given.heads);
    } else if stored.task == Some(Task::FeatureExtraction)
        && stored.heads.is_empty()
        && adds_pooling(export, checkpoint)
    {
        // Our metadata outlives the edit by which people pool inside the graph.
        stored.task = Some(Task::SentenceEmbedding);
    }
    with_given_extras(stored, &signature, checkpoint)
}

/// Whether the export has a vector for each text, other than the pooler's, and the model says how to make one.
fn adds_pooling(export: &Export, checkpoint: &Checkpoint) -> bool {
    let part = export.first();
    let has_unnamed_vector = part
        .outputs
        .iter()
        .zip(&part.signature.outputs)
        .any(|(known, value)| known.is_none() && value.axes.as_ref().is_none_or(|axes| axes.len() == 2));
    let is_sentence_model = !checkpoint.description.modules.is_empty();
    part.output(names::SENTENCE_EMBEDDING).is_some() || (has_unnamed_vector && is_sentence_model)
}

/// Asks also for the pooler's and the layers' outputs, as far as the export has them and the checkpoint can give them.
fn with_given_extras(mut request: Request, signature: &Interface, checkpoint: &Checkpoint) -> Request {
    let gives = |is_wanted: fn(&lockstep_interface::Port) -> bool| signature.outputs().any(is_wanted);
    let extras = [
        (Extra::PoolerOutput, gives(|port| port.name == names::POOLER_OUTPUT)),
        (Extra::HiddenStates, gives(|port| port.meaning == Meaning::LayerHidden)),
        (Extra::Attentions, gives(|port| port.meaning == Meaning::LayerAttention)),
    ];
    for (extra, is_given) in extras {
        let with_extra = Request { outputs: [&request.outputs[..], &[extra]].concat(), ..request.clone() };
        if is_given && !request.outputs.contains(&extra) && complete_interface(checkpoint, &with_extra).is_some() {
            request = with_extra;
        }
    }
    request
}

/// What another tool's export seems to have been made with.
pub fn infer_request(
    export: &Export,
    given: Request,
    checkpoint: &Checkpoint,
    notes: &mut Vec<String>,
) -> Result<Request> {
    let (mut request, signature) = (given, export.interface());
    let extra_inputs = [
        (ExtraInput::PermMask, Meaning::PermutationMask),
        (ExtraInput::TargetMapping, Meaning::TargetMapping),
        (ExtraInput::Mems, Meaning::Memory),
    ];
    request.inputs.extend(extra_inputs.iter().filter(|(_, meaning)| signature.takes(meaning)).map(|(input, _)| input));
    if request.task.is_none() && request.heads.is_empty() {
        request.task = infer_task(export, &request, checkpoint)?;
        // Outputs that are not named as the trunk's may come from the layers that our definition lacks.
        if request.task == Some(Task::FeatureExtraction) && export.evident_task().is_none() {
            survey(checkpoint, &request)?.audit.require_all_accounted_for()?;
        }
    }
    // optimum's name for a task leaves it open whether there is a cache.
    if request.task == Some(Task::TextGeneration) && (export.has_cache() || export.only_starts_cache()) {
        request.task = Some(Task::TextGenerationWithPast);
    }

    request = with_given_extras(request, &signature, checkpoint);

    let usual = complete_interface(checkpoint, &request);
    for port in usual.iter().flat_map(Interface::inputs) {
        if !port.required && !signature.takes(&port.meaning) {
            notes.push(format!("the graph has no {} input, so the reference takes its default too", port.name));
        }
    }
    request.token_type_ids = Some(signature.takes(&Meaning::SegmentIds));
    request.position_ids = Some(signature.takes(&Meaning::PositionIds));
    Ok(request)
}

/// The first task that the checkpoint has the tensors for and whose outputs the export has, starting with its own.
fn infer_task(export: &Export, request: &Request, checkpoint: &Checkpoint) -> Result<Option<Task>> {
    let own = survey(checkpoint, request).ok().map(|found| found.interface.task);
    match export.evident_task() {
        // A sentence model's export may have its tokens under their name, and the pooled vector under another.
        Some(Task::FeatureExtraction)
            if own == Some(Task::SentenceEmbedding)
                && (adds_pooling(export, checkpoint) || has_only_tokens(export, request, checkpoint)) =>
        {
            return Ok(own);
        }
        Some(task) => return Ok(Some(task)),
        None => {}
    }
    let family = Family::of(&checkpoint.description)?;
    let all = own.into_iter().chain(family.tasks()).chain([Task::SentenceEmbedding]);
    let possible: Vec<_> = all.filter(|&task| is_possible(task, export)).collect();
    let complete: Vec<_> = possible
        .iter()
        .filter_map(|&task| complete_interface(checkpoint, &Request { task: Some(task), ..request.clone() }))
        .collect();
    let fits = |interface: &&Interface| interface.stages.values().all(|ports| export.first().gives(ports));
    let best = complete.iter().find(fits).or(complete.first());
    Ok(best.map(|interface| interface.task).or(possible.first().copied()))
}

/// Whether the model is for late interaction, and the export has vectors of its name or its width.
fn has_only_tokens(export: &Export, request: &Request, checkpoint: &Checkpoint) -> bool {
    let Some(interface) = complete_interface(checkpoint, request) else { return false };
    let is_pooled = interface.outputs().any(|port| port.meaning == Meaning::Embedding);
    let has_name = export.first().output(names::TOKEN_EMBEDDINGS).is_some();
    !is_pooled && (has_name || interface.stages.values().all(|ports| export.first().gives(ports)))
}

/// For an export whose task is not evident, or is one of the two that give the trunk's output.
fn is_possible(task: Task, export: &Export) -> bool {
    let has_logits = export.first().output(names::LOGITS).is_some();
    match task {
        // The inputs would show these.
        Task::Text2textGenerationWithPast | Task::TextGenerationWithPast | Task::MultipleChoice => false,
        Task::FeatureExtraction | Task::SentenceEmbedding => !has_logits,
        Task::QuestionAnswering => !has_logits && export.evident_task().is_none(),
        _ => export.evident_task().is_none(),
    }
}

/// Nothing unless the checkpoint has every tensor that the request needs.
fn complete_interface(checkpoint: &Checkpoint, request: &Request) -> Option<Interface> {
    let found = survey(checkpoint, request).ok()?;
    found.audit.missing.is_empty().then_some(found.interface)
}
