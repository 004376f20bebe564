//! Has the user's transformers load a checkpoint: from which folders, and into which class.

use std::path::Path;

use lockstep_checkpoint::{Checkpoint, Json, setting};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::MODEL_SETTINGS;
use lockstep_files::read_json;
use lockstep_interface::{Interface, Meaning, Task, names};
use lockstep_models::{Audit, Head};
use lockstep_reference::python::{Connection, LoadedModel, ModelSource, Pretrained};

use crate::{CheckOptions, Source};

const TRUST_HINT: &str = "if you trust the model's own code, pass --trust-remote-code";
const USE_A_MODULE: &str = "pass FILE.py:FUNCTION as MODEL, with a function that builds and loads the module";

/// Weights that transformers draws at random where a checkpoint lacks them, and that no compared output reads.
const UNREAD_IF_MISSING: [&str; 2] = ["pooler.", "masked_spec_embed"];

/// `task` chooses the class. Without one, the config names it.
pub fn load(
    connection: Connection,
    source: &Source,
    checkpoint: &Checkpoint,
    interface: &Interface,
    task: Option<Task>,
    truncate_dim: Option<u32>,
    options: &CheckOptions,
) -> Result<LoadedModel> {
    let (description, name) = (&checkpoint.description, &source.name);
    let folders = checkpoint.folders.as_ref().filter(|_| source.prefix.is_none()).ok_or_else(|| {
        Error::input(format!("transformers loads only a folder that save_pretrained wrote, and {name} is none"))
            .with_hint(USE_A_MODULE)
    })?;
    let has_module = |kind: &str| description.modules.iter().any(|module| module.kind == kind);
    let is_sentence_model =
        task == Some(Task::SentenceEmbedding) || (task == Some(Task::TextClassification) && has_module("LogitScore"));
    let sentence_class = match setting(&description.settings(MODEL_SETTINGS)?, "model_type").as_str() {
        _ if has_module("LogitScore") => "CrossEncoder",
        _ if has_module("SpladePooling") => "SparseEncoder",
        Some("MultiVectorEncoder" | "ColBERT") => "MultiVectorEncoder",
        _ => "SentenceTransformer",
    };
    // sentence-transformers would import it from a local folder unasked.
    let foreign_module = description.modules.iter().find(|module| module.kind.contains('.') && is_sentence_model);
    if let Some(module) = foreign_module.filter(|_| !options.trust_remote_code) {
        return Err(Error::input(format!("{name} comes with code of its own, {}", module.kind)).with_hint(TRUST_HINT));
    }

    let stored: Json = read_json(&description.config_path)?;
    let mut overrides = description.config.clone();
    overrides.retain(|key, value| stored.get(key) != Some(value) && key != "architectures");
    if folders.adapter.is_some() && !interface.facts.labels.is_empty() {
        // The base's config does not know of the adapter's head.
        overrides.insert(
            "id2label".into(),
            interface
                .facts
                .labels
                .iter()
                .enumerate()
                .map(|(id, label)| (id.to_string(), label.as_str().into()))
                .collect::<Json>()
                .into(),
        );
    }
    let mut pretrained = Pretrained {
        folder: folders.weights.clone(),
        revision: None,
        config: description.config_path.clone(),
        overrides,
        classes: classes(&description.config, task, options.trust_remote_code),
        adapter: folders.adapter.clone().filter(|adapter| *adapter != folders.weights),
        sentence_folder: is_sentence_model.then(|| folders.root.clone()),
        sentence_class,
        truncate_dim,
        eager_attention: interface.outputs().any(|port| port.meaning == Meaning::LayerAttention),
        trust_remote_code: options.trust_remote_code,
    };
    if interface.outputs().any(|port| port.name == names::START_TOP_INDEX) {
        // No Auto class leads to the beam head.
        pretrained.classes = vec!["XLNetForQuestionAnswering".into()];
    }
    if options.trust_remote_code && !Path::new(name).exists() && folders.adapter.is_none() {
        // Lockstep downloads no code, so transformers is sent to the Hub for the commit that is in the cache.
        pretrained.revision = folders.root.file_name().map(|commit| commit.to_string_lossy().into());
        pretrained.folder = name.into();
        pretrained.sentence_folder = is_sentence_model.then(|| name.into());
    }

    let threads = options.runtime.checked_threads()?;
    let loaded =
        LoadedModel::load(connection, &ModelSource::Checkpoint(pretrained.into()), name, threads).map_err(|error| {
            let may_need_code = !options.trust_remote_code && !setting(&description.config, "auto_map").is_null();
            if may_need_code && error.hint().is_none() { error.with_hint(TRUST_HINT) } else { error }
        })?;
    let is_read = |name: &&String| !UNREAD_IF_MISSING.iter().any(|part| name.contains(part));
    let missing: Vec<_> = loaded.described.missing.iter().filter(is_read).cloned().collect();
    if !missing.is_empty() {
        return Err(Error::input(format!(
            "transformers finds no {} in {name}, and would draw them at random",
            Audit::shorten(&missing)
        ))
        .with_hint(format!("pass --task with the task that it was trained for, or {USE_A_MODULE}")));
    }
    Ok(loaded)
}

