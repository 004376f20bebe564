//! Makes an export appear whole or not at all, and leaves every other file as it was.
//!
//! A conversion takes the folder's [`lock`] and writes into a hidden [`Staging`] folder inside it. The [`plan`] then
//! decides, from the [`manifest`] of what Lockstep wrote there, which files may go. The renames are listed in a
//! [`journal`] before the first is made, so that they can be undone after an error, or by the next run after a kill.

mod disk;
mod journal;
mod lock;
mod manifest;
mod plan;
mod seal;
mod single_file;
mod unfinished;
mod version1;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::names_in;

use journal::Journal;
use lock::Turn;
use manifest::Digests;
use plan::Planner;
pub use seal::{Sealed, Sealing};
pub use single_file::{check_report_path, write_whole};
pub use unfinished::{Scratch, prepare_to_exit, uninterrupted};

/// How the name of a staging folder starts. The process id follows.
const STAGING_PREFIX: &str = ".lockstep-unfinished-";
/// Inside a staging folder: the new export, and the files that it displaces.
const NEW: &str = "new";
const OLD: &str = "old";

/// A hidden folder inside the destination, so that moving out of it is a rename. Dropping it removes it.
pub struct Staging {
    destination: PathBuf,
    /// The canonical paths of the checkpoint's own files, which are never moved.
    source_files: BTreeSet<PathBuf>,
    force: bool,
    digests: Digests,
    turn: Turn,
}

/// What [`Staging::publish`] did.
pub struct Published {
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl Staging {
    /// Waits for any other conversion into `destination`, and puts right what a killed one left there.
    pub fn new<'a>(destination: &Path, source_files: impl Iterator<Item = &'a PathBuf>, force: bool) -> Result<Self> {
        let name = format!("{STAGING_PREFIX}{}", std::process::id());
        let turn = Turn::wait_for(destination, &name).map_err(|cause| Error::writing(destination, cause))?;
        let staging = Self {
            destination: destination.to_owned(),
            source_files: source_files.filter_map(|path| path.canonicalize().ok()).collect(),
            force,
            digests: Digests::default(),
            turn,
        };
        uninterrupted(|| {
            staging.recover()?;
            fs::create_dir_all(staging.folder()).map_err(|cause| Error::writing(destination, cause))
        })?;
        Ok(staging)
    }

    /// While we hold the lock, any staging folder is that of a process that was killed or could not roll back.
    fn recover(&self) -> Result<()> {
        for name in names_in(&self.destination) {
            let left = self.destination.join(&name);
            let is_folder = left.symlink_metadata().is_ok_and(|found| found.is_dir());
            if !name.starts_with(STAGING_PREFIX) || !is_folder {
                continue;
            }
            if let Some(journal) = Journal::read(&left)? {
                tracing::info!("undoing the interrupted move in {}", left.display());
                journal.roll_back(&self.destination, &left)?;
            }
            fs::remove_dir_all(&left).map_err(|cause| Error::writing(&left, cause))?;
        }
        Ok(())
    }

    /// Where the new files go.
    pub fn folder(&self) -> PathBuf {
        self.turn.staging().join(NEW)
    }

    /// Refuses now what [`Self::publish`] would refuse, which spares the user a long check. It decides nothing.
    pub fn check_way_is_clear(&self) -> Result<()> {
        self.planner().plan().map(drop)
    }

    /// Decides what the staged files replace, and moves them into place. After an error the earlier export is back.
    pub fn publish(&self, _sealed: Sealed) -> Result<Published> {
        let planner = self.planner();
        let mut plan = planner.plan()?;
        planner.add_digests(&mut plan)?;
        tracing::info!("moving the export into {}", self.destination.display());
        uninterrupted(|| {
            plan.manifest.write(&self.folder())?;
            plan.journal.carry_out(&self.destination, self.turn.staging())?;
            for name in plan.stale_folders.iter().rev() {
                // It stays if it holds anything.
                fs::remove_dir(self.destination.join(name)).ok();
            }
            Ok::<_, Error>(())
        })?;
        let files = plan.journal.added.iter().filter(|file| file.name != manifest::FILE);
        Ok(Published { files: files.map(|file| self.destination.join(&file.name)).collect(), warnings: plan.warnings })
    }

    fn planner(&self) -> Planner<'_> {
        Planner {
            destination: &self.destination,
            staged: self.folder(),
            source_files: &self.source_files,
            force: self.force,
            digests: &self.digests,
        }
    }
}
