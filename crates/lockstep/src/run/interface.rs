//! What an export computes, from its own files alone.

use lockstep_error::{Error, Result};
use lockstep_interface::{Axis, Interface, Meaning, Port, Stage, Task, names};

use crate::metadata::Metadata;
use crate::references::{MAX_SEGMENTS, from_config};
use crate::served::Served;

/// The outputs that a task may be decided by, in order of preference. Without any of them, the first decides.
const DECIDING: [&str; 5] =
    [names::LOGITS, names::START_LOGITS, names::END_LOGITS, names::SENTENCE_EMBEDDING, names::LAST_HIDDEN_STATE];

/// Also gives the export's outputs that have no conventional name their own.
pub fn of(served: &mut Served, given: Option<Task>) -> Result<Interface> {
    let Served { export, tokenizer, config, .. } = served;
    if !export.first().takes_tokens() {
        return Err(Error::input("the export takes no token ids, so it cannot be given a text"));
    }
    let stored = Metadata::of(export.first())?.map(|metadata| metadata.request);
    let stored = stored.and_then(|request| if request.heads.is_empty() { request.task } else { Some(Task::Custom) });
    let task = given.or(stored).or(export.evident_task()).or(from_config::task(config)).ok_or_else(|| {
        Error::input("neither the export nor its config says what it computes").with_hint("pass --task")
    })?;
    export.match_names(&export.with_own_names(export.matched_names()))?;

    let mut facts = from_config::facts(config, task);
    if facts.vocabulary == 0 {
        facts.vocabulary = tokenizer.vocabulary_size();
    }
    if facts.segments == 0 && export.first().input(names::TOKEN_TYPE_IDS).is_some() {
        facts.segments = MAX_SEGMENTS;
    }
    let mut interface = export.interface_for(task, facts.clone());
    let Some(ports) = interface.stages.get_mut(&Stage::Whole) else { return Ok(interface) };
    ports.outputs.sort_by_key(|port| DECIDING.iter().position(|name| *name == port.name).unwrap_or(DECIDING.len()));
    let is_by_token =
        matches!(task, Task::TokenClassification | Task::QuestionAnswering | Task::FillMask | Task::FeatureExtraction);
    let has_tokens = |port: &&mut Port| match port.meaning {
        Meaning::Hidden => true,
        Meaning::Embedding | Meaning::NewMemory => false,
        _ => is_by_token && !names::BEAM_ANSWER.contains(&port.name.as_str()),
    };
    for port in ports.outputs.iter_mut().filter(has_tokens) {
        // A signature does not say which axis runs over the tokens, and padding must be told from them.
        let axes = [Axis::Batch, Axis::Tokens].into_iter().chain(port.axes.iter().skip(2).copied()).collect();
        *port = Port::new(&port.name, port.dtype, axes, port.meaning.clone(), Stage::Whole, &facts);
    }
    from_config::add_labels(&mut interface, config);
    Ok(interface)
}
