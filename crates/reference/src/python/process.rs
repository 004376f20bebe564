//! Finds Python, starts it on the modules that are built into this program, and ends it with all that it started.

use std::collections::BTreeSet;
use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use lockstep_error::{Error, Result};
use lockstep_runtimes::{PYTHON, VENV_PYTHON, tune_for_tensors};

/// The part of the Python package that serves a model, so that the package need not be installed.
const MODULES: [(&str, &str); 7] = [
    ("_channel", include_str!("../../../../python/lockstep/_channel.py")),
    ("_load", include_str!("../../../../python/lockstep/_load.py")),
    ("_model", include_str!("../../../../python/lockstep/_model.py")),
    ("_server", include_str!("../../../../python/lockstep/_server.py")),
    ("_trace", include_str!("../../../../python/lockstep/_trace.py")),
    ("_transformers", include_str!("../../../../python/lockstep/_transformers.py")),
    ("_worker", include_str!("../../../../python/lockstep/_worker.py")),
];
const BOOTSTRAP: &str = include_str!("../../../../python/bootstrap.py");

/// The ids of the processes that have not been waited for.
static RUNNING: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn running() -> MutexGuard<'static, BTreeSet<u32>> {
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a program that is being interrupted. A Python that is missed ends by itself when its pipe closes.
pub fn stop_all() {
    running().iter().copied().for_each(kill_group);
}

pub struct Process {
    child: Child,
    program: PathBuf,
}

impl Process {
    pub fn start(python: Option<&Path>) -> Result<(Self, ChildStdin, ChildStdout)> {
        let program = interpreter(python);
        tracing::debug!("Python is {}", program.display());
        let mut command = Command::new(&program);
        // -B keeps `__pycache__` out of the user's folders.
        command.args(["-B", "-c", BOOTSTRAP]).stdin(Stdio::piped()).stdout(Stdio::piped());
        tune_for_tensors(&mut command);
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let child = command.spawn().map_err(|cause| {
            Error::environment(format!("cannot start {}: {cause}", program.display()))
                .with_hint("pass --python with a Python that has torch")
        })?;
        running().insert(child.id());

        let mut process = Self { child, program };
        let (requests, replies) = process.send_modules().map_err(|_| process.post_mortem())?;
        Ok((process, requests, replies))
    }

    fn send_modules(&mut self) -> io::Result<(ChildStdin, ChildStdout)> {
        let pipes = self.child.stdin.take().zip(self.child.stdout.take());
        let (mut requests, replies) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        writeln!(requests, "{}", serde_json::json!(MODULES))?;
        Ok((requests, replies))
    }

    pub fn post_mortem(&mut self) -> Error {
        let status = self.stop();
        Error::environment(format!("{} stopped ({status})", self.program.display()))
            .with_hint("it must be Python 3.10 or later; if it was killed, memory may have run out")
    }

    /// Returns how it ended.
    fn stop(&mut self) -> String {
        if running().remove(&self.child.id()) {
            kill_group(self.child.id());
            self.child.kill().ok();
        }
        self.child.wait().map_or_else(|cause| cause.to_string(), |status| status.to_string())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The one that the user named, else that of the active environment, else the one on `PATH`.
fn interpreter(named: Option<&Path>) -> PathBuf {
    // conda on Windows keeps it at the top.
    let inside = |folder: &Path| {
        [VENV_PYTHON, "python.exe"].map(|name| folder.join(name)).into_iter().find(|file| file.is_file())
    };
    if let Some(named) = named {
        return inside(named).unwrap_or(named.into());
    }
    let active =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).filter(|folder| !folder.is_empty());
    active.into_iter().find_map(|folder| inside(folder.as_ref())).unwrap_or(PYTHON.into())
}

#[cfg(unix)]
fn kill_group(leader: u32) {
    use rustix::process::{Pid, Signal, kill_process_group};
    if let Some(leader) = i32::try_from(leader).ok().and_then(Pid::from_raw) {
        kill_process_group(leader, Signal::KILL).ok();
    }
}

#[cfg(not(unix))]
fn kill_group(leader: u32) {
    Command::new("taskkill").args(["/F", "/T", "/PID", &leader.to_string()]).output().ok();
}