pub fn refuse_heads(heads: &[Head]) -> Result<()> {
    if heads.is_empty() {
        return Ok(());
    }
    Err(Error::input("transformers does not know the home-made heads of --head").with_hint(USE_A_MODULE))
}

/// The names of the classes to try.
fn classes(config: &Json, task: Option<Task>, trusts_code: bool) -> Vec<String> {
    let by_task: &[&str] = match task {
        // For T5 and its kin, that is the encoder alone.
        Some(Task::FeatureExtraction | Task::SentenceEmbedding) => &["AutoModelForTextEncoding", "AutoModel"],
        Some(Task::FillMask) => &["AutoModelForMaskedLM"],
        Some(Task::TextClassification) => &["AutoModelForSequenceClassification"],
        Some(Task::TokenClassification) => &["AutoModelForTokenClassification"],
        Some(Task::QuestionAnswering) => &["AutoModelForQuestionAnswering"],
        Some(Task::MultipleChoice) => &["AutoModelForMultipleChoice"],
        Some(Task::NextSentencePrediction) => &["AutoModelForNextSentencePrediction"],
        Some(Task::TextGeneration | Task::TextGenerationWithPast) => &["AutoModelForCausalLM"],
        Some(Task::Text2textGenerationWithPast) => {
            &["AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText"]
        }
        Some(Task::Custom) | None => &[],
    };
    let remote = setting(config, "auto_map").as_object().filter(|_| trusts_code).cloned().unwrap_or_default();
    if let Some(class) = by_task.iter().find(|class| remote.contains_key(**class)) {
        return vec![class.to_string()];
    }
    if !by_task.is_empty() {
        return by_task.iter().map(ToString::to_string).collect();
    }
    let own = setting(config, "architectures")[0].as_str().unwrap_or("AutoModel");
    let leads_to_own = |(_, class): &(&String, &serde_json::Value)| {
        class.as_str().is_some_and(|class| class.ends_with(&format!(".{own}")))
    };
    vec![remote.iter().find(leads_to_own).map_or(own, |(auto_class, _)| auto_class).into(), "AutoModel".into()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_models_own_class_is_used_only_if_it_is_trusted() {
        let config = r#"{"architectures": ["NewForTagging"], 
            "auto_map": {"AutoModel": "m.New", "AutoModelForTokenClassification": "m.NewForTagging"}}"#;
        let config: Json = serde_json::from_str(config).unwrap();
        assert_eq!(classes(&config, None, false), ["NewForTagging", "AutoModel"]);
        assert_eq!(classes(&config, None, true)[0], "AutoModelForTokenClassification");
        assert_eq!(classes(&config, Some(Task::FeatureExtraction), true), ["AutoModel"]);
    }
}
