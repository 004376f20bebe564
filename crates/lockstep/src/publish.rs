//! Makes an export appear whole or not at all, and leaves every other file as it was.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use lockstep_checkpoint::Description;
use lockstep_error::{Error, Result};
use lockstep_files::{check_inside, folder_of, names_in};
use lockstep_interface::names::{ENCODER_FILE, MERGED_DECODER_FILE, MODEL_FILE};
use lockstep_session::Part;

use crate::metadata::Metadata;

const PREFIX: &str = ".lockstep-unfinished-";

/// Each staging folder, and the folders that were made to hold it. Held while files are being moved.
static UNFINISHED: Mutex<Vec<(PathBuf, Vec<PathBuf>)>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<(PathBuf, Vec<PathBuf>)>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For Ctrl-C: removes what is unfinished, once any move is over, and ends the process before another can start.
pub fn abandon_and_exit(code: i32) -> ! {
    let all = unfinished();
    all.iter().for_each(remove);
    std::process::exit(code)
}

fn remove((staging, made): &(PathBuf, Vec<PathBuf>)) {
    // Another thread may still be adding files.
    (0..3).any(|_| fs::remove_dir_all(staging).is_ok());
    made.iter().for_each(|folder| drop(fs::remove_dir(folder)));
}

/// A hidden folder inside the destination, so that moving out of it is a rename.
pub struct Staging {
    destination: PathBuf,
    path: PathBuf,
    /// Two conversions into one folder take turns.
    _lock: File,
}

impl Staging {
    pub fn new(destination: &Path) -> Result<Self> {
        let create = || {
            let mut all = unfinished();
            let made = destination.ancestors().take_while(|folder| !folder.exists()).map(PathBuf::from).collect();
            fs::create_dir_all(destination)?;
            let path = destination.join(format!("{PREFIX}{}", std::process::id()));
            all.push((path.clone(), made));
            drop(all);
            let staging = Self { destination: destination.to_owned(), path, _lock: lock(destination)? };
            // Under the lock, any such folder was left by a killed process.
            let left = names_in(destination).into_iter().filter(|name| name.starts_with(PREFIX));
            left.for_each(|name| drop(fs::remove_dir_all(destination.join(name))));
            fs::create_dir_all(staging.folder()).map(|()| staging)
        };
        create().map_err(|cause| Error::writing(destination, cause))
    }

    /// Where the new files go.
    pub fn folder(&self) -> PathBuf {
        self.path.join("new")
    }

    /// Decides what the staged files may replace, and refuses if that would lose a user's file.
    pub fn plan(&self, source: &Description) -> Result<Moves> {
        let (earlier, is_export) = self.earlier_export();
        let same_file =
            |a: &Path, b: &Path| a.canonicalize().ok().zip(b.canonicalize().ok()).is_some_and(|(a, b)| a == b);
        let is_source = |name: &Path| {
            source.files.values().chain([&source.config_path]).any(|path| same_file(path, &self.destination.join(name)))
        };
        let holds_weights = lockstep_checkpoint::holds_weights(&self.destination);
        let is_onnx = |name: &Path| name.extension().is_some_and(|ending| ending == "onnx" || ending == "onnx_data");

        let mut moves = Moves::default();
        let staged = files_in(&self.folder(), Path::new(""));
        for name in &staged {
            let (new, old) = (self.folder().join(name), self.destination.join(name));
            if old.is_dir() {
                return Err(Error::writing(&old, io::ErrorKind::IsADirectory.into()));
            } else if !old.exists() || is_onnx(name) || (is_export && !holds_weights && !is_source(name)) {
                moves.added.push(name.clone());
            } else if fs::read(new).ok() != fs::read(&old).ok() {
                if !is_source(name) {
                    return Err(Error::input(format!(
                        "{} is not part of an export, and would be overwritten",
                        old.display()
                    ))
                    .with_hint("convert into a folder of its own"));
                }
                moves.kept.push(name.clone());
            }
        }
        let is_stale =
            |name: &PathBuf| !staged.contains(name) && (is_onnx(name) || (!holds_weights && !is_source(name)));
        moves.removed = earlier.into_iter().filter(is_stale).collect();
        Ok(moves)
    }

    /// The files of an earlier export of ours, and whether there is an export of anyone's.
    fn earlier_export(&self) -> (BTreeSet<PathBuf>, bool) {
        let (mut files, mut is_export) = (BTreeSet::new(), false);
        for name in ["", "onnx/"]
            .iter()
            .flat_map(|folder| [MODEL_FILE, ENCODER_FILE, MERGED_DECODER_FILE].map(|name| format!("{folder}{name}")))
        {
            let path = self.destination.join(&name);
            is_export |= path.is_file();
            if let Ok(Some(metadata)) = Part::read(&path).and_then(|part| Metadata::of(&part)) {
                let own = metadata.files.into_iter().filter(|file| check_inside(file, &path).is_ok());
                files.extend(own.chain([format!("{name}_data"), name]).map(PathBuf::from));
            }
        }
        files.retain(|name| self.destination.join(name).is_file());
        (files, is_export)
    }

    /// Moves the files into place. If one cannot be moved, those before it are moved back.
    pub fn publish(self, moves: &Moves) -> Result<Vec<PathBuf>> {
        let _no_interrupt = unfinished();
        let replaced = moves
            .added
            .iter()
            .chain(&moves.removed)
            .filter(|name| self.destination.join(name).symlink_metadata().is_ok());
        let aside = replaced.map(|name| (self.destination.join(name), self.path.join("old").join(name)));
        let renames: Vec<_> = aside
            .chain(moves.added.iter().map(|name| (self.folder().join(name), self.destination.join(name))))
            .collect();
        for (done, (from, to)) in renames.iter().enumerate() {
            if let Err(cause) = fs::create_dir_all(to.parent().unwrap_or(to)).and_then(|()| fs::rename(from, to)) {
                renames[..done].iter().rev().for_each(|(from, to)| drop(fs::rename(to, from)));
                return Err(Error::writing(to, cause));
            }
        }
        Ok(moves.added.iter().map(|name| self.destination.join(name)).collect())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let mut all = unfinished();
        all.iter().position(|(path, _)| *path == self.path).into_iter().for_each(|at| remove(&all.remove(at)));
    }
}

/// Paths from the destination.
#[derive(Default)]
pub struct Moves {
    added: Vec<PathBuf>,
    removed: Vec<PathBuf>,
    /// The checkpoint's own files, which stay although the export's would differ.
    pub kept: Vec<PathBuf>,
}

fn files_in(root: &Path, below: &Path) -> Vec<PathBuf> {
    let names = names_in(&root.join(below)).into_iter().map(|name| below.join(name));
    names.flat_map(|name| if root.join(&name).is_dir() { files_in(root, &name) } else { vec![name] }).collect()
}

/// The system releases it however the process ends.
fn lock(folder: &Path) -> io::Result<File> {
    // Windows cannot lock a folder, so there a file stands in for it.
    let file = if cfg!(windows) { File::create(folder.join(".lockstep-lock"))? } else { File::open(folder)? };
    file.lock().map(|()| file)
}

/// Replaces a single file in one step.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let folder = folder_of(path);
        fs::create_dir_all(folder)?;
        // Made as any file is, since a temporary one would be readable by its owner only.
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        file.write_all(bytes)?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    write().map_err(|cause| Error::writing(path, cause))
}
