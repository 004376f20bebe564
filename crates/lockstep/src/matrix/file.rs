//! Reads a `lockstep.toml`: applies its defaults, crosses its lists, and makes each combination an [`Entry`].
//!
//! Users commit these files, so every released format version must keep opening. `docs/ci.md` describes it.

use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use serde::Deserialize;
use toml::{Table, Value};

use super::Entry;
use crate::ExportOptions;
use crate::exports::hub_id;
use crate::options::keys::{Options, items_as_text, take, text};

const VERSION: i64 = 1;
const MAX_ROWS: usize = 10_000;

/// A key that takes a list to cross with the others.
struct MatrixAxis {
    plural: &'static str,
    /// The key that each item is a value of.
    singular: &'static str,
}

const AXES: [MatrixAxis; 5] = [
    MatrixAxis { plural: "models", singular: "model" },
    MatrixAxis { plural: "exports", singular: "export" },
    MatrixAxis { plural: "tasks", singular: "task" },
    MatrixAxis { plural: "opsets", singular: "opset" },
    MatrixAxis { plural: "dtypes", singular: "dtype" },
];
/// The last axis, whose items are tables of any keys.
const OPTIONS: &str = "options";
/// The keys whose entries add to those of the defaults.
const BOUNDS: [&str; 2] = ["min", "max"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MatrixFile {
    version: Option<i64>,
    /// Keys for every check that does not set them.
    #[serde(default)]
    defaults: Table,
    #[serde(default)]
    check: Vec<Table>,
}

/// The keys that are not options of a conversion or a check.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EntryKeys {
    name: Option<String>,
    tags: Vec<String>,
    optional: bool,
    export: Option<PathBuf>,
}

/// One item of each axis.
struct Combination {
    keys: Table,
    /// The words that tell it from the check's other combinations.
    label: Vec<String>,
}

pub fn read(path: &Path) -> Result<Vec<Entry>> {
    let text = lockstep_files::read_text(path)?;
    parse(&text, path.parent().unwrap_or(Path::new(""))).map_err(|error| error.within(path.display()))
}

fn parse(text: &str, folder: &Path) -> Result<Vec<Entry>> {
    let file: MatrixFile = toml::from_str(text).map_err(|cause| Error::input(cause.to_string().trim_end()))?;
    if let Some(version) = file.version.filter(|&version| version != VERSION) {
        let problem = format!("it has version {version}, and this Lockstep reads {VERSION}");
        return Err(Error::input(problem).with_hint("upgrade Lockstep"));
    }
    let mut entries = Vec::new();
    for (at, check) in file.check.into_iter().enumerate() {
        let within = |error: Error| error.within(format!("check {}", at + 1));
        for combination in cross(overlay(&file.defaults, check), MAX_ROWS - entries.len()).map_err(within)? {
            entries.push(combination.into_entry(folder).map_err(within)?);
        }
    }
    if entries.is_empty() { Err(Error::input("there is no [[check]]")) } else { Ok(entries) }
}

/// The keys of `above`, and those of `below` that it does not set under any spelling.
fn overlay(below: &Table, above: Table) -> Table {
    let hyphenated = |table: Table| table.into_iter().map(|(key, value)| (key.replace('_', "-"), value));
    let mut keys: Table = hyphenated(below.clone()).collect();
    for axis in AXES {
        if above.contains_key(axis.plural) || above.contains_key(axis.singular) {
            keys.remove(axis.plural);
            keys.remove(axis.singular);
        }
    }
    for (key, value) in hyphenated(above) {
        let merged = match keys.remove(&key) {
            Some(earlier) if BOUNDS.contains(&key.as_str()) => merge_bounds(earlier, value),
            _ => value,
        };
        keys.insert(key, merged);
    }
    keys
}

/// A gate from `below` stays unless `above` bounds the same name, or is empty.
fn merge_bounds(below: Value, above: Value) -> Value {
    let (mut merged, above) = (items_as_text(below), items_as_text(above));
    let name = |bound: &str| bound.split('=').next().map(|name| name.trim().to_lowercase());
    merged.retain(|earlier| !above.is_empty() && above.iter().all(|bound| name(bound) != name(earlier)));
    [merged, above].concat().into()
}

fn cross(mut keys: Table, max_rows: usize) -> Result<Vec<Combination>> {
    let axes = take_axes(&mut keys)?;
    if axes.iter().map(Vec::len).fold(1, usize::saturating_mul) > max_rows {
        return Err(Error::input(format!("the matrix has over {MAX_ROWS} rows")));
    }
    let mut combinations = vec![Combination { keys, label: Vec::new() }];
    for items in &axes {
        combinations = combinations.iter().flat_map(|earlier| items.iter().map(|item| earlier.with(item))).collect();
    }
    Ok(combinations)
}

