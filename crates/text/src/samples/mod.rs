//! Users' sample files, read as a stream: lines of text, tables, JSON Lines and SQuAD.

mod columns;
mod json;
mod table;

use std::io::{BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_files::open_text;
use serde_json::Value;

use crate::Text;

/// How much of a file is looked at to tell its form.
const HEAD_BYTES: u64 = 1 << 16;

/// The texts that a user gave: first those on the command line, then a file's.
#[derive(Clone, Debug, Default)]
pub struct Texts {
    pub given: Vec<Text>,
    pub file: Option<SampleFile>,
}

/// A column is a name in any letter case or, in a table, a number from 1. Unless given, it is found by its name.
#[derive(Clone, Debug, Default)]
pub struct SampleFile {
    pub path: PathBuf,
    pub text_column: Option<String>,
    pub pair_column: Option<String>,
    pub label_column: Option<String>,
    /// Stops after this many samples.
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub text: Text,
    /// As the file has it, or null. A question's is the list of its answers.
    pub label: Value,
    /// The text's words, where the file has it split.
    pub words: Vec<String>,
    /// The endings to choose from, where the file lists some.
    pub choices: Vec<String>,
}

/// Takes each sample, and says whether to go on.
type Sink<'a> = &'a mut dyn FnMut(Sample) -> Result<ControlFlow<()>>;

impl Sample {
    pub fn of(text: Text) -> Self {
        Self { text, label: Value::Null, words: Vec::new(), choices: Vec::new() }
    }
}

impl Texts {
    pub fn for_each(&self, take: &mut dyn FnMut(Sample) -> Result<()>) -> Result<()> {
        self.given.iter().try_for_each(|text| take(Sample::of(text.clone())))?;
        self.file.iter().try_for_each(|file| file.for_each(take))
    }
}

impl SampleFile {
    /// Blank rows are skipped. A file without a sample is an error.
    pub fn for_each(&self, take: &mut dyn FnMut(Sample) -> Result<()>) -> Result<()> {
        let (mut count, limit) = (0, self.limit.unwrap_or(usize::MAX));
        self.read(&mut |sample| {
            if count < limit && !sample.text.first.trim().is_empty() {
                count += 1;
                take(sample)?;
            }
            Ok(if count < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        if count == 0 { Err(self.problem("there are no samples")) } else { Ok(()) }
    }

    fn read(&self, sink: Sink<'_>) -> Result<()> {
        let (mut file, mut head) = (open_text(&self.path)?, Vec::new());
        file.by_ref().take(HEAD_BYTES).read_to_end(&mut head).map_err(|cause| Error::reading(&self.path, cause))?;
        if head.contains(&0) {
            return Err(self
                .problem("this is not a text file")
                .with_hint("save it as CSV, JSON Lines or text, in UTF-8"));
        }
        let start = String::from_utf8_lossy(&head);
        let all = BufReader::new(head.as_slice().chain(file));
        let ending = self.path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let opening: String = start.chars().filter(|each| !each.is_whitespace()).take(2).collect();
        if ["json", "jsonl", "ndjson"].contains(&ending.as_str()) || ["{\"", "[{"].contains(&opening.as_str()) {
            return json::read(self, all, sink);
        }
        match table::Shape::of(self, &start, ["csv", "tsv", "tab"].contains(&ending.as_str()))? {
            Some(shape) => shape.read(self, all, sink),
            None => self.read_lines(all, sink),
        }
    }

    fn read_lines(&self, file: impl BufRead, sink: Sink<'_>) -> Result<()> {
        for (at, line) in file.lines().enumerate() {
            let line = line.map_err(|cause| self.problem(format!("line {}: {cause}", at + 1)))?;
            for text in line.split('\r') {
                if sink(Sample::of(Text::single(text.trim())))?.is_break() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn problem(&self, problem: impl std::fmt::Display) -> Error {
        Error::input(problem).within(self.path.display())
    }
}
