//! Python virtual environments with pinned packages, kept in the per-user cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use lockstep_runtimes::{PYTHON, VENV_PYTHON, cache_dir};

use crate::process;

/// The interpreter of the environment `name`, which is made anew unless it holds just these `requirements`.
pub fn python(name: &str, requirements: &Path) -> Result<PathBuf> {
    let wanted = fs::read(requirements).with_context(|| format!("cannot read {}", requirements.display()))?;
    let venvs = cache_dir()?.join("venvs");
    let unwritable = || format!("cannot write {}", venvs.display());
    fs::create_dir_all(&venvs).with_context(unwritable)?;
    let lock = File::create(venvs.join(format!("{name}.lock"))).with_context(unwritable)?;
    lock.lock().with_context(unwritable)?;

    let venv = venvs.join(name);
    let python = venv.join(VENV_PYTHON);
    // An environment cannot be renamed into place, so this file, written last, says that it is complete.
    let receipt = venv.join("installed.txt");
    if !python.is_file() || !fs::read(&receipt).is_ok_and(|installed| installed == wanted) {
        process::run(Command::new(PYTHON).args(["-m", "venv", "--clear"]).arg(&venv))?;
        let mut install = Command::new(&python);
        // A user's constraints are for their own packages. pip takes an empty variable for none, and a blank one for no files.
        install.args(["-m", "pip", "install", "--quiet", "-r"]).arg(requirements).env("PIP_CONSTRAINT", " ");
        process::run(&mut install)?;
        fs::write(receipt, wanted).with_context(unwritable)?;
    }
    Ok(python)
}