/// Each list to cross, with its items as the keys that they set.
fn take_axes(keys: &mut Table) -> Result<Vec<Vec<Table>>> {
    let mut axes = Vec::new();
    for MatrixAxis { plural, singular } in AXES {
        let Some(items) = take_list(keys, plural)? else { continue };
        if keys.contains_key(singular) {
            return Err(Error::input(format!("it has both {singular} and {plural}")));
        }
        axes.push(items.into_iter().map(|item| Table::from_iter([(singular.to_owned(), item)])).collect());
    }
    if let Some(items) = take_list(keys, OPTIONS)? {
        let tables: Option<_> = items.iter().map(|item| item.as_table().cloned()).collect();
        axes.push(tables.ok_or_else(|| Error::input("each of options must be a table"))?);
    }
    Ok(axes)
}

fn take_list(keys: &mut Table, key: &str) -> Result<Option<Vec<Value>>> {
    match keys.remove(key) {
        None => Ok(None),
        Some(Value::Array(items)) if !items.is_empty() => Ok(Some(items)),
        Some(_) => Err(Error::input(format!("{key} must be a list with something in it"))),
    }
}

impl Combination {
    fn with(&self, item: &Table) -> Self {
        let mut label = self.label.clone();
        for (key, value) in item {
            match key.as_str() {
                // The name starts with the model already.
                "model" => {}
                "task" | "dtype" | "export" => label.push(text(value)),
                _ if *value == Value::Boolean(true) => label.push(key.clone()),
                _ => label.push(format!("{key}={}", text(value))),
            }
        }
        Self { keys: overlay(&self.keys, item.clone()), label }
    }

    fn into_entry(mut self, folder: &Path) -> Result<Entry> {
        let keys = &mut self.keys;
        match keys.get("model") {
            None => return Err(Error::input("it has no model")),
            Some(Value::Array(_)) => return Err(Error::input("model takes one name, and models a list")),
            Some(_) => {}
        }
        let EntryKeys { name, tags, optional, export } = take(keys)?;
        let Options { model, convert, check } = Options::take_all(keys, export.is_some())?;

        let name = name.unwrap_or_else(|| last_component(&model.source.name).to_owned());
        let name = [vec![name], self.label].concat().join(" ");
        let mut entry = Entry { name, tags, optional, export, model, convert, check };
        entry.check_combination()?;
        entry.resolve_paths(folder);
        Ok(entry)
    }
}

fn last_component(model: &str) -> &str {
    let model = model.trim_end_matches('/');
    model.rsplit_once('/').map_or(model, |(_, last)| last)
}

impl Entry {
    fn check_combination(&self) -> Result<()> {
        if self.export.is_some() && self.convert != ExportOptions::default() {
            return Err(Error::input(
                "export names an existing export, so it cannot be used with opset, optimize, sequence-length, \
                 input-type, layout, calibration or force",
            ));
        }
        if self.export.is_none() {
            self.check.refuse_options_for_existing_exports(&self.convert.precisions()?)?;
        }
        self.model.check_combination()?;
        self.check.check_combination()
    }

