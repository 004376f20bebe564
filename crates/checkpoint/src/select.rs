//! Which files of a place hold the weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use lockstep_error::{Error, Result};
use lockstep_files::{check_inside, read_json, read_text};
use serde::Deserialize;

use crate::Format;
use crate::format::refusal_by_name;
use crate::place::Place;

/// In transformers' order of preference.
const CONVENTIONAL: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const ENDINGS: [&str; 7] = [".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pytorch", ".ot"];
/// Parts of the names of what trainers save beside the weights.
const TRAINING_STATE: [&str; 7] =
    ["training_args", "optimizer", "optim_states", "scheduler", "rng_state", "random_states", "scaler"];

/// The weights file of a place, or all its shards.
pub fn weight_files(place: &Place) -> Result<Vec<PathBuf>> {
    let name = match place.chosen_file() {
        Some(name) => name.to_owned(),
        None => match &candidates(place)[..] {
            [] => return Err(nothing_found(place)),
            [only] => only.clone(),
            several => return Err(ambiguous(place, several)),
        },
    };
    if !name.ends_with(".index.json") {
        return Ok(vec![place.fetch(&name)?]);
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
    shards.iter().map(|shard| place.fetch(shard)).collect()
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

pub fn candidates(place: &Place) -> Vec<String> {
    if let Some(name) = CONVENTIONAL.iter().find(|name| place.has(name)) {
        return vec![name.to_string()];
    }
    let names = place.names();
    let indexes: Vec<_> = names.iter().filter(|name| name.ends_with(".index.json")).cloned().collect();
    let holds_weights = |name: &String| {
        let by_content = || place.folder().is_some_and(|folder| Format::of(&folder.join(name)).is_ok());
        place.has(name)
            && !TRAINING_STATE.iter().any(|part| name.contains(part))
            && refusal_by_name(name).is_none()
            && (ENDINGS.iter().any(|ending| name.ends_with(ending)) || by_content())
    };
    if indexes.is_empty() { names.into_iter().filter(holds_weights).collect() } else { indexes }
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
