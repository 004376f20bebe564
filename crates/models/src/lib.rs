//! Transformer architectures, as graphs. Nothing here knows an opset or a back end.
//!
//! A family (in `families/`) lists its config keys and its tensors' names, and builds a trunk and its heads from
//! `layers` and `heads`. `signature` lays out the inputs, caches and outputs once for all of them, and `audit` then
//! accounts for each tensor that was not read.

mod activation;
mod audit;
mod config;
mod context;
mod families;
mod family;
mod forward;
mod heads;
pub mod labels;
mod layers;
mod locate;
mod model_type;
mod request;
mod scope;
mod sentence;
mod signature;
mod task;

use std::collections::{BTreeMap, BTreeSet};

use lockstep_checkpoint::{Checkpoint, Json};
use lockstep_error::{Error, Result};
use lockstep_graph::{Graph, Op};
use lockstep_interface::{Facts, Interface, Meaning, Stage, Task};

pub use audit::Audit;
pub use config::keys::Treatment;
pub use families::{FAMILIES, cache_restart_length};
pub use family::{Family, FamilyTokenizer};
pub use model_type::infer_model_type;
pub use request::{Extra, ExtraInput, Head, HeadInput, Request};
pub use sentence::PYLATE_KEYS;
pub use task::task_by_class_name;

use context::{Access, Context};
use family::FamilyFacts;
use signature::Signed;

/// A checkpoint as a model for one task.
pub struct Definition {
    pub interface: Interface,
    pub graphs: BTreeMap<Stage, Graph>,
    pub family: &'static Family,
    pub audit: Audit,
    /// How the task was settled, where the config did not simply say.
    pub note: Option<String>,
    /// Values that the config leaves to be worked out, and that an export's should state.
    pub implied: Json,
    /// The user's, which an export's settings for sentence-transformers should state.
    pub truncate_dim: Option<u32>,
}

/// Builds the graphs. Every tensor that they read is in the checkpoint, and no trained one is dropped unasked.
pub fn define(checkpoint: &Checkpoint, request: &Request) -> Result<Definition> {
    let definition = build(checkpoint, request, Access::Values)?;
    definition.audit.verdict(definition.interface.task, request)?;
    Ok(definition)
}

/// Like [`define`], but reads no tensor, and leaves missing and leftover ones for the caller to show.
pub fn survey(checkpoint: &Checkpoint, request: &Request) -> Result<Definition> {
    build(checkpoint, request, Access::Headers)
}

fn build(checkpoint: &Checkpoint, request: &Request, access: Access) -> Result<Definition> {
    let context = Context::new(checkpoint, request.prefix.as_deref(), access)?;
    let task::Settled { task, is_guess } = task::settle(&context, request)?;
    let mut family_facts = (context.family.facts)(&context, task);
    family_facts.takes_segments = request.token_type_ids.unwrap_or(family_facts.takes_segments);

    if !request.inputs.is_empty() && !family_facts.has_extra_inputs {
        return Err(Error::input(format!("--inputs is for XLNet, and this is {}", context.family.name)));
    }

    let signed = signature::graphs(&context, task, request, &family_facts);
    // A bad value explains a wrong tensor, and a wrong tensor explains an op whose operands do not fit.
    context.config.verdict()?;
    let audit = Audit::of(&context, request);
    if signed.is_err() {
        audit.check_fit()?;
    }
    let Signed { graphs, meanings } = signed?;

    let mut facts = facts(&context, task, &family_facts, &graphs);
    let expands_queries =
        task == Task::SentenceEmbedding && sentence::Chain::read(context.description)?.reads_padding();
    facts.reads_padding = expands_queries || family_facts.own_head.is_some() || !request.inputs.is_empty();
    context.config.verdict()?;
    let meaning = |name: &str| meanings.get(name).cloned().unwrap_or(Meaning::Opaque);
    Ok(Definition {
        interface: Interface::of_graphs(task, facts, &graphs, meaning),
        graphs,
        family: context.family,
        audit,
        note: is_guess.then(|| format!("the tensors present make the task {task}; --task overrides this")),
        truncate_dim: request.truncate_dim,
        implied: context.config.take_implied(),
    })
}

/// What the family said, with what the config and the graphs show.
fn facts(context: &Context<'_>, task: Task, family: &FamilyFacts, graphs: &BTreeMap<Stage, Graph>) -> Facts {
    let config = &context.config;
    let mut facts = Facts {
        vocabulary: context.vocabulary(),
        // An input that the trunk ignores still has to be fed.
        segments: if family.takes_segments { family.segments.max(1) } else { 0 },
        positions: family.positions,
        long_positions_from: family.long_positions_from,
        min_tokens: family.min_tokens,
        windows: sliding_windows(graphs),
        pad_token: config.token("pad_token_id"),
        required_token: family.required_token,
        padding_may_see_nothing: family.padding_may_see_nothing,
        ..Facts::default()
    };
    if task == Task::Text2textGenerationWithPast {
        facts.decoder_start_token = config.token("decoder_start_token_id");
    }
    if matches!(task, Task::TextClassification | Task::TokenClassification) {
        let count = graphs.values().find_map(first_output_width).unwrap_or(0);
        facts.labels = labels::for_classes(&context.description.config, count);
        facts.multi_label = config.get("problem_type") == "multi_label_classification";
    }
    facts
}

fn first_output_width(graph: &Graph) -> Option<usize> {
    graph.output_ports().first()?.ty.shape.last()?.constant()?.try_into().ok()
}

/// Read from the graphs, so that no family can use a window and forget to say so.
fn sliding_windows(graphs: &BTreeMap<Stage, Graph>) -> Vec<usize> {
    let mut windows = BTreeSet::new();
    for node in graphs.values().flat_map(|graph| &graph.nodes) {
        if let Op::Attention(attention) = &node.op {
            windows.extend(attention.window);
        }
    }
    windows.into_iter().collect()
}
