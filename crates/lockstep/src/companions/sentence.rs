//! Holds an export's sentence-transformers files to the model's: the modules, their settings and the prompts.

use std::collections::BTreeSet;
use std::path::Path;

use lockstep_checkpoint::{Json, Weights, setting};
use lockstep_error::Result;
use lockstep_files::file_names::{CONFIG, MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS};
use lockstep_files::{check_inside, read_json};
use lockstep_models::PYLATE_KEYS;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::write::exported_model_settings;
use super::{Findings, ModelFiles, config_in, differs};

/// In sentence-transformers' order of preference.
const WEIGHTS_NAMES: [&str; 2] = ["model.safetensors", "pytorch_model.bin"];

#[derive(Serialize, Deserialize)]
pub struct ExpectedModules {
    modules: Vec<ExpectedModule>,
    /// What [`model_settings`] takes from the model's files.
    settings: Json,
    lowercases: bool,
}

#[derive(Serialize, Deserialize)]
struct ExpectedModule {
    kind: String,
    config: Json,
    weights_digest: Option<String>,
}

/// One entry of `modules.json`.
#[derive(Deserialize)]
struct ModuleEntry {
    r#type: String,
    path: String,
}

impl ExpectedModules {
    /// Nothing unless the model is a sentence-transformers folder.
    pub fn of(model: &ModelFiles<'_>) -> Result<Option<Self>> {
        let description = model.description;
        let Some((trunk, after_trunk)) = description.modules.split_first() else { return Ok(None) };
        let mut modules = vec![ExpectedModule { kind: trunk.kind.clone(), config: Json::new(), weights_digest: None }];
        for module in after_trunk {
            let file_named = |name| description.module_files.get(&format!("{}/{name}", module.path));
            let weights = WEIGHTS_NAMES.into_iter().find_map(file_named);
            modules.push(ExpectedModule {
                kind: module.kind.clone(),
                config: module_settings(&module.kind, module.config.clone()),
                weights_digest: weights.map(|path| weights_digest(path)).transpose()?,
            });
        }
        Ok(Some(Self {
            modules,
            settings: model_settings(&exported_model_settings(model)?),
            lowercases: setting(&trunk.config, "do_lower_case") == true,
        }))
    }

