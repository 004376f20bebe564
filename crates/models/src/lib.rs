//! Transformer architectures, as graphs. Nothing here knows an opset or a back end.
//!
//! A family (in `families/`) gives a trunk and its heads. Inputs, caches and outputs are laid out once for all of
//! them, by `signature` and `pass`.

mod activation;
mod audit;
mod config;
mod families;
mod heads;
pub mod labels;
mod locate;
mod pass;
mod relative;
mod request;
mod rope;
mod scope;
mod sentence;
mod signature;
mod task;

use std::collections::BTreeMap;

use lockstep_checkpoint::{Checkpoint, Json};
use lockstep_error::{Error, Result};
use lockstep_graph::Graph;
use lockstep_interface::{Interface, Meaning, Stage};

pub use audit::Audit;
pub use families::{FAMILIES, Family};
pub use request::{Extra, Head, HeadInput, Request};

use scope::Context;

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
}

/// Builds the graphs. Every tensor that they read is in the checkpoint, and none of the trunk's is left over.
pub fn define(checkpoint: &Checkpoint, request: &Request) -> Result<Definition> {
    let definition = build(checkpoint, request, true)?;
    definition.audit.verdict()?;
    if request.task.is_none() && definition.note.is_some() {
        task::check_guess(definition.interface.task, &definition.audit)?;
    }
    Ok(definition)
}

/// Like [`define`], but reads no tensor, and leaves missing and leftover ones for the caller to show.
pub fn survey(checkpoint: &Checkpoint, request: &Request) -> Result<Definition> {
    build(checkpoint, request, false)
}

fn build(checkpoint: &Checkpoint, request: &Request, may_read: bool) -> Result<Definition> {
    let Checkpoint { description, weights, .. } = checkpoint;
    let family = Family::of(description)?;
    let prefixes = locate::find_trunk(weights, family, request.prefix.as_deref())?;
    let context = Context::new(description, weights, family, prefixes, may_read);
    let (task, note) = task::settle(&context, request)?;
    let graphs = signature::graphs(&context, task, request);
    context.config.verdict()?;
    let audit = Audit::of(&context);
    let graphs = match graphs {
        Ok(graphs) => graphs,
        // A wrong tensor explains a shape that does not fit better than the op does.
        Err(problem) => {
            audit.verdict()?;
            return Err(Error::input(format!("the config's sizes do not fit together: {problem}")));
        }
    };
    let mut facts = context.facts.take();
    heads::read_labels(&context.config, task, &graphs, &mut facts);
    let meaning = |name: &str| Meaning::by_convention(name, task, &facts);
    let interface = Interface::of_graphs(task, facts.clone(), &graphs, meaning);
    Ok(Definition { interface, graphs, family, audit, note, implied: context.config.take_implied() })
}
