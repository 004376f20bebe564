//! What transformers' slow tokenizers read: the vocabulary files beside a `tokenizer.json`, and some keys of
//! `tokenizer_config.json`. These can be wrong in a folder that gives the right ids by its `tokenizer.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lockstep_checkpoint::{Json, setting};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{SENTENCEPIECE, SOURCE_PIECES, TARGET_PIECES, TOKENIZER_CONFIG};
use lockstep_files::{read_json, read_text};
use lockstep_text::{Text, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::ModelFiles;
use super::{Findings, config_in, differs};

const VOCABULARY_FILES: [&[&str]; 2] =
    [&["vocab.txt", "vocab.json", "merges.txt", SOURCE_PIECES, TARGET_PIECES], &SENTENCEPIECE];

#[derive(Default, Serialize, Deserialize)]
pub struct ExpectedSlowTokenizer {
    /// Of each of the model's vocabulary files, by its name.
    digests: BTreeMap<String, String>,
    /// The values that an export may state for a key, of which the first is what the model does.
    flags: BTreeMap<String, Vec<bool>>,
    gives_mask: bool,
}

impl ExpectedSlowTokenizer {
    pub fn of(model: &ModelFiles<'_>, tokenizer: &Tokenizer) -> Result<Self> {
        let (description, interface) = (model.description, model.interface);
        let config = description.settings(TOKENIZER_CONFIG)?;
        let mut expected = Self { gives_mask: gives_mask(&config), ..Self::default() };
        for (name, path) in
            description.files.iter().filter(|(name, _)| VOCABULARY_FILES.concat().contains(&name.as_str()))
        {
            expected.digests.insert(name.clone(), digest(name, path)?);
        }
        let stated = |key| setting(&config, key).as_bool();
        let mut allow = |key: &'static str, done: Option<bool>| {
            expected.flags.insert(key.into(), done.into_iter().chain(stated(key)).collect());
        };
        if interface.task.generates() {
            allow("clean_up_tokenization_spaces", None);
        }
        // Other models' classes have fixed special tokens.
        if interface.task.generates() && !interface.has_encoder() {
            let ids = tokenizer.encode(&Text::single("a"), None)?.ids;
            allow("add_bos_token", Some(ids.first().copied() == tokenizer.special_id("bos_token")));
            allow("add_eos_token", Some(ids.last().copied() == tokenizer.end_id()));
        }
        Ok(expected)
    }

    pub fn compare(&self, folder: &Path, findings: &mut Findings) -> Result<()> {
        for (name, expected) in &self.digests {
            let path = folder.join(name);
            if path.is_file() && digest(name, &path)? != *expected {
                findings.problems.push(format!("the export's {name} is not the model's"));
            }
        }
        let config = config_in(folder, TOKENIZER_CONFIG)?;
        for (key, allowed) in &self.flags {
            if let (Some(found), Some(expected)) = (setting(&config, key).as_bool(), allowed.first())
                && !allowed.contains(&found)
            {
                findings.problems.push(differs(key, TOKENIZER_CONFIG, found, expected));
            }
        }
        if self.gives_mask && !gives_mask(&config) {
            let problem = format!("model_input_names in the export's {TOKENIZER_CONFIG} leaves out attention_mask");
            findings.problems.push(problem);
        }
        Ok(())
    }
}

fn gives_mask(config: &Json) -> bool {
    setting(config, "model_input_names").as_array().is_none_or(|names| names.contains(&"attention_mask".into()))
}

/// Of what the file says, since transformers lays the text formats out anew when it saves them.
fn digest(name: &str, path: &Path) -> Result<String> {
    let bytes = match name {
        "vocab.json" => serde_json::to_vec(&read_json::<BTreeMap<String, Value>>(path)?).map_err(Error::environment)?,
        "vocab.txt" | "merges.txt" => {
            let text = read_text(path)?;
            let lines = text.trim_end().lines().skip_while(|line| line.starts_with("#version"));
            lines.collect::<Vec<_>>().join("\n").into_bytes()
        }
        _ => fs::read(path).map_err(|cause| Error::reading(path, cause))?,
    };
    Ok(format!("{:016x}", xxh3_64(&bytes)))
}
