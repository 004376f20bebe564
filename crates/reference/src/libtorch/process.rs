//! The worker's process: where its executable is, how it starts, and what to say when it dies.

use std::env;
use std::env::consts::EXE_SUFFIX;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use lockstep_error::{Error, Result};

use lockstep_runtimes::{Found, Origin, Runtime, load_libtorch_from, tune_for_tensors};
use lockstep_wire::{self as wire, Call, Named, Reply, Served};

/// Names the worker's executable, for programs that use Lockstep as a library.
pub const WORKER_VARIABLE: &str = "LOCKSTEP_WORKER";

/// All that it takes to start the worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    program: PathBuf,
    libtorch: PathBuf,
    threads: Option<usize>,
    /// The libtorch, in words.
    pub(crate) library: String,
}

impl Launch {
    pub fn new(program: PathBuf, libtorch: Found, threads: Option<usize>) -> Self {
        let library = match libtorch.origin {
            Origin::Cache => format!("libtorch {}", Runtime::Libtorch.version()),
            Origin::Variable(_) => format!("libtorch at {}", libtorch.path.display()),
        };
        Self { program, libtorch: libtorch.path, threads, library }
    }
}

/// Looks at [`WORKER_VARIABLE`], then beside this program, then above it (where cargo leaves it for tests), then
/// along `PATH`.
pub fn find_worker() -> Option<PathBuf> {
    if let Some(path) = env::var_os(WORKER_VARIABLE).filter(|path| !path.is_empty()) {
        return Some(path.into());
    }
    let own = env::current_exe().and_then(|path| path.canonicalize()).unwrap_or_default();
    let in_cargo = own.parent().is_some_and(|folder| folder.ends_with("deps") || folder.ends_with("examples"));
    let near = own.ancestors().skip(1).take(if in_cargo { 2 } else { 1 }).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = near.chain(env::split_paths(&path).filter(|folder| folder.is_absolute()));
    folders.map(|folder| folder.join(format!("lockstep-torch{EXE_SUFFIX}"))).find(|file| file.is_file())
}

/// Processes that wait for another model. Nothing unless [`keep_workers`] was called.
static IDLE: Mutex<Option<Vec<(Launch, Process)>>> = Mutex::new(None);

pub fn keep_workers() {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert_default();
}

pub struct Process {
    child: Child,
    requests: ChildStdin,
    replies: BufReader<ChildStdout>,
    /// Its standard error. A pipe could fill up while we wait for a reply.
    log: File,
}

impl Process {
    pub fn start(launch: &Launch) -> Result<Self> {
        if let Some(idle) = &mut *IDLE.lock().unwrap_or_else(PoisonError::into_inner)
            && let Some(at) = idle.iter().position(|(own, _)| own == launch)
        {
            return Ok(idle.swap_remove(at).1);
        }
        let log = tempfile::tempfile().map_err(Error::temporary)?;
        let start = || {
            let mut command = Command::new(&launch.program);
            load_libtorch_from(&mut command, &launch.libtorch);
            command.arg(wire::BUILD).args(launch.threads.map(|threads| threads.to_string()));
            tune_for_tensors(&mut command);
            let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?).spawn()?;
            let (requests, replies) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
            // At the usual 64 KiB, the two processes spend longer waking each other than copying.
            #[cfg(target_os = "linux")]
            for pipe in [std::os::fd::AsFd::as_fd(&requests), std::os::fd::AsFd::as_fd(&replies)] {
                rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20).ok();
            }
            io::Result::Ok(Self { child, requests, replies: BufReader::new(replies), log })
        };
        start().map_err(|cause| {
            Error::environment(format!("cannot start {}: {cause}", launch.program.display()))
                .with_hint("run `lockstep doctor`")
        })
    }

    pub fn call(&mut self, call: &Call, batches: &[Named]) -> Result<Vec<Named>> {
        self.exchange(call, batches).map(|(_, batches)| batches)
    }

    pub fn exchange(&mut self, call: &Call, batches: &[Named]) -> Result<(Served, Vec<Named>)> {
        match wire::send(&mut self.requests, call, batches).and_then(|()| wire::receive::<Reply>(&mut self.replies)) {
            Ok((Ok(served), batches)) => {
                if matches!(call, Call::Run { arithmetic, .. } if arithmetic.is_fast()) {
                    match &served.without_onednn {
                        None => tracing::info!("libtorch ran its linear layers on oneDNN"),
                        Some(cause) => tracing::info!("libtorch ran its linear layers without oneDNN: {cause}"),
                    }
                }
                Ok((served, batches))
            }
            Ok((Err(problem), _)) if !matches!(call, Call::Parameters(_) | Call::Forward(_)) => {
                Err(Error::environment(format!("libtorch failed: {problem}")))
            }
            Ok((Err(problem), _)) => Err(Error::input(problem)),
            Err(_) => Err(self.post_mortem()),
        }
    }

    /// Ends the process, unless processes are reused.
    pub fn release(mut self, launch: &Launch) {
        if let Some(idle) = &mut *IDLE.lock().unwrap_or_else(PoisonError::into_inner) {
            idle.extend(self.call(&Call::Reset, &[]).ok().map(|_| (launch.clone(), self)));
            return;
        }
        // The system takes a while to free its memory, and nobody needs to wait for that.
        self.child.kill().ok();
        std::thread::Builder::new().spawn(|| drop(self)).ok();
    }

    fn post_mortem(&mut self) -> Error {
        self.child.kill().ok();
        let status = self.child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string());
        let log = self.log.rewind().and_then(|()| io::read_to_string(&self.log)).unwrap_or_default();
        Error::environment(format!("the libtorch worker stopped ({status}) {}", log.trim()).trim_end())
            .with_hint("if it was killed, memory ran out; otherwise `lockstep doctor` shows which libtorch it loads")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