    pub fn compare(&self, folder: &Path, findings: &mut Findings) -> Result<()> {
        let list = folder.join(MODULES);
        if list.is_file() || folder.join(MODEL_SETTINGS).is_file() {
            let found = model_settings(&config_in(folder, MODEL_SETTINGS)?);
            for (key, expected) in &self.settings {
                if setting(&found, key) != expected {
                    findings.problems.push(differs(key, MODEL_SETTINGS, setting(&found, key), expected));
                }
            }
        }
        if !list.is_file() {
            if folder.join(CONFIG).is_file() {
                let note = format!("the export has no {MODULES}, so it does not tell a consumer how to pool or prompt");
                findings.notes.push(note);
            }
            return Ok(());
        }
        if self.lowercases && setting(&config_in(folder, TRANSFORMER_SETTINGS)?, "do_lower_case") != true {
            findings.problems.push(differs("do_lower_case", TRANSFORMER_SETTINGS, "off", "on"));
        }

        let entries: Vec<ModuleEntry> = read_json(&list)?;
        let found: Vec<&str> = entries.iter().map(|entry| class_name(&entry.r#type)).collect();
        let expected: Vec<&str> = self.modules.iter().map(|module| class_name(&module.kind)).collect();
        if found != expected {
            findings.problems.push(differs("the list", MODULES, format!("{found:?}"), format!("{expected:?}")));
            return Ok(());
        }
        for entry in &entries {
            check_inside(&entry.path, &list)?;
        }
        if let Some(trunk) = entries.first().filter(|trunk| !folder.join(&trunk.path).join(CONFIG).is_file()) {
            findings.notes.push(unloadable(&Path::new(&trunk.path).join(CONFIG)));
        }
        for (module, entry) in self.modules.iter().zip(&entries).skip(1) {
            module.compare(folder, Path::new(&entry.path), findings)?;
        }
        Ok(())
    }
}

impl ExpectedModule {
    /// `path` is the module's own folder within `folder`.
    fn compare(&self, folder: &Path, path: &Path, findings: &mut Findings) -> Result<()> {
        // The config at the root is the trunk's.
        if path.as_os_str().is_empty() {
            return Ok(());
        }
        let (own_folder, config_name) = (folder.join(path), path.join(CONFIG).display().to_string());
        let has_config = own_folder.join(CONFIG).is_file();
        let found = module_settings(&self.kind, config_in(&own_folder, CONFIG)?);
        if !has_config && ["Pooling", "Dense", "SpladePooling", "LogitScore"].contains(&self.kind.as_str()) {
            findings.problems.push(format!("the export's {MODULES} needs {config_name}, which is not there"));
        } else {
            // Keys come and go between versions of sentence-transformers, so only shared ones are compared.
            for (key, expected) in &self.config {
                if let Some(found) = found.get(key).filter(|found| *found != expected) {
                    findings.problems.push(differs(key, &config_name, found, expected));
                }
            }
        }

        let Some(expected) = &self.weights_digest else { return Ok(()) };
        match WEIGHTS_NAMES.into_iter().find(|name| own_folder.join(name).is_file()) {
            Some(name) if weights_digest(&own_folder.join(name))? != *expected => {
                let problem = format!("the export's {} has other weights than the model's", path.join(name).display());
                findings.problems.push(problem);
            }
            Some(_) => {}
            None => findings.notes.push(unloadable(&path.join(WEIGHTS_NAMES[0]))),
        }
        Ok(())
    }
}

/// Exports of version 1 lack such files. A consumer that needs one stops, and gives no wrong answer.
fn unloadable(missing: &Path) -> String {
    format!("sentence-transformers cannot load the export without {}, which {MODULES} calls for", missing.display())
}

/// sentence-transformers has moved its classes between packages.
fn class_name(qualified: &str) -> &str {
    qualified.rsplit_once('.').map_or(qualified, |(_, name)| name)
}

/// The settings of the whole model that change an embedding or a score, with their defaults.
fn model_settings(file: &Json) -> Json {
    let mut prompts = setting(file, "prompts").as_object().cloned().unwrap_or_default();
    prompts.retain(|_, prompt| prompt.as_str().is_some_and(|text| !text.is_empty()));
    let mut settings = Json::new();
    settings.insert("prompts".into(), prompts.into());
    settings
        .insert("similarity_fn_name".into(), setting(file, "similarity_fn_name").as_str().unwrap_or("cosine").into());
    for key in ["default_prompt_name", "truncate_dim", "activation_fn"].into_iter().chain(PYLATE_KEYS) {
        settings.insert(key.into(), setting(file, key).clone());
    }
    settings
}

/// A module's config, with its defaults filled in. For pooling, the older and the newer spelling become one.
fn module_settings(kind: &str, mut config: Json) -> Json {
    if kind == "Dense" {
        config.entry("activation_function").or_insert("torch.nn.modules.activation.Tanh".into());
        config.entry("bias").or_insert(true.into());
    }
    if kind != "Pooling" {
        return config;
    }
    let switched_on = config.iter().filter(|(_, value)| **value == true).map(|(key, _)| key);
    let modes: Vec<&str> = match setting(&config, "pooling_mode") {
        Value::String(mode) => vec![mode],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => switched_on.filter_map(|key| key.strip_prefix("pooling_mode_")).collect(),
    };
    let modes: BTreeSet<&str> =
        modes.iter().map(|mode| mode.trim_end_matches("_tokens").trim_end_matches("_token")).collect();
    let modes = json!(modes);
    // A list of several modes stays, since it also says in which order they are joined.
    let is_ordered_list = |value: &Value| value.as_array().is_some_and(|modes| modes.len() > 1);
    config.retain(|key, value| !key.starts_with("pooling_mode") || is_ordered_list(value));
    config.insert("the pooling".into(), modes);
    config.entry("include_prompt").or_insert(true.into());
    config
}

/// Of the tensors' names and values, whatever the file's format.
fn weights_digest(path: &Path) -> Result<String> {
    let weights = Weights::open(path)?;
    let mut tensors: Vec<_> = weights.iter().collect();
    tensors.sort_by_key(|(name, _)| *name);
    let mut hasher = Xxh3::new();
    for (name, tensor) in tensors {
        hasher.update(name.as_bytes());
        let bytes: Vec<u8> = tensor.to_vec()?.into_iter().flat_map(f32::to_le_bytes).collect();
        hasher.update(&bytes);
    }
    Ok(format!("{:016x}", hasher.digest()))
}