    /// Paths are relative to the matrix's own folder.
    fn resolve_paths(&mut self, folder: &Path) {
        let check = &mut self.check;
        // The Hub is asked only where nothing of the owner's name is here or in the current folder.
        let is_on_hub =
            |export: &Path| hub_id(export).is_some() && export.iter().take(1).all(|owner| !folder.join(owner).exists());
        if let Some(export) = self.export.as_mut().filter(|export| !is_on_hub(export)) {
            *export = folder.join(&export);
        }
        let paths =
            [&mut check.samples.file, &mut check.case, &mut check.runtime.ort_library, &mut self.convert.calibration];
        for path in paths.into_iter().flatten().chain(&mut check.tensors) {
            *path = folder.join(&path);
        }
        // A bare name is looked for on `PATH`.
        if let Some(python) =
            check.python.as_mut().filter(|python| python.components().count() > 1 || folder.join(python).exists())
        {
            *python = folder.join(&python);
        }
        let source = &mut self.model.source;
        let others = [&mut source.config, &mut source.tokenizer, &mut source.base];
        for name in others.into_iter().flatten().chain([&mut source.name]) {
            let on_disk = folder.join(&name);
            let is_function = name.rsplit_once(':').is_some_and(|(file, _)| folder.join(file).is_file());
            // Any other name is a Hub id.
            if on_disk.exists() || is_function || name.starts_with('.') {
                *name = on_disk.display().to_string();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CaseKind, Precision, Task};

    fn entry(keys: &str) -> Result<Entry> {
        Ok(parse(&format!("[[check]]\nmodel = 'org/m'\n{keys}"), Path::new("ci"))?.remove(0))
    }

    #[test]
    fn a_gate_of_the_defaults_stays_unless_a_check_bounds_the_same_name() {
        let bounds = |own: &str| {
            let text = format!("[defaults]\nmin = {{ accuracy = 0.9 }}\n[[check]]\nmodel = 'm'\n{own}");
            parse(&text, Path::new("")).unwrap().remove(0).check.min
        };
        assert_eq!(bounds("min = ['top_label=1']"), [("accuracy".into(), 0.9), ("top_label".into(), 1.0)]);
        assert_eq!(bounds("options = [{ min = { accuracy = 0.5 } }]"), [("accuracy".into(), 0.5)]);
        assert_eq!(bounds("min = {}"), []);
    }

    #[test]
    fn every_way_to_write_a_flags_value_reads_the_same() {
        for spellings in [
            &["opset = 17", "opset = '17'", "opset = [17]"][..],
            &["optimize = true", "optimize = 'true'"],
            &["rtol = 1", "rtol = 1.0", "rtol = '1e0'"],
            &["lowercase = false", "lowercase = 'false'"],
            &["text = 'a, b'", "text = ['a, b']"],
            &["tags = 'real'", "tags = ['real']"],
            &["skip = ['holes', 'batch']", "skip = 'holes,batch'", "skip = ['holes,batch']"],
            &["outputs = ['attentions', 'hidden_states']", "outputs = 'attentions,hidden_states'"],
            &["task = 'text-classification'", "task = 'Sentiment-Analysis'"],
            &["samples = 'a'\ntext-column = 2", "samples = 'a'\ntext_column = '2'"],
            &["set = { a = [1, 2], b = 'x=y' }", "set = ['a=[1,2]', 'b=x=y']"],
            &["set.a.b = true", "set = 'a={\"b\":true}'"],
            &["head = { score = 'fc:cls' }", "head = 'score=fc:cls'", "head = ['score=fc:cls']"],
            &["tolerance = { logits = { atol = 1 } }", "tolerance = 'logits=,1'", "tolerance = ['logits=,1.0']"],
            &["leave-out = 'lstm'", "leave_out = ['lstm']"],
        ] {
            let read = |keys| format!("{:?}", entry(keys).unwrap());
            assert_ne!(read(spellings[0]), read("skip = []"), "{spellings:?}");
            for spelling in spellings {
                assert_eq!(read(spelling), read(spellings[0]));
            }
        }
    }

    #[test]
    fn keys_reach_their_fields() {
        let read =
            entry("task = 'ner'\nthreads = 3\nsamples = 'a.csv'\nlimit = 5\nskip = 'holes'\ndtype = 'int8'").unwrap();
        assert_eq!((read.name.as_str(), read.model.source.name.as_str()), ("m", "org/m"));
        assert_eq!((read.model.task, read.check.runtime.threads), (Some(Task::TokenClassification), Some(3)));
        assert_eq!((read.check.samples.file, read.check.samples.limit), (Some("ci/a.csv".into()), Some(5)));
        assert_eq!(read.check.skip, [CaseKind::Holes]);
        assert_eq!((read.convert.dtype, read.check.dtype), (Precision::Int8, None));

        let read = entry("export = 'out'\ndtype = 'int8'\nfile = 'a.onnx'\noptimize = false").unwrap();
        assert_eq!((read.export, read.check.dtype), (Some("ci/out".into()), Some(Precision::Int8)));
        assert_eq!(read.check.onnx_file, Some("a.onnx".into()));
    }

    #[test]
    fn an_error_names_its_check_and_its_key() {
        for (keys, named) in [
            ("opset = [11, 17]", "opset: it takes one value"),
            ("threads = -1", "threads: \"-1\" is not a whole number"),
            ("dtype = 'fp8'", "dtype: unknown variant `fp8`, expected one of `fp32`"),
            ("task = 'sorting'", "task: the tasks are feature-extraction"),
            ("rename = 'a'", "rename: \"a\" needs an = sign"),
            ("tolerance.logits = 1", "tolerance: 1 is not a table of rtol and atol"),
            ("runtime = { threads = 1 }", "runtime is not a known key"),
            ("progress = true", "progress is not a known key"),
            ("skip = 'plain'", "plain"),
            ("limit = 5", "--limit applies to samples"),
            ("task = 'ner'\nhead = 'a=b:cls'", "--head cannot be used with --task"),
            ("export = 'out'\nopset = 17", "cannot be used with opset"),
            ("file = 'a.onnx'", "--file"),
        ] {
            let message = entry(keys).unwrap_err().to_string();
            assert!(message.starts_with("check 1: ") && message.contains(named), "{message}");
        }
    }
}
