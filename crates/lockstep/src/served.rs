//! An export with what it takes to feed it text, as a service would load it.

use std::path::Path;

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use lockstep_files::file_names::{CONFIG, MODEL_SETTINGS};
use lockstep_session::Export;
use lockstep_text::Tokenizer;

use crate::companions;
use crate::exports::Exports;
use crate::metadata::Metadata;

pub struct Served {
    pub export: Export,
    pub tokenizer: Tokenizer,
    /// Empty if the folder has none.
    pub config: Json,
    /// sentence-transformers' settings of the whole model, or nothing.
    pub sentence_settings: Json,
}

impl Served {
    /// `path` is an ONNX file, a folder or a Hub id.
    pub fn open(path: &Path, progress: bool) -> Result<Self> {
        Self::new(Exports::find(path, None, progress)?.read_default()?, &[])
    }

    /// `renames` come on top of those in our metadata.
    pub fn new(mut export: Export, renames: &[(String, String)]) -> Result<Self> {
        let stored = Metadata::of(export.first())?.into_iter().flat_map(|metadata| metadata.options.renames);
        export.match_names(&stored.chain(renames.iter().cloned()).collect())?;
        let config = companions::config_in(&export.folder, CONFIG)?;
        let Some(tokenizer) = companions::tokenizer_in(&export.folder, &config)? else {
            return Err(Error::input(format!("there is no tokenizer in {}", export.folder.display()))
                .with_hint("copy the model's tokenizer.json there"));
        };
        let sentence_settings = companions::config_in(&export.folder, MODEL_SETTINGS)?;
        Ok(Self { export, tokenizer, config, sentence_settings })
    }

    /// The rows of the embedding table, if the config says.
    pub fn vocabulary(&self) -> Option<usize> {
        self.size("vocab_size")
    }

    /// The most tokens in a row, if the config sets a limit.
    pub fn positions(&self) -> Option<usize> {
        self.size("max_position_embeddings").or_else(|| self.size("n_positions"))
    }

    fn size(&self, key: &str) -> Option<usize> {
        self.config.get(key)?.as_u64()?.try_into().ok()
    }
}
