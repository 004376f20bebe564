//! Runs other programs, showing each command line first.

use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};

/// Runs a command that has to succeed.
pub fn run(command: &mut Command) -> Result<()> {
    let status = status(command)?;
    ensure!(status.success(), "`{}` failed ({status})", command_line(command));
    Ok(())
}

/// Runs a command whose exit code is the task's answer.
pub fn exit_code(command: &mut Command) -> Result<ExitCode> {
    let status = status(command)?;
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    code.map(ExitCode::from).with_context(|| format!("`{}` crashed ({status})", command_line(command)))
}

fn status(command: &mut Command) -> Result<ExitStatus> {
    eprintln!("$ {}", command_line(command));
    // Otherwise ONNX Runtime, in any program that loads it, stores a device id and reports over the network.
    command.env("ORT_DISABLE_TELEMETRY", "1");
    command.status().with_context(|| format!("cannot run {}", command.get_program().display()))
}

fn command_line(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_stem();
    program.into_iter().chain(command.get_args()).map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
