//! Reports and recordings: single files that replace only an earlier one of their kind.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::folder_of;
use lockstep_verify::Recording;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{disk, uninterrupted};

/// How the XML, Markdown and HTML reports start, and the marks that follow within [`START_BYTES`].
const REPORT_MARKS: [(&str, &[&str]); 4] = [
    ("<?xml", &[r#"<testsuites name="lockstep""#]),
    ("## Lockstep: in parity\n\n", &[" passed"]),
    ("## Lockstep: not in parity\n\n", &[" passed"]),
    ("<!doctype", &["<title>Lockstep: ", " passed"]),
];
/// Keys that every JSON report has: at the top for one export, and otherwise in each of its `rows`.
const REPORT_KEYS: [&str; 5] = ["model", "export", "task", "outputs", "cases"];
const ROW_KEYS: [&str; 5] = ["name", "status", "seconds", "message", "report"];
const START_BYTES: u64 = 1024;

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Kind {
    Report,
    Recording,
}

impl Kind {
    /// Refuses unless nothing would be lost at `path` but an earlier file of this kind.
    fn check_replaceable(self, path: &Path) -> Result<()> {
        let is_replaceable = match (path.metadata(), self) {
            (Err(_), _) => !disk::is_taken(path)?,
            (Ok(found), _) if !found.is_file() => false,
            // As `mktemp` makes them.
            (Ok(found), _) if found.len() == 0 => true,
            (Ok(_), Self::Recording) => Recording::is_at(path),
            (Ok(_), Self::Report) => is_report(path).map_err(|cause| Error::reading(path, cause))?,
        };
        if is_replaceable {
            return Ok(());
        }
        Err(Error::input(format!("{} exists and is not a {self}", path.display()))
            .with_hint("name a new file, or remove that one"))
    }
}

fn is_report(path: &Path) -> io::Result<bool> {
    type Keys = BTreeMap<String, IgnoredAny>;
    #[derive(Deserialize)]
    struct JsonReport {
        #[serde(rename = "version")]
        _version: u32,
        #[serde(rename = "passed")]
        _passed: bool,
        rows: Option<Vec<Keys>>,
        #[serde(flatten)]
        others: Keys,
    }
    let mut start = Vec::new();
    File::open(path)?.take(START_BYTES).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start);
    if REPORT_MARKS
        .iter()
        .any(|(first, marks)| start.starts_with(first) && marks.iter().all(|mark| start.contains(mark)))
    {
        return Ok(true);
    }
    let has_all = |found: &Keys, keys: &[&str]| keys.iter().all(|key| found.contains_key(*key));
    let json = serde_json::from_reader::<_, JsonReport>(BufReader::new(File::open(path)?));
    Ok(json.is_ok_and(|report| match &report.rows {
        Some(rows) => report.others.is_empty() && rows.iter().all(|row| has_all(row, &ROW_KEYS)),
        None => has_all(&report.others, &REPORT_KEYS),
    }))
}

/// Refuses a report's path before the check runs, if [`write_whole`] would refuse it afterwards.
pub fn check_report_path(path: &Path) -> Result<()> {
    Kind::Report.check_replaceable(path)
}

/// Writes a report or a recording in one step.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let unwritable = |cause| Error::writing(path, cause);
    let folder = folder_of(path);
    uninterrupted(|| {
        fs::create_dir_all(folder).map_err(unwritable)?;
        // Made as any file is, since a temporary one would be readable by its owner only.
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).map_err(unwritable)?;
        file.as_file_mut().write_all(bytes).and_then(|()| file.as_file().sync_data()).map_err(unwritable)?;
        let kind = if Recording::is_at(file.path()) { Kind::Recording } else { Kind::Report };
        kind.check_replaceable(path)?;
        file.persist(path).map(drop).map_err(|failure| unwritable(failure.error))
    })
}
