//! Which files of a place hold the weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_files::{check_inside, folder_of, read_json, read_text};
use serde::Deserialize;

use crate::format::refusal_by_name;
use crate::place::Place;
use crate::{Description, Format, Weights, setting};

/// In transformers' order of preference.
const CONVENTIONAL: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const ENDINGS: [&str; 7] = [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pytorch", ".ot"];
/// Parts of the names of what trainers save beside the weights.
const TRAINING_STATE: [&str; 7] =
    ["training_args", "optimizer", "optim_states", "scheduler", "rng_state", "random_states", "scaler"];
/// Endings of heads that were not trained with PyTorch, such as scikit-learn's.
const OTHER_HEAD_ENDINGS: [&str; 6] = [".pkl", ".pickle", ".joblib", ".skops", ".npy", ".npz"];
/// Parts of the names that heads are saved under.
const HEAD_WORDS: [&str; 8] = ["head", "linear", "dense", "classifier", "pooler", "proj", "crf", "regressor"];
/// How the names start under which libraries save the whole model, or an adapter, in another format or in shards.
const WHOLE_MODELS: [&str; 7] =
    ["model", "pytorch_model", "rust_model", "openvino_", "consolidated", "adapter_model", "ggml"];

/// As [`weight_files`], but the config may name the file, unless the user has.
pub fn trunk_files(place: &Place, description: &Description) -> Result<BTreeMap<String, PathBuf>> {
    let key = "transformers_weights";
    let Some(name) = setting(&description.config, key).as_str().filter(|_| place.chosen_file().is_none()) else {
        return weight_files(place);
    };
    check_inside(name, &description.config_path)?;
    if !place.has(name) {
        return Err(Error::input(format!("{key} = {name:?}, and there is no such file in {place}"))
            .within(description.config_path.display())
            .with_hint(format!("if the config is wrong, correct it or pass --set {key}=null")));
    }
    file_or_shards(place, name.into())
}

/// The folder of a place, if transformers would load from it the weights that [`trunk_files`] gives.
pub fn conventional_folder(place: &Place, description: &Description) -> Result<Option<PathBuf>> {
    let named = setting(&description.config, "transformers_weights")
        .as_str()
        .filter(|name| !name.contains('/') && place.has(name));
    let loaded =
        named.or(conventional_weights(place)).filter(|name| place.chosen_file().is_none_or(|chosen| chosen == *name));
    loaded.map(|name| Ok(folder_of(&place.fetch(name)?).to_owned())).transpose()
}

/// The weights file of a place, or all its shards, by name.
pub fn weight_files(place: &Place) -> Result<BTreeMap<String, PathBuf>> {
    let name = match place.chosen_file() {
        Some(name) => name.to_owned(),
        None => match &candidates(place)[..] {
            [] => return Err(nothing_found(place)),
            [only] => only.clone(),
            several => return Err(ambiguous(place, several)),
        },
    };
    file_or_shards(place, name)
}

fn file_or_shards(place: &Place, name: String) -> Result<BTreeMap<String, PathBuf>> {
    if !name.ends_with(".index.json") {
        let file = place.fetch(&name)?;
        return Ok(BTreeMap::from([(name, file)]));
    }

    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = place.fetch(&name)?;
    let shards: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
    for shard in &shards {
        check_inside(shard, &index)?;
        if !place.has(shard) {
            return Err(Error::input(format!("{} lists the shard {shard}, which is not there", index.display()))
                .with_hint("copy or download the checkpoint again"));
        }
    }
    shards.into_iter().map(|shard| place.fetch(&shard).map(|file| (shard, file))).collect()
}

/// The files of a place, apart from those that were `read`, whose names suggest a head.
pub fn unread_files(place: &Place, read: &BTreeMap<String, PathBuf>) -> Vec<String> {
    let may_hold_head = |name: &String| {
        let lowercase = name.to_lowercase();
        let holds_tensors = ENDINGS.iter().chain(&OTHER_HEAD_ENDINGS).any(|ending| lowercase.ends_with(ending));
        let is_named_as_head = HEAD_WORDS.iter().any(|word| lowercase.contains(word));
        // Beside a file that the user picked, the others are most often the run's other checkpoints.
        let is_other_checkpoint =
            place.chosen_file().is_some() || WHOLE_MODELS.iter().any(|start| lowercase.starts_with(start));
        holds_tensors
            && is_model_file(place, name)
            && (is_named_as_head || !(is_other_checkpoint || is_data(place, name)))
    };
    place.names().into_iter().filter(|name| !read.contains_key(name) && may_hold_head(name)).collect()
}

/// Whether a file on disk is safetensors with no layer in it, such as saved outputs.
fn is_data(place: &Place, name: &str) -> bool {
    let Some(folder) = place.folder().filter(|_| name.ends_with(".safetensors")) else { return false };
    Weights::open(&folder.join(name)).is_ok_and(|file| !file.iter().any(|(tensor, _)| tensor.contains("weight")))
}

/// For a training run's folder that has no weights itself, the checkpoint inside it.
pub fn descend(place: Place) -> Result<Place> {
    if place.folder().is_none() || place.chosen_file().is_some() || !candidates(&place).is_empty() {
        return Ok(place);
    }
    // DeepSpeed notes which step is the latest.
    if let Some(note) = place.fetch_if_present("latest")? {
        let step = read_text(&note)?;
        check_inside(step.trim(), &note)?;
        return Ok(place.within(step.trim()));
    }
    let is_step = |name: &String| name.starts_with("checkpoint") && !candidates(&place.within(name)).is_empty();
    match &place.names().into_iter().filter(is_step).collect::<Vec<_>>()[..] {
        [] => Ok(place),
        [only] => Ok(place.within(only)),
        several => Err(ambiguous(&place, several)),
    }
}

/// The names of the files that could be the weights.
pub fn candidates(place: &Place) -> Vec<String> {
    if let Some(name) = conventional_weights(place) {
        return vec![name.into()];
    }
    let names = place.names();
    let indexes: Vec<_> = names.iter().filter(|name| name.ends_with(".index.json")).cloned().collect();
    if !indexes.is_empty() {
        return indexes;
    }
    let holds_weights = |name: &String| {
        let by_ending = ENDINGS.iter().any(|ending| name.ends_with(ending));
        let by_content = || place.folder().is_some_and(|folder| Format::of(&folder.join(name)).is_ok());
        is_model_file(place, name) && (by_ending || by_content())
    };
    names.into_iter().filter(holds_weights).collect()
}

/// The file that transformers would load.
pub fn conventional_weights(place: &Place) -> Option<&'static str> {
    CONVENTIONAL.into_iter().find(|name| place.has(name))
}

/// False for a folder, a trainer's state, and a format that is not read.
fn is_model_file(place: &Place, name: &str) -> bool {
    place.has(name) && !TRAINING_STATE.iter().any(|part| name.contains(part)) && refusal_by_name(name).is_none()
}

fn nothing_found(place: &Place) -> Error {
    if place.is_offline_copy() {
        return Error::environment(format!("the weights of {place} are not in the cache, and the Hub is out of reach"))
            .with_hint("check the network, and that HF_HUB_OFFLINE is not set")
            .while_fetching();
    }
    place.names().iter().find_map(|name| refusal_by_name(name)).unwrap_or_else(|| {
        Error::input(format!("there are no weights in {place}"))
            .with_hint("MODEL is a Hub id, a weights file, or a folder with one, such as model.safetensors")
    })
}

fn ambiguous(place: &Place, names: &[String]) -> Error {
    Error::input(format!("{place} holds several checkpoints: {}", names.join(", ")))
        .with_hint("pass the path of one of them as MODEL")
}
