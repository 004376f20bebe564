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
use lockstep_files::{folder_of, names_in};

use disk::Listing;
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
/// Also inside it: the config and tokenizer as the destination will have them, where some of those are not ours.
const PREVIEW: &str = "preview";

/// A hidden folder inside the destination, so that moving out of it is a rename. Dropping it removes it.
pub struct Staging {
    destination: PathBuf,
    /// The canonical paths of the checkpoint's own files, which are never moved.
    source_files: BTreeSet<PathBuf>,
    /// Whether the destination is the checkpoint's folder.
    is_in_place: bool,
    force: bool,
    digests: Digests,
    turn: Turn,
}

/// What [`Staging::publish`] did.
pub struct Published {
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

/// See [`Staging::look_ahead`].
pub struct Preview {
    pub folder: PathBuf,
    /// The names of the files in it that are not the export's own.
    pub staying: Vec<String>,
}

impl Staging {
    /// Waits for any other conversion into `destination`, and puts right what a killed one left there.
    ///
    /// `source` is the model as the user named it, and `source_files` those of its files that were read.
    pub fn new<'a>(
        destination: &Path,
        source: &Path,
        source_files: impl Iterator<Item = &'a PathBuf>,
        force: bool,
    ) -> Result<Self> {
        let name = format!("{STAGING_PREFIX}{}", std::process::id());
        let turn = Turn::wait_for(destination, &name).map_err(|cause| Error::writing(destination, cause))?;
        let source_folder = if source.is_file() { folder_of(source) } else { source };
        let staging = Self {
            destination: destination.to_owned(),
            source_files: source_files.filter_map(|path| path.canonicalize().ok()).collect(),
            is_in_place: source_folder
                .canonicalize()
                .is_ok_and(|source| destination.canonicalize().ok() == Some(source)),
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
            if !is_staging_folder(&name, &left) {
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
    ///
    /// If files that consumers read will stay beside the export, the check has to see them. It is then given a folder
    /// with all such files as they will be.
    pub fn look_ahead(&self) -> Result<Option<Preview>> {
        let planner = self.planner();
        let staying = planner.staying_companions(&planner.plan()?)?;
        if staying.is_empty() {
            return Ok(None);
        }
        let (folder, staged) = (self.turn.staging().join(PREVIEW), self.folder());
        let ours = Listing::of(&staged)?.files.into_iter().filter(|name| !plan::is_graph(name));
        let sources =
            ours.map(|name| (&staged, name)).chain(staying.iter().map(|name| (&self.destination, name.clone())));
        for (source, name) in sources {
            let (from, to) = (source.join(&name), folder.join(&name));
            let bytes = fs::read(&from).map_err(|cause| Error::reading(&from, cause))?;
            let written = uninterrupted(|| fs::create_dir_all(folder_of(&to)).and_then(|()| fs::write(&to, bytes)));
            written.map_err(|cause| Error::writing(&to, cause))?;
        }
        Ok(Some(Preview { folder, staying }))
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
            is_in_place: self.is_in_place,
            force: self.force,
            digests: &self.digests,
        }
    }
}

/// Whether it is named as we name them, and holds only what we put there.
fn is_staging_folder(name: &str, path: &Path) -> bool {
    let is_ours = |entry: &String| [NEW, OLD, PREVIEW, journal::FILE, journal::DRAFT].contains(&entry.as_str());
    name.strip_prefix(STAGING_PREFIX).is_some_and(|process| process.parse::<u32>().is_ok())
        && path.symlink_metadata().is_ok_and(|found| found.is_dir())
        && names_in(path).iter().all(is_ours)
}
