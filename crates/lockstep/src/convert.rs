//! `convert`: write an export, check it, and only then put it in place.

use std::path::{Path, PathBuf};
use std::thread;

use lockstep_error::{Error, Result};
use lockstep_models::Request;
use lockstep_session::Export;
use lockstep_verify::report::Report;

use crate::metadata::Metadata;
use crate::opened::{self, Opened};
use crate::publish::Staging;
use crate::verify::{Proof, joined};
use crate::{CheckOptions, ExportOptions, Layout, Model, Task, companions};

/// What [`convert`] did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversion {
    /// What the export computes.
    pub task: Task,
    /// The files that were written. There are none if the check failed.
    pub files: Vec<PathBuf>,
    /// What was left out or assumed.
    pub warnings: Vec<String>,
    /// The verdict, if there was a check.
    pub report: Option<Report>,
}

/// Exports `model` into the folder `out`, and verifies it if `check` is given.
///
/// After an error or a failed check, `out` is as it was. A failed check is no error: look at [`Conversion::report`].
pub fn convert(
    model: &Model,
    out: impl AsRef<Path>,
    options: &ExportOptions,
    check: Option<&CheckOptions>,
) -> Result<Conversion> {
    let out = out.as_ref();
    let opened = Opened::new(&model.source, opened::open(&model.source)?, &model.request())?;
    let (defined, description) = (&opened.definition.interface, &opened.checkpoint.description);
    let request = Request { task: Some(defined.task), ..model.request() };
    let metadata = Metadata::new(request, options.for_model(model, defined.task), companions::names(description));
    let signatures = lockstep_convert::signatures(defined, &opened.definition.graphs, &metadata.options)?;
    let proof = check.map(|check| Proof::start(&opened, check, options.dtype)).transpose()?;

    let staging = Staging::new(out)?;
    let folder = if options.layout == Layout::Hub { staging.folder().join("onnx") } else { staging.folder() };
    let write_graphs = || {
        std::fs::create_dir_all(&folder).map_err(|cause| Error::writing(&folder, cause))?;
        lockstep_convert::write(
            defined,
            &opened.definition.graphs,
            &opened.checkpoint.weights,
            &metadata.options,
            &metadata.entries()?,
            &folder,
        )
    };
    let (mut warnings, report, moves) = thread::scope(|scope| {
        let graphs = scope.spawn(write_graphs);
        let (tokenizer, warnings) = companions::load_tokenizer(&opened)?;
        companions::write(&opened, tokenizer.as_ref(), &staging.folder())?;
        let warnings = [opened.warnings(), warnings].concat();
        let Some(proof) = proof else {
            opened::discard(tokenizer);
            return joined(graphs).and_then(|()| Ok((warnings, None, staging.plan(description)?)));
        };

        let (mut report, mut moves) = (Report::about(&model.source.name, out), None);
        let ids = signatures.first().and_then(|(_, signature)| signature.inputs.first());
        proof.run(ids, tokenizer.as_ref(), &mut report, || {
            joined(graphs)?;
            moves = Some(staging.plan(description)?);
            let mut export = Export::open(&folder)?;
            export.match_names(&metadata.options.renames).map(|()| export)
        })?;
        opened::discard(tokenizer);
        Ok((warnings, Some(report), moves.unwrap_or_default()))
    })?;

    let is_sound = report.as_ref().is_none_or(|report| report.passed);
    warnings.extend(moves.kept.iter().map(|name| {
        format!("{} is the checkpoint's own file and stays as it is, though the export's would differ", name.display())
    }));
    Ok(Conversion {
        task: defined.task,
        files: if is_sound { staging.publish(&moves)? } else { Vec::new() },
        warnings,
        report,
    })
}
