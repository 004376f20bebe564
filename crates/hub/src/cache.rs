//! One repository's part of the cache, in the layout of Python's client.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock    held while a blob is written
//! models--OWNER--NAME/
//!     blobs/ETAG                          a file's content
//!     blobs/ETAG.incomplete               a download that can be resumed
//!     blobs/ETAG.*.damaged                ours: what stood where a download had to go
//!     snapshots/COMMIT/FILE               a relative link to a blob, or the file itself where links cannot be made
//!     refs/REVISION                       the commit that a branch or tag was last seen at
//!     .listings/COMMIT                    ours: the commit's files, one a line, downloaded or not
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use crate::client::Listing;
use crate::etag::Etag;
use crate::names;
use crate::settings::HubSettings;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    allows_symlinks: bool,
}

impl Cache {
    pub fn new(settings: &HubSettings, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            folder: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(name),
            allows_symlinks: settings.allows_symlinks,
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// What the cache knows of a revision, if it has any file of it.
    pub fn listing(&self, revision: &str) -> Option<Listing> {
        // A revision without a ref may be a commit itself.
        let commit = fs::read_to_string(self.ref_path(revision)).unwrap_or_else(|_| revision.into()).trim().to_owned();
        if !names::is_file_name(&commit) {
            return None;
        }
        let mut files = BTreeSet::new();
        add_files(&self.snapshot(&commit), "", &mut files);
        if files.is_empty() {
            return None;
        }
        // Without the whole list, a file that was never downloaded, such as the pooling's config, would pass for one
        // that the model does not have.
        let listed = fs::read_to_string(self.listing_path(&commit)).ok();
        files.extend(listed.iter().flat_map(|text| text.lines()).map(String::from));
        Some(Listing { commit, files, is_complete: listed.is_some() })
    }

    /// Notes what [`listing`](Self::listing) needs.
    pub fn remember(&self, revision: &str, commit: &str, files: &BTreeSet<String>) -> io::Result<()> {
        if revision != commit {
            write_if_changed(&self.ref_path(revision), commit)?;
        }
        write_if_changed(&self.listing_path(commit), &files.iter().flat_map(|file| [file, "\n"]).collect::<String>())
    }

    /// Waits for as long as another process, of Lockstep or of Python, is writing this blob.
    pub fn lock_blob(&self, etag: &Etag) -> io::Result<Blob> {
        let (blobs, name) = (self.folder.join("blobs"), etag.as_str());
        fs::create_dir_all(&blobs)?;
        fs::create_dir_all(&self.locks)?;
        let (lock, partial_name) = match lock_file(&self.locks.join(format!("{name}.lock"))) {
            Ok(lock) => (Some(lock), format!("{name}.incomplete")),
            // Some clusters' file systems have no locks. There each process downloads into a file of its own.
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => {
                (None, format!("{name}.{}.incomplete", std::process::id()))
            }
            Err(cause) => return Err(cause),
        };
        Ok(Blob {
            path: blobs.join(name),
            partial_path: blobs.join(partial_name),
            name: name.into(),
            folder: blobs,
            allows_symlinks: self.allows_symlinks,
            _lock: lock,
        })
    }

    fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(".listings").join(commit)
    }
}

/// A blob, which may not exist yet, and the right to write it.
pub struct Blob {
    folder: PathBuf,
    name: String,
    path: PathBuf,
    partial_path: PathBuf,
    allows_symlinks: bool,
    _lock: Option<File>,
}

impl Blob {
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn partial_path(&self) -> &Path {
        &self.partial_path
    }

    /// Makes the partial file, which has been checked, the blob.
    pub fn complete(&self) -> io::Result<()> {
        self.set_aside(&self.path)?;
        fs::rename(&self.partial_path, &self.path)
    }

    /// Gives the blob the name `file` in a snapshot, where that is `path`. Nothing else links to a blob that `is_new`.
    pub fn link_from(&self, path: &Path, file: &str, is_new: bool) -> io::Result<()> {
        // Up from the file's own folders, the commit's and `snapshots`.
        let depth = file.matches('/').count() + 2;
        let target: PathBuf = std::iter::repeat_n("..", depth).chain(["blobs", &self.name]).collect();
        if fs::read_link(path).is_ok_and(|existing| existing == target) {
            return Ok(());
        }
        create_folder_of(path)?;
        if path.is_symlink() {
            fs::remove_file(path)?;
        }
        self.set_aside(path)?;
        if self.allows_symlinks && symlink(&target, path).is_ok() {
            return Ok(());
        }
        if is_new {
            return fs::rename(&self.path, path);
        }
        fs::copy(&self.path, &self.partial_path)?;
        fs::rename(&self.partial_path, path)
    }

    /// A cached file with the wrong content may be someone's edit, so it is kept.
    fn set_aside(&self, path: &Path) -> io::Result<()> {
        if !path.is_file() {
            return Ok(());
        }
        let prefix = format!("{}.", self.name);
        let reserved = tempfile::Builder::new().prefix(&prefix).suffix(".damaged").tempfile_in(&self.folder)?;
        let kept = reserved.into_temp_path().keep()?;
        tracing::warn!("{} was not the Hub's file, and is now {}", path.display(), kept.display());
        fs::rename(path, kept)
    }
}

/// The tag of the blob that a snapshot's file links to.
pub fn etag_of(path: &Path) -> Option<Etag> {
    Etag::parse(fs::read_link(path).ok()?.file_name()?.to_str()?)
}

/// Adds the files below `folder`, but for links that lead nowhere.
fn add_files(folder: &Path, prefix: &str, files: &mut BTreeSet<String>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_files(&entry.path(), &format!("{name}/"), files);
        } else if entry.path().is_file() {
            files.insert(name);
        }
    }
}

fn create_folder_of(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().ok_or_else(|| io::Error::other("a path in the cache has no folder"))?;
    fs::create_dir_all(folder)?;
    Ok(folder)
}

/// Readers see the old text or the new, never a part.
fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|existing| existing == text) {
        return Ok(());
    }
    // tempfile's own files are private to their user, and a cache may be shared.
    let mut file = tempfile::Builder::new().make_in(create_folder_of(path)?, |path| File::create_new(path))?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}

/// The system releases the lock however this process ends.
fn lock_file(path: &Path) -> io::Result<File> {
    loop {
        // Reading is enough to lock a file that another user of the cache made.
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.or_else(|cause| File::open(path).map_err(|_| cause))?;
        file.lock()?;
        // Python's client may delete the file as it lets go, and a lock on a deleted file keeps nobody out.
        if is_still_at(&file, path)? {
            return Ok(file);
        }
    }
}

#[cfg(unix)]
fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    match path.metadata() {
        Ok(named) => Ok(named.ino() == file.metadata()?.ino()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// On Windows, Python cannot delete a file that another process has open.
#[cfg(windows)]
fn is_still_at(_: &File, _: &Path) -> io::Result<bool> {
    Ok(true)
}
