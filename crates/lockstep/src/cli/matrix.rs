//! `lockstep.toml`: a matrix of checks. A check's keys are the command line's flags, and are parsed as those.
//!
//! Users commit these files, so every released format version must keep opening. `docs/ci.md` describes it.

use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};
use lockstep_error::{Error, Result};
use serde::Deserialize;
use toml::{Table, Value};

use crate::{CheckOptions, ExportOptions, Model};

const VERSION: i64 = 1;
const MOST_ROWS: usize = 10_000;
/// Each key that takes a list to cross with the others, and the key that each of its items is a value of.
const AXES: [(&str, &str); 5] =
    [("models", "model"), ("exports", "export"), ("tasks", "task"), ("opsets", "opset"), ("dtypes", "dtype")];
/// Relative to the file.
const PATHS: [&str; 4] = ["export", "samples", "case", "ort-library"];
/// The same where they exist there, and otherwise Hub ids.
const SOURCES: [&str; 4] = ["model", "config", "tokenizer", "base"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<i64>,
    /// Keys for every check that does not set them.
    #[serde(default)]
    defaults: Table,
    #[serde(default)]
    check: Vec<Table>,
}

/// One conversion with its check, or the check of an existing export.
#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct Row {
    #[arg(long = "name", id = "row")]
    pub name: String,
    /// A row with tags runs only when one of them is asked for.
    #[arg(long)]
    pub tags: Vec<String>,
    /// Whether it is skipped, and not an error, when its model cannot be fetched.
    #[arg(long)]
    pub optional: bool,
    #[arg(long, conflicts_with_all = ["opset", "optimize", "sequence_length", "input_type", "dtype", "layout"])]
    pub export: Option<PathBuf>,
    #[command(flatten)]
    pub model: Model,
    #[command(flatten)]
    pub convert: ExportOptions,
    #[command(flatten)]
    pub check: CheckOptions,
}

pub fn read(path: &Path) -> Result<Vec<Row>> {
    let problem = |problem: String| Error::input(problem).within(path.display());
    let file: File = toml::from_str(&lockstep_files::read_text(path)?)
        .map_err(|cause| problem(cause.to_string().trim_end().into()))?;
    if let Some(version) = file.version.filter(|&version| version != VERSION) {
        return Err(problem(format!("it has version {version}, and this Lockstep reads {VERSION}"))
            .with_hint("upgrade Lockstep"));
    }
    let mut rows = Vec::new();
    for (at, check) in file.check.into_iter().enumerate() {
        let within = |cause| problem(format!("check {}: {cause}", at + 1));
        for (label, keys) in cross(overlay(&file.defaults, check), MOST_ROWS - rows.len()).map_err(within)? {
            rows.push(row(&label, keys, path.parent().unwrap_or(Path::new(""))).map_err(within)?);
        }
    }
    if rows.is_empty() { Err(problem("there is no [[check]]".into())) } else { Ok(rows) }
}

/// Keys are spelled with hyphens or underscores, and in the singular or the plural.
fn overlay(below: &Table, above: Table) -> Table {
    let spelled =
        |table: Table| table.into_iter().map(|(key, value)| (key.replace('_', "-"), value)).collect::<Table>();
    let (mut all, above) = (spelled(below.clone()), spelled(above));
    for (plural, singular) in
        AXES.iter().filter(|(plural, singular)| above.contains_key(*plural) || above.contains_key(*singular))
    {
        all.retain(|key, _| key != *plural && key != *singular);
    }
    all.extend(above);
    all
}

