//! JSON Lines, a JSON array of records, and SQuAD's nesting. Only one record or article is in memory at a time.

use std::fmt;
use std::io::Read;
use std::ops::ControlFlow;

use lockstep_error::Result;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::columns::Columns;
use super::{Sample, SampleFile, Sink};
use crate::Text;

pub fn read(file: &SampleFile, text: impl Read, sink: Sink<'_>) -> Result<()> {
    let mut json = serde_json::Deserializer::from_reader(text);
    let mut records = Records { file, sink, count: 0, stop: None };
    while json.end().is_err() {
        if let Err(cause) = (&mut records).deserialize(&mut json) {
            return records.stop.unwrap_or_else(|| Err(file.problem(cause)));
        }
    }
    Ok(())
}

struct Records<'a, 's> {
    file: &'a SampleFile,
    sink: Sink<'s>,
    count: usize,
    /// Why parsing was broken off, if the JSON was not at fault.
    stop: Option<Result<()>>,
}

impl Records<'_, '_> {
    fn take<E: de::Error>(&mut self, record: Value) -> Result<(), E> {
        match self.flatten(record) {
            Ok(ControlFlow::Continue(())) => return Ok(()),
            stop => self.stop = Some(stop.map(drop)),
        }
        Err(E::custom("stopped"))
    }

    fn flatten(&mut self, record: Value) -> Result<ControlFlow<()>> {
        let Some(paragraphs) = record["paragraphs"].as_array() else { return self.sample(record) };
        for paragraph in paragraphs {
            for mut question in paragraph["qas"].as_array().cloned().unwrap_or_default() {
                question
                    .as_object_mut()
                    .map(|question| question.insert("context".into(), paragraph["context"].clone()));
                if self.sample(question)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn sample(&mut self, record: Value) -> Result<ControlFlow<()>> {
        self.count += 1;
        let problem = |problem| self.file.problem(format!("record {}: {problem}", self.count));
        let sample = match record {
            Value::String(text) => Sample::of(Text::single(text.trim())),
            Value::Object(record) if record.is_empty() => return Ok(ControlFlow::Continue(())),
            Value::Object(record) => {
                let (names, values): (Vec<_>, Vec<_>) =
                    record.iter().map(|(name, value)| (name.as_str(), value)).unzip();
                let columns = Columns::find(self.file, &names).map_err(|lack| {
                    problem(format!("{lack}; it has {}", names.join(", "))).with_hint("pass --text-column")
                })?;
                columns.sample(|at| values[at].clone()).ok_or_else(|| problem("its text is not a string".into()))?
            }
            _ => return Err(problem("it is not an object or a string".into())),
        };
        (self.sink)(sample)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Records<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Records<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a record or a list of records")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.take(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(record) = list.next_element()? {
            self.take(record)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let (mut record, mut is_wrapper) = (Map::new(), false);
        while let Some(key) = object.next_key::<String>()? {
            // SQuAD has nothing but its version beside its data.
            if key == "data" && self.count == 0 && record.keys().all(|key| key == "version") {
                object.next_value_seed(&mut *self)?;
                is_wrapper = true;
            } else {
                record.insert(key, object.next_value()?);
            }
        }
        if is_wrapper { Ok(()) } else { self.take(record.into()) }
    }
}
