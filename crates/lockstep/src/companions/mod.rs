//! The config and tokenizer files beside an export: writing ours, and holding anyone's to the source's.
//!
//! `docs/folder.md` has the rules.

mod config;
mod load;
mod sentence;
mod slow_tokenizer;
mod tokenizer;
mod transformers;
mod write;

use std::path::Path;

use lockstep_checkpoint::{Description, Json};
use lockstep_error::Result;
use lockstep_files::file_names::{CONFIG, GENERATION_CONFIG, MODEL_SETTINGS, MODULES};
use lockstep_files::read_json;
use lockstep_interface::Interface;
use lockstep_models::Definition;
use lockstep_text::{Fingerprint, Texts, Tokenizer};
use lockstep_verify::report::Report;
use serde::{Deserialize, Serialize};

use config::ExpectedConfig;
pub use load::{load_tokenizer, load_tokenizer_of_undefined, require_tokenizer, tokenizer_file_names, tokenizer_in};
use sentence::ExpectedModules;
use slow_tokenizer::ExpectedSlowTokenizer;
use tokenizer::ExpectedTokenizer;
pub use transformers::compare_with_transformers;
pub use write::write;

/// A model's own files, which are what an export's must amount to.
#[derive(Clone, Copy)]
pub struct ModelFiles<'a> {
    pub description: &'a Description,
    pub interface: &'a Interface,
    /// Nothing for a model that Lockstep does not define.
    pub definition: Option<&'a Definition>,
    /// Overrides what the tokenizer's files say about case.
    pub lowercase: Option<bool>,
    /// Whether the config is the model's. That beside a module's tokenizer may be another's.
    pub has_config: bool,
}

/// The files at the top of a folder from which consumers take settings or tokens.
pub fn file_names() -> impl Iterator<Item = &'static str> {
    load::tokenizer_file_names().chain([CONFIG, GENERATION_CONFIG, MODULES, MODEL_SETTINGS])
}

/// A config in an export's folder, which is empty if there is none.
pub fn config_in(folder: &Path, name: &str) -> Result<Json> {
    let path = folder.join(name);
    if path.is_file() { read_json(&path) } else { Ok(Json::new()) }
}

/// Notes in `report` how the files in an export's folder differ from the source's, also on the user's `texts`.
pub fn compare_with_source(
    folder: &Path,
    model: &ModelFiles<'_>,
    tokenizer: Option<&Tokenizer>,
    texts: &Texts,
    report: &mut Report,
) -> Result<()> {
    let (interface, mut findings) = (model.interface, Findings::default());
    // Parsing a large tokenizer can take longer than the rest of a check, and the files that we write hold the very
    // tokenizer that is already loaded.
    if let Some(tokenizer) = tokenizer
        && !(model.definition.is_some() && write::has_our_tokenizer(folder, model, tokenizer)?)
    {
        findings = tokenizer::compare_with_source(folder, model, tokenizer, texts)?;
        ExpectedSlowTokenizer::of(model, tokenizer)?.compare(folder, &mut findings)?;
    }
    if model.has_config {
        ExpectedConfig::of(model)?.compare(folder, interface, &mut findings)?;
    }
    if let Some(modules) = ExpectedModules::of(model)?.filter(|_| model.has_config) {
        modules.compare(folder, &mut findings)?;
    }
    findings.add_to(report);
    Ok(())
}

/// What the files in an export's folder must say. Recordings store it, and those of version 1 have only `tokenizer`.
#[derive(Serialize, Deserialize)]
pub struct Expected {
    tokenizer: Option<Fingerprint>,
    tokenizer_settings: Option<ExpectedTokenizer>,
    slow_tokenizer: Option<ExpectedSlowTokenizer>,
    config: Option<ExpectedConfig>,
    modules: Option<ExpectedModules>,
}

impl Expected {
    pub fn of(model: &ModelFiles<'_>, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let fingerprint = tokenizer.map(Fingerprint::of).transpose()?;
        let mut tokenizer_settings = None;
        if let (Some(tokenizer), Some(fingerprint)) = (tokenizer, &fingerprint) {
            tokenizer_settings = Some(ExpectedTokenizer::for_recording(model, tokenizer, fingerprint)?);
        }
        Ok(Self {
            tokenizer: fingerprint,
            tokenizer_settings,
            slow_tokenizer: tokenizer.map(|tokenizer| ExpectedSlowTokenizer::of(model, tokenizer)).transpose()?,

            config: model.has_config.then(|| ExpectedConfig::of(model)).transpose()?,
            modules: ExpectedModules::of(model)?.filter(|_| model.has_config),
        })
    }

    pub fn compare(&self, folder: &Path, interface: &Interface, report: &mut Report) -> Result<()> {
        let mut findings = match &self.tokenizer {
            Some(fingerprint) => {
                tokenizer::compare_with_recording(folder, fingerprint, self.tokenizer_settings.as_ref(), interface)?
            }
            None => Findings::default(),
        };
        if let Some(slow_tokenizer) = &self.slow_tokenizer {
            slow_tokenizer.compare(folder, &mut findings)?;
        }
        match &self.config {
            Some(config) => config.compare(folder, interface, &mut findings)?,
            None => config::compare_stated_labels(&config_in(folder, CONFIG)?, interface, &mut findings),
        }
        if let Some(modules) = &self.modules {
            modules.compare(folder, &mut findings)?;
        }
        findings.add_to(report);
        Ok(())
    }
}

/// How a folder differs from its source. A problem changes a consumer's answers and fails the check, and a note does not.
#[derive(Default)]
struct Findings {
    problems: Vec<String>,
    notes: Vec<String>,
}

impl Findings {
    fn add_to(self, report: &mut Report) {
        for problem in self.problems {
            report.problem(problem);
        }
        report.notes.extend(self.notes);
    }
}

/// The sentence for a setting that differs.
fn differs(setting: &str, file: &str, found: impl std::fmt::Display, expected: impl std::fmt::Display) -> String {
    format!("{setting} in the export's {file} is {found}, and the model's is {expected}")
}
