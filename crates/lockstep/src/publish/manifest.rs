//! The list of what Lockstep wrote into a folder, by which it knows what it may replace.
//!
//! It holds only names and contents' hashes, so the same export has the same manifest, and a copy of the folder is as
//! good as the original. `docs/formats.md` describes it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use lockstep_error::{Error, Result};
use lockstep_files::{check_inside, read_json};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::disk;

pub const FILE: &str = ".lockstep-manifest.json";
const VERSION: u32 = 1;
/// A file is hashed in blocks of this size, so that all cores can take part. It is part of the format.
const BLOCK_BYTES: u64 = 16 << 20;
/// Small enough to stay in the processor's cache between being read and being hashed.
const BUFFER_BYTES: usize = 1 << 17;
/// Smaller files are hashed afresh each time, which does not rely on how finely the file system keeps time.
const MIN_CACHED_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    pub files: BTreeMap<String, Digest>,
    pub folders: BTreeSet<String>,
}

impl Default for Manifest {
    fn default() -> Self {
        Self { version: VERSION, files: BTreeMap::new(), folders: BTreeSet::new() }
    }
}

impl Manifest {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !disk::is_taken(&path)? {
            return Ok(None);
        }
        let value: serde_json::Value = read_json(&path)?;
        if let Some(version) = value["version"].as_u64().filter(|&version| version > VERSION.into()) {
            let problem = format!("{} has version {version}, and this Lockstep reads {VERSION}", path.display());
            return Err(Error::input(problem).with_hint("upgrade Lockstep"));
        }
        let manifest: Self = serde_json::from_value(value)
            .map_err(|cause| Error::input(format!("{} is damaged: {cause}", path.display())))?;
        for name in manifest.files.keys().chain(&manifest.folders) {
            check_inside(name, &path)?;
        }
        Ok(Some(manifest))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        disk::write_json(&folder.join(FILE), self)
    }
}

/// What a file holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    bytes: u64,
    xxh3: String,
}

impl Digest {
    fn of(path: &Path, bytes: u64) -> io::Result<Self> {
        let hash = |block| hash_block(path, block * BLOCK_BYTES).map(u128::to_le_bytes);
        let blocks: io::Result<Vec<_>> = match bytes.div_ceil(BLOCK_BYTES) {
            // Starting the threads would take longer than hashing a small file.
            count @ (0 | 1) => (0..count).map(hash).collect(),
            count => (0..count).into_par_iter().map(hash).collect(),
        };
        Ok(Self { bytes, xxh3: format!("{:032x}", xxh3_128(blocks?.as_flattened())) })
    }
}

fn hash_block(path: &Path, start: u64) -> io::Result<u128> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(start))?;
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, file.take(BLOCK_BYTES));
    let mut hasher = Xxh3Default::new();
    loop {
        let buffer = reader.fill_buf()?;
        if buffer.is_empty() {
            return Ok(hasher.digest128());
        }
        hasher.update(buffer);
        let length = buffer.len();
        reader.consume(length);
    }
}

/// Files' digests. A large file is read once, and again only if the file system says that it has changed.
#[derive(Default)]
pub struct Digests {
    known: Mutex<HashMap<PathBuf, (Stamp, Digest)>>,
}

impl Digests {
    pub fn of(&self, path: &Path) -> Result<Digest> {
        let unreadable = |cause| Error::reading(path, cause);
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        // Taken before the file is read, so that a change during the reading shows the next time.
        let stamp = Stamp::of(&path.metadata().map_err(unreadable)?);
        if let Some((earlier, digest)) = known().get(path)
            && *earlier == stamp
        {
            return Ok(digest.clone());
        }
        let digest = Digest::of(path, stamp.bytes).map_err(unreadable)?;
        if stamp.bytes >= MIN_CACHED_BYTES {
            known().insert(path.to_owned(), (stamp, digest.clone()));
        }
        Ok(digest)
    }

    /// Whether `path` is a file, and not a link to one, with that content.
    pub fn matches(&self, path: &Path, expected: &Digest) -> Result<bool> {
        let could_match = disk::entry_at(path)?.is_some_and(|found| found.is_file() && found.len() == expected.bytes);
        Ok(could_match && self.of(path)? == *expected)
    }
}

/// What changes when a file is written to or replaced.
#[derive(PartialEq)]
struct Stamp {
    bytes: u64,
    modified: Option<SystemTime>,
    /// The inode and its time of change, which unlike `modified` cannot be set back.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

impl Stamp {
    fn of(file: &fs::Metadata) -> Self {
        #[cfg(unix)]
        use std::os::unix::fs::MetadataExt;
        Self {
            bytes: file.len(),
            modified: file.modified().ok(),
            #[cfg(unix)]
            inode: (file.ino(), file.ctime(), file.ctime_nsec()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_changed_byte_in_any_block_shows_even_after_the_file_was_hashed() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(2 * BLOCK_BYTES + 1).unwrap();
        let digests = Digests::default();
        for at in [0, BLOCK_BYTES - 1, BLOCK_BYTES, 2 * BLOCK_BYTES] {
            file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            let before = digests.of(file.path()).unwrap();
            assert!(digests.matches(file.path(), &before).unwrap());
            file.seek(SeekFrom::Start(at)).unwrap();
            file.write_all(&[1]).unwrap();
            assert!(!digests.matches(file.path(), &before).unwrap(), "{at}");
        }
    }
}
