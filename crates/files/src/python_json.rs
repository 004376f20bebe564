//! Python's `json` module writes `NaN`, `Infinity` and `-Infinity`, which JSON does not have.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};

/// Python's words, and the JSON that takes the place of each. A minus sign before `Infinity` stays where it is.
const REPLACEMENTS: [(&[u8], &[u8]); 2] = [(b"NaN", b"null"), (b"Infinity", b"1.0e+308")];
const MAX_WORD_BYTES: usize = "Infinity".len();

/// Reads JSON or JSON Lines that Python wrote as standard JSON, with every line keeping its number.
///
/// `NaN` becomes `null`, and an infinity becomes `1e308` with its sign, which is infinite again as an `f32`.
pub struct PythonJson<R> {
    source: BufReader<R>,
    translator: Translator,
}

#[derive(Default)]
struct Translator {
    position: Position,
    /// The letters outside strings that have been read and not yet passed on.
    word: Vec<u8>,
    output: VecDeque<u8>,
}

#[derive(Clone, Copy, Default)]
enum Position {
    #[default]
    OutsideString,
    InString,
    AfterBackslash,
}

impl<R: Read> PythonJson<R> {
    pub fn new(source: R) -> Self {
        Self { source: BufReader::new(source), translator: Translator::default() }
    }
}

impl<R: Read> Read for PythonJson<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.translator.output.is_empty() {
            let chunk = self.source.fill_buf()?;
            if chunk.is_empty() {
                self.translator.end_word();
                break;
            }
            for &byte in chunk {
                self.translator.push(byte);
            }
            let length = chunk.len();
            self.source.consume(length);
        }
        self.translator.output.read(buffer)
    }
}

impl Translator {
    fn push(&mut self, byte: u8) {
        let is_outside = matches!(self.position, Position::OutsideString);
        if is_outside && byte.is_ascii_alphabetic() && self.word.len() < MAX_WORD_BYTES {
            self.word.push(byte);
            return;
        }
        self.end_word();
        self.output.push_back(byte);
        self.position = match (self.position, byte) {
            // No string spans lines, so an open quote in one line of JSON Lines does not spoil the next.
            (_, b'\n') | (Position::InString, b'"') => Position::OutsideString,
            (Position::InString, b'\\') => Position::AfterBackslash,
            (Position::OutsideString, b'"') | (Position::AfterBackslash, _) => Position::InString,
            (position, _) => position,
        };
    }

    fn end_word(&mut self) {
        if self.word.is_empty() {
            return;
        }
        match REPLACEMENTS.iter().find(|(word, _)| *word == self.word) {
            Some((_, replacement)) => self.output.extend(*replacement),
            None => self.output.extend(&self.word),
        }
        self.word.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(source: impl Read) -> String {
        io::read_to_string(PythonJson::new(source)).unwrap()
    }

    #[test]
    fn only_words_outside_strings_change_wherever_the_stream_is_split() {
        let python = br#"{"NaN": [NaN,-Infinity, true, 1e5], "a\"NaN\\": Infinity, "b": NaNs} NaN"#;
        let standard = r#"{"NaN": [null,-1.0e+308, true, 1e5], "a\"NaN\\": 1.0e+308, "b": NaNs} null"#;
        for at in 0..python.len() {
            assert_eq!(translated(python[..at].chain(&python[at..])), standard, "split at {at}");
        }
    }

    #[test]
    fn an_open_quote_ends_with_its_line() {
        assert_eq!(translated(&b"[\"NaN\n[NaN]\n"[..]), "[\"NaN\n[null]\n");
    }
}
