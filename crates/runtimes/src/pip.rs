//! Downloads a wheel with the user's pip, so that their mirror, proxy and certificates apply. Nothing is installed.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::Command;

use lockstep_error::{Error, Result};

/// The Python version that the pinned wheels are tagged with. The libraries taken from them do not use Python.
const WHEEL_PYTHON: [&str; 3] = ["--implementation=cp", "--python-version=3.11", "--abi=cp311"];

/// The user's settings for what pip picks, as opposed to where it looks. They are meant for their own environment: some
/// containers pin another torch through `PIP_CONSTRAINT`. A value here also overrides pip's config files, which removing
/// the variable would not. pip ignores an empty value, and reads a space as an empty list.
const OVERRIDDEN: [(&str, &str); 9] = [
    ("PIP_ABI", " "),
    ("PIP_BUILD_CONSTRAINT", " "),
    ("PIP_CONSTRAINT", " "),
    ("PIP_ONLY_DEPS", "false"),
    ("PIP_PLATFORM", " "),
    ("PIP_REQUIREMENT", " "),
    ("PIP_REQUIREMENTS_FROM_SCRIPT", " "),
    // Lockstep checks the wheel's hash itself.
    ("PIP_REQUIRE_HASHES", "false"),
    ("PIP_REQUIRE_VIRTUALENV", "false"),
];

/// Downloads the wheel with the file name `wheel` into `scratch`, and returns its path.
pub fn download(python: &str, wheel: &str, scratch: &Path, progress: bool) -> Result<PathBuf> {
    let mut pip = command(python, wheel, scratch)?;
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

fn command(python: &str, wheel: &str, scratch: &Path) -> Result<Command> {
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest=."])
        .args(["--no-cache-dir", "--no-input", "--disable-pip-version-check"])
        .args(WHEEL_PYTHON)
        .args(selection(wheel)?)
        // `-m` imports from the current folder, which could be a downloaded model's.
        .current_dir(scratch)
        // A killed pip then leaves its partial download where the next fetch sweeps.
        .env("TMPDIR", scratch)
        .envs(OVERRIDDEN)
        // pip would take even a space for the name of a group.
        .env_remove("PIP_GROUP");
    Ok(pip)
}

/// The arguments that select a wheel, from its name: `project-version-python-abi-platform[.platform].whl`.
fn selection(wheel: &str) -> Result<Vec<String>> {
    let fields: Vec<_> = wheel.trim_end_matches(".whl").split('-').collect();
    let [project, version, _python, _abi, platforms] = fields[..] else {
        return Err(Error::environment(format!("{wheel} is not the name of a wheel")));
    };
    // `==` would also accept, and prefer, a mirror's other builds, such as `2.16.0+cpu`.
    let requirement = format!("{project}==={version}");
    Ok(platforms.split('.').map(|tag| format!("--platform={tag}")).chain([requirement]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHEEL: &str = "tiny_lib-1.2-py3-none-manylinux2014_x86_64.manylinux_2_17_x86_64.whl";

    #[test]
    fn a_wheels_name_selects_it_on_any_machine() {
        let expected = ["--platform=manylinux2014_x86_64", "--platform=manylinux_2_17_x86_64", "tiny_lib===1.2"];
        assert_eq!(selection(WHEEL).unwrap(), expected);
    }

    #[test]
    fn constraints_are_overridden_with_a_value_that_pip_reads_as_none() {
        let pip = command("python", WHEEL, Path::new("scratch")).unwrap();
        let (_, value) = pip.get_envs().find(|(name, _)| *name == "PIP_CONSTRAINT").unwrap();
        assert!(value.is_some_and(|value| !value.is_empty() && value.to_string_lossy().trim().is_empty()));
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
