//! The pipes to Python. Each message is a safetensors file with JSON in its metadata.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use lockstep_error::{Error, Result};
use lockstep_interface::{Arrays, safetensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::process::Process;

/// Starts each message, with its length, so that whatever else gets printed into a pipe can be skipped.
const START: &str = "lockstep-message ";
const METADATA_KEY: &str = "message";

/// By the interpreter that the user named. Nothing unless [`keep_connections`] was called.
static KEPT: Mutex<Option<HashMap<Option<PathBuf>, Connection>>> = Mutex::new(None);

pub fn keep_connections() {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default();
}

/// Clones share the pipes. A Python that was started for them ends with the last.
#[derive(Clone)]
pub struct Connection(Arc<Mutex<Pipes>>);

struct Pipes {
    requests: Box<dyn Write + Send>,
    replies: Box<dyn BufRead + Send>,
    /// Nothing if Python started this program.
    process: Option<Process>,
    is_broken: bool,
}

/// What Python raised in place of a reply.
#[derive(Deserialize)]
pub(super) struct Exception {
    pub summary: String,
    traceback: String,
    /// Its class, and those that it derives from.
    types: Vec<String>,
}

impl Connection {
    /// `python` is an interpreter or an environment's folder. Unless given, it is the active environment.
    pub fn start(python: Option<&Path>) -> Result<Self> {
        let (process, requests, replies) = Process::start(python)?;
        Ok(Self::over(requests, replies, Some(process)))
    }

    /// The same, for a caller that only has transformers load checkpoints. After [`reuse_processes`], a run of many
    /// checks then imports it once. A user's own code gets a Python of its own, since it may change anything.
    ///
    /// [`reuse_processes`]: crate::reuse_processes
    pub fn start_or_reuse(python: Option<&Path>) -> Result<Self> {
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(kept) = kept.as_mut() else { return Self::start(python) };
        // One that has died is forgotten, and one that has another clone is in use.
        kept.retain(|_, connection| connection.0.try_lock().is_ok_and(|pipes| !pipes.is_broken));
        let key = python.map(Path::to_owned);
        if let Some(idle) = kept.get(&key).filter(|connection| Arc::strong_count(&connection.0) == 1) {
            return Ok(idle.clone());
        }
        let connection = Self::start(python)?;
        kept.insert(key, connection.clone());
        Ok(connection)
    }

    /// To the Python that started this program, over standard input and output.
    pub fn to_parent() -> Self {
        Self::over(io::stdout(), io::stdin(), None)
    }

    fn over(
        requests: impl Write + Send + 'static,
        replies: impl Read + Send + 'static,
        process: Option<Process>,
    ) -> Self {
        let pipes = Pipes {
            requests: Box::new(requests),
            replies: Box::new(BufReader::new(replies)),
            process,
            is_broken: false,
        };
        Self(Arc::new(Mutex::new(pipes)))
    }

    pub fn send(&self, message: &impl Serialize, arrays: &Arrays) -> Result<()> {
        let text = serde_json::to_string(message).map_err(Error::input)?;
        let metadata = HashMap::from([(METADATA_KEY.into(), text)]);
        let file = ::safetensors::serialize(arrays, Some(metadata)).map_err(Error::environment)?;
        let mut pipes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        pipes.write(&file).map_err(|_| pipes.post_mortem())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> Result<(T, Arrays)> {
        let mut pipes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let file = pipes.read().map_err(|_| pipes.post_mortem())?;
        let (_, metadata) = ::safetensors::SafeTensors::read_metadata(&file).map_err(garbled)?;
        let text = metadata.metadata().as_ref().and_then(|all| all.get(METADATA_KEY));
        let message = lockstep_files::parse_json(text.ok_or_else(|| garbled("it has no text"))?).map_err(garbled)?;
        Ok((message, safetensors::arrays(&::safetensors::SafeTensors::deserialize(&file).map_err(garbled)?)?))
    }

    /// The inner error is what Python raised.
    pub(super) fn call<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        arrays: &Arrays,
    ) -> Result<Result<(T, Arrays), Exception>> {
        self.send(request, arrays)?;
        let (mut reply, arrays): (serde_json::Value, _) = self.receive()?;
        Ok(match reply.get_mut("exception") {
            Some(exception) => Err(serde_json::from_value(exception.take()).map_err(garbled)?),
            None => Ok((serde_json::from_value(reply).map_err(garbled)?, arrays)),
        })
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Connection")
    }
}

impl Pipes {
    fn write(&mut self, file: &[u8]) -> io::Result<()> {
        self.requests.write_all(format!("\n{START}{}\n", file.len()).as_bytes())?;
        self.requests.write_all(file)?;
        self.requests.flush()
    }

    fn read(&mut self) -> io::Result<Vec<u8>> {
        for line in self.replies.by_ref().split(b'\n') {
            if let Some(length) = String::from_utf8_lossy(&line?).strip_prefix(START) {
                let mut file = vec![0; length.parse().map_err(io::Error::other)?];
                return self.replies.read_exact(&mut file).map(|()| file);
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    fn post_mortem(&mut self) -> Error {
        self.is_broken = true;
        match &mut self.process {
            Some(process) => process.post_mortem(),
            None => Error::environment("the Python that started this program has gone"),
        }
    }
}

impl Exception {
    /// `doing` is what raised it, such as "loading the model".
    pub fn into_error(self, doing: &str) -> Error {
        let message = format!("{doing} raised {}\n{}", self.first_line(), self.traceback);
        let is = |kind: &str| self.types.iter().any(|own| own == kind);
        if is("ImportError") {
            Error::environment(message).with_hint("install what is missing, or pass --python with a Python that has it")
        } else if is("MemoryError") || self.summary.contains("can't allocate memory") {
            Error::environment(message)
        } else {
            Error::input(message)
        }
    }

    pub fn first_line(&self) -> &str {
        self.summary.lines().next().unwrap_or_default()
    }
}

fn garbled(cause: impl fmt::Display) -> Error {
    Error::environment(format!("a message from Python cannot be read: {cause}"))
}
