//! A checkpoint with its graphs, as `convert`, `verify` and `record` all start from.

use std::sync::Arc;

use lockstep_checkpoint::Checkpoint;
use lockstep_error::Result;
use lockstep_models::{Audit, Definition, Request};
use lockstep_text::Tokenizer;

use crate::Source;
use crate::companions::ModelFiles;

pub fn open(source: &Source) -> Result<Checkpoint> {
    source.files().open()
}

pub struct Opened<'a> {
    pub source: &'a Source,
    /// All exports of a folder are held to the same one.
    pub checkpoint: Arc<Checkpoint>,
    pub request: Request,
    pub definition: Definition,
}

impl<'a> Opened<'a> {
    pub fn new(source: &'a Source, checkpoint: impl Into<Arc<Checkpoint>>, request: &Request) -> Result<Self> {
        let checkpoint = checkpoint.into();
        Ok(Self {
            source,
            request: request.clone(),
            definition: lockstep_models::define(&checkpoint, request)?,
            checkpoint,
        })
    }

    pub fn files(&self) -> ModelFiles<'_> {
        ModelFiles {
            description: &self.checkpoint.description,
            interface: &self.definition.interface,
            definition: Some(&self.definition),
            lowercase: self.source.lowercase,
            has_config: true,
        }
    }

    /// The tensors, and the files with a head, that the export does without.
    pub fn left_out(&self) -> Vec<String> {
        [&self.definition.audit.left_out[..], &self.checkpoint.unread_files].concat()
    }

    /// What a user should know about how the checkpoint was read.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.definition.note.clone());
        let (tensors, files) = (&self.definition.audit.unexpected, &self.checkpoint.unread_files);
        if !tensors.is_empty() {
            warnings.push(format!("these tensors are left out of the export: {}", Audit::shorten(tensors)));
        }
        if !files.is_empty() {
            warnings.push(format!(
                "these files may hold a head, which is left out of the export: {}",
                Audit::shorten(files)
            ));
        }
        warnings
    }
}

/// Freeing a large vocabulary can take as long as an export, and nobody needs to wait for it.
pub fn discard(tokenizer: Option<Tokenizer>) {
    std::thread::Builder::new().spawn(|| drop(tokenizer)).ok();
}
