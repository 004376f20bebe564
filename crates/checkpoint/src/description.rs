//! All of a model but its weights: the config, the tokenizer's files and the like.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{
    CONFIG, GENERATION_CONFIG, SENTENCEPIECE, SOURCE_PIECES, TARGET_PIECES, TOKENIZER_CONFIG, TOKENIZER_JSON,
};
use lockstep_files::read_json;

use crate::json::{Json, setting};
use crate::place::Place;
use crate::sentence::Module;
use crate::{Places, Source};

/// A place that has one of these has a tokenizer.
const VOCABULARIES: [&[&str]; 2] = [&[TOKENIZER_JSON, "vocab.txt", "vocab.json", "encoder.json"], &SENTENCEPIECE];
const WITH_VOCABULARY: [&str; 11] = [
    SOURCE_PIECES,
    TARGET_PIECES,
    "merges.txt",
    "vocab.bpe",
    "bpe.codes",
    "dict.txt",
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// Every file that is part of a tokenizer, apart from those in [`CHAT_TEMPLATES_FOLDER`].
pub const TOKENIZER_FILES: [&[&str]; 3] = [VOCABULARIES[0], VOCABULARIES[1], &WITH_VOCABULARY];
/// Holds a `NAME.jinja` for each chat template but the default one.
pub const CHAT_TEMPLATES_FOLDER: &str = "additional_chat_templates";
const CONFIG_NAMES: [&str; 2] = [CONFIG, "bert_config.json"];

#[derive(Clone, Debug, Default)]
pub struct Description {
    /// With sentence-transformers' overrides, and then the user's.
    pub config: Json,
    /// Empty if there is no config, which only a tokenizer can do without.
    pub config_path: PathBuf,
    /// The files that go with the model, apart from the config and any weights, by their conventional names.
    pub files: BTreeMap<String, PathBuf>,
    /// The chain of a sentence-transformers folder, whose first link is the trunk. Empty for other models.
    pub modules: Vec<Module>,
    /// The weights files of the modules after the trunk, by their paths in the folder, such as
    /// `2_Dense/model.safetensors`. [`Source::describe`] fetches no weights, and so leaves this empty.
    pub module_files: BTreeMap<String, PathBuf>,
}

impl Description {
    pub(crate) fn read(source: &Source, places: &Places) -> Result<Self> {
        let mut description = Self::default();
        description.read_modules(&places.model)?;
        let find = |name: &String| Place::find(name, None, source.progress);
        let named_config = source.config.as_ref().map(find).transpose()?;
        let named_tokenizer = source.tokenizer.as_ref().map(find).transpose()?;

        // Where the config and the tokenizer are looked for, in this order.
        let trunk = places.model.within(description.trunk_folder());
        let mut homes = vec![trunk.clone()];
        homes.extend(places.adapted.as_ref().map(|adapted| adapted.base.clone()));
        homes.extend(run_folder(&trunk));

        description.read_config(named_config.as_ref(), &homes)?;
        if description.is_static_embedding() {
            description.describe_static_embedding();
        }
        if let Some(model_type) = source.infer_model_type.and_then(|infer| infer(&description.config)) {
            description.config.entry("model_type").or_insert(model_type.into());
        }
        if let Some(adapted) = &places.adapted {
            adapted.correct_config(&mut description.config)?;
        }
        description.apply_config_arguments(&source.set)?;
        for (key, text) in &source.set {
            let value = serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into());
            description.config.insert(key.clone(), value);
        }

        homes.extend(named_config);
        description.find_tokenizer(named_tokenizer.as_ref(), &homes)?;
        if let Some(home) = [&places.model].into_iter().chain(&homes).find(|home| home.has(GENERATION_CONFIG)) {
            description.add_file(home, GENERATION_CONFIG)?;
        }
        Ok(description)
    }

    /// One of [`Self::files`] as a JSON object, which is empty if the model has no such file.
    pub fn settings(&self, name: &str) -> Result<Json> {
        match self.files.get(name) {
            Some(path) => read_json(path),
            None => Ok(Json::new()),
        }
    }

    /// For messages: where one of [`Self::files`] is, or just its name if the model has no such file.
    pub fn path_of(&self, name: &str) -> String {
        self.files.get(name).map_or(name.into(), |path| path.display().to_string())
    }

    pub(crate) fn trunk_folder(&self) -> &str {
        self.modules.first().map_or("", |module| &module.path)
    }

    /// Adds the file to [`Self::files`] if `place` has it.
    pub(crate) fn add_file(&mut self, place: &Place, name: &str) -> Result<()> {
        if let Some(path) = place.fetch_if_present(name)? {
            self.files.insert(name.into(), path);
        }
        Ok(())
    }

    /// The method with which the weights were quantized, if the config says that they were.
    pub(crate) fn quantization(&self) -> Option<&str> {
        let settings = setting(&self.config, "quantization_config");
        (!settings.is_null()).then(|| settings["quant_method"].as_str().unwrap_or("quantization_config"))
    }

    fn read_config(&mut self, named: Option<&Place>, homes: &[Place]) -> Result<()> {
        let path = match named {
            Some(place) => match place.chosen_file() {
                Some(file) => place.fetch(file)?,
                None => find_config(std::slice::from_ref(place))?.ok_or_else(|| no_config(place))?,
            },
            None => match find_config(homes)? {
                Some(path) => path,
                None => return Ok(()),
            },
        };
        self.config = read_json(&path)?;
        self.config_path = path;
        Ok(())
    }

    fn find_tokenizer(&mut self, named: Option<&Place>, homes: &[Place]) -> Result<()> {
        let has_vocabulary = |home: &Place| VOCABULARIES.concat().iter().any(|name| home.has(name));
        let Some(home) = named.or_else(|| homes.iter().find(|home| has_vocabulary(home))) else { return Ok(()) };
        if let Some(file) = named.and_then(Place::chosen_file) {
            self.files.insert(conventional_vocabulary_name(file)?.into(), home.fetch(file)?);
        } else if has_vocabulary(home) {
            for name in VOCABULARIES.concat() {
                self.add_file(home, name)?;
            }
        } else {
            return Err(Error::input(format!("there is no tokenizer in {home}")));
        }
        for name in WITH_VOCABULARY {
            self.add_file(home, name)?;
        }
        for name in home.within(CHAT_TEMPLATES_FOLDER).names().iter().filter(|name| name.ends_with(".jinja")) {
            self.add_file(home, &format!("{CHAT_TEMPLATES_FOLDER}/{name}"))?;
        }
        Ok(())
    }
}

