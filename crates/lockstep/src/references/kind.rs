//! What sort of thing `MODEL` names.

use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_reference::python::ModelSource;
use lockstep_session::Export;
use lockstep_verify::Recording;

use crate::Source;

pub enum ModelKind {
    /// On this disk or on the Hub.
    Checkpoint,
    Recording,
    /// A PyTorch module of the user's.
    Module(ModelSource),
    Export,
}

impl ModelKind {
    pub fn of(source: &Source) -> Result<Self> {
        let path = Path::new(&source.name);
        let has_ending =
            |path: &Path, ending: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending));
        if let Some((file, function)) =
            source.name.rsplit_once(':').filter(|(file, _)| has_ending(file.as_ref(), "py") && !path.exists())
        {
            let function = function.trim().trim_end_matches("()").into();
            return Ok(Self::Module(ModelSource::Function { file: existing(file.as_ref())?, function }));
        }
        if has_ending(path, "py") && path.is_file() {
            return Err(Error::input(format!("{} names no function", source.name))
                .with_hint(format!("pass {}:FUNCTION, with a function that returns the module", source.name)));
        }
        Ok(if has_ending(path, "pt2") && !path.is_dir() {
            Self::Module(ModelSource::Program { file: existing(path)? })
        } else if Recording::is_at(path) {
            Self::Recording
        } else if is_export(path) {
            Self::Export
        } else {
            Self::Checkpoint
        })
    }

    /// For a command that needs the weights themselves.
    pub fn require_checkpoint(source: &Source) -> Result<()> {
        match Self::of(source)? {
            Self::Module(_) => {
                Err(Error::input(format!("{} is a module, and only a checkpoint can be converted", source.name))
                    .with_hint("export it with torch.onnx.export, and check that with `lockstep verify`"))
            }
            _ => Ok(()),
        }
    }
}

/// An ONNX file, or a folder that has some and no weights.
fn is_export(path: &Path) -> bool {
    if path.is_dir() {
        return !lockstep_checkpoint::holds_weights(path) && Export::list(path).is_ok();
    }
    path.is_file() && path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx"))
}

fn existing(file: &Path) -> Result<PathBuf> {
    file.metadata().map_err(|cause| Error::reading(file, cause))?;
    Ok(file.to_owned())
}
