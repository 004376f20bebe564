//! `record`.

use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_verify::{LiveCheck, Pinned, Plan, Recording};

use super::proof::start_reference;
use crate::opened::{self, Opened};
use crate::{CheckOptions, ExportOptions, Model, companions, publish};

/// Saves what a check needs of `model` in the file `to`, so that [`verify`](crate::verify) needs neither the checkpoint
/// nor libtorch.
///
/// The recording pins the signature and the precision that `export` gives. `check` shapes its cases. Returns what was
/// left out or assumed.
pub fn record(
    model: &Model,
    to: impl AsRef<Path>,
    export: &ExportOptions,
    check: &CheckOptions,
) -> Result<Vec<String>> {
    model.check_combination()?;
    let to = to.as_ref();
    // This only fails sooner: the file is looked at again when it is replaced.
    if to.metadata().is_ok_and(|file| file.len() > 0) && !Recording::is_at(to) {
        return Err(Error::input(format!("{} exists and is not a recording", to.display()))
            .with_hint("name a new file, such as baseline.safetensors"));
    }
    let settings = check.settings(false)?;
    if settings.samples.is_some() {
        return Err(Error::input("a recording cannot hold samples").with_hint("add a few texts with --text"));
    }
    if settings.tolerance != Default::default() || !settings.output_tolerances.is_empty() {
        return Err(Error::input("a recording holds no tolerances").with_hint("pass them to `lockstep verify`"));
    }

    let opened = Opened::new(&model.source, opened::open(&model.source)?, &model.request())?;
    let definition = &opened.definition;
    let options = export.for_model(model, definition.interface.task);
    let files = lockstep_convert::signatures(&definition.interface, &definition.graphs, &options)?;
    let (mut reference, interface) = start_reference(&opened, check)?;
    let (tokenizer, warnings) = companions::load_tokenizer(&opened)?;
    let companions = companions::Expected::of(&opened, tokenizer.as_ref())?;
    let pinned = Pinned {
        signatures: files.into_iter().map(|(_, signature)| signature).collect(),
        renames: options.renames,
        precision: Some(options.precision),
        companions: serde_json::to_value(companions).map_err(Error::environment)?,
    };

    let ids = pinned.signatures.first().and_then(|signature| signature.inputs.first());
    let plan = Plan::new(&interface, ids, tokenizer.as_ref(), &settings)?;
    let recording = Recording::record(LiveCheck::new(plan, &mut reference), pinned, opened.left_out())?;
    publish::write_whole(to, &recording.to_bytes()?)?;
    Ok([opened.warnings(), warnings].concat())
}
