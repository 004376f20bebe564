//! Gets staged files ready to be published: on disk, and hashed.
//!
//! Done afterwards, that would take longer than writing them. So the disk is kept busy while they are being written,
//! and they are hashed while the rest reaches the disk and the check runs.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use lockstep_error::{Error, Result};

use super::Staging;
use super::disk::{self, Listing};
use super::manifest::Manifest;
use crate::verify::joined;

/// The pause between two flushes of an export that is being written.
const FLUSH_INTERVAL: Duration = Duration::from_millis(10);

/// The work in the background. Dropping it gives that up.
pub struct Sealing<'scope> {
    written: Sender<()>,
    thread: ScopedJoinHandle<'scope, Result<Sealed>>,
}

/// Proof that the staged files are on disk, without which they cannot be published.
pub struct Sealed(());

impl<'scope> Sealing<'scope> {
    /// Call it before the first file is written.
    pub fn start(scope: &'scope Scope<'scope, '_>, staging: &'scope Staging) -> Self {
        let (written, is_written) = mpsc::channel();
        Self { written, thread: scope.spawn(move || seal(staging, is_written)) }
    }

    /// Says that the staged files will not change any more.
    pub fn all_written(&self) {
        // If the thread has ended, `finish` says why.
        self.written.send(()).ok();
    }

    pub fn finish(self) -> Result<Sealed> {
        self.all_written();
        joined(self.thread)
    }
}

fn seal(staging: &Staging, is_written: Receiver<()>) -> Result<Sealed> {
    let is_final = AtomicBool::new(false);
    thread::scope(|scope| {
        let flusher = scope.spawn(|| flush_until(staging, &is_final));
        hash_earlier_export(staging);
        let written = is_written.recv();
        is_final.store(true, Ordering::SeqCst);
        flusher.thread().unpark();
        written.map_err(|_| Error::environment("the export was not finished"))?;

        let folder = staging.folder();
        for name in Listing::of(&folder)?.files {
            staging.digests.of(&folder.join(name))?;
        }
        joined(flusher).map(|()| Sealed(()))
    })
}

/// The system reports a failed write to one sync only, so an error in any round is final.
fn flush_until(staging: &Staging, is_final: &AtomicBool) -> Result<()> {
    let folder = staging.folder();
    loop {
        thread::park_timeout(FLUSH_INTERVAL);
        let is_last_round = is_final.load(Ordering::SeqCst);
        for name in Listing::of(&folder)?.files {
            disk::sync_file(&folder.join(name))?;
        }
        if is_last_round {
            return Ok(());
        }
    }
}

/// Only fills the cache of digests. Whatever fails here fails again in the plan, which reports it.
fn hash_earlier_export(staging: &Staging) {
    let Ok(Some(manifest)) = Manifest::read(&staging.destination) else { return };
    for (name, written) in &manifest.files {
        staging.digests.matches(&staging.destination.join(name), written).ok();
    }
}
