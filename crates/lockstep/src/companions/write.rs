//! The files that `convert` puts beside the graph.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{CONFIG, MODEL_SETTINGS, MODULES, TOKENIZER_JSON};
use lockstep_files::{folder_of, read_json};
use lockstep_models::Definition;
use lockstep_text::Tokenizer;
use serde::Serialize;
use serde_json::Value;

use super::ModelFiles;
use super::load::tokenizer_file_names;

enum Contents {
    CopyOf(PathBuf),
    Text(String),
}

pub fn write(model: &ModelFiles<'_>, tokenizer: Option<&Tokenizer>, folder: &Path) -> Result<()> {
    for (name, contents) in plan(model, tokenizer)? {
        let path = folder.join(name);
        let written = fs::create_dir_all(folder_of(&path));
        let written = match contents {
            Contents::Text(text) => written.and_then(|()| fs::write(&path, text)),
            Contents::CopyOf(source) => {
                // Not `fs::copy`, which would carry over a read-only file's permissions.
                let mut original = File::open(&source).map_err(|cause| Error::reading(&source, cause))?;
                written.and_then(|()| io::copy(&mut original, &mut File::create(&path)?)).map(drop)
            }
        };
        written.map_err(|cause| Error::writing(&path, cause))?;
    }
    Ok(())
}

/// Whether every file in `folder` that decides what its tokenizer does is, byte for byte, what [`write()`] makes.
pub fn has_our_tokenizer(folder: &Path, model: &ModelFiles<'_>, tokenizer: &Tokenizer) -> Result<bool> {
    let mut planned = plan(model, Some(tokenizer))?;
    let read = |path: &Path| fs::read(path).map_err(|cause| Error::reading(path, cause));
    for name in tokenizer_file_names().chain([CONFIG]) {
        let path = folder.join(name);
        let is_ours = match (planned.remove(name), path.is_file()) {
            (None, exists) => !exists,
            (Some(_), false) => false,
            (Some(Contents::Text(text)), true) => read(&path)? == text.as_bytes(),
            (Some(Contents::CopyOf(source)), true) => read(&path)? == read(&source)?,
        };
        if !is_ours {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Each file by its path in the folder. What needs no change is copied as it is.
fn plan(model: &ModelFiles<'_>, tokenizer: Option<&Tokenizer>) -> Result<BTreeMap<String, Contents>> {
    let description = model.description;
    let mut files = BTreeMap::new();
    for (name, path) in description.files.iter().chain(&description.module_files) {
        files.insert(name.clone(), Contents::CopyOf(path.clone()));
    }

    let config = exported_config(&description.config, model.definition);
    let is_unchanged = config == read_json::<Json>(&description.config_path)?;
    let config = if is_unchanged { Contents::CopyOf(description.config_path.clone()) } else { pretty(&config)? };
    files.insert(CONFIG.into(), config);

    if let Some(tokenizer) = tokenizer {
        for (name, text) in tokenizer.files_to_write(&description.files)? {
            files.insert(name.into(), Contents::Text(text));
        }
    } else {
        // One that lies beside a tokenizer that we cannot build is not what transformers uses.
        files.remove(TOKENIZER_JSON);
    }

    if model.definition.is_some_and(|definition| definition.truncate_dim.is_some()) {
        files.insert(MODEL_SETTINGS.into(), pretty(&exported_model_settings(model)?)?);
    }
    // The trunk's files are at the root of an export, wherever the source keeps them.
    if description.modules.first().is_some_and(|trunk| !trunk.path.is_empty())
        && let Some(path) = description.files.get(MODULES)
    {
        let mut modules: Vec<Json> = read_json(path)?;
        if let Some(trunk) = modules.first_mut() {
            trunk.insert("path".into(), "".into());
        }
        files.insert(MODULES.into(), pretty(&modules)?);
    }
    // A module with no settings, such as Normalize, has an empty folder, which Git and the Hub drop.
    for module in description.modules.iter().skip(1).filter(|module| !module.path.is_empty()) {
        files.entry(format!("{}/{CONFIG}", module.path)).or_insert(Contents::Text("{}\n".into()));
    }
    Ok(files)
}

fn pretty(json: &impl Serialize) -> Result<Contents> {
    serde_json::to_string_pretty(json).map(Contents::Text).map_err(Error::environment)
}

/// sentence-transformers' settings of the whole model, with the user's `truncate_dim`.
pub fn exported_model_settings(model: &ModelFiles<'_>) -> Result<Json> {
    let mut settings = model.description.settings(MODEL_SETTINGS)?;
    let truncate_dim = model.definition.and_then(|definition| definition.truncate_dim);
    settings.extend(truncate_dim.map(|dimensions| ("truncate_dim".into(), dimensions.into())));
    Ok(settings)
}

/// The config, with the sizes that the tensors decide or that consumers cannot work out.
pub fn exported_config(config: &Json, definition: Option<&Definition>) -> Json {
    let Some(definition) = definition else { return config.clone() };
    let (mut config, facts) = (config.clone(), &definition.interface.facts);
    config.insert("vocab_size".into(), facts.vocabulary.into());
    config.extend(definition.implied.clone());
    if !facts.labels.is_empty() && super::config::labels_for_consumers(&config) != facts.labels {
        let (mut id2label, mut label2id) = (Json::new(), Json::new());
        for (id, label) in facts.labels.iter().enumerate() {
            id2label.insert(id.to_string(), label.as_str().into());
            label2id.insert(label.clone(), id.into());
        }
        config.insert("id2label".into(), Value::Object(id2label));
        config.insert("label2id".into(), Value::Object(label2id));
        config.retain(|key, _| !key.ends_with("num_labels"));
    }
    config
}
