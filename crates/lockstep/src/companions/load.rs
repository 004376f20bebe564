//! Loads a tokenizer with what the model's family says about it, for a checkpoint or for an export's folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lockstep_checkpoint::{Description, Json, TOKENIZER_FILES, setting};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, TRANSFORMER_SETTINGS};
use lockstep_models::Family;
use lockstep_text::{Loaded, OtherReadings, Tokenizer, TokenizerSource};

use super::ModelFiles;

/// The model's tokenizer, and what a user should know about it.
pub fn load_tokenizer(model: &ModelFiles<'_>) -> Result<(Option<Tokenizer>, Vec<String>)> {
    let tokenizer = match source_of_checkpoint(model).load()? {
        Loaded::Ready(tokenizer) => *tokenizer,
        Loaded::Missing => {
            let warning = "the model has no tokenizer, so the export gets none and the cases use random tokens; \
                           pass --tokenizer";
            return Ok((None, vec![warning.into()]));
        }
        Loaded::Unsupported { class } => {
            let warning = format!(
                "the tokenizer class {class} is not implemented, so an export has its files as they are and no \
                 tokenizer.json, and the check uses random tokens"
            );
            return Ok((None, vec![warning]));
        }
    };

    let mut warnings = Vec::new();
    let (size, rows) = (tokenizer.vocabulary_size(), model.interface.facts.vocabulary);
    if size > rows {
        warnings.push(format!(
            "the tokenizer has {size} tokens and the embedding table {rows} rows, so texts with the later ones cannot \
             be run"
        ));
    }
    if let Some(class) = tokenizer.unknown_class() {
        warnings.push(format!("the tokenizer class {class} is not known, so its tokenizer.json is taken in its place"));
    }
    if let Some(prompt) = tokenizer.default_prompt() {
        let place = if tokenizer.applies_chat_template() { ", as a system message," } else { "" };
        warnings.push(format!(
            "sentence-transformers puts the default prompt {prompt:?}{place} before every text, and whatever runs the \
             export must do so too"
        ));
    }
    if tokenizer.applies_chat_template() {
        warnings.push(
            "sentence-transformers puts every text through this model's chat template, and whatever runs the export \
             must do so too: render the text as a user's message, and encode that without special tokens"
                .into(),
        );
    }
    Ok((Some(tokenizer), warnings))
}

/// The tokenizer of a model that Lockstep does not define. Without one, the graph is still checked.
pub fn load_tokenizer_of_undefined(
    description: &Description,
    lowercase: Option<bool>,
    notes: &mut Vec<String>,
) -> Option<Tokenizer> {
    let source = TokenizerSource { lowercase, ..source_of_files(&description.files, &description.config) };
    let reason = match source.load() {
        Ok(Loaded::Ready(tokenizer)) => return Some(*tokenizer),
        Ok(Loaded::Missing) => "there is no tokenizer".into(),
        Ok(Loaded::Unsupported { class }) => unsupported(&class).to_string(),
        Err(error) => format!("the tokenizer cannot be built ({error})"),
    };
    notes.push(format!("{reason}, so the cases use random tokens; --tokenizer names one"));
    None
}

/// The tokenizer of a model whose weights were not opened, and which is called `name` in messages.
pub fn require_tokenizer(description: &Description, lowercase: Option<bool>, name: &str) -> Result<Tokenizer> {
    let source = TokenizerSource { lowercase, ..source_of_files(&description.files, &description.config) };
    match source.load()? {
        Loaded::Ready(tokenizer) => Ok(*tokenizer),
        Loaded::Missing => Err(Error::input(format!("{name} has no tokenizer")).with_hint("pass --tokenizer")),
        Loaded::Unsupported { class } => Err(unsupported(&class).with_hint("pass a tokenizer.json with --tokenizer")),
    }
}

/// The tokenizer in an export's folder, whose `config.json` is `config`.
pub fn tokenizer_in(folder: &Path, config: &Json) -> Result<Option<Tokenizer>> {
    let mut files = tokenizer_files_in(folder);
    // It has the default prompt.
    files.extend(Some((MODEL_SETTINGS.to_owned(), folder.join(MODEL_SETTINGS))).filter(|(_, path)| path.is_file()));
    match source_of_files(&files, config).load()? {
        Loaded::Unsupported { class } => Err(unsupported(&class).within(folder.display())),
        loaded => Ok(loaded.into_tokenizer()),
    }
}

pub fn unsupported(class: &str) -> Error {
    Error::input(format!("the tokenizer class {class} is not implemented"))
}

/// The names of the files that decide what a tokenizer does, apart from the model's config.
pub fn tokenizer_file_names() -> impl Iterator<Item = &'static str> {
    TOKENIZER_FILES.into_iter().flatten().copied().chain([TRANSFORMER_SETTINGS])
}

pub fn tokenizer_files_in(folder: &Path) -> BTreeMap<String, PathBuf> {
    let files = tokenizer_file_names().map(|name| (name.to_owned(), folder.join(name)));
    files.filter(|(_, path)| path.is_file()).collect()
}

/// What other programs make of the checkpoint's tokenizer files. They know its limit only from its config.
pub fn other_readings(model: &ModelFiles<'_>) -> OtherReadings {
    let description = model.description;
    let source = source_of_files(&description.files, &description.config);
    TokenizerSource { lowercase: model.lowercase, ..source }.other_readings()
}

fn source_of_checkpoint<'a>(model: &ModelFiles<'a>) -> TokenizerSource<'a> {
    let description = model.description;
    TokenizerSource {
        positions: model.interface.facts.positions,
        lowercase: model.lowercase,
        ..source_of_files(&description.files, &description.config)
    }
}

/// With no model defined, the family and its limit are taken from the config.
pub fn source_of_files<'a>(files: &'a BTreeMap<String, PathBuf>, config: &'a Json) -> TokenizerSource<'a> {
    let model_type = setting(config, "model_type").as_str().unwrap_or_default();
    let of_family = Family::named(model_type).map(|family| family.tokenizer);
    let table_rows = setting(config, "max_position_embeddings").as_u64().or(setting(config, "n_positions").as_u64());
    let unused_rows = of_family.map_or(0, |tokenizer| tokenizer.reserved_positions);
    TokenizerSource {
        files,
        model_config: config,
        default_class: of_family.map(|tokenizer| tokenizer.default_class),
        imposed_class: of_family.and_then(|tokenizer| tokenizer.imposed_class),
        positions: table_rows.map(|rows| rows.saturating_sub(unused_rows) as usize),
        is_bare: of_family.is_some_and(|tokenizer| tokenizer.is_bare),
        lowercase: None,
    }
}
