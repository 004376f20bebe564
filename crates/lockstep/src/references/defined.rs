//! The reference for a checkpoint that Lockstep defines: libtorch, transformers, or the caller's live module.

use lockstep_error::{Error, Result};
use lockstep_interface::{Facts, Interface, Meaning, Reference};
use lockstep_onnx::Signature;
use lockstep_reference::Libtorch;
use lockstep_reference::python::{LoadedModel, ModelSource};
use lockstep_verify::Declared;

use super::{LazyPython, Started, declared_inputs, export_inputs, transformers};
use crate::opened::Opened;
use crate::{CheckOptions, RuntimeOptions, engines};

/// `interface` is the definition's, as far as the export has it. libtorch is still loading when this returns.
pub fn start_defined(
    opened: &Opened<'_>,
    mut interface: Interface,
    declared: Declared,
    options: &CheckOptions,
    python: &mut LazyPython,
) -> Result<Started> {
    let (source, request, left_out) = (opened.source, &opened.request, opened.left_out());
    let threads = options.runtime.checked_threads()?;
    let sizes = opened.checkpoint.weights.iter().map(|(_, tensor)| tensor.count());
    lockstep_runtimes::fit_pages_to_model(sizes.fold(0, usize::saturating_add));
    let mut tokenizers_python = None;
    let loaded = match (&source.live, options.reference) {
        (Some(live), None) => LoadedModel::load(live.clone(), &ModelSource::Live, "the live module", threads)?,
        _ if options.uses_transformers() => {
            transformers::refuse_heads(&request.heads)?;
            let connection = tokenizers_python.insert(python.connect(options)?).clone();
            transformers::load(
                connection,
                source,
                &opened.checkpoint,
                &interface,
                Some(interface.task),
                request.truncate_dim,
                options,
            )?
        }
        _ => {
            let reference = Box::new(start_libtorch(opened, &mut interface, options)?);
            let spare = (!options.archive_forward).then(|| reference.duplicate());
            return Ok(Started { reference, interface, declared, left_out, transformers: None, spare });
        }
    };
    let mut names = export_inputs(&declared);
    if loaded.described.transformers.is_some() {
        // A definition's ports have the names that transformers' own conventions give them.
        names.inputs.clear();
    }
    let reference = Box::new(loaded.bind(&mut interface, names, request.last_logits));
    Ok(Started { reference, interface, declared, left_out, transformers: tokenizers_python, spare: None })
}

/// For an export that is still to be written, with this `signature` of its first file.
pub fn declared_by_signature(interface: &Interface, signature: Option<&Signature>) -> Result<Declared> {
    let signature = signature.ok_or_else(|| Error::environment("the export has no file"))?;
    let names: Vec<_> =
        interface.ports(interface.first_stage())?.inputs.iter().map(|port| Some(port.name.clone())).collect();
    Ok(declared_inputs(&names, signature))
}

/// Its process is not started yet.
pub fn libtorch_for(opened: &Opened<'_>, facts: &Facts, options: &RuntimeOptions) -> Result<Libtorch> {
    let launch = engines::libtorch(options, opened.source.progress)?;
    Ok(Libtorch::new(launch, opened.definition.graphs.clone(), facts.clone(), opened.checkpoint.weights.clone()))
}

fn start_libtorch(opened: &Opened<'_>, interface: &mut Interface, options: &CheckOptions) -> Result<Libtorch> {
    let mut reference = libtorch_for(opened, &interface.facts, &options.runtime)?;
    reference.warm_up()?;
    if !options.archive_forward {
        return Ok(reference);
    }

    let archive = opened.checkpoint.archive.as_ref();
    let archive = archive.ok_or_else(|| Error::input("--archive-forward needs a TorchScript archive as MODEL"))?;
    let taken = reference.use_archive(archive)?;
    if interface.has_cache() && !reference.abilities().cache {
        return Err(Error::input("an archive's forward cannot be fed a cache").with_hint("pass --task text-generation"));
    }
    // What its forward does not take can only be checked at its default.
    for ports in interface.stages.values_mut() {
        ports.inputs.retain(|port| taken.contains(&port.name));
    }
    if !interface.takes(&Meaning::SegmentIds) {
        interface.facts.segments = 0;
    }
    Ok(reference)
}
