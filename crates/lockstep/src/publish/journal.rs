//! The renames that publish an export. They are written down first, so that they can be undone from any point.
//!
//! Removing the journal's file is what commits them. Until then nothing has been deleted.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::{check_inside, folder_of, read_json};
use serde::{Deserialize, Serialize};

use super::disk::{self, is_taken};
use super::manifest::{Digest, Digests};
use super::{NEW, OLD};

pub const FILE: &str = "journal.json";
pub const DRAFT: &str = "journal.draft";

/// Names are relative to the destination. The steps are taken in the order of the fields.
#[derive(Default, Serialize, Deserialize)]
pub struct Journal {
    /// Folders to make, outermost first.
    pub folders: Vec<String>,
    pub displaced: Vec<Displaced>,
    pub added: Vec<Added>,
}

/// A file that makes way.
#[derive(Serialize, Deserialize)]
pub struct Displaced {
    pub name: String,
    /// Where it stays for good. Without one it goes into the staging folder, and is deleted with that.
    pub backup: Option<String>,
}

/// A staged file that moves into the destination.
#[derive(Serialize, Deserialize)]
pub struct Added {
    pub name: String,
    /// Tells a rollback whether the user has changed the file since. The manifest has none.
    pub digest: Option<Digest>,
}

impl Displaced {
    fn shelter(&self, destination: &Path, staging: &Path) -> PathBuf {
        match &self.backup {
            Some(backup) => destination.join(backup),
            None => staging.join(OLD).join(&self.name),
        }
    }
}

impl Journal {
    /// True also if that cannot be told.
    pub fn may_be_in(staging: &Path) -> bool {
        is_taken(&staging.join(FILE)).unwrap_or(true)
    }

    pub fn read(staging: &Path) -> Result<Option<Self>> {
        let path = staging.join(FILE);
        if !is_taken(&path)? {
            return Ok(None);
        }
        let journal: Self = read_json(&path).map_err(|error| {
            error.with_hint(format!("take what you need from {}, and remove that folder", staging.display()))
        })?;
        let displaced = journal.displaced.iter().flat_map(|file| file.backup.iter().chain([&file.name]));
        for name in displaced.chain(journal.added.iter().map(|file| &file.name)).chain(&journal.folders) {
            check_inside(name, &path)?;
        }
        Ok(Some(journal))
    }

    /// Makes all the renames, or after an error undoes them.
    pub fn carry_out(&self, destination: &Path, staging: &Path) -> Result<()> {
        let outcome = self.write(destination, staging).and_then(|()| self.move_files(destination, staging));
        let Err(error) = outcome else {
            // The journal may be gone by now, and without it a rollback would not be safe.
            let hint = "the new export is whole and in place, but may not last; convert again";
            return Self::remove(staging).map_err(|error| error.with_hint(hint));
        };
        match self.roll_back(destination, staging) {
            Ok(()) => Err(error),
            Err(second) => Err(error.with_hint(format!(
                "the earlier files could not all be moved back either ({second}); they are safe in {}, and the next \
                 conversion into the folder restores them",
                staging.join(OLD).display()
            ))),
        }
    }

    fn write(&self, destination: &Path, staging: &Path) -> Result<()> {
        // Under another name first, so that a kill cannot leave half a journal.
        let draft = staging.join(DRAFT);
        disk::write_json(&draft, self)?;
        rename(&draft, &staging.join(FILE))?;
        disk::sync_folder(staging)?;
        disk::sync_folder(destination)
    }

    fn remove(staging: &Path) -> Result<()> {
        let path = staging.join(FILE);
        if is_taken(&path)? {
            fs::remove_file(&path).map_err(|cause| Error::writing(&path, cause))?;
        }
        disk::sync_folder(staging)
    }

    fn move_files(&self, destination: &Path, staging: &Path) -> Result<()> {
        for name in &self.folders {
            let folder = destination.join(name);
            fs::create_dir_all(&folder).map_err(|cause| Error::writing(&folder, cause))?;
        }
        for file in &self.displaced {
            rename(&destination.join(&file.name), &file.shelter(destination, staging))?;
        }
        for file in &self.added {
            rename(&staging.join(NEW).join(&file.name), &destination.join(&file.name))?;
        }
        self.sync_folders(destination)
    }

    /// Undoes the renames that were made, which it tells from where the files are. It can be repeated after an error.
    pub fn roll_back(&self, destination: &Path, staging: &Path) -> Result<()> {
        let digests = Digests::default();
        for file in self.added.iter().rev() {
            let staged = staging.join(NEW).join(&file.name);
            let placed = destination.join(&file.name);
            let was_moved = !is_taken(&staged)? && is_taken(&placed)?;
            if !was_moved || self.is_restored(&file.name, destination, staging)? {
                continue;
            }
            let is_unchanged = file.digest.as_ref().map_or(Ok(true), |digest| digests.matches(&placed, digest))?;
            if is_unchanged {
                rename(&placed, &staged)?;
            }
        }
        for file in self.displaced.iter().rev() {
            let shelter = file.shelter(destination, staging);
            let home = destination.join(&file.name);
            if !is_taken(&shelter)? {
                continue;
            }
            if is_taken(&home)? {
                let problem = format!(
                    "{} has changed since a conversion was cut short, so the earlier one cannot return from {}",
                    home.display(),
                    shelter.display()
                );
                return Err(Error::input(problem).with_hint("move one of the two elsewhere, and convert again"));
            }
            rename(&shelter, &home)?;
        }
        for name in self.folders.iter().rev() {
            // It stays if it holds anything.
            fs::remove_dir(destination.join(name)).ok();
        }
        self.sync_folders(destination)?;
        Self::remove(staging)
    }

