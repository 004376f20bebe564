//! Tells transformers.js which graphs have their weights in a second file, since it fetches no other.

use std::fs;
use std::path::Path;

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::CONFIG;
use lockstep_files::read_json;
use serde_json::json;

const SECTION: &str = "transformers.js_config";
const KEY: &str = "use_external_data_format";

/// Edits the config in `folder`, once the `graphs` have been written into `graph_folder`.
pub fn state<'a>(folder: &Path, graph_folder: &Path, graphs: impl Iterator<Item = &'a String>) -> Result<()> {
    let has_data = |name: &&String| graph_folder.join(format!("{name}_data")).is_file();
    let data_files: Json = graphs.filter(has_data).map(|name| (name.clone(), json!(1))).collect();

    let path = folder.join(CONFIG);
    let mut config: Json = read_json(&path)?;
    let mut section = config.get(SECTION).and_then(|section| section.as_object()).cloned().unwrap_or_default();
    // What the source says is of other files.
    if section.remove(KEY).is_none() && data_files.is_empty() {
        return Ok(());
    }
    if !data_files.is_empty() {
        section.insert(KEY.into(), data_files.into());
    }
    config.insert(SECTION.into(), section.into());
    let text = serde_json::to_string_pretty(&config).map_err(Error::environment)?;
    fs::write(&path, text).map_err(|cause| Error::writing(&path, cause))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn only_the_graphs_with_a_data_file_are_listed() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, graphs) = (folder.path(), ["model.onnx".to_owned(), "model_q4.onnx".to_owned()]);
        let stated = || {
            state(folder, folder, graphs.iter()).unwrap();
            read_json::<Value>(&folder.join(CONFIG)).unwrap()[SECTION].clone()
        };
        fs::write(folder.join(CONFIG), json!({SECTION: {KEY: true, "dtype": "q4"}}).to_string()).unwrap();
        assert_eq!(stated(), json!({"dtype": "q4"}));
        fs::write(folder.join("model.onnx_data"), "").unwrap();
        assert_eq!(stated(), json!({"dtype": "q4", KEY: {"model.onnx": 1}}));
    }
}
