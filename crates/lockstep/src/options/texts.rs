//! Users' texts: given one by one, or in a file of samples.

use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_text::{SampleFile, Text, Texts};
use serde::Deserialize;

/// A file of samples. A column is a name or, in a table, a number from 1.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct SampleOptions {
    /// Text, TSV, CSV, JSON Lines, CoNLL or SQuAD.
    #[serde(rename = "samples")]
    pub file: Option<PathBuf>,
    /// The column with the texts, where its name does not tell.
    pub text_column: Option<String>,
    /// The column with the second text of each pair.
    pub pair_column: Option<String>,
    /// The column with the labels.
    pub label_column: Option<String>,
    /// Stops after this many samples.
    pub limit: Option<usize>,
}

/// The texts to generate from, or to time an export on: first those given here, then the file's.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct TextOptions {
    /// Texts, or the first text of each pair.
    #[serde(rename = "text")]
    pub texts: Vec<String>,
    /// None, or a second text for each of `texts`.
    #[serde(rename = "pair")]
    pub pairs: Vec<String>,
    /// A file of further texts.
    pub samples: SampleOptions,
}

impl SampleOptions {
    pub(crate) fn to_file(&self) -> Option<SampleFile> {
        let Self { file, text_column, pair_column, label_column, limit } = self.clone();
        Some(SampleFile { path: file?, text_column, pair_column, label_column, limit, ..SampleFile::default() })
    }

    /// Refuses options about a file when there is none.
    pub(crate) fn check_combination(&self) -> Result<()> {
        self.require_file("--text-column", self.text_column.is_some())?;
        self.require_file("--pair-column", self.pair_column.is_some())?;
        self.require_file("--label-column", self.label_column.is_some())?;
        self.require_file("--limit", self.limit.is_some())
    }

    pub(crate) fn require_file(&self, flag: &str, is_given: bool) -> Result<()> {
        if is_given && self.file.is_none() {
            return Err(Error::input(format!("{flag} applies to samples, so it needs --samples")));
        }
        Ok(())
    }
}

impl TextOptions {
    /// Whether there is neither a text nor a file.
    pub fn is_empty(&self) -> bool {
        self.texts.is_empty() && self.samples.file.is_none()
    }

    pub(crate) fn check_combination(&self) -> Result<()> {
        let (texts, pairs) = (self.texts.len(), self.pairs.len());
        if pairs != 0 && pairs != texts {
            return Err(Error::input(format!("there are {pairs} of --pair for {texts} of --text")));
        }
        self.samples.check_combination()
    }

    pub(crate) fn to_texts(&self) -> Result<Texts> {
        self.check_combination()?;
        if self.is_empty() {
            return Err(Error::input("there is no text").with_hint("pass --text or --samples"));
        }
        let text = |(at, first): (usize, &String)| Text { first: first.clone(), second: self.pairs.get(at).cloned() };
        Ok(Texts { given: self.texts.iter().enumerate().map(text).collect(), file: self.samples.to_file() })
    }
}