    /// Whether an earlier rollback has brought back the file that had this name.
    fn is_restored(&self, name: &str, destination: &Path, staging: &Path) -> Result<bool> {
        match self.displaced.iter().find(|file| file.name == name) {
            Some(file) => Ok(!is_taken(&file.shelter(destination, staging))?),
            None => Ok(false),
        }
    }

    fn sync_folders(&self, destination: &Path) -> Result<()> {
        let displaced = self.displaced.iter().flat_map(|file| file.backup.iter().chain([&file.name]));
        let names = displaced.chain(self.added.iter().map(|file| &file.name));
        let folders: BTreeSet<_> = names.map(|name| folder_of(&destination.join(name)).to_owned()).collect();
        for folder in folders.iter().filter(|folder| folder.is_dir()) {
            disk::sync_folder(folder)?;
        }
        Ok(())
    }
}

/// Unlike the system's, it does not replace a file that has appeared since the plan was made.
fn rename(from: &Path, to: &Path) -> Result<()> {
    if is_taken(to)? {
        return Err(Error::writing(to, io::ErrorKind::AlreadyExists.into()));
    }
    fs::create_dir_all(folder_of(to))
        .and_then(|()| fs::rename(from, to))
        .map_err(|cause| Error::environment(format!("cannot move {} to {}: {cause}", from.display(), to.display())))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::disk::Listing;
    use super::*;

    /// A folder in which `a` is being replaced, `b` removed and `sub/c` added.
    struct Scene {
        destination: tempfile::TempDir,
        staging: PathBuf,
        journal: Journal,
    }

    const RENAMES: usize = 4;

    impl Scene {
        fn killed_after(renames: usize) -> Self {
            let destination = tempfile::tempdir().unwrap();
            let staging = destination.path().join(".staging");
            fs::create_dir_all(staging.join("new/sub")).unwrap();
            for name in ["a", "b", ".staging/new/a", ".staging/new/sub/c"] {
                fs::write(destination.path().join(name), name).unwrap();
            }
            let journal = |renames: usize| {
                let displaced = ["a", "b"].map(|name| Displaced { name: name.into(), backup: None });
                let added = ["a", "sub/c"].map(|name| Added {
                    name: name.into(),
                    digest: Some(Digests::default().of(&staging.join(NEW).join(name)).unwrap()),
                });
                Journal {
                    folders: vec!["sub".into()],
                    displaced: displaced.into_iter().take(renames).collect(),
                    added: added.into_iter().take(renames.saturating_sub(2)).collect(),
                }
            };
            journal(RENAMES).write(destination.path(), &staging).unwrap();
            journal(renames).move_files(destination.path(), &staging).unwrap();
            Self { journal: Journal::read(&staging).unwrap().unwrap(), destination, staging }
        }

        fn roll_back(&self) -> Result<()> {
            self.journal.roll_back(self.destination.path(), &self.staging)
        }

        fn visible(&self) -> BTreeMap<String, String> {
            let root = self.destination.path();
            let Listing { files, folders } = Listing::of(root).unwrap();
            let names = files.into_iter().chain(folders).filter(|name| !name.starts_with('.'));
            names.map(|name| (name.clone(), fs::read_to_string(root.join(name)).unwrap_or_default())).collect()
        }
    }

    fn earlier_export() -> BTreeMap<String, String> {
        ["a", "b"].map(|name| (name.to_owned(), name.to_owned())).into()
    }

    #[test]
    fn a_kill_after_any_rename_is_undone() {
        for renames in 0..=RENAMES {
            let scene = Scene::killed_after(renames);
            scene.roll_back().unwrap();
            assert_eq!(scene.visible(), earlier_export(), "{renames}");
            assert!(!Journal::may_be_in(&scene.staging));
        }
    }

    #[test]
    fn a_rollback_keeps_both_a_later_edit_and_the_earlier_file_and_can_be_repeated() {
        let scene = Scene::killed_after(RENAMES);
        fs::write(scene.destination.path().join("a"), "edited").unwrap();
        assert!(scene.roll_back().unwrap_err().to_string().contains("has changed"));
        assert_eq!(scene.visible()["a"], "edited");
        assert!(Journal::may_be_in(&scene.staging));

        fs::remove_file(scene.destination.path().join("a")).unwrap();
        scene.roll_back().unwrap();
        assert_eq!(scene.visible(), earlier_export());
    }
}
