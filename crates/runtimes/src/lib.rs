//! Finds libtorch and ONNX Runtime, and fetches the pinned ones when they are missing.
//!
//! One rule says where a runtime is: the user's variable, then the per-user cache.

mod allocator;
mod cache;
mod pip;
mod platform;
mod wheel;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, path};

use lockstep_error::{Error, Result};

pub use allocator::{fit_pages_to_model, restart_with_huge_pages, tune_for_tensors};
pub use cache::cache_dir;
pub use platform::{PYTHON, VENV_PYTHON};

use platform::Package;

/// When set, nothing is fetched.
const OFFLINE: &str = "LOCKSTEP_OFFLINE";

/// A native library that Lockstep runs models on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Runtime {
    /// PyTorch's C++ library, which computes the reference.
    Libtorch,
    /// Runs the export.
    OnnxRuntime,
}

/// Where a [`Runtime`] is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Found {
    /// An absolute path: for libtorch the folder that holds `lib/`, for ONNX Runtime the library file.
    pub path: PathBuf,
    /// How it was found.
    pub origin: Origin,
}

/// How a [`Runtime`] was found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// Through the environment variable of this name.
    Variable(&'static str),
    /// In the per-user cache.
    Cache,
}

impl Runtime {
    /// Looks at the user's variable, then in the cache. A variable that points at nothing is an error.
    pub fn find(self) -> Result<Found> {
        self.locate()?.ok_or_else(|| {
            Error::environment(format!("{self} {} is not installed", self.version())).with_hint(format!(
                "run `lockstep doctor --fetch` (`cargo xtask fetch` in a checkout) with a network and without {OFFLINE}, or {}",
                self.how_to_point()
            ))
        })
    }

    /// Like [`find`](Self::find), but first fetches a missing runtime into the cache, through pip.
    ///
    /// With `progress`, a fetch is shown, and on a terminal pip shows its own part.
    pub fn fetch(self, progress: bool) -> Result<Found> {
        if let Some(found) = self.locate()? {
            return Ok(found);
        }
        if env::var_os(OFFLINE).is_some_and(|value| !value.is_empty() && value != "0") {
            return self.find();
        }
        lockstep_progress::note(
            progress,
            &format!("Fetching {self} {} into {}", self.version(), cache_dir()?.display()),
        );
        self.install(progress).map_err(|cause| {
            let remedy = cause.hint().unwrap_or("set LOCKSTEP_CACHE to a writable folder with 2 GB free");
            Error::environment(format!("cannot fetch {self} {}: {cause}", self.version()))
                .with_hint(format!("{remedy}, or {}", self.how_to_point()))
        })?;
        self.find()
    }

    /// The pinned version, which is the one in the cache.
    pub fn version(self) -> &'static str {
        match self {
            Self::Libtorch => "2.16.0",
            Self::OnnxRuntime => "1.32.0",
        }
    }

    /// The environment variable that overrides the cache.
    pub fn variable(self) -> &'static str {
        match self {
            Self::Libtorch => "LIBTORCH",
            Self::OnnxRuntime => "ORT_DYLIB_PATH",
        }
    }

    fn locate(self) -> Result<Option<Found>> {
        match path_in(self.variable()) {
            Some(path) => self.named_by_user(path).map(Some),
            None => Ok(self.cached_in(&cache_dir()?)),
        }
    }

    fn named_by_user(self, path: PathBuf) -> Result<Found> {
        let (library, variable) = (self.library_at(&path), self.variable());
        if !library.is_file() {
            return Err(Error::environment(format!("{variable} is set, but there is no file {}", library.display()))
                .with_hint(format!("{}, or unset it and run `lockstep doctor --fetch`", self.how_to_point())));
        }
        Ok(Found { path, origin: Origin::Variable(variable) })
    }

    fn cached_in(self, cache: &Path) -> Option<Found> {
        let folder = cache.join(self.folder_name());
        let path = match self {
            Self::Libtorch => folder.clone(),
            Self::OnnxRuntime => folder.join(platform::ONNX_RUNTIME_LIBRARY),
        };
        folder.is_dir().then_some(Found { path, origin: Origin::Cache })
    }

    fn install(self, progress: bool) -> Result<()> {
        let packages = self.packages().ok_or_else(|| {
            Error::environment(format!("none is pinned for {} on {}", env::consts::OS, env::consts::ARCH))
                .with_hint("use Linux on x86-64 or Arm, macOS on Arm or Windows on x86-64")
        })?;
        cache::install(&cache_dir()?, &self.folder_name(), |folder, scratch| {
            for package in packages {
                let wheel = pip::download(PYTHON, package.wheel, scratch, progress)?;
                wheel::unpack(&wheel, package, folder, progress)?;
            }
            Ok(())
        })
    }

    fn packages(self) -> Option<&'static [Package]> {
        platform::pins().map(|pins| match self {
            Self::Libtorch => pins.libtorch,
            Self::OnnxRuntime => pins.onnx_runtime,
        })
    }

    fn folder_name(self) -> String {
        match self {
            Self::Libtorch => format!("libtorch-{}", self.version()),
            Self::OnnxRuntime => format!("onnxruntime-{}", self.version()),
        }
    }

    /// The file that must exist for `path` to be this runtime.
    fn library_at(self, path: &Path) -> PathBuf {
        match self {
            Self::Libtorch => path.join("lib").join(platform::LIBTORCH_LIBRARY),
            Self::OnnxRuntime => path.to_owned(),
        }
    }

    fn how_to_point(self) -> String {
        let target = match self {
            Self::Libtorch => format!("the folder of a libtorch {} (the one that holds lib/)", self.version()),
            Self::OnnxRuntime => format!("an ONNX Runtime library file, such as {}", platform::ONNX_RUNTIME_LIBRARY),
        };
        format!("set {} to {target}", self.variable())
    }
}

