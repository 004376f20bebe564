//! Users' sample files, read as a stream: lines of text, tables, CoNLL and JSON. `docs/samples.md` has the rules.

mod columns;
mod conll;
mod header;
mod json;
mod json_scanner;
mod lines;
mod rows;
mod source;
mod table;

use std::io::Read;
use std::ops::ControlFlow;
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Text;
use lines::Lines;
pub use source::PipeCopy;

/// How much of a file's start is looked at for signs of JSON, or of something that is not text.
const HEAD_BYTES: u64 = 1 << 12;
/// For all the texts of one sample. A tokenizer needs up to 600 bytes for each token.
const MAX_SAMPLE_BYTES: usize = 512 << 10;

/// The texts that a user gave: first those on the command line, then a file's.
#[derive(Clone, Debug, Default)]
pub struct Texts {
    pub given: Vec<Text>,
    pub file: Option<SampleFile>,
}

/// A column is a name in any letter case, or a number from 1. Unless given, it is found by its name.
#[derive(Clone, Debug, Default)]
pub struct SampleFile {
    pub path: PathBuf,
    pub text_column: Option<String>,
    pub pair_column: Option<String>,
    pub label_column: Option<String>,
    /// Stops after this many samples.
    pub limit: Option<usize>,
    /// Start with the default. Clones share it, so that each of them reads a pipe from its start.
    pub pipe_copy: PipeCopy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub text: Text,
    /// As the file has it, or null. A question's is the list of its answers.
    pub label: Value,
    /// The text's words, where the file has it split.
    pub words: Vec<String>,
    /// The endings to choose from, where the file lists some.
    pub choices: Vec<String>,
}

impl Sample {
    pub fn of(text: Text) -> Self {
        Self { text, label: Value::Null, words: Vec::new(), choices: Vec::new() }
    }

    fn bytes(&self) -> usize {
        let choices: usize = self.choices.iter().map(String::len).sum();
        self.text.first.len() + self.text.second.as_ref().map_or(0, String::len) + choices
    }
}

impl Texts {
    pub fn for_each(&self, take: &mut dyn FnMut(Sample) -> Result<()>) -> Result<()> {
        for text in &self.given {
            take(Sample::of(text.clone()))?;
        }
        match &self.file {
            Some(file) => file.for_each(take),
            None => Ok(()),
        }
    }
}

impl SampleFile {
    /// Rows without a text are skipped. A file without a sample is an error.
    pub fn for_each(&self, take: &mut dyn FnMut(Sample) -> Result<()>) -> Result<()> {
        let mut head = Vec::new();
        self.open()?.take(HEAD_BYTES).read_to_end(&mut head).map_err(|cause| Error::reading(&self.path, cause))?;

        let mut sink = Sink { take, limit: self.limit.unwrap_or(usize::MAX), count: 0, refusal: None };
        self.read(&String::from_utf8_lossy(&head), &mut sink).map_err(|error| error.within(self.path.display()))?;
        match sink.refusal {
            Some(error) => Err(error),
            None if sink.count == 0 => Err(Error::input("there are no samples").within(self.path.display())),
            None => Ok(()),
        }
    }

    /// Tells the file's form, and hands it to the reader of that form.
    fn read(&self, head: &str, sink: &mut Sink<'_>) -> Result<()> {
        if head.contains('\0') {
            return Err(
                Error::input("this is not a text file").with_hint("save it as CSV, JSON Lines or text, in UTF-8")
            );
        }
        if json::is_json(self, head) {
            return json::read(self, sink);
        }
        if let Some(layout) = conll::ConllLayout::find(self)? {
            return conll::read(self, &layout, sink);
        }
        if let Some(layout) = header::find_layout(self)? {
            return table::read(self, &layout, sink);
        }
        let mut lines = Lines::open(self)?;
        while let Some(line) = lines.next_line()? {
            if sink.offer(line.number, Sample::of(Text::single(line.text.trim())))?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// In lower case, and empty if there is none.
    fn extension(&self) -> String {
        self.path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
    }

    /// The columns that the user asked for.
    fn chosen_columns(&self) -> impl Iterator<Item = &str> {
        [&self.text_column, &self.pair_column, &self.label_column].into_iter().filter_map(Option::as_deref)
    }
}

/// Where the reader of each form puts its samples.
struct Sink<'a> {
    take: &'a mut dyn FnMut(Sample) -> Result<()>,
    limit: usize,
    count: usize,
    /// An error of `take`. It is kept apart from the readers' errors, since it need not be about the file.
    refusal: Option<Error>,
}

impl Sink<'_> {
    /// Takes the sample that starts on `line`, and says whether to go on.
    fn offer(&mut self, line: usize, sample: Sample) -> Result<ControlFlow<()>> {
        if sample.bytes() > MAX_SAMPLE_BYTES {
            return Err(over_limit(line, "a sample's text", MAX_SAMPLE_BYTES));
        }
        if self.count < self.limit && !sample.text.first.trim().is_empty() {
            self.count += 1;
            self.refusal = (self.take)(sample).err();
        }
        let wants_more = self.count < self.limit && self.refusal.is_none();
        Ok(if wants_more { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    }
}

fn over_limit(line: usize, what: &str, bytes: usize) -> Error {
    Error::input(format!("line {line}: {what} is over the limit of {} KiB", bytes >> 10))
        .with_hint("split it into several samples, or leave it out")
}

fn not_utf8(line: usize) -> Error {
    Error::input(format!("line {line} is not valid UTF-8")).with_hint("save the file as UTF-8")
}