/// Each combination, with the words that tell it from the others.
fn cross(mut keys: Table, most: usize) -> Result<Vec<(Vec<String>, Table)>, String> {
    let mut axes = Vec::new();
    for (key, singular) in AXES.into_iter().chain([("options", "")]) {
        let Some(list) = keys.remove(key) else { continue };
        let items = list
            .as_array()
            .filter(|items| !items.is_empty())
            .ok_or_else(|| format!("{key} must be a list with something in it"))?;
        if keys.contains_key(singular) {
            return Err(format!("it has both {singular} and {key}"));
        }
        let as_keys = |item: &Value| match item {
            Value::Table(options) if singular.is_empty() => Ok(options.clone()),
            _ if singular.is_empty() => Err("each of options must be a table".to_owned()),
            _ => Ok(Table::from_iter([(singular.to_owned(), item.clone())])),
        };
        axes.push(items.iter().map(as_keys).collect::<Result<Vec<_>, _>>()?);
    }
    if axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.len())) > most {
        return Err(format!("the matrix has over {MOST_ROWS} rows"));
    }
    let word = |(key, value): (&String, &Value)| match key.as_str() {
        "model" => None,
        "task" | "dtype" | "export" => Some(text(value)),
        _ if *value == Value::Boolean(true) => Some(key.clone()),
        _ => Some(format!("{key}={}", text(value))),
    };
    Ok(axes.iter().fold(vec![(Vec::new(), keys)], |rows, axis| {
        let combine = |(label, keys): &(Vec<String>, Table), item: &Table| {
            (label.iter().cloned().chain(item.iter().filter_map(word)).collect(), overlay(keys, item.clone()))
        };
        rows.iter().flat_map(|row| axis.iter().map(move |item| combine(row, item))).collect()
    }))
}

fn row(label: &[String], mut keys: Table, folder: &Path) -> Result<Row, String> {
    let model = keys.get("model").map(text).ok_or("it has no model")?;
    let short = model.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
    let name = [keys.get("name").map_or(short, text)].into_iter().chain(label.to_vec()).collect::<Vec<_>>().join(" ");
    keys.insert("name".into(), name.into());

    let (command, mut arguments, mut model) = (Row::command(), Vec::new(), model);
    for (key, value) in &keys {
        let flag = command.get_arguments().find(|flag| flag.get_long() == Some(key));
        let is_switch = flag.is_some_and(|flag| !flag.get_action().takes_values());
        for value in values(key, value)? {
            let on_disk = folder.join(&value);
            let is_path = PATHS.contains(&key.as_str())
                || (SOURCES.contains(&key.as_str()) && (on_disk.exists() || value.starts_with('.')));
            let value = if is_path { on_disk.display().to_string() } else { value };
            match value.as_str() {
                _ if key == "model" => model = value,
                "true" if is_switch => arguments.push(format!("--{key}")),
                "false" if is_switch => {}
                _ => arguments.push(format!("--{key}={value}")),
            }
        }
        if flag.is_none() && key != "model" {
            return Err(format!("{key} is not a known key; the keys are named like the flags of `lockstep convert`"));
        }
    }
    let first_paragraph = |error: clap::Error| {
        error.to_string().split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").to_owned()
    };
    Row::try_parse_from(arguments.into_iter().chain(["--".into(), model])).map_err(first_paragraph)
}

/// A list repeats its flag, and a table gives `KEY=VALUE` for each of its entries.
fn values(key: &str, value: &Value) -> Result<Vec<String>, String> {
    let entry = |(name, value): (&String, &Value)| match key {
        "tolerance" => {
            let crate::Tolerance { rtol, atol } =
                value.clone().try_into().map_err(|cause| format!("tolerance.{name}: {cause}"))?;
            let [rtol, atol] = [rtol, atol].map(|number| number.map(|number| number.to_string()).unwrap_or_default());
            Ok(format!("{name}={rtol},{atol}"))
        }
        _ => Ok(format!("{name}={}", text(value))),
    };
    match value {
        Value::Array(_) if key == "model" => Err("model takes one name, and models a list".into()),
        Value::Array(items) => Ok(items.iter().map(text).collect()),
        Value::Table(entries) => entries.iter().map(entry).collect(),
        other => Ok(vec![text(other)]),
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| serde_json::to_string(value).unwrap_or_default(), String::from)
}
