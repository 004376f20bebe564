//! Opens a sample file at its start as often as needed, even if it is a pipe.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use lockstep_error::{Error, Result};
use lockstep_files::open_text;

use super::SampleFile;

/// What has been read of a pipe so far, in a temporary file that has no name and so is never left behind.
#[derive(Clone, Default)]
pub struct PipeCopy(Arc<Mutex<Option<Arc<Mutex<Spool>>>>>);

/// A file's text in UTF-8.
pub(super) type Source = BufReader<Box<dyn Read>>;

impl SampleFile {
    pub(super) fn open(&self) -> Result<Source> {
        let metadata = self.path.metadata().map_err(|cause| Error::reading(&self.path, cause))?;
        // On macOS, opening one of these again does not go back to the start, even where it stands for a file.
        let is_descriptor = self.path.starts_with("/dev/stdin") || self.path.starts_with("/dev/fd");
        let text: Box<dyn Read> = if metadata.is_file() && !is_descriptor {
            Box::new(open_text(&self.path)?)
        } else {
            Box::new(self.pipe_copy.replay(&self.path)?)
        };
        Ok(BufReader::new(text))
    }
}

impl PipeCopy {
    fn replay(&self, path: &Path) -> Result<Replay> {
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let spool = match &mut *shared {
            Some(spool) => spool,
            unopened => {
                let pipe = Box::new(open_text(path)?);
                let copy = tempfile::tempfile().map_err(|cause| Error::environment(copy_failed(cause)))?;
                unopened.insert(Arc::new(Mutex::new(Spool { pipe, copy, copied: 0 })))
            }
        };
        Ok(Replay { spool: Arc::clone(spool), position: 0 })
    }
}

impl fmt::Debug for PipeCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PipeCopy")
    }
}

struct Spool {
    pipe: Box<dyn Read + Send>,
    copy: File,
    /// In bytes.
    copied: u64,
}

/// Reads the copy, and then the pipe. It takes no more than it is asked for, so a limit ends an endless pipe.
struct Replay {
    spool: Arc<Mutex<Spool>>,
    position: u64,
}

impl Read for Replay {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut spool = self.spool.lock().unwrap_or_else(PoisonError::into_inner);
        spool.copy.seek(SeekFrom::Start(self.position))?;
        let count = if self.position < spool.copied {
            spool.copy.read(buffer)?
        } else {
            let count = spool.pipe.read(buffer)?;
            spool.copy.write_all(&buffer[..count]).map_err(copy_failed)?;
            spool.copied += count as u64;
            count
        };
        self.position += count as u64;
        Ok(count)
    }
}

fn copy_failed(cause: io::Error) -> io::Error {
    io::Error::other(format!("cannot keep a copy of the pipe in {}: {cause}", std::env::temp_dir().display()))
}
