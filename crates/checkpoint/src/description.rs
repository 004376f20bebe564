//! All of a model but its weights: the config, the tokenizer's files and the like.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::{check_inside, read_json};
use serde::Deserialize;
use serde_json::Value;

use crate::Source;
use crate::lora::Adapter;
use crate::place::Place;

pub type Json = serde_json::Map<String, Value>;

/// A place that has one of these has a tokenizer.
const VOCABULARIES: [&str; 8] = [
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "encoder.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tokenizer.model",
];
const WITH_VOCABULARY: [&str; 6] = [
    "merges.txt",
    "vocab.bpe",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];
/// Every file that is part of a tokenizer.
pub const TOKENIZER_FILES: [&[&str]; 2] = [&VOCABULARIES, &WITH_VOCABULARY];
const SETTINGS: [&str; 4] =
    ["generation_config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"];

#[derive(Clone, Debug, Default)]
pub struct Description {
    /// With the user's overrides.
    pub config: Json,
    /// Empty if there is no config, which only a tokenizer can do without.
    pub config_path: PathBuf,
    /// The files that go with the model, apart from the config, by their conventional names.
    pub files: BTreeMap<String, PathBuf>,
    /// The chain of a sentence-transformers folder, whose first link is the trunk. Empty for other models.
    pub modules: Vec<Module>,
}

#[derive(Clone, Debug)]
pub struct Module {
    /// The class, such as `Pooling`; with its package if that is not sentence-transformers.
    pub kind: String,
    /// Its subfolder.
    pub path: String,
    pub config: Json,
}

impl Description {
    pub(crate) fn read(source: &Source, place: &Place, base: Option<&(Adapter, Place)>) -> Result<Self> {
        let mut description = Self::default();
        description.read_modules(place)?;
        let trunk = place.within(description.trunk_folder());
        let named = |name: &Option<String>| name.as_ref().map(|name| Place::find(name, None, source.progress));
        let (config, tokenizer) = (named(&source.config).transpose()?, named(&source.tokenizer).transpose()?);

        let mut homes = vec![trunk.clone()];
        homes.extend(base.map(|(_, base)| base.clone()));
        homes.extend(run_folder(&trunk));
        description.read_config(config.as_ref(), &homes)?;
        if let Some(ending) = base.and_then(|(adapter, _)| adapter.architecture()) {
            let old = description.config.get("architectures").and_then(|list| list[0].as_str()).unwrap_or_default();
            let family = ["For", "LMHead", "Model"]
                .iter()
                .find_map(|ending| Some(old.split_once(ending)?.0))
                .unwrap_or_default();
            let class = if ending.starts_with(family) { ending.into() } else { format!("{family}{ending}") };
            description.config.insert("architectures".into(), [class].into());
        }
        for (key, text) in &source.set {
            let value = serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into());
            description.config.insert(key.clone(), value);
        }