/// Makes `command` load libtorch from the folder `libtorch`. The worker has no path of its own to it.
pub fn load_libtorch_from(command: &mut Command, libtorch: &Path) {
    let mut search_path = libtorch.join("lib").into_os_string();
    // An empty entry would put the current folder on the loader's path.
    if let Some(inherited) = env::var_os(platform::LOADER_PATH).filter(|value| !value.is_empty()) {
        search_path.push(platform::PATH_SEPARATOR);
        search_path.push(inherited);
    }
    command.env(platform::LOADER_PATH, search_path);
}

/// The path in a variable, made absolute since child processes run in other folders. Empty counts as unset.
fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(|value| path::absolute(&value).unwrap_or(value.into()))
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Libtorch => "libtorch",
            Self::OnnxRuntime => "ONNX Runtime",
        })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Variable(name) => name,
            Self::Cache => "the cache",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use lockstep_error::ErrorKind;

    use super::*;

    const RUNTIMES: [Runtime; 2] = [Runtime::Libtorch, Runtime::OnnxRuntime];

    #[test]
    fn a_variable_must_lead_to_the_library() {
        for runtime in RUNTIMES {
            let home = tempfile::tempdir().unwrap();
            let error = runtime.named_by_user(home.path().to_owned()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Environment);
            assert!(error.to_string().contains(runtime.variable()), "{error}");

            let path = home.path().join("runtime");
            let library = runtime.library_at(&path);
            fs::create_dir_all(library.parent().unwrap()).unwrap();
            fs::write(library, "").unwrap();
            let origin = Origin::Variable(runtime.variable());
            assert_eq!(runtime.named_by_user(path.clone()).unwrap(), Found { path, origin });
        }
    }

    #[test]
    fn a_runtime_is_cached_once_its_folder_exists() {
        let cache = tempfile::tempdir().unwrap();
        for runtime in RUNTIMES {
            assert_eq!(runtime.cached_in(cache.path()), None);
            let folder = cache.path().join(runtime.folder_name());
            fs::create_dir(&folder).unwrap();
            assert!(runtime.cached_in(cache.path()).unwrap().path.starts_with(folder));
        }
    }

    #[test]
    fn every_platform_pins_the_stated_versions() {
        for pins in platform::PINS {
            for (runtime, packages) in RUNTIMES.into_iter().zip([pins.libtorch, pins.onnx_runtime]) {
                assert_eq!(packages[0].wheel.split('-').nth(1), Some(runtime.version()));
            }
        }
    }

    #[test]
    fn libtorch_comes_first_on_the_loaders_path() {
        let mut command = Command::new("worker");
        load_libtorch_from(&mut command, Path::new("torch"));
        let (name, value) = command.get_envs().next().unwrap();
        assert_eq!(name, platform::LOADER_PATH);
        assert_eq!(env::split_paths(value.unwrap()).next(), Some(Path::new("torch").join("lib")));
    }
}
