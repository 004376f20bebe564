//! JSON Lines, a JSON array of records, JSON by columns, and SQuAD's nesting.

use std::ops::ControlFlow::{self, Break, Continue};

use lockstep_error::{Error, Result};
use serde_json::{Map, Value};

use super::columns::Columns;
use super::json_scanner::Scanner;
use super::{Sample, SampleFile, Sink};
use crate::Text;

type Object = Map<String, Value>;

/// By the file's name, or by how `head`, its start, opens.
pub fn is_json(file: &SampleFile, head: &str) -> bool {
    let opening: String = head.chars().filter(|each| !each.is_whitespace()).take(2).collect();
    ["json", "jsonl", "ndjson"].contains(&file.extension().as_str()) || ["{\"", "[{", "[\""].contains(&opening.as_str())
}

pub fn read(file: &SampleFile, sink: &mut Sink<'_>) -> Result<()> {
    let mut reader = Reader { file, scanner: Scanner::open(file)?, sink, line: 1, records: 0 };
    while let Some(first_byte) = reader.scanner.peek()? {
        let flow = match first_byte {
            b'[' => reader.list()?,
            b'{' if reader.records == 0 => reader.first_object()?,
            _ => reader.next_record()?,
        };
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}

struct Reader<'a, 's> {
    file: &'a SampleFile,
    scanner: Scanner<'a>,
    sink: &'a mut Sink<'s>,
    /// Where the current record starts.
    line: usize,
    records: usize,
}

impl Reader<'_, '_> {
    fn list(&mut self) -> Result<ControlFlow<()>> {
        self.scanner.expect(b'[')?;
        while !self.scanner.skip(b']')? {
            if self.next_record()?.is_break() {
                return Ok(Break(()));
            }
            if self.scanner.peek()? != Some(b']') {
                self.scanner.expect(b',')?;
            }
        }
        Ok(Continue(()))
    }

    /// The first object is a record, or the whole file: a wrapper around a list of records, or a table by columns.
    /// It is read key by key, so that a wrapped list of any length streams.
    fn first_object(&mut self) -> Result<ControlFlow<()>> {
        self.line = self.scanner.start_record()?;
        self.scanner.expect(b'{')?;
        let (mut object, mut is_wrapper) = (Object::new(), false);
        while !self.scanner.skip(b'}')? {
            let Value::String(key) = self.scanner.value()? else { return Err(self.scanner.invalid("expected a key")) };
            self.scanner.expect(b':')?;
            // SQuAD has nothing but its version beside its data.
            let wraps_records = key == "data"
                && object.keys().all(|key| key == "version")
                && self.file.text_column.as_deref() != Some("data");
            if wraps_records && self.scanner.peek()? == Some(b'[') {
                is_wrapper = true;
                if self.list()?.is_break() {
                    return Ok(Break(()));
                }
            } else {
                object.insert(key, self.scanner.value()?);
            }
            if self.scanner.peek()? != Some(b'}') {
                self.scanner.expect(b',')?;
            }
        }
        if is_wrapper {
            Ok(Continue(()))
        } else if self.scanner.peek()?.is_none() && self.is_by_columns(&object)? {
            self.by_columns(&object)
        } else {
            self.record(object.into())
        }
    }

    fn next_record(&mut self) -> Result<ControlFlow<()>> {
        self.line = self.scanner.start_record()?;
        let record = self.scanner.value()?;
        self.record(record)
    }

    fn record(&mut self, record: Value) -> Result<ControlFlow<()>> {
        if let Some(paragraphs) = record["paragraphs"].as_array() {
            return self.squad_article(paragraphs);
        }
        self.records += 1;
        let sample = match record {
            Value::String(text) => Sample::of(Text::single(text)),
            Value::Object(record) if record.is_empty() => return Ok(Continue(())),
            Value::Object(record) => self.sample(&record).map_err(|error| self.locate(error))?,
            _ => return Err(self.locate(Error::input("it is not an object or a string"))),
        };
        self.sink.offer(self.line, sample)
    }

    fn sample(&self, record: &Object) -> Result<Sample> {
        let (columns, values) = (self.columns(record)?, Vec::from_iter(record.values()));
        let sample = columns.sample(|index| values[index].clone())?;
        if !columns.holds_words && sample.words.iter().any(|word| has_several_words(word)) {
            return Err(Error::input("its text is a list of several texts")
                .with_hint("give each text a record of its own, or name the field tokens if these are words"));
        }
        Ok(sample)
    }

    fn squad_article(&mut self, paragraphs: &[Value]) -> Result<ControlFlow<()>> {
        for paragraph in paragraphs {
            let Some(questions) = paragraph["qas"].as_array() else {
                return Err(self.locate(Error::input("a paragraph has no list of questions under \"qas\"")));
            };
            for question in questions {
                let mut record = question.clone();
                if let Some(record) = record.as_object_mut() {
                    record.insert("context".into(), paragraph["context"].clone());
                }
                if self.record(record)?.is_break() {
                    return Ok(Break(()));
                }
            }
        }
        Ok(Continue(()))
    }

    /// Whether a file's only object holds a column under each key, as `Dataset.to_dict` and `DataFrame.to_json` write.
    fn is_by_columns(&self, object: &Object) -> Result<bool> {
        let Ok(columns) = self.columns(object) else { return Ok(false) };
        match object.values().nth(columns.text) {
            Some(Value::Object(_)) => Ok(true),
            Some(Value::Array(texts)) if texts.iter().any(Value::is_array) => Ok(true),
            Some(Value::Array(_)) if columns.holds_words => Ok(false),
            Some(Value::Array(texts)) => {
                if texts.len() < 2 || texts.iter().filter_map(Value::as_str).any(has_several_words) {
                    return Ok(true);
                }
                Err(Error::input(format!(
                    "line {}: its list may be one text's words, or a text in each word",
                    self.line
                ))
                .with_hint("give each text a record of its own, or name the field tokens if these are words"))
            }
            _ => Ok(false),
        }
    }

    fn by_columns(&mut self, object: &Object) -> Result<ControlFlow<()>> {
        let (columns, all) = (self.columns(object)?, Vec::from_iter(object));
        let (text_name, texts) = all[columns.text];
        let keys: Vec<RowKey<'_>> = row_keys(texts);
        for index in [columns.pair, columns.label, columns.choices].into_iter().flatten() {
            let (name, column) = all[index];
            if row_keys(column) != keys {
                return Err(Error::input(format!(
                    "line {}: the file is by columns, but {name:?} does not have the same rows as {text_name:?}",
                    self.line
                ))
                .with_hint("give every column a value for each text, with null where there is none"));
            }
        }
        for key in keys {
            self.records += 1;
            let cell = |index: usize| match key {
                RowKey::Index(row) => all[index].1[row].clone(),
                RowKey::Name(row) => all[index].1[row].clone(),
            };
            let sample = columns.sample(cell).map_err(|error| self.locate(error))?;
            if self.sink.offer(self.line, sample)?.is_break() {
                return Ok(Break(()));
            }
        }
        Ok(Continue(()))
    }

    fn columns(&self, object: &Object) -> Result<Columns> {
        let names: Vec<&str> = object.keys().map(String::as_str).collect();
        Columns::find(self.file, &names).map_err(|problem| {
            Error::input(format!("{problem}; it has {}", names.join(", "))).with_hint("pass --text-column")
        })
    }

    fn locate(&self, error: Error) -> Error {
        error.within(format!("line {}, record {}", self.line, self.records))
    }
}

/// A row of a column, which is a list or, from pandas, an object with the rows' names as keys.
#[derive(Clone, Copy, PartialEq)]
enum RowKey<'a> {
    Index(usize),
    Name(&'a str),
}

fn row_keys(column: &Value) -> Vec<RowKey<'_>> {
    match column {
        Value::Array(cells) => (0..cells.len()).map(RowKey::Index).collect(),
        Value::Object(cells) => cells.keys().map(|name| RowKey::Name(name)).collect(),
        _ => Vec::new(),
    }
}

fn has_several_words(text: &str) -> bool {
    text.split_whitespace().nth(1).is_some()
}
