//! The folders that must not outlive this process, so that an interrupt can remove them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

use lockstep_error::{Error, Result};

use super::journal::Journal;

/// Another thread may add a file to a folder while it is being removed.
const MAX_REMOVAL_ATTEMPTS: usize = 8;

/// Shared by the steps that an interrupt must wait for, and taken for good by [`prepare_to_exit`].
static RUNNING: RwLock<()> = RwLock::new(());
/// Each unfinished folder, with the folders that were made to hold it, innermost first.
static UNFINISHED: Mutex<BTreeMap<PathBuf, Vec<PathBuf>>> = Mutex::new(BTreeMap::new());

fn unfinished() -> MutexGuard<'static, BTreeMap<PathBuf, Vec<PathBuf>>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a program that is being interrupted: waits until no export is half moved, removes unfinished exports, and
/// ends any Python that a check started.
///
/// Conversions in other threads never return after this, so end the process next. Do that without running exit
/// handlers (`_exit`), since ONNX Runtime's would free memory that its threads are still using.
pub fn prepare_to_exit() {
    std::mem::forget(RUNNING.write());
    lockstep_reference::python::stop_all();
    for (folder, parents) in unfinished().iter() {
        remove(folder, parents);
    }
}

/// Runs a step that moves files or creates folders, and so must not overlap an interrupt's cleaning up. Calls must
/// not nest.
pub fn uninterrupted<T>(step: impl FnOnce() -> T) -> T {
    let _running = RUNNING.read();
    step()
}

fn remove(folder: &Path, parents: &[PathBuf]) {
    // After a failed rollback it holds the only copy of the earlier export, which the next conversion restores.
    if Journal::may_be_in(folder) {
        return;
    }
    for _ in 0..MAX_REMOVAL_ATTEMPTS {
        if fs::remove_dir_all(folder).is_ok() {
            break;
        }
    }
    for parent in parents {
        // It stays if it holds anything, such as the published export.
        fs::remove_dir(parent).ok();
    }
}

/// A folder that is removed when this is dropped, or on an interrupt.
pub struct Scratch {
    path: PathBuf,
}

impl Scratch {
    /// A new folder inside the system's temporary one.
    pub fn temporary() -> Result<Self> {
        uninterrupted(|| {
            let folder = tempfile::Builder::new().prefix("lockstep-").tempdir().map_err(Error::temporary)?;
            Ok(Self::adopt(folder.keep(), Vec::new()))
        })
    }

    /// Call it in the same [`uninterrupted`] step that made `parents`.
    pub(super) fn adopt(path: PathBuf, parents: Vec<PathBuf>) -> Self {
        unfinished().insert(path.clone(), parents);
        Self { path }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        uninterrupted(|| {
            let parents = unfinished().remove(&self.path);
            if let Some(parents) = parents {
                remove(&self.path, &parents);
            }
        });
    }
}
