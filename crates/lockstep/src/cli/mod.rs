//! The command line: arguments, messages and exit codes. Results go to standard output, and all else to standard error.

mod bench;
mod check;
mod console;
mod doctor;
mod export;
mod generate;
mod inspect;
mod matrix;
mod reports;
mod tokenize;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use lockstep_error::{Error, ErrorKind, Result};

use console::Console;

/// Converts PyTorch transformer checkpoints to ONNX, and proves the result against libtorch.
#[derive(Parser)]
#[command(name = "lockstep", version, after_help = OVERVIEW)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Show only results and errors
    #[arg(short, long, global = true, help_heading = None)]
    quiet: bool,
}

const OVERVIEW: &str = "\
Examples:
  lockstep convert google-bert/bert-base-uncased out/
  lockstep verify google-bert/bert-base-uncased out/ --text \"Hello, my dog is cute\"

Exit codes: 0 done and in parity, 1 not in parity, 2 bad usage or input, 3 the environment failed.";

#[derive(Subcommand)]
enum Command {
    Convert(export::Convert),
    Verify(export::Verify),
    Record(export::Record),
    Check(check::Check),
    Tokenize(tokenize::Tokenize),
    Generate(generate::Generate),
    Inspect(inspect::Inspect),
    Bench(bench::Bench),
    Doctor(doctor::Doctor),
    /// Print a script of completions for a shell
    #[command(
        after_help = "Examples:\n  lockstep completions bash > ~/.local/share/bash-completion/completions/lockstep"
    )]
    Completions {
        shell: clap_complete::Shell,
    },
}

/// How a command ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

/// What shells report for a process that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if matches!(
        arguments.command,
        Command::Verify(_) | Command::Check(_) | Command::Convert(export::Convert { no_verify: false, .. })
    ) {
        lockstep_runtimes::restart_with_huge_pages();
    }
    lockstep_text::silence_guarded_panics();
    let console = Console::new(arguments.quiet);
    // Without a handler, the next conversion into the folder sweeps up instead.
    ctrlc::set_handler(|| crate::publish::abandon_and_exit(INTERRUPTED)).ok();
    let exit = run(arguments.command, &console).unwrap_or_else(|error| console.fail(&error));
    ExitCode::from(exit as u8)
}

fn run(command: Command, console: &Console) -> Result<Exit> {
    match command {
        Command::Convert(command) => return command.run(console),
        Command::Verify(command) => return command.run(console),
        Command::Check(command) => return command.run(console),
        Command::Doctor(command) => return command.run(console),
        Command::Record(command) => command.run(console),
        Command::Tokenize(command) => command.run(console),
        Command::Generate(command) => command.run(console),
        Command::Inspect(command) => command.run(console),
        Command::Bench(command) => command.run(console),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lockstep", &mut script);
            console.stream(&script)
        }
    }
    .map(|()| Exit::Done)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_commands_help_has_an_example() {
        Arguments::command().debug_assert();
        for command in Arguments::command().get_subcommands() {
            let example = format!("Examples:\n  lockstep {}", command.get_name());
            assert!(command.get_after_help().is_some_and(|help| help.to_string().starts_with(&example)), "{example}");
        }
    }
}
