//! Carries out one call of the Python package, whose keywords are the keys of a check in `lockstep.toml`.

use std::path::PathBuf;
use std::time::Instant;

use lockstep_error::{Error, ErrorKind, Result};
use lockstep_interface::Arrays;
use lockstep_reference::python::Connection;
use lockstep_verify::report::{Format, Report, Row};
use serde::Deserialize;
use serde_json::{Value, json};
use toml::Table;

use crate::options::keys::{Options, take};
use crate::report::ReportFile;
use crate::{CheckOptions, ExportOptions};

/// Of the messages. `python/lockstep/_command.py` has the same.
const VERSION: u64 = 1;
/// The flags that can be repeated also go by these, since Python passes them lists.
const PLURALS: [&str; 6] = ["texts", "heads", "renames", "tolerances", "provider-options", "reports"];

#[derive(Deserialize)]
struct Call {
    command: Command,
    model: String,
    /// The folder to write, the export to check or the recording to write.
    path: PathBuf,
    options: Table,
    /// Whether the caller has a module to serve.
    is_live: bool,
    /// The caller's interpreter.
    python: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Command {
    Convert,
    Verify,
    Record,
    Compare,
}

/// The keywords that are flags of one command, and no options of the library.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct CommandKeys {
    no_verify: bool,
    export: Option<PathBuf>,
    report: Vec<PathBuf>,
    quiet: bool,
}

/// Reads the call from standard input, and answers on standard output. The error is only for a caller that has gone.
pub fn serve_python_call() -> Result<()> {
    let connection = Connection::to_parent();
    let (request, _): (Value, _) = connection.receive()?;
    let result = read(request).and_then(|call| call.run(&connection)).unwrap_or_else(|error| {
        let hint = error.hint().map(|hint| format!("\nhint: {hint}")).unwrap_or_default();
        json!({"error": format!("{error}{hint}"), "is_input": error.kind() == ErrorKind::Input})
    });
    connection.send(&result, &Arrays::new())
}

fn read(request: Value) -> Result<Call> {
    if request["version"] != VERSION {
        return Err(Error::environment("the lockstep package and the lockstep program are of different releases")
            .with_hint("install the wheel again, which holds both"));
    }
    serde_json::from_value(request)
        .map_err(|cause| Error::input(format!("an option has a value that no flag takes: {cause}")))
}

impl Call {
    fn run(self, connection: &Connection) -> Result<Value> {
        let (start, command) = (Instant::now(), self.command);
        let mut keys = Table::new();
        for (keyword, value) in self.options {
            let key = keyword.replace('_', "-");
            let key = key.strip_suffix('s').filter(|_| PLURALS.contains(&key.as_str())).unwrap_or(&key);
            if key == "model" || keys.insert(key.into(), value).is_some() {
                return Err(Error::input(format!("{key} is given twice")));
            }
        }
        keys.insert("model".into(), self.model.into());
        let own: CommandKeys = take(&mut keys)?;
        let is_converted = command == Command::Convert || (command == Command::Record && own.export.is_none());
        let Options { mut model, convert, check } = Options::take_all(&mut keys, !is_converted)?;
        own.check_combination(command, is_converted || convert == ExportOptions::default(), &check)?;
        model.source.live = self.is_live.then(|| connection.clone());
        model.source.progress = !own.quiet;
        let files = own.report.iter().map(ReportFile::new).collect::<Result<Vec<_>>>()?;
        let by_layer = files.iter().any(ReportFile::shows_layers);
        let check = CheckOptions {
            python: check.python.clone().or(Some(self.python)),
            by_layer,
            hashes: !files.is_empty(),
            ..check
        };

        let (report, warnings) = match (command, &own.export) {
            (Command::Convert, _) => {
                let mut done = crate::convert(&model, &self.path, &convert, (!own.no_verify).then_some(&check))?;
                if let Some(report) = done.report.as_ref().filter(|report| !report.passed) {
                    done.warnings.push(format!(
                        "nothing was written to {}: {}",
                        self.path.display(),
                        report.headline()
                    ));
                }
                (done.report, done.warnings)
            }
            (Command::Record, None) => (None, crate::record(&model, &self.path, &convert, &check)?),
            (Command::Record, Some(export)) => (None, crate::record_for_export(&model, &self.path, export, &check)?),
            (Command::Compare, _) if !self.is_live => (Some(crate::compare(&model, &self.path, &check)?), Vec::new()),
            (Command::Verify | Command::Compare, _) => (Some(crate::verify(&model, &self.path, &check)?), Vec::new()),
        };
        let report = report.map(|report| deliver(report, &files, start.elapsed().as_secs_f64())).transpose()?;
        Ok(json!({"report": report, "warnings": warnings}))
    }
}

impl CommandKeys {
    fn check_combination(&self, command: Command, export_options_apply: bool, check: &CheckOptions) -> Result<()> {
        let asks_for_check = !self.report.is_empty() || check.asks_for_a_check();
        let problem = if !export_options_apply {
            "opset, optimize, sequence_length, input_type, layout and force shape an export, and this one exists"
        } else if self.no_verify && (command != Command::Convert || asks_for_check) {
            "no_verify is for convert, without the options of a check"
        } else if self.export.is_some() && command != Command::Record {
            "export is for record"
        } else if !self.report.is_empty() && command == Command::Record {
            "record makes no report"
        } else {
            return Ok(());
        };
        Err(Error::input(problem))
    }
}

/// Writes the `files`, and gives the forms that Python shows.
fn deliver(report: Report, files: &[ReportFile], seconds: f64) -> Result<Value> {
    for file in files {
        file.write(&report, seconds)?;
    }
    let text = report.to_string();
    let rows = [Row::of(report.export.clone(), report, seconds)];
    Ok(json!({"fields": Format::Json.render(&rows, true)?, "text": text, "html": Format::Html.render(&rows, true)?}))
}