        homes.extend(config);
        description.find_tokenizer(tokenizer.as_ref(), &homes)?;
        for name in SETTINGS {
            if let Some(home) = [place].into_iter().chain(&homes).find(|home| home.has(name)) {
                description.files.insert(name.into(), home.fetch(name)?);
            }
        }
        if description.modules.is_empty() {
            description.files.retain(|name, _| !SETTINGS[1..].contains(&name.as_str()));
        }
        Ok(description)
    }

    /// One of [`Self::files`] as a JSON object, which is empty if the model has no such file.
    pub fn settings(&self, name: &str) -> Result<Json> {
        self.files.get(name).map_or_else(|| Ok(Json::new()), |path| read_json(path))
    }

    pub(crate) fn trunk_folder(&self) -> &str {
        self.modules.first().map_or("", |module| &module.path)
    }

    pub(crate) fn refuse_quantized(&self) -> Result<()> {
        let Some(settings) = self.config.get("quantization_config").filter(|value| !value.is_null()) else {
            return Ok(());
        };
        let method = settings["quant_method"].as_str().unwrap_or("quantization_config");
        Err(Error::input(format!("{} describes a quantized checkpoint ({method})", self.config_path.display()))
            .with_hint("convert the original weights, with --dtype int8 for a small export"))
    }

    fn read_config(&mut self, named: Option<&Place>, homes: &[Place]) -> Result<()> {
        let homes = named.map_or(homes, std::slice::from_ref);
        let mut candidates = homes.iter().flat_map(|home| {
            let chosen = named.and_then(Place::chosen_file);
            chosen.into_iter().chain(["config.json", "bert_config.json"]).map(move |name| (home, name))
        });
        let Some((home, name)) = candidates.find(|(home, name)| home.has(name)) else {
            return named.map_or(Ok(()), |named| Err(no_config(named)));
        };
        self.config_path = home.fetch(name)?;
        self.config = read_json(&self.config_path)?;
        // Google's own BERT configs are older than the key.
        let is_googles =
            ["hidden_act", "intermediate_size", "type_vocab_size"].map(|key| self.config.contains_key(key));
        let says_otherwise = self.config.contains_key("embedding_size")
            || self
                .config
                .get("architectures")
                .and_then(|list| list[0].as_str())
                .is_some_and(|class| !class.starts_with("Bert"));
        if is_googles == [true; 3] && !says_otherwise {
            self.config.entry("model_type").or_insert("bert".into());
        }
        Ok(())
    }

    fn find_tokenizer(&mut self, named: Option<&Place>, homes: &[Place]) -> Result<()> {
        let has_vocabulary = |home: &&Place| VOCABULARIES.iter().any(|name| home.has(name));
        let Some(home) = named.or_else(|| homes.iter().find(has_vocabulary)) else { return Ok(()) };
        let chosen = named.and_then(Place::chosen_file);
        if let Some(file) = chosen {
            let name = match Path::new(file).extension().and_then(|ending| ending.to_str()) {
                _ if VOCABULARIES.contains(&file) => file,
                Some("txt") => "vocab.txt",
                Some("model") => "spiece.model",
                Some("json") => "tokenizer.json",
                _ => {
                    return Err(Error::input(format!(
                        "{file} is not a tokenizer that can be read, nor is torchtext's vocab.pt"
                    ))
                    .with_hint("pass a tokenizer.json, a vocab.txt, a SentencePiece model, or their folder"));
                }
            };
            self.files.insert(name.into(), home.fetch(file)?);
        } else if !has_vocabulary(&home) {
            return Err(Error::input(format!("there is no tokenizer in {home}")));
        }
        for name in VOCABULARIES.iter().filter(|_| chosen.is_none()).chain(&WITH_VOCABULARY) {
            self.files.extend(home.fetch_if_present(name)?.map(|path| (name.to_string(), path)));
        }
        Ok(())
    }

    fn read_modules(&mut self, place: &Place) -> Result<()> {
        #[derive(Deserialize)]
        struct Listed {
            r#type: String,
            path: String,
        }
        let Some(list) = place.fetch_if_present("modules.json")? else { return Ok(()) };
        for Listed { r#type: class, path } in read_json::<Vec<Listed>>(&list)? {
            check_inside(&path, &list)?;
            let own = class.rsplit('.').next().filter(|_| class.starts_with("sentence_transformers."));
            let mut module = Module { kind: own.unwrap_or(&class).into(), path, config: Json::new() };
            let name = format!("{}/config.json", module.path);
            if !self.modules.is_empty()
                && !module.path.is_empty()
                && let Some(file) = place.fetch_if_present(&name)?
            {
                module.config = read_json(&file)?;
                self.files.insert(name, file);
            }
            self.modules.push(module);
        }
        Ok(())
    }
}

pub(crate) fn no_config(place: &Place) -> Error {
    Error::input(format!("there is no config.json in {place}"))
        .with_hint("pass --config with a config file, a folder or the Hub id of the model that was fine-tuned")
}

/// The folder of the training run, where Trainer, DeepSpeed or Lightning put a checkpoint in a subfolder of it.
fn run_folder(place: &Place) -> Option<Place> {
    let folder = std::path::absolute(place.folder()?).ok()?;
    let name = folder.file_name()?.to_str()?;
    (name.starts_with("checkpoint") || name.starts_with("global_step")).then_some(Place::on_disk(folder.parent()?))
}
