//! `cargo xtask parity`.

use std::env;
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::{build, process, test, workspace};

#[derive(clap::Args)]
#[command(override_usage = "cargo xtask parity [--real] [FILTER]... [OPTIONS OF lockstep check]")]
pub struct Args {
    /// Add the models that are downloaded from the Hub, and hold each to transformers too
    #[arg(long)]
    real: bool,
    /// Names of the rows to run. From the first other option on, arguments go to `lockstep check`
    #[arg(value_name = "FILTER", allow_hyphen_values = true)]
    rest: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let lockstep = build::run()?;
    // The command stays in the user's folder, where a relative `--report` belongs.
    let matrix = workspace::root().join("lockstep.toml");
    let matrix = matrix.strip_prefix(env::current_dir()?).unwrap_or(&matrix);
    let (options, mut check) = (args.check_options(), Command::new(lockstep));
    if options.windows(2).any(|pair| pair == ["--tag", "real"]) {
        // Those rows are held to transformers too, which `lockstep` takes from the active environment.
        let python = test::reference_python()?;
        check.envs(python.ancestors().nth(2).map(|environment| ("VIRTUAL_ENV", environment)));
    }
    process::exit_code(check.arg("check").arg(matrix).args(options))
}

impl Args {
    fn check_options(&self) -> Vec<&str> {
        // After a filter, clap leaves `--real` among the rest.
        let (real, rest): (Vec<_>, Vec<_>) = self.rest.iter().map(String::as_str).partition(|&arg| arg == "--real");
        let (filters, others) = rest.split_at(rest.iter().take_while(|arg| !arg.starts_with('-')).count());

        let mut options = if self.real || !real.is_empty() { vec!["--tag", "real"] } else { Vec::new() };
        options.extend(filters.iter().flat_map(|filter| ["--only", filter]));
        options.extend(others);
        options
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::Task;

    #[test]
    fn arguments_become_options_of_check() {
        for (typed, expected) in [
            ("", ""),
            ("--real", "--tag real"),
            ("bert gpt2", "--only bert --only gpt2"),
            ("bert --real gpt2", "--tag real --only bert --only gpt2"),
            ("--real bert --report out.json", "--tag real --only bert --report out.json"),
            ("--report out.json --real", "--tag real --report out.json"),
        ] {
            let Task::Parity(args) = Task::parse_from(format!("xtask parity {typed}").split_whitespace()) else {
                panic!("{typed} is another task");
            };
            assert_eq!(args.check_options().join(" "), expected);
        }
    }
}
