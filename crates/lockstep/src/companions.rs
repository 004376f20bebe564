//! The config and tokenizer files beside an export: writing ours, and holding anyone's to the source's.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lockstep_checkpoint::{Json, TOKENIZER_FILES};
use lockstep_error::{Error, Result};
use lockstep_files::read_json;
use lockstep_interface::Interface;
use lockstep_models::Definition;
use lockstep_text::{Fingerprint, Texts, Tokenizer};
use lockstep_verify::report::Report;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::opened::Opened;

const CONFIG: &str = "config.json";

pub fn write(opened: &Opened<'_>, tokenizer: Option<&Tokenizer>, folder: &Path) -> Result<()> {
    let (description, definition) = (&opened.checkpoint.description, &opened.definition);
    let mut made: BTreeMap<_, _> = tokenizer
        .map(|tokenizer| tokenizer.files_to_write(&description.files))
        .transpose()?
        .into_iter()
        .flatten()
        .collect();
    let config = true_config(&description.config, definition);
    if config != read_json::<Json>(&description.config_path)? {
        made.insert(CONFIG, serde_json::to_string_pretty(&config).map_err(Error::environment)?);
    }
    let sources =
        description.files.iter().map(|(name, path)| (name.as_str(), path)).chain([(CONFIG, &description.config_path)]);
    let copies = sources.filter(|(name, _)| !made.contains_key(name));
    // Not `fs::copy`, which would carry over a read-only file's permissions.
    let copies = copies.map(|(name, path)| Ok((name, fs::read(path).map_err(|cause| Error::reading(path, cause))?)));
    for file in copies.chain(made.iter().map(|(name, text)| Ok((*name, text.clone().into_bytes())))) {
        let (name, bytes) = file?;
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| fs::write(&path, bytes))
            .map_err(|cause| Error::writing(&path, cause))?;
    }
    Ok(())
}

/// The config, with the sizes that the tensors decide or that consumers cannot work out.
fn true_config(config: &Json, definition: &Definition) -> Json {
    let (mut config, facts) = (config.clone(), &definition.interface.facts);
    config.insert("vocab_size".into(), facts.vocabulary.into());
    config.extend(definition.implied.clone());
    let stated = config.get("id2label").and_then(Value::as_object).map_or(2, Json::len);
    if !facts.labels.is_empty() && stated != facts.labels.len() {
        let labels = || facts.labels.iter().cloned().enumerate();
        config.insert("id2label".into(), labels().map(|(id, label)| (id.to_string(), label)).collect());
        config.insert("label2id".into(), labels().map(|(id, label)| (label, id)).collect());
        config.retain(|key, _| !key.ends_with("num_labels"));
    }
    config
}

/// The config in an export's folder, which is empty if there is none.
pub fn config_in(folder: &Path, name: &str) -> Result<Json> {
    let path = folder.join(name);
    if path.is_file() { read_json(&path) } else { Ok(Json::new()) }
}

pub fn tokenizer_in(folder: &Path, config: &Json) -> Result<Option<Tokenizer>> {
    let names = TOKENIZER_FILES.into_iter().flatten().chain(&["sentence_bert_config.json"]);
    let files = names.map(|name| (name.to_string(), folder.join(name))).filter(|(_, path)| path.is_file());
    Tokenizer::load(&files.collect(), config, None)
}

/// The model's tokenizer, and what a user should know about it.
pub fn load_tokenizer(opened: &Opened<'_>) -> Result<(Option<Tokenizer>, Vec<String>)> {
    let (description, rows) = (&opened.checkpoint.description, opened.definition.interface.facts.vocabulary);
    let tokenizer = Tokenizer::load(&description.files, &description.config, opened.source.lowercase)?;
    let warning = match tokenizer.as_ref().map(Tokenizer::vocabulary_size) {
        None => Some("the model has no tokenizer, so the export gets none and the cases use random tokens; pass --tokenizer".into()),
        Some(size) => (size > rows).then(|| {
            format!("the tokenizer has {size} tokens and the embedding table {rows} rows, so texts with the later ones cannot be run")
        }),
    };
    Ok((tokenizer, Vec::from_iter(warning)))
}

/// Notes in `report` how the files in an export's folder differ from the source's, also on the user's `texts`.
pub fn compare_with_source(
    folder: &Path,
    opened: &Opened<'_>,
    tokenizer: Option<&Tokenizer>,
    _texts: &Texts,
    report: &mut Report,
) -> Result<()> {
    Expected::of(opened, tokenizer)?.compare(folder, &opened.definition.interface, report)
}

/// What the files in an export's folder must say. Recordings store it.
#[derive(Serialize, Deserialize)]
pub struct Expected {
    tokenizer: Option<Fingerprint>,
}

impl Expected {
    pub fn of(_opened: &Opened<'_>, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        Ok(Self { tokenizer: tokenizer.map(Fingerprint::of).transpose()? })
    }

    pub fn compare(&self, folder: &Path, interface: &Interface, report: &mut Report) -> Result<()> {
        let (config, labels) = (config_in(folder, CONFIG)?, &interface.facts.labels);
        if let Some(source) = &self.tokenizer
            && let Some(exported) = tokenizer_in(folder, &config)?
            && let Some(difference) = source.difference(&exported)?
        {
            report.problem(difference);
        }
        if let Some(exported) = lockstep_models::labels::from_config(&config)
            && !labels.is_empty()
            && exported != *labels
        {
            report.problem(format!(
                "id2label in the export's config.json is {exported:?}, and the model's is {labels:?}"
            ));
        }
        Ok(())
    }
}
