//! The files that a verdict is about.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use lockstep_error::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A file, as it was when it was checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileHash {
    /// For a file of the export, its path from the export's folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// As `sha256sum` prints it.
    pub sha256: String,
}

impl FileHash {
    #[doc(hidden)]
    pub fn of(path: &Path, name: String) -> Result<Self> {
        let unreadable = |cause| Error::reading(path, cause);
        let mut reader = BufReader::with_capacity(1 << 18, File::open(path).map_err(unreadable)?);
        let (mut hasher, mut bytes) = (Sha256::new(), 0);
        while let block @ [_, ..] = reader.fill_buf().map_err(unreadable)? {
            let length = block.len();
            hasher.update(block);
            reader.consume(length);
            bytes += length as u64;
        }
        Ok(Self { name, bytes, sha256: hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect() })
    }

    /// Under its name alone. Nothing for a pipe, which cannot be read again.
    #[doc(hidden)]
    pub fn if_file(path: &Path) -> Result<Option<Self>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        path.is_file().then(|| Self::of(path, name.into())).transpose()
    }
}
