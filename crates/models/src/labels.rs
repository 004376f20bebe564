//! The names of a model's classes.

use lockstep_checkpoint::Json;

/// The names by id, if the config has any.
pub fn from_config(config: &Json) -> Option<Vec<String>> {
    let named = config.get("id2label")?.as_object()?;
    (0..named.len()).map(|id| Some(named.get(&id.to_string())?.as_str()?.to_owned())).collect()
}
