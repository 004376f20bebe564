//! Transfers one file: resumes it when the connection drops, and holds it to its size and hash.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use lockstep_progress::{Progress, ProgressUnit};
use ureq::http::StatusCode;

use crate::client::{Client, FileMetadata, Response, header_number, header_text};
use crate::failure::Failure;
use crate::retry::Retries;

/// A wrong hash may come from what an earlier run left, so the file is fetched once more from its start.
const MAX_TRANSFERS: usize = 2;
const RANGE_NOT_SATISFIABLE: u16 = 416;

pub struct Download<'a> {
    pub client: &'a Client,
    pub commit: &'a str,
    pub file: &'a str,
    pub metadata: &'a FileMetadata,
}

impl Download<'_> {
    /// Goes on from whatever `path` holds. After a failed connection, what has arrived stays there for the next run.
    pub fn save_as(&self, path: &Path, shows_progress: bool) -> Result<(), Failure> {
        let bar = Progress::start(shows_progress, self.file, ProgressUnit::Bytes);
        let mut partial = File::options().write(true).create(true).truncate(false).open(path)?;
        // Without a hash, nothing would show that an earlier run's bytes are wrong.
        if !self.metadata.etag.is_hash() {
            partial.set_len(0)?;
        }
        for _ in 0..MAX_TRANSFERS {
            self.transfer(&mut partial, &bar)?;
            if self.metadata.etag.matches(path)? {
                return Ok(partial.sync_all()?);
            }
            partial.set_len(0)?;
        }
        drop(partial);
        fs::remove_file(path)?;
        Err(Failure::Permanent(format!("what arrives does not have the hash {}", self.metadata.etag.as_str())))
    }

    fn transfer(&self, partial: &mut File, bar: &Progress) -> Result<(), Failure> {
        let mut retries = Retries::default();
        let mut furthest = 0;
        while let Err(failure) = self.try_transfer(partial, bar) {
            // A poor connection may drop many times, so only tries that get no further count.
            let length = partial.metadata()?.len();
            if length > furthest {
                furthest = length;
                retries = Retries::default();
            }
            retries.wait_after(failure)?;
        }
        Ok(())
    }

    fn try_transfer(&self, partial: &mut File, bar: &Progress) -> Result<(), Failure> {
        let length = partial.metadata()?.len();
        let offset = match self.metadata.size {
            Some(size) if length == size => return Ok(()),
            Some(size) if length > size => 0,
            _ => length,
        };
        let response = match self.client.content(self.commit, self.file, offset) {
            Err(failure) if failure.has_status(&[RANGE_NOT_SATISFIABLE]) => {
                self.client.content(self.commit, self.file, 0)
            }
            other => other,
        }?;
        let Extent { start, file_size } = self.check_extent(&response, offset)?;
        partial.set_len(start)?;
        partial.seek(SeekFrom::Start(start))?;

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 17];
        let mut position = start;
        loop {
            let count = body.read(&mut buffer).map_err(ureq::Error::from)?;
            if count == 0 {
                break;
            }
            position += count as u64;
            if let Some(size) = file_size.filter(|&size| position > size) {
                partial.set_len(0)?;
                return Err(Failure::Permanent(format!("the server sends more than its {size} bytes")));
            }
            partial.write_all(&buffer[..count])?;
            bar.update(position, file_size);
        }
        match file_size {
            Some(size) if position < size => Err(Failure::Connection(format!("it ends at byte {position} of {size}"))),
            _ => Ok(()),
        }
    }

    /// Refuses an answer that is not the file, or the rest of it, before any of it is written.
    fn check_extent(&self, response: &Response, offset: u64) -> Result<Extent, Failure> {
        let announced = match response.status() {
            StatusCode::OK => Extent { start: 0, file_size: header_number(response, "content-length") },
            StatusCode::PARTIAL_CONTENT => header_text(response, "content-range")
                .and_then(Extent::of_content_range)
                .filter(|extent| extent.start <= offset)
                .ok_or_else(|| Failure::Permanent("the server sends a part that was not asked for".into()))?,
            other => return Err(Failure::Permanent(format!("the server answers {other}, without the file"))),
        };
        if let (Some(expected), Some(offered)) = (self.metadata.size, announced.file_size)
            && expected != offered
        {
            return Err(Failure::Connection(format!("the server offers {offered} bytes for a file of {expected}")));
        }
        let file_size = self.metadata.size.or(announced.file_size);
        let marks_its_end = header_text(response, "transfer-encoding") == Some("chunked");
        if file_size.is_none() && !marks_its_end && !self.metadata.etag.is_hash() {
            return Err(Failure::Permanent("the server gives neither its size nor its hash".into()));
        }
        Ok(Extent { file_size, ..announced })
    }
}

/// Where in the file a body starts, and the size of the whole file.
struct Extent {
    start: u64,
    file_size: Option<u64>,
}

impl Extent {
    /// From a value such as `bytes 100-199/200`.
    fn of_content_range(value: &str) -> Option<Self> {
        let (range, file_size) = value.strip_prefix("bytes ")?.split_once('/')?;
        let (start, _) = range.split_once('-')?;
        Some(Self { start: start.parse().ok()?, file_size: file_size.parse().ok() })
    }
}
