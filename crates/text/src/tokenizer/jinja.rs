//! Runs a chat template as transformers does, within a budget: a template is a program from someone else's folder.

use std::fmt::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use chrono::DateTime;
use minijinja::value::{Object, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State, Value};
use regex::Regex;

use super::config::Json;

const NAME: &str = "chat_template";
/// The longest templates in use have about 20 kB.
const MAX_SOURCE_BYTES: usize = 1 << 18;
/// What a template may write, and what its variables may hold at any moment.
const MAX_BYTES: usize = 1 << 23;
/// Each statement that loops or assigns costs a unit for each value in scope, and for each kilobyte of text in them.
/// A template in use spends a few thousand on a text.
const MAX_WORK: usize = 1 << 20;

/// The statements by which a template can repeat itself or keep a value, up to their closing delimiter.
const METERED_STATEMENT: &str =
    r#"(?s)(\{%[-+]?\s*(?:for|macro|call|set|with)\b(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"'])*?)([-+]?%\})"#;
/// transformers' own block, which marks what a model is trained on and prints its body.
const GENERATION_TAG: &str = r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})";

#[derive(Clone)]
pub struct Template {
    environment: Environment<'static>,
}

/// What one rendering has used so far.
#[derive(Debug, Default)]
struct Spent {
    work: AtomicUsize,
    output_bytes: AtomicUsize,
}

impl Object for Spent {}

impl Template {
    pub fn compile(source: &str) -> Result<Self, Error> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(failure(format!("it is over the limit of {} KiB", MAX_SOURCE_BYTES >> 10)));
        }
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", strftime_now);
        environment.add_filter("tojson", to_json);
        environment.add_filter("lockstep_meter", meter);
        environment.set_formatter(|output, state, value| {
            let text = match value.kind() {
                ValueKind::None => "None".to_owned(),
                ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
                _ => value.to_string(),
            };
            spend(&spent(state).output_bytes, text.len(), MAX_BYTES)?;
            Ok(output.write_str(&text)?)
        });
        environment.add_template_owned(NAME, with_meters(source)?)?;
        Ok(Self { environment })
    }

    pub fn render(&self, variables: &Json) -> Result<String, Error> {
        self.environment.get_template(NAME)?.render(variables)
    }
}

/// Puts a call of [`meter`] after each metered statement. The statement's closing delimiter moves to the end of the
/// call, so that white space is trimmed as before.
fn with_meters(source: &str) -> Result<String, Error> {
    let regex = |pattern| Regex::new(pattern).map_err(failure);
    let source = regex(GENERATION_TAG)?.replace_all(source, "${1}${2}with${3}");
    let metered = regex(METERED_STATEMENT)?.replace_all(&source, "${1}%}{% if 0 | lockstep_meter %}{% endif ${2}");
    Ok(metered.into_owned())
}

/// Charges for everything in scope, so that neither a long loop nor a value that doubles gets far.
fn meter(state: &State<'_, '_>, _: Value) -> Result<bool, Error> {
    let spent = spent(state);
    let mut unvisited: Vec<Value> = state.known_variables().iter().filter_map(|name| state.lookup(name)).collect();
    let held_bytes = AtomicUsize::new(0);
    while let Some(value) = unvisited.pop() {
        let bytes = value.as_str().map_or(0, str::len);
        spend(&held_bytes, bytes, MAX_BYTES)?;
        spend(&spent.work, 1 + (bytes >> 10), MAX_WORK)?;
        if matches!(value.kind(), ValueKind::Seq | ValueKind::Map) {
            for item in value.try_iter()? {
                spend(&spent.work, 1, MAX_WORK)?;
                unvisited.push(if value.kind() == ValueKind::Map { value.get_item(&item)? } else { item });
            }
        }
    }
    Ok(false)
}

fn spent(state: &State<'_, '_>) -> std::sync::Arc<Spent> {
    state.get_or_set_temp_object("lockstep_spent", Spent::default)
}

fn spend(counter: &AtomicUsize, amount: usize, limit: usize) -> Result<(), Error> {
    if counter.fetch_add(amount, Ordering::Relaxed) + amount > limit {
        return Err(failure("it runs too long, or makes too much text"));
    }
    Ok(())
}

/// minijinja's own filter escapes HTML, and Python's does not. Lists and maps, which Python spaces differently, only
/// arise with tools.
fn to_json(value: Value) -> Result<String, Error> {
    if matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) {
        return Err(failure("tojson of a list or a map is not implemented"));
    }
    serde_json::to_string(&value).map_err(failure)
}

/// In UTC.
fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", DateTime::<chrono::Utc>::from(SystemTime::now()).format(format))?;
    Ok(text)
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        let variables = serde_json::json!({"words": ["a<", " b "], "nothing": null});
        Template::compile(source)?.render(variables.as_object().unwrap())
    }

    #[test]
    fn metering_changes_no_output() {
        let source = "  {% for word in words if word != '%}' %}\n[{{ word.strip() | tojson }}]\n  {%- set last = word -%}  \n\
                      {% endfor %}\n{% macro twice(text) -%} {{ text * 2 }}{% endmacro %}\
                      {% generation %}{{ twice('x') }} {{ nothing }}{% endgeneration %}\n";
        assert_eq!(render(source).unwrap(), "[\"a<\"][\"b\"]xx None");
    }

    #[test]
    fn a_template_that_runs_away_is_stopped() {
        for source in [
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "{% set ns = namespace(s='x') %}{% for a in range(99) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}",
            "{% set ns = namespace(s=[1]) %}{% for a in range(99) %}{% set ns.s = [ns.s, ns.s] %}{% endfor %}",
            "{% macro grow(s) %}{{ grow(s ~ s) }}{% endmacro %}{{ grow('xxxxxxxx') }}",
            "{% macro fork(n) %}{% if n %}{{ fork(n - 1) }}{{ fork(n - 1) }}{% endif %}{% endmacro %}{{ fork(50) }}",
            "{% for a in range(99999) %}{{ 'x' * 999999 }}{% endfor %}",
        ] {
            let error = render(source).unwrap_err();
            assert!(format!("{error:#}").contains("too much text"), "{source}: {error}");
        }
    }
}