/// The config of the first place that has one.
pub(crate) fn find_config(homes: &[Place]) -> Result<Option<PathBuf>> {
    for home in homes {
        if let Some(name) = CONFIG_NAMES.into_iter().find(|name| home.has(name)) {
            return home.fetch(name).map(Some);
        }
    }
    Ok(None)
}

pub(crate) fn no_config(place: &Place) -> Error {
    Error::input(format!("there is no config.json in {place}"))
        .with_hint("pass --config with a config file, a folder or the Hub id of the model that was fine-tuned")
}

/// The name under which transformers would look for the vocabulary that a user has named.
fn conventional_vocabulary_name(file: &str) -> Result<&str> {
    match Path::new(file).extension().and_then(|extension| extension.to_str()) {
        _ if VOCABULARIES.concat().contains(&file) => Ok(file),
        Some("txt") => Ok("vocab.txt"),
        Some("model") => Ok(SENTENCEPIECE[0]),
        Some("json") => Ok(TOKENIZER_JSON),
        _ => Err(Error::input(format!("{file} is not a tokenizer that can be read, nor is torchtext's vocab.pt"))
            .with_hint("pass a tokenizer.json, a vocab.txt, a SentencePiece model, or their folder")),
    }
}

/// The folder of the training run, where Trainer, DeepSpeed or Lightning put a checkpoint in a subfolder of it.
fn run_folder(place: &Place) -> Option<Place> {
    let folder = std::path::absolute(place.folder()?).ok()?;
    let name = folder.file_name()?.to_str()?;
    let is_step = name.starts_with("checkpoint") || name.starts_with("global_step");
    is_step.then_some(Place::on_disk(folder.parent()?))
}
