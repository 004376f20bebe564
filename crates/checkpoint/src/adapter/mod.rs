//! PEFT's LoRA adapters, merged into the base's tensors as those are read.

mod config;
mod merge;
mod update;

use lockstep_error::{Error, Result};
use lockstep_files::file_names::CONFIG;
use lockstep_files::read_json;

pub use update::{Update, UpdateReader};

use crate::description::find_config;
use crate::json::{Json, setting, version};
use crate::place::Place;
use crate::weights::Weights;
use crate::{Source, select};
use config::LoraConfig;

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
const MERGE_FIRST: &str = "merge it with PEFT's merge_and_unload, save the result, and convert that";
const MISMATCHED_FILES: &str = "check that adapter_config.json belongs to the adapter's weights";

/// An adapter, and the model that it goes on.
pub struct Adapted {
    place: Place,
    config: LoraConfig,
    pub base: Place,
}

impl Adapted {
    /// Nothing unless `place` holds an adapter.
    pub fn find(place: &Place, source: &Source) -> Result<Option<Self>> {
        if !holds_adapter(place) {
            return Ok(None);
        }
        let config = LoraConfig::read(place.fetch(CONFIG_FILE)?)?;
        let base = match &source.base {
            Some(name) => Place::find(name, None, source.progress)?,
            None if goes_on_model_beside_it(place, &config)? => place.without_chosen_file(),
            None => named_base(&config, source.progress)?,
        };
        Ok(Some(Self { place: place.clone(), config, base }))
    }

    /// Makes the base's config, or a copy of it that was saved with the adapter, describe the merged model.
    pub fn correct_config(&self, config: &mut Json) -> Result<()> {
        if let Some(ending) = self.config.class_ending() {
            let class = setting(config, "architectures")[0].as_str().unwrap_or_default();
            let stem = ["For", "LMHead", "Model"].iter().find_map(|word| class.split_once(word));
            let stem = stem.map_or("", |(stem, _)| stem);
            let class = if ending.starts_with(stem) { ending.to_owned() } else { format!("{stem}{ending}") };
            config.insert("architectures".into(), [class].into());
        }
        // A copy says how the base was loaded for training. Only the base's own config says how it is stored.
        let key = "quantization_config";
        config.shift_remove(key);
        if let Some(path) = find_config(std::slice::from_ref(&self.base))? {
            config.extend(read_json::<Json>(&path)?.remove_entry(key));
        }
        Ok(())
    }

    pub fn folder(&self) -> Result<std::path::PathBuf> {
        Ok(lockstep_files::folder_of(&self.place.fetch(CONFIG_FILE)?).to_owned())
    }

    pub fn merge(&self, base: &mut Weights, base_config: &Json) -> Result<()> {
        let Some(file) = WEIGHTS_FILES.into_iter().find(|name| self.place.has(name)) else {
            return Err(Error::input(format!("there is no {} in {}", WEIGHTS_FILES[0], self.place)));
        };
        let file = self.place.chosen_file().filter(|name| *name != CONFIG_FILE).unwrap_or(file);
        let may_tie = setting(base_config, "tie_word_embeddings") != false;
        merge::merge(&Weights::open(&self.place.fetch(file)?)?, &self.config, base, may_tie)
    }
}

fn holds_adapter(place: &Place) -> bool {
    let names_other_weights = place.chosen_file().is_some_and(|file| !file.starts_with("adapter"));
    !names_other_weights && place.has(CONFIG_FILE)
}

/// For a folder that holds a whole model too. transformers 5 puts the adapter on that model, where transformers 4 loads
/// the base that the adapter names. On the Hub, both do the latter.
fn goes_on_model_beside_it(place: &Place, adapter: &LoraConfig) -> Result<bool> {
    let is_local_model = place.folder().is_some() && place.has(CONFIG);
    let Some(weights) = select::conventional_weights(place).filter(|_| is_local_model) else { return Ok(false) };
    let config: Json = read_json(&place.fetch(CONFIG)?)?;
    if let Some([major, _]) = version(setting(&config, "transformers_version")) {
        return Ok(major >= 5);
    }
    let named = adapter.get("base_model_name_or_path");
    Err(Error::input(format!(
        "{place} holds both a model and an adapter: transformers 5 puts the adapter on that model, and transformers 4 \
         on {named}, and config.json does not say which of them saved it"
    ))
    .with_hint(format!("pass --base with the one that is meant, or {weights} as MODEL if it is already merged")))
}

fn named_base(config: &LoraConfig, progress: bool) -> Result<Place> {
    let find = || {
        let name = config.get("base_model_name_or_path").as_str();
        let name = name.ok_or_else(|| Error::input("there is no base_model_name_or_path"))?;
        let base = Place::find(name, config.get("revision").as_str(), progress)?;
        // transformers would apply that adapter first. One that names its own folder is applied once.
        if holds_adapter(&base) && base.fetch(CONFIG_FILE)?.canonicalize().ok() != config.path.canonicalize().ok() {
            return Err(Error::input(format!("{base} holds an adapter too")));
        }
        Ok(base)
    };
    find().map_err(|error: Error| {
        error
            .within(format!("the base model named in {}", config.path.display()))
            .with_hint("pass --base with the model that the adapter was trained on")
    })
}
