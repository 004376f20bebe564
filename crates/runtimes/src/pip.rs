//! Downloads a wheel with the user's pip, so that their mirror, proxy and certificates apply. Nothing is installed.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;

use lockstep_error::{Error, Result};

/// The Python version that the pinned wheels are tagged with. The libraries taken from them do not use Python.
const WHEEL_PYTHON: [&str; 3] = ["--implementation=cp", "--python-version=3.11", "--abi=cp311"];

/// Downloads the wheel with the file name `wheel` into `scratch`, and returns its path.
pub fn download(python: &str, wheel: &str, scratch: &Path, progress: bool) -> Result<PathBuf> {
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest=."])
        .args(["--no-cache-dir", "--no-input", "--disable-pip-version-check"])
        .args(WHEEL_PYTHON)
        .args(selection(wheel))
        // `-m` imports from the current folder, which could be a downloaded model's.
        .current_dir(scratch)
        // A killed pip then leaves its partial download where the next fetch sweeps.
        .env("TMPDIR", scratch)
        .env("PIP_REQUIRE_VIRTUALENV", "false");
    if progress && io::stderr().is_terminal() {
        pip.stdout(io::stderr());
    }

    let output = pip.output().map_err(|cause| {
        Error::environment(format!("cannot run {python}: {cause}")).with_hint("install Python with pip")
    })?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(Error::environment(format!("pip could not download {wheel}:\n{}", stderr.trim_end()))
            .with_hint("check that pip is installed and can reach its index"));
    }
    Ok(scratch.join(wheel))
}

/// The arguments that select a wheel, from its name: `project-version-python-abi-platform[.platform].whl`.
fn selection(wheel: &str) -> Vec<String> {
    let fields: Vec<_> = wheel.trim_end_matches(".whl").split('-').collect();
    // `==` would also accept, and prefer, a mirror's other builds, such as `2.16.0+cpu`.
    let requirement = fields[..2].join("===");
    fields[4].split('.').map(|tag| format!("--platform={tag}")).chain([requirement]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHEEL: &str = "tiny_lib-1.2-py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64.whl";

    #[test]
    fn a_wheels_name_selects_it_on_any_machine() {
        let expected = ["--platform=manylinux2014_x86_64", "--platform=manylinux_2_17_x86_64", "tiny_lib===1.2"];
        assert_eq!(selection(WHEEL), expected);
    }

    #[test]
    fn a_missing_python_is_named() {
        let scratch = tempfile::tempdir().unwrap();
        let error = download("no-such-python", WHEEL, scratch.path(), false).unwrap_err();
        assert!(error.to_string().starts_with("cannot run no-such-python"), "{error}");
    }

    #[test]
    #[cfg(unix)]
    fn a_failure_of_pip_names_the_wheel() {
        let scratch = tempfile::tempdir().unwrap();
        let error = download("false", WHEEL, scratch.path(), false).unwrap_err();
        assert!(error.to_string().starts_with(&format!("pip could not download {WHEEL}")), "{error}");
    }
}
