//! The error that every Lockstep crate returns.

use std::fmt::Display;
use std::path::Path;
use std::{env, io};

const TEMPORARY_FOLDER_HINT: &str = "make room there, or set TMPDIR (TMP on Windows) to another temporary folder";

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, whose side it is on, and what to do about it.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
    unfetched: bool,
    /// In a line, why a model would not run on a case.
    rejection: Option<String>,
}

/// Whose side an [`Error`] is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// An option or a file is wrong, and the same call will fail again.
    Input,
    /// The network, the disk or a runtime failed.
    Environment,
}

impl Error {
    /// Bad usage or a bad file. The message names the file, key or tensor.
    pub fn input(message: impl Display) -> Self {
        Self { kind: ErrorKind::Input, message: message.to_string(), hint: None, unfetched: false, rejection: None }
    }

    /// A failure of the network, the disk or a runtime.
    pub fn environment(message: impl Display) -> Self {
        Self {
            kind: ErrorKind::Environment,
            message: message.to_string(),
            hint: None,
            unfetched: false,
            rejection: None,
        }
    }

    /// A failure to read `path`. A missing, short or malformed file is the input's fault.
    pub fn reading(path: &Path, cause: io::Error) -> Self {
        use io::ErrorKind::{InvalidData, InvalidInput, IsADirectory, NotADirectory, NotFound, UnexpectedEof};
        let message = format!("cannot read {}: {cause}", path.display());
        match cause.kind() {
            NotFound | IsADirectory | NotADirectory | InvalidData | InvalidInput | UnexpectedEof => {
                Self::input(message)
            }
            _ => Self::environment(message),
        }
    }

    /// A failure to write `path`. A path that cannot be what it is used as is the input's fault.
    pub fn writing(path: &Path, cause: io::Error) -> Self {
        use io::ErrorKind::{AlreadyExists, IsADirectory, NotADirectory, NotFound, QuotaExceeded, StorageFull};
        let message = format!("cannot write {}: {cause}", path.display());
        match cause.kind() {
            NotFound | AlreadyExists | IsADirectory | NotADirectory => Self::input(message),
            StorageFull | QuotaExceeded if path.starts_with(env::temp_dir()) => {
                Self::environment(message).with_hint(TEMPORARY_FOLDER_HINT)
            }
            _ => Self::environment(message),
        }
    }

    /// A failure to use the system's temporary folder, which is never the input's fault.
    pub fn temporary(cause: io::Error) -> Self {
        Self::environment(format!("cannot write to the temporary folder {}: {cause}", env::temp_dir().display()))
            .with_hint(TEMPORARY_FOLDER_HINT)
    }

    /// Adds what the user can do next.
    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    /// Puts the place where it happened before the message.
    pub fn within(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Marks it as a failure to get a model from the Hub.
    pub fn while_fetching(self) -> Self {
        Self { unfetched: true, ..self }
    }

    /// Whether a model could not be had from the Hub, for whatever reason.
    pub fn is_unfetched(&self) -> bool {
        self.unfetched
    }

    /// Marks it as a model's own refusal of the inputs that it was given, for this `reason`.
    pub fn rejecting(self, reason: impl Display) -> Self {
        Self { rejection: Some(reason.to_string()), ..self }
    }

    /// Why a model refused its inputs, if that is what happened.
    pub fn rejection(&self) -> Option<&str> {
        self.rejection.as_deref()
    }

    /// Whose side the error is on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the user can do next, if we know.
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }
}
