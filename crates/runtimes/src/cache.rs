//! The per-user cache, in which a runtime's folder appears whole or not at all.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};

const LOCK: &str = ".lock";
const UNFINISHED: &str = ".unfinished";

/// The per-user cache: `LOCKSTEP_CACHE`, or `lockstep` in the platform's cache folder. It may not exist yet.
pub fn cache_dir() -> Result<PathBuf> {
    crate::path_in("LOCKSTEP_CACHE").or_else(|| Some(dirs::cache_dir()?.join("lockstep"))).ok_or_else(|| {
        Error::environment("this user has no cache folder").with_hint("set LOCKSTEP_CACHE to a writable folder")
    })
}

/// Makes the folder `name` in `cache`, unless another process does so first.
///
/// `fill` gets the path of the folder to make, and a scratch folder.
pub fn install(cache: &Path, name: &str, fill: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<()> {
    let unwritable = |cause| Error::writing(cache, cause);
    fs::create_dir_all(cache).map_err(unwritable)?;
    // The system releases the lock however this process ends.
    let lock = File::create(cache.join(LOCK)).map_err(unwritable)?;
    lock.lock().map_err(unwritable)?;

    let destination = cache.join(name);
    if destination.is_dir() {
        return Ok(());
    }

    // Under the lock, whatever is unfinished was left by a killed fetch. Its pip may still be writing there, so the
    // sweep may fail until next time, and this fetch works under a new name.
    let unfinished = cache.join(UNFINISHED);
    fs::remove_dir_all(&unfinished).ok();
    fs::create_dir_all(&unfinished).map_err(unwritable)?;
    let scratch = tempfile::tempdir_in(&unfinished).map_err(unwritable)?;
    let folder = scratch.path().join(name);
    fill(&folder, scratch.path())?;
    fs::rename(folder, destination).map_err(unwritable)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::thread;
    use std::time::Duration;

    use super::*;

    fn write_library(folder: &Path, scratch: &Path) -> Result<()> {
        fs::write(scratch.join("wheel"), "").unwrap();
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("library"), "whole").unwrap();
        Ok(())
    }

    fn litter(cache: &Path) -> usize {
        fs::read_dir(cache.join(UNFINISHED)).unwrap().count()
    }

    #[test]
    fn a_failed_fetch_leaves_nothing() {
        let cache = tempfile::tempdir().unwrap();
        let result = install(cache.path(), "runtime", |folder, scratch| {
            write_library(folder, scratch)?;
            Err(Error::environment("offline"))
        });
        assert_eq!(result.unwrap_err().to_string(), "offline");
        assert!(!cache.path().join("runtime").exists());
        assert_eq!(litter(cache.path()), 0);
    }

    #[test]
    fn the_next_fetch_sweeps_up_after_a_killed_one() {
        let cache = tempfile::tempdir().unwrap();
        fs::create_dir_all(cache.path().join(UNFINISHED).join("killed/runtime")).unwrap();
        fs::write(cache.path().join(LOCK), "").unwrap();
        install(cache.path(), "runtime", write_library).unwrap();
        assert_eq!(fs::read_to_string(cache.path().join("runtime/library")).unwrap(), "whole");
        assert_eq!(litter(cache.path()), 0);
    }

    #[test]
    fn fetches_at_the_same_time_download_once() {
        let cache = tempfile::tempdir().unwrap();
        let downloads = AtomicUsize::new(0);
        let slow_download = |folder: &Path, scratch: &Path| {
            downloads.fetch_add(1, Ordering::SeqCst);
            thread::sleep(Duration::from_millis(50));
            write_library(folder, scratch)
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    install(cache.path(), "runtime", slow_download).unwrap();
                    assert!(cache.path().join("runtime/library").is_file());
                });
            }
        });
        assert_eq!(downloads.into_inner(), 1);
    }
}
