//! A checkpoint with its graphs, as `convert`, `verify` and `record` all start from.

use lockstep_checkpoint::Checkpoint;
use lockstep_error::{Error, Result};
use lockstep_graph::names;
use lockstep_models::{Audit, Definition, Request};
use lockstep_text::Tokenizer;
use lockstep_verify::Interface;
use lockstep_worker::Worker;

use crate::{CheckOptions, RuntimeOptions, Source, engines};

pub fn open(source: &Source) -> Result<Checkpoint> {
    let unpack = |archive: &_, to: &_| {
        lockstep_worker::unpack(&engines::libtorch(&RuntimeOptions::default(), source.progress)?, archive, to)
    };
    source.files().open(&unpack)
}

pub struct Opened<'a> {
    pub source: &'a Source,
    pub checkpoint: Checkpoint,
    pub definition: Definition,
}

impl<'a> Opened<'a> {
    pub fn new(source: &'a Source, checkpoint: Checkpoint, request: &Request) -> Result<Self> {
        Ok(Self { source, definition: lockstep_models::define(&checkpoint, request)?, checkpoint })
    }

    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let description = &self.checkpoint.description;
        Tokenizer::load(&description.files, &description.config, self.source.lowercase)
    }

    /// What a user should know about how the checkpoint was read.
    pub fn warnings(&self, tokenizer: Option<&Tokenizer>) -> Vec<String> {
        let Definition { model, audit, note, .. } = &self.definition;
        let mut warnings = Vec::from_iter(note.clone());
        if !audit.left_out.is_empty() {
            warnings.push(format!("these tensors are left out of the export: {}", Audit::shorten(&audit.left_out)));
        }
        warnings.extend(match tokenizer.map(Tokenizer::vocabulary_size) {
            None => Some("the model has no tokenizer, so the export gets none and the cases use random tokens; pass --tokenizer".into()),
            Some(size) => (size > model.facts.vocabulary).then(|| {
                format!("the tokenizer has {size} tokens and the embedding table {} rows, so texts with the later ones cannot be run", model.facts.vocabulary)
            }),
        });
        warnings
    }

    /// The reference, already starting, and what it can be asked.
    pub fn reference(&self, options: &CheckOptions) -> Result<(Worker, Interface)> {
        let (model, launch) = (&self.definition.model, engines::libtorch(&options.runtime, self.source.progress)?);
        let (mut worker, mut interface) =
            (Worker::new(launch, model.graphs.clone(), self.checkpoint.weights.clone()), Interface::of(model));
        worker.warm_up()?;
        if options.archive_forward {
            let archive = self
                .checkpoint
                .archive
                .as_ref()
                .ok_or_else(|| Error::input("--archive-forward needs a TorchScript archive as MODEL"))?;
            if model.task.has_cache() {
                return Err(
                    Error::input("an archive's forward cannot be fed a cache").with_hint("pass --task text-generation")
                );
            }
            // What its forward does not take can only be checked at its default.
            let taken = worker.use_archive(archive)?;
            interface.inputs.retain(|name| taken.contains(name));
            if !interface.takes(names::TOKEN_TYPE_IDS) {
                interface.facts.segments = 0;
            }
        }
        Ok((worker, interface))
    }
}

/// Freeing a large vocabulary can take as long as an export, and nobody needs to wait for it.
pub fn discard(tokenizer: Option<Tokenizer>) {
    std::thread::Builder::new().spawn(|| drop(tokenizer)).ok();
}
