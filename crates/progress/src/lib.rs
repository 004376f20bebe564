//! How long jobs tell a program of their progress. The library draws nothing: the program decides what to show.

use std::sync::OnceLock;

/// Shows the progress of downloads and of samples.
pub trait ProgressDisplay: Send + Sync {
    /// A job has begun, such as the download of the file `name`. It is over when the result is dropped.
    fn start(&self, _name: &str, _unit: ProgressUnit) -> Option<Box<dyn ProgressBar>> {
        None
    }

    /// Something that explains a wait, or the lack of one.
    fn note(&self, line: &str);
}

/// One job's progress.
pub trait ProgressBar: Send {
    /// `total` is nothing where it is not known.
    fn update(&self, done: u64, total: Option<u64>);
}

/// What a job counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProgressUnit {
    /// Of a download.
    Bytes,
    /// Of an archive that is unpacked.
    Files,
    /// Of a user's file.
    Samples,
}

static DISPLAY: OnceLock<Box<dyn ProgressDisplay>> = OnceLock::new();

/// Sets what shows progress, for the whole program. Only the first call counts.
pub fn set_progress_display(display: impl ProgressDisplay + 'static) {
    DISPLAY.get_or_init(|| Box::new(display));
}

/// A job's end of a bar, which may not be shown.
pub struct Progress(Option<Box<dyn ProgressBar>>);

impl Progress {
    pub fn start(is_shown: bool, name: &str, unit: ProgressUnit) -> Self {
        Self(DISPLAY.get().filter(|_| is_shown).and_then(|display| display.start(name, unit)))
    }

    pub fn update(&self, done: u64, total: Option<u64>) {
        if let Some(bar) = &self.0 {
            bar.update(done, total);
        }
    }
}

pub fn note(is_shown: bool, line: &str) {
    if let Some(display) = DISPLAY.get().filter(|_| is_shown) {
        display.note(line);
    }
}
