//! The files of a sentence-transformers folder. What their keys mean for the graph is up to `lockstep-models`.

use lockstep_error::{Error, Result};
use lockstep_files::file_names::{MODEL_SETTINGS, MODULES, TRANSFORMER_SETTINGS};
use lockstep_files::{check_inside, read_json};
use serde::Deserialize;
use serde_json::Value;

use crate::json::{Json, is_truthy};
use crate::place::Place;
use crate::{Description, Weights};

/// Every name of that file. The first that is there and not empty counts.
pub const TRANSFORMER_SETTINGS_NAMES: [&str; 7] = [
    TRANSFORMER_SETTINGS,
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_albert_config.json",
    "sentence_xlm-roberta_config.json",
    "sentence_xlnet_config.json",
];

/// Overrides of the trunk's config that change no output.
const HARMLESS_OVERRIDES: &[&str] = &[
    "attn_implementation",
    "dtype",
    "torch_dtype",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "use_cache",
    "name_or_path",
];
/// Arguments that say where to download from. sentence-transformers replaces the saved ones with its caller's.
pub const DOWNLOAD_ARGUMENTS: &[&str] =
    &["subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code"];
/// Keys from which a config works out others when it is made. An override comes too late for those others, so the
/// result is not that of the same value in `config.json`.
const KEYS_WITH_DERIVED_VALUES: &[&str] = &[
    "feed_forward_proj",
    "dense_act_fn",
    "is_gated_act",
    "global_attn_every_n_layers",
    "max_window_layers",
    "use_sliding_window",
    "pos_att_type",
    "rope_parameters",
    "rope_scaling",
    "model_type",
];

/// What stands for the `model_type` of a `StaticEmbedding`, which is none of transformers' models.
pub const STATIC_MODEL_TYPE: &str = "static-embedding";
/// PyLate's own class, which sentence-transformers loads as its `Dense`.
const PYLATE_DENSE: &str = "pylate.models.Dense.Dense";

/// One entry of `modules.json`.
#[derive(Clone, Debug)]
pub struct Module {
    /// The class, such as `Pooling`; with its package if that is not sentence-transformers.
    pub kind: String,
    /// Its subfolder.
    pub path: String,
    /// For the trunk, its settings from [`TRANSFORMER_SETTINGS`]. For the others, their `config.json`.
    pub config: Json,
}

impl Module {
    /// Whether it has tensors that a graph reads.
    pub(crate) fn has_known_weights(&self) -> bool {
        ["Dense", "LayerNorm"].contains(&self.kind.as_str())
    }

    /// The Transformer module's arguments for one of transformers' loaders, with the key that they are under.
    /// `names` is the old key and the new one, of which the old wins.
    pub fn arguments(&self, names: [&'static str; 2]) -> Option<(&'static str, &Value)> {
        let key = names.into_iter().find(|key| self.config.contains_key(*key))?;
        self.config.get(key).filter(|value| is_truthy(value)).map(|value| (key, value))
    }
}

impl Description {
    /// Reads `modules.json` and the settings that go with it. Without that file, sentence-transformers reads none.
    pub(crate) fn read_modules(&mut self, place: &Place) -> Result<()> {
        #[derive(Deserialize)]
        struct ListedModule {
            r#type: String,
            path: String,
        }

        let Some(list) = place.fetch_if_present(MODULES)? else { return Ok(()) };
        for ListedModule { r#type: class, path } in read_json::<Vec<ListedModule>>(&list)? {
            check_inside(&path, &list)?;
            let config = if self.modules.is_empty() {
                self.read_transformer_settings(&place.within(&path))?
            } else {
                self.read_module_config(place, &path)?
            };
            let kind = match class.rsplit_once('.') {
                Some((_, name)) if class.starts_with("sentence_transformers.") || class == PYLATE_DENSE => {
                    name.to_owned()
                }
                _ => class,
            };
            self.modules.push(Module { kind, path, config });
        }
        if !self.modules.is_empty() {
            self.files.insert(MODULES.into(), list);
            self.add_file(place, MODEL_SETTINGS)?;
        }
        Ok(())
    }

    pub fn is_static_embedding(&self) -> bool {
        self.modules.first().is_some_and(|trunk| trunk.kind == "StaticEmbedding")
    }

    /// Such a model reads no config, and need have none. The settings of the whole model then stand in for its file.
    pub(crate) fn describe_static_embedding(&mut self) {
        self.config.insert("model_type".into(), STATIC_MODEL_TYPE.into());
        self.config.remove("architectures");
        if let (true, Some(settings)) = (self.config_path.as_os_str().is_empty(), self.files.get(MODEL_SETTINGS)) {
            self.config_path = settings.clone();
        }
    }

    fn read_transformer_settings(&mut self, trunk: &Place) -> Result<Json> {
        for name in TRANSFORMER_SETTINGS_NAMES {
            let Some(file) = trunk.fetch_if_present(name)? else { continue };
            let settings: Json = read_json(&file)?;
            self.files.insert(TRANSFORMER_SETTINGS.into(), file);
            if !settings.is_empty() {
                return Ok(settings);
            }
        }
        Ok(Json::new())
    }

    fn read_module_config(&mut self, place: &Place, folder: &str) -> Result<Json> {
        // The config at the root is the trunk's.
        if folder.is_empty() {
            return Ok(Json::new());
        }
        let name = format!("{folder}/config.json");
        self.add_file(place, &name)?;
        self.settings(&name)
    }

    /// Applies the Transformer module's `config_kwargs`, apart from the keys that the user has set.
    pub(crate) fn apply_config_arguments(&mut self, set_by_user: &[(String, String)]) -> Result<()> {
        let arguments = self.modules.first().and_then(|trunk| trunk.arguments(["config_args", "config_kwargs"]));
        let Some((name, arguments)) = arguments else { return Ok(()) };
        let refusal = |problem: String| Error::input(problem).within(self.path_of(TRANSFORMER_SETTINGS));
        let overrides = arguments.as_object().ok_or_else(|| refusal(format!("{name} is not an object")))?;

        let mut config = self.config.clone();
        for (key, value) in overrides {
            let is_harmless = HARMLESS_OVERRIDES.contains(&key.as_str()) || DOWNLOAD_ARGUMENTS.contains(&key.as_str());
            let is_settled = set_by_user.iter().any(|(set, _)| set == key) || config.get(key) == Some(value);
            if is_harmless || is_settled {
                continue;
            }
            let obstacle = if !config.contains_key(key) {
                "config.json does not have that key, so transformers may ignore it"
            } else if KEYS_WITH_DERIVED_VALUES.contains(&key.as_str()) {
                "transformers does not update the values that follow from it"
            } else {
                config.insert(key.clone(), value.clone());
                continue;
            };
            return Err(refusal(format!("{name} sets {key} = {value}, and {obstacle}"))
                .with_hint(format!("pass --set {key}=VALUE with the value that the model should have")));
        }
        self.config = config;
        Ok(())
    }
}

/// Gives the table of a Model2Vec checkpoint the name that it has in sentence-transformers.
pub(crate) fn name_static_table(weights: &mut Weights) -> Result<()> {
    if let Some(name) = ["mapping", "weights"].into_iter().find(|name| weights.get(name).is_some()) {
        return Err(Error::input(format!("the tensor {name} of a Model2Vec checkpoint is not implemented"))
            .with_hint("load the model with sentence-transformers, which folds it into the table, and save it again"));
    }
    if weights.get("embedding.weight").is_none()
        && let Some(table) = weights.0.remove("embeddings")
    {
        weights.0.insert("embedding.weight".into(), table);
    }
    Ok(())
}
