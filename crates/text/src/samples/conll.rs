//! CoNLL: a word and its tags on each line, and a blank line after each sentence.

use std::ops::ControlFlow;

use lockstep_error::{Error, Result};
use serde_json::Value;

use super::columns::{self, position};
use super::lines::{Line, Lines, MAX_LINE_BYTES};
use super::{Sample, SampleFile, Sink, over_limit};
use crate::Text;

const EXTENSIONS: [&str; 5] = ["conll", "conllu", "iob", "iob2", "bio"];
/// How many lines with a word are looked at to tell the form.
const PREVIEW_LINES: usize = 200;

pub struct ConllLayout {
    /// The lines up to and with the header, if there is one.
    skipped_lines: usize,
    width: usize,
    word: usize,
    tag: Option<usize>,
    /// Whether it is CoNLL-U, whose first column numbers the words.
    is_universal: bool,
}

impl ConllLayout {
    /// Nothing unless the file's name says that it is CoNLL, or each of its first lines is a word with an entity's tag.
    pub fn find(file: &SampleFile) -> Result<Option<Self>> {
        let extension = file.extension();
        let is_declared = EXTENSIONS.contains(&extension.as_str());
        let preview = preview(file)?;
        let mut rows: Vec<_> = preview.iter().map(|line| fields(&line.text)).collect();

        let is_header = |row: &[&str]| row.len() > 1 && row.iter().all(|name| is_column_name(name));
        let header = rows.first().is_some_and(|row| is_header(row)).then(|| rows.remove(0));
        let Some(width) = rows.first().map(Vec::len) else { return Ok(None) };
        if !is_declared {
            // With a header and no blank lines, it is a table of short texts.
            let has_blank_line = preview.windows(2).any(|pair| pair[0].number + 1 < pair[1].number);
            if !are_tagged_words(&rows) || (header.is_some() && !has_blank_line) {
                return Ok(None);
            }
        }

        let chosen = |column: &str| {
            let by_name = header.iter().flatten().take(width).position(|name| name.eq_ignore_ascii_case(column));
            by_name.or(position(column, width)).ok_or_else(|| {
                Error::input(format!("there is no column {column:?}"))
                    .with_hint(format!("in CoNLL, give a column's number from 1 to {width}"))
            })
        };
        let is_universal = extension == "conllu" && width >= 4;
        let counts_words = width > 2 && rows.len() > 1 && rows[0][0] == "1" && rows[1][0] == "2";
        let word = match &file.text_column {
            Some(column) => chosen(column)?,
            None if is_universal => 1,
            None if counts_words => {
                return Err(Error::input("the first column seems to number the words")
                    .with_hint("pass --text-column and --label-column, as numbers from 1"));
            }
            None => 0,
        };
        let tag = match &file.label_column {
            Some(column) => Some(chosen(column)?),
            None if is_universal => Some(3),
            None => Some(width - 1).filter(|&last| last != word),
        };
        let skipped_lines = if header.is_some() { preview[0].number } else { 0 };
        Ok(Some(Self { skipped_lines, width, word, tag, is_universal }))
    }
}

pub fn read(file: &SampleFile, layout: &ConllLayout, sink: &mut Sink<'_>) -> Result<()> {
    let mut lines = Lines::open(file)?.skip_lines(layout.skipped_lines)?;
    let mut sentence = Sentence::default();
    while let Some(line) = lines.next_line()? {
        if line.text.trim().is_empty() {
            if std::mem::take(&mut sentence).offer(sink)?.is_break() {
                return Ok(());
            }
        } else if !is_comment(&line.text) {
            sentence.push(&line, layout)?;
        }
    }
    sentence.offer(sink).map(drop)
}

#[derive(Default)]
struct Sentence {
    first_line: usize,
    bytes: usize,
    words: Vec<String>,
    tags: Vec<String>,
}

impl Sentence {
    fn push(&mut self, line: &Line, layout: &ConllLayout) -> Result<()> {
        let fields = fields(&line.text);
        if fields.len() != layout.width {
            return Err(Error::input(format!(
                "line {} has {} fields, and the first word has {}",
                line.number,
                fields.len(),
                layout.width
            ))
            .with_hint("give each word the same columns, with tabs between them if a word holds a space"));
        }
        // Such lines stand for a contraction of the next words, or for a word that is only implied.
        if layout.is_universal && fields[0].contains(['-', '.']) {
            return Ok(());
        }
        if self.words.is_empty() {
            self.first_line = line.number;
        }
        self.bytes += line.text.len();
        if self.bytes > MAX_LINE_BYTES {
            return Err(over_limit(self.first_line, "the sentence", MAX_LINE_BYTES)
                .with_hint("put a blank line after each sentence"));
        }
        self.words.push(fields[layout.word].to_owned());
        self.tags.extend(layout.tag.map(|tag| fields[tag].to_owned()));
        Ok(())
    }

    fn offer(self, sink: &mut Sink<'_>) -> Result<ControlFlow<()>> {
        let label = if self.tags.is_empty() { Value::Null } else { self.tags.into() };
        let text = Text::single(self.words.join(" "));
        sink.offer(self.first_line, Sample { text, label, words: self.words, choices: Vec::new() })
    }
}

/// The first lines that are neither blank nor comments.
fn preview(file: &SampleFile) -> Result<Vec<Line>> {
    let (mut lines, mut preview, mut bytes) = (Lines::open(file)?, Vec::new(), 0);
    while preview.len() < PREVIEW_LINES && bytes < MAX_LINE_BYTES / 16 {
        let Some(line) = lines.next_line()? else { break };
        bytes += line.text.len() + 1;
        if !line.text.trim().is_empty() && !is_comment(&line.text) {
            preview.push(line);
        }
    }
    Ok(preview)
}

/// At least one, for a line that is not blank.
fn fields(line: &str) -> Vec<&str> {
    let line = line.trim();
    if line.contains('\t') {
        line.split('\t').map(str::trim).collect()
    } else {
        line.split_ascii_whitespace().collect()
    }
}

fn is_column_name(name: &str) -> bool {
    columns::is_known_name(name) || ["word", "token", "tag", "pos", "ner"].contains(&name.to_lowercase().as_str())
}

fn is_comment(line: &str) -> bool {
    // "#" is also a word, and so is a hashtag.
    let is_remark = line.starts_with("# ") && {
        let fields = fields(line);
        let is_tagged = fields.len() == 2 || fields.last().is_some_and(|tag| is_entity_tag(tag));
        line.contains('=') || !is_tagged
    };
    is_remark || line.starts_with("-DOCSTART-")
}

fn are_tagged_words(rows: &[Vec<&str>]) -> bool {
    let tag_of = |row: &[&str]| match row {
        [word, .., tag] if !word.contains(' ') && is_entity_tag(tag) => Some(tag.to_string()),
        _ => None,
    };
    let Some(tags) = rows.iter().map(|row| tag_of(row)).collect::<Option<Vec<_>>>() else { return false };
    // Bare letters other than O may be a table's classes.
    tags.iter().any(|tag| tag == "O" || tag.len() > 1)
}

/// In the IOB, IOBES or BILOU scheme.
fn is_entity_tag(tag: &str) -> bool {
    matches!(
        tag.as_bytes(),
        [b'O' | b'B' | b'I' | b'E' | b'S'] | [b'B' | b'I' | b'E' | b'S' | b'L' | b'U', b'-' | b'_', _, ..]
    )
}
