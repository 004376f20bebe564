//! Finds a model, and reads its config and tensors lazily. It knows no architecture and links no native library.

mod description;
mod format;
mod lora;
mod pickle;
mod place;
mod safetensors;
mod select;
mod weights;

use std::path::Path;

use lockstep_error::{Error, Result};
use tempfile::TempDir;

pub use description::{Description, Json, Module, TOKENIZER_FILES};
pub use format::Format;
pub use weights::{Element, Reader, Stored, Weights};

use lora::Adapter;
use place::Place;

/// Where a model is, as a user says it.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// A Hub id, a folder or a weights file.
    pub model: String,
    pub revision: Option<String>,
    /// A file, a folder or a Hub id.
    pub config: Option<String>,
    /// A file, a folder or a Hub id.
    pub tokenizer: Option<String>,
    /// The model that a LoRA adapter is merged into, in place of the one that it names.
    pub base: Option<String>,
    /// Overrides of config keys. A value is JSON, or else a string.
    pub set: Vec<(String, String)>,
    /// Whether downloads show bars on a terminal.
    pub progress: bool,
}

/// An opened model. No tensor has been read yet.
pub struct Checkpoint {
    pub description: Description,
    pub weights: Weights,
    pub format: Format,
    /// The TorchScript archive that the weights came from, if they did.
    pub archive: Option<std::path::PathBuf>,
    /// Holds the tensors of an archive while they are in use.
    unpacked: Option<TempDir>,
}

/// Writes the tensors of a libtorch archive (the first path) as a safetensors file (the second).
pub type Unpack<'a> = &'a dyn Fn(&Path, &Path) -> Result<()>;

impl Source {
    /// Reads all but the weights, which are not downloaded.
    pub fn describe(&self) -> Result<Description> {
        let (place, base) = self.places()?;
        Description::read(self, &place, base.as_ref())
    }

    pub fn open(&self, unpack: Unpack<'_>) -> Result<Checkpoint> {
        let (place, base) = self.places()?;
        let holder = base.as_ref().map_or(&place, |(_, base)| base);
        // A file that is no checkpoint is named as such before its config is missed.
        if let Some(file) = holder.chosen_file() {
            Format::of(&holder.fetch(file)?)?;
        }
        let description = Description::read(self, &place, base.as_ref())?;
        description.refuse_quantized()?;
        let (weights, format) = (Weights::default(), Format::Safetensors);
        let mut checkpoint = Checkpoint { description, weights, format, archive: None, unpacked: None };

        let files = select::weight_files(&holder.within(checkpoint.description.trunk_folder()))?;
        if checkpoint.description.config_path.as_os_str().is_empty() {
            return Err(description::no_config(holder));
        }
        for file in files {
            checkpoint.format = checkpoint.add(&file, "", unpack)?;
        }
        for module in checkpoint.description.modules.clone().iter().filter(|module| module.kind == "Dense") {
            for file in select::weight_files(&place.within(&module.path))? {
                checkpoint.add(&file, &format!("{}/", module.path), unpack)?;
            }
        }
        if let Some((adapter, _)) = &base {
            adapter.merge(&place, &mut checkpoint.weights)?;
            checkpoint.format = Format::Lora;
        }
        Ok(checkpoint)
    }

    /// Where the model is, and if it is an adapter, where its base is.
    fn places(&self) -> Result<(Place, Option<(Adapter, Place)>)> {
        let place = select::descend(Place::find(&self.model, self.revision.as_deref(), self.progress)?)?;
        let Some(adapter) = Adapter::find(&place)? else {
            return match self.base {
                Some(_) => Err(Error::input(format!("--base is for adapters, and {place} has no adapter_config.json"))),
                None => Ok((place, None)),
            };
        };
        let base = match &self.base {
            Some(base) => Place::find(base, None, self.progress)?,
            None => adapter.base(self.progress)?,
        };
        Ok((place, Some((adapter, base))))
    }
}

/// Whether a folder has weights, or several sets of them.
pub fn holds_weights(folder: &Path) -> bool {
    !select::candidates(&Place::on_disk(folder)).is_empty()
}

impl Checkpoint {
    fn add(&mut self, file: &Path, prefix: &str, unpack: Unpack<'_>) -> Result<Format> {
        let format = Format::of(file)?;
        let tensors = if format == Format::TorchScript {
            let folder = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
            let unpacked = self.unpacked.insert(folder).path().join("archive.safetensors");
            unpack(file, &unpacked)?;
            self.archive = Some(file.to_owned());
            Weights::open(&unpacked)?
        } else {
            Weights::open(file)?
        };
        self.weights.extend(prefix, tensors, file)?;
        Ok(format)
    }
}
