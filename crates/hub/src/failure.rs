//! Why a request failed, and what the user is told of it.

use std::time::Duration;
use std::{fmt, io};

use lockstep_error::Error;

#[derive(Debug)]
pub enum Failure {
    /// The server answered with an error.
    Status(Status),
    /// The connection failed, stalled or ended early, so another try may do better.
    Connection(String),
    /// Another try would fail in the same way.
    Permanent(String),
    /// The cache cannot be written.
    Cache(io::Error),
}

#[derive(Debug)]
pub struct Status {
    pub code: u16,
    /// The Hub's own name for the error, such as `RevisionNotFound`.
    pub name: Option<String>,
    pub message: Option<String>,
    /// How long the server asks us to wait.
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub fn has_status(&self, codes: &[u16]) -> bool {
        matches!(self, Self::Status(status) if codes.contains(&status.code))
    }

    pub fn is_busy(&self) -> bool {
        self.has_status(&[408, 429, 500, 502, 503, 504])
    }

    pub fn is_refusal(&self) -> bool {
        self.has_status(&[401, 403])
    }

    pub fn is_missing_revision(&self) -> bool {
        matches!(self, Self::Status(status) if status.name.as_deref() == Some("RevisionNotFound"))
    }

    pub fn about_repository(self, id: &str, revision: &str) -> Error {
        // Only a model that has an owner can be private or gated.
        let hint = match id.contains('/') {
            true => "check the spelling of the path or the id; only a private or gated model needs HF_TOKEN",
            false => "check the spelling of the path; a Hub id has the form OWNER/NAME",
        };
        if self.has_status(&[404]) {
            let problem = format!("{id} is no file or folder, and was not found on the Hub at revision {revision}");
            return Error::input(problem).with_hint(hint);
        }
        if self.is_refusal() {
            let problem = format!("{id} is no file or folder, and on the Hub it is gated, private or missing ({self})");
            return Error::input(problem).with_hint(hint);
        }
        self.explain(id, format!("cannot reach the Hub for {id}"))
    }

    pub fn about_file(self, id: &str, file: &str) -> Error {
        if self.has_status(&[404]) {
            return Error::input(format!("{file} was not found in {id} on the Hub"));
        }
        self.explain(id, format!("cannot download {file} of {id} from the Hub"))
    }

    fn explain(self, id: &str, attempt: String) -> Error {
        if self.is_refusal() {
            Error::input(format!("the Hub refused access to {id}: it is gated or private, or does not exist ({self})"))
                .with_hint("check the spelling, accept the model's terms on its page, and set HF_TOKEN")
        } else if self.is_busy() {
            Error::environment(format!("{attempt}: {self}"))
                .with_hint("try again later; HF_TOKEN raises the Hub's limits")
        } else if matches!(self, Self::Cache(_)) {
            Error::environment(format!("cannot write {id} to the Hub's cache: {self}"))
                .with_hint("set HF_HUB_CACHE to a writable folder with room")
        } else {
            Error::environment(format!("{attempt}: {self}"))
                .with_hint("check the network and HF_ENDPOINT, or pass a folder that holds the model")
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(Status { code, message: Some(message), .. }) => write!(f, "status {code}: {message}"),
            Self::Status(Status { code, .. }) => write!(f, "status {code}"),
            Self::Connection(problem) | Self::Permanent(problem) => f.write_str(problem),
            Self::Cache(cause) => cause.fmt(f),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Cache(cause)
    }
}

impl From<ureq::Error> for Failure {
    fn from(cause: ureq::Error) -> Self {
        use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Timeout};
        match cause {
            Timeout(_) => Self::Connection("the server went silent for longer than the timeout".into()),
            // This is how rustls reports a certificate that it does not trust.
            Io(cause) if cause.kind() == io::ErrorKind::InvalidData => Self::Permanent(cause.to_string()),
            Io(cause) => Self::Connection(cause.to_string()),
            ConnectProxyFailed(_) | ConnectionFailed | HostNotFound | Protocol(_) => {
                Self::Connection(cause.to_string())
            }
            _ => Self::Permanent(cause.to_string()),
        }
    }
}
