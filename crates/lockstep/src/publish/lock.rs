//! Conversions into one folder take turns.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::unfinished::{Scratch, uninterrupted};

/// How often a folder may vanish while we make it before that counts as an error.
const MAX_VANISHINGS: usize = 16;

/// The right to change a folder. The system releases it however the process ends.
pub struct Turn {
    /// Declared first so that it is removed, with the folders that were made for it, while the lock is still held.
    staging: Scratch,
    _lock: File,
}

enum Attempt {
    Won(Turn),
    Busy(File),
    /// The folder that we locked is no longer the one at that path.
    Replaced,
}

impl Turn {
    /// Makes `folder` if need be, and waits for its lock.
    ///
    /// A conversion that fails removes the folder that it made, so whoever waited on that folder starts again.
    pub fn wait_for(folder: &Path, staging_name: &str) -> io::Result<Self> {
        let mut made = Vec::new();
        let mut vanishings = 0;
        loop {
            match uninterrupted(|| Self::attempt(folder, staging_name, &mut made)) {
                Ok(Attempt::Won(turn)) => return Ok(turn),
                Ok(Attempt::Busy(lock)) => {
                    tracing::info!("waiting for another conversion into {}", folder.display());
                    lock.lock()?;
                }
                Ok(Attempt::Replaced) => {}
                Err(cause) if cause.kind() == io::ErrorKind::NotFound && vanishings < MAX_VANISHINGS => vanishings += 1,
                Err(cause) => return Err(cause),
            }
        }
    }

    fn attempt(folder: &Path, staging_name: &str, made: &mut Vec<PathBuf>) -> io::Result<Attempt> {
        made.extend(folder.ancestors().take_while(|each| !each.exists()).map(PathBuf::from));
        fs::create_dir_all(folder)?;
        // Windows cannot lock a folder, so there a file stands in for it.
        let lock = if cfg!(windows) { File::create(folder.join(".lockstep-lock"))? } else { File::open(folder)? };
        match lock.try_lock() {
            Ok(()) if is_still_at(&lock, folder)? => {
                let staging = Scratch::adopt(folder.join(staging_name), std::mem::take(made));
                Ok(Attempt::Won(Self { staging, _lock: lock }))
            }
            Ok(()) => Ok(Attempt::Replaced),
            Err(TryLockError::WouldBlock) => Ok(Attempt::Busy(lock)),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    pub fn staging(&self) -> &Path {
        self.staging.path()
    }
}

#[cfg(unix)]
fn is_still_at(lock: &File, folder: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    let (locked, current) = (lock.metadata()?, folder.metadata()?);
    Ok(locked.dev() == current.dev() && locked.ino() == current.ino())
}

/// The lock's own file keeps the folder from being removed.
#[cfg(not(unix))]
fn is_still_at(_lock: &File, _folder: &Path) -> io::Result<bool> {
    Ok(true)
}
