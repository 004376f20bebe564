//! A checkpoint with its graphs, as `convert`, `verify` and `record` all start from.

use std::sync::Arc;

use lockstep_checkpoint::Checkpoint;
use lockstep_error::Result;
use lockstep_models::{Audit, Definition, Request};
use lockstep_text::Tokenizer;

use crate::Source;

pub fn open(source: &Source) -> Result<Checkpoint> {
    source.files().open()
}

pub struct Opened<'a> {
    pub source: &'a Source,
    /// All exports of a folder are held to the same one.
    pub checkpoint: Arc<Checkpoint>,
    pub definition: Definition,
}

impl<'a> Opened<'a> {
    pub fn new(source: &'a Source, checkpoint: impl Into<Arc<Checkpoint>>, request: &Request) -> Result<Self> {
        let checkpoint = checkpoint.into();
        Ok(Self { source, definition: lockstep_models::define(&checkpoint, request)?, checkpoint })
    }

    /// The tensors that the export does without.
    pub fn left_out(&self) -> Vec<String> {
        self.definition.audit.left_out.clone()
    }

    /// What a user should know about how the checkpoint was read.
    pub fn warnings(&self) -> Vec<String> {
        let (mut warnings, left_out) =
            (Vec::from_iter(self.definition.note.clone()), &self.definition.audit.unexpected);
        if !left_out.is_empty() {
            warnings.push(format!("these are left out of the export: {}", Audit::shorten(left_out)));
        }
        warnings
    }
}

/// Freeing a large vocabulary can take as long as an export, and nobody needs to wait for it.
pub fn discard(tokenizer: Option<Tokenizer>) {
    std::thread::Builder::new().spawn(|| drop(tokenizer)).ok();
}
