//! The `lockstep` command: flags, messages, signals and exit codes around the library.
//!
//! Results go to standard output, and all else to standard error.

mod commands;
mod console;
mod flags;
mod progress;
mod reports;
mod signals;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use lockstep::{Error, ErrorKind, Result};

use console::Console;

/// Converts PyTorch transformer checkpoints to ONNX, and proves the result against libtorch.
#[derive(Parser)]
#[command(name = "lockstep", version, after_help = OVERVIEW)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Show only results and errors, without routine notes
    #[arg(short, long, global = true, help_heading = None)]
    quiet: bool,
    /// Log each step, the shortcuts taken, and ONNX Runtime's own messages
    #[arg(short, long, global = true, conflicts_with = "quiet", help_heading = None)]
    verbose: bool,
}

const OVERVIEW: &str = "\
Examples:
  lockstep convert google-bert/bert-base-uncased out/
  lockstep verify google-bert/bert-base-uncased out/ --text \"Hello, my dog is cute\"

Exit codes: 0 done and in parity, 1 not in parity, 2 bad usage or input, 3 the environment failed.";

#[derive(Subcommand)]
enum Command {
    Convert(commands::Convert),
    Verify(commands::Verify),
    Compare(commands::Compare),
    Record(commands::Record),
    Check(commands::Check),
    Run(commands::Run),
    Tokenize(commands::Tokenize),
    Generate(commands::Generate),
    Inspect(commands::Inspect),
    Bench(commands::Bench),
    Doctor(commands::Doctor),
    /// Print a script of completions for a shell
    #[command(
        after_help = "Examples:\n  lockstep completions bash > ~/.local/share/bash-completion/completions/lockstep"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
    /// What the Python package runs
    #[command(hide = true)]
    PythonCall,
}

/// How a command ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Done = 0,
    NotInParity = 1,
    BadInput = 2,
    Environment = 3,
}

impl Exit {
    fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Input => Self::BadInput,
            ErrorKind::Environment => Self::Environment,
        }
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::try_parse().unwrap_or_else(|error| exit_with_usage(&error));
    if arguments.command.runs_a_check() {
        lockstep_runtimes::restart_with_huge_pages();
    }
    lockstep_text::silence_guarded_panics();
    let console = Console::new(arguments.quiet, arguments.command.prints_json());
    if arguments.verbose {
        console::start_log();
    }
    lockstep::set_progress_display(progress::Terminal);
    signals::handle();
    let exit = arguments.command.run(&console).unwrap_or_else(|error| console.fail(&error));
    // One that was kept for further checks would end a moment later than this program.
    lockstep_reference::python::stop_all();
    ExitCode::from(exit as u8)
}

/// A program that asked for JSON gets its error in JSON too, though the flags could not be read.
fn exit_with_usage(error: &clap::Error) -> ! {
    if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
        let text = error.to_string();
        let message = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        Console::new(true, true).print_error_as_json(&Error::input(message));
    }
    error.exit()
}

impl Command {
    fn prints_json(&self) -> bool {
        match self {
            Self::Convert(command) => command.reports.json,
            Self::Verify(command) => command.flags.reports.json,
            Self::Compare(command) => command.flags.reports.json,
            Self::Check(command) => command.reports.json,
            Self::Run(command) => command.json,
            Self::Inspect(command) => command.json,
            Self::Bench(command) => command.json,
            _ => false,
        }
    }

    fn runs_a_check(&self) -> bool {
        match self {
            Self::Convert(convert) => !convert.no_verify,
            Self::Verify(_) | Self::Compare(_) | Self::Check(_) | Self::PythonCall => true,
            _ => false,
        }
    }

    fn run(self, console: &Console) -> Result<Exit> {
        match self {
            Self::Convert(command) => command.run(console),
            Self::Verify(command) => command.run(console),
            Self::Compare(command) => command.run(console),
            Self::PythonCall => lockstep::serve_python_call().map(|()| Exit::Done),
            Self::Record(command) => command.run(console),
            Self::Check(command) => command.run(console),
            Self::Run(command) => command.run(console),
            Self::Tokenize(command) => command.run(console),
            Self::Generate(command) => command.run(console),
            Self::Inspect(command) => command.run(console),
            Self::Bench(command) => command.run(console),
            Self::Doctor(command) => command.run(console),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "lockstep", &mut script);
                console.stream(&script)?;
                Ok(Exit::Done)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_commands_help_has_an_example() {
        Arguments::command().debug_assert();
        for command in Arguments::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let example = format!("Examples:\n  lockstep {}", command.get_name());
            assert!(command.get_after_help().is_some_and(|help| help.to_string().starts_with(&example)), "{example}");
        }
    }
}
