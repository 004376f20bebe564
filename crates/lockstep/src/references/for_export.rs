//! The reference for a checkpoint and an existing export of it.

use std::sync::Arc;

use lockstep_checkpoint::Checkpoint;
use lockstep_error::{Error, Result};
use lockstep_interface::Task;
use lockstep_models::{Family, Request};
use lockstep_session::Export;
use lockstep_verify::Settings;

use super::{LazyPython, Started, Undefined, declared_inputs, start_defined};
use crate::metadata::Metadata;
use crate::opened::Opened;
use crate::{CheckOptions, Model, foreign};

pub enum ForExport<'a> {
    Defined {
        opened: Box<Opened<'a>>,
        started: Box<Started>,
        /// What was assumed of the export.
        notes: Vec<String>,
    },
    /// Only with transformers as the reference.
    Undefined(Box<Undefined>),
}

impl<'a> ForExport<'a> {
    /// Matches the names of `export`.
    pub fn start(
        model: &'a Model,
        checkpoint: &Arc<Checkpoint>,
        export: &mut Export,
        options: &CheckOptions,
        settings: &Settings,
        python: &mut LazyPython,
    ) -> Result<Self> {
        let (metadata, mut notes) = (Metadata::of(export.first())?, Vec::new());
        let is_ours = metadata.is_some();
        let request = request_for(model, checkpoint, export, metadata, &mut notes);
        if options.uses_transformers() && !is_defined(checkpoint, request.as_ref()) {
            return Ok(Self::Undefined(
                Undefined::transformers(model, checkpoint, export, options, settings, python)?.into(),
            ));
        }

        let opened = Opened::new(&model.source, checkpoint.clone(), &request?)?;
        let mut interface = opened.definition.interface.clone();
        if is_ours {
            // It says itself which outputs it has.
            for port in interface.stages.values_mut().flat_map(|ports| &mut ports.outputs) {
                port.required = true;
            }
        }
        if export.has_encoder() && !export.has_cache() {
            interface.drop_decoder_cache();
        }
        if export.only_starts_cache() && !is_ours && model.task != Some(Task::TextGenerationWithPast) {
            interface.leave_cache_empty();
        }
        let declared = declared_inputs(&export.first().inputs, &export.first().signature);
        let started = start_defined(&opened, interface, declared, options, python)?;
        Ok(Self::Defined { opened: opened.into(), started: started.into(), notes })
    }
}

/// What the export was made with, as far as our definition of the checkpoint can tell.
fn request_for(
    model: &Model,
    checkpoint: &Checkpoint,
    export: &mut Export,
    metadata: Option<Metadata>,
    notes: &mut Vec<String>,
) -> Result<Request> {
    Family::of(&checkpoint.description)?;
    let stored_renames = metadata.iter().flat_map(|metadata| metadata.options.renames.clone());
    export.match_names(&stored_renames.chain(model.renames.clone()).collect())?;
    match metadata {
        Some(metadata) => Ok(foreign::stored_request(export, metadata.request, model.request(), checkpoint)),
        None => foreign::infer_request(export, model.request(), checkpoint, notes),
    }
}

/// Whether Lockstep has the family, its settings and the export's task. Tensors that are left over do not count, since
/// transformers would drop them too, and that must stay an error.
fn is_defined(checkpoint: &Checkpoint, request: Result<&Request, &Error>) -> bool {
    let surveyed = request.map_err(Error::clone).and_then(|request| lockstep_models::survey(checkpoint, request));
    surveyed.inspect_err(|error| tracing::info!("the interface is taken from the export, since {error}")).is_ok()
}
