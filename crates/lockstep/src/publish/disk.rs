//! Listing and syncing files. Names are relative paths with `/`, so that they are the same on every system.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use lockstep_error::{Error, Result};
use serde::Serialize;

/// Everything below a folder.
#[derive(Default)]
pub struct Listing {
    pub files: BTreeSet<String>,
    pub folders: BTreeSet<String>,
}

impl Listing {
    pub fn of(root: &Path) -> Result<Self> {
        let mut listing = Self::default();
        listing.add(root, "").map_err(|cause| Error::reading(root, cause))?;
        Ok(listing)
    }

    fn add(&mut self, folder: &Path, prefix: &str) -> io::Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().display());
            if entry.file_type()?.is_dir() {
                self.add(&entry.path(), &format!("{name}/"))?;
                self.folders.insert(name);
            } else {
                self.files.insert(name);
            }
        }
        Ok(())
    }
}

/// What has this path, without following a link. Only "nothing is there" gives `None`: doubt is an error.
pub fn entry_at(path: &Path) -> Result<Option<fs::Metadata>> {
    match path.symlink_metadata() {
        Ok(found) => Ok(Some(found)),
        Err(cause) if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        Err(cause) => Err(Error::reading(path, cause)),
    }
}

pub fn is_taken(path: &Path) -> Result<bool> {
    Ok(entry_at(path)?.is_some())
}

pub fn sync_file(path: &Path) -> Result<()> {
    // Windows syncs only through a handle that may write.
    let file = File::options().write(true).open(path);
    file.and_then(|file| file.sync_data()).map_err(|cause| Error::writing(path, cause))
}

/// Makes the names in a folder last through a power cut.
pub fn sync_folder(path: &Path) -> Result<()> {
    if cfg!(windows) {
        return Ok(());
    }
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network file systems have no such call.
        Err(cause) if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result.map_err(|cause| Error::writing(path, cause)),
    }
}

/// Writes a new JSON file, and waits until it is on disk.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    let write = || {
        let mut file = File::create_new(path)?;
        file.write_all(format!("{}\n", serde_json::to_string_pretty(value)?).as_bytes())?;
        file.sync_data()
    };
    write().map_err(|cause| Error::writing(path, cause))
}
