//! Finds a model, and reads its config and tensors lazily. It knows no architecture and links no native library.

mod adapter;
mod description;
mod format;
mod json;
mod pickle;
mod place;
mod safetensors;
mod select;
pub mod sentence;
mod summary;
mod torchscript;
mod weights;

use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_files::file_names::MODULES;
use lockstep_files::folder_of;

pub use description::{CHAT_TEMPLATES_FOLDER, Description, TOKENIZER_FILES};
pub use format::Format;
pub use json::{Json, is_truthy, setting};
pub use sentence::Module;
pub use weights::{Element, Reader, Stored, Weights};

use adapter::Adapted;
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
    /// For a config without a `model_type`. Which configs can do without is for the caller to say.
    pub infer_model_type: Option<InferModelType>,
}

pub type InferModelType = fn(&Json) -> Option<&'static str>;

/// An opened model. No tensor has been read yet.
pub struct Checkpoint {
    pub description: Description,
    /// The tensors of a sentence-transformers module are named after its folder, as in `2_Dense/linear.weight`.
    pub weights: Weights,
    pub format: Format,
    /// The TorchScript archive that the trunk's weights came from, if they did.
    pub archive: Option<PathBuf>,
    /// Files beside the weights that may hold a head and are not read, such as SetFit's `model_head.pkl`.
    pub unread_files: Vec<String>,
    /// Nothing if the weights are in a file that transformers would not choose.
    pub folders: Option<Folders>,
}

/// Where on this disk the Python libraries find a checkpoint. For a Hub model that is in the cache which they share.
pub struct Folders {
    /// Of the whole model, with `modules.json` if it has one.
    pub root: PathBuf,
    /// Of the trunk's weights.
    pub weights: PathBuf,
    pub adapter: Option<PathBuf>,
}

/// The folders or repositories that a model is made from.
struct Places {
    model: Place,
    /// If the model is an adapter.
    adapted: Option<Adapted>,
}

impl Source {
    /// Reads all but the weights, which are not downloaded.
    pub fn describe(&self) -> Result<Description> {
        Description::read(self, &self.places()?)
    }

    pub fn open(&self) -> Result<Checkpoint> {
        let places = self.places()?;
        let trunk_home = places.adapted.as_ref().map_or(&places.model, |adapted| &adapted.base);
        // A file that is no checkpoint is named as such before its config is missed.
        if let Some(file) = trunk_home.chosen_file() {
            Format::of(&trunk_home.fetch(file)?)?;
        }
        let mut description = Description::read(self, &places)?;
        refuse_quantized(&description, places.adapted.as_ref())?;
        let trunk_files = select::trunk_files(&trunk_home.within(description.trunk_folder()), &description)?;
        if description.config_path.as_os_str().is_empty() {
            return Err(description::no_config(trunk_home));
        }

        let mut weights = Weights::default();
        let mut format = Format::Safetensors;
        let mut archive = None;
        for file in trunk_files.values() {
            format = weights.add_file(file, "")?;
            archive = (format == Format::TorchScript).then(|| file.clone());
        }
        if description.is_static_embedding() {
            sentence::name_static_table(&mut weights)?;
        }
        if let Some(adapted) = &places.adapted {
            adapted.merge(&mut weights, &description.config)?;
            format = Format::Lora;
            // Its forward would run without the adapter.
            archive = None;
        }

        let mut unread_files = select::unread_files(&places.model, &trunk_files);
        for module in description.modules.iter().skip(1).filter(|module| !module.path.is_empty()) {
            let folder = places.model.within(&module.path);
            let prefix = format!("{}/", module.path);
            if !module.has_known_weights() {
                unread_files.extend(select::candidates(&folder).iter().map(|name| format!("{prefix}{name}")));
                continue;
            }
            for (name, file) in select::weight_files(&folder)? {
                weights.add_file(&file, &prefix)?;
                description.module_files.insert(format!("{prefix}{name}"), file);
            }
        }
        let mut folders = None;
        if let Some(weights) =
            select::conventional_folder(&trunk_home.within(description.trunk_folder()), &description)?
        {
            let root = description.files.get(MODULES).map_or(&*weights, |list| folder_of(list)).to_owned();
            folders =
                Some(Folders { root, weights, adapter: places.adapted.as_ref().map(Adapted::folder).transpose()? });
        }
        Ok(Checkpoint { description, weights, format, archive, unread_files, folders })
    }

    /// The tensors of a checkpoint that has no config, which is all that can be known of it. Nothing if it has one.
    pub fn tensors_without_config(&self) -> Result<Option<(Weights, Format)>> {
        let places = self.places()?;
        if places.adapted.is_some() || !Description::read(self, &places)?.config_path.as_os_str().is_empty() {
            return Ok(None);
        }
        let (mut weights, mut format) = (Weights::default(), Format::Safetensors);
        for file in select::weight_files(&places.model)?.values() {
            format = weights.add_file(file, "")?;
        }
        Ok(Some((weights, format)))
    }

    fn places(&self) -> Result<Places> {
        let model = select::descend(Place::find(&self.model, self.revision.as_deref(), self.progress)?)?;
        let adapted = Adapted::find(&model, self)?;
        if adapted.is_none() && self.base.is_some() {
            return Err(Error::input(format!("--base is for adapters, and {model} has no adapter_config.json")));
        }
        Ok(Places { model, adapted })
    }
}

/// Whether a folder has weights, or several sets of them.
pub fn holds_weights(folder: &Path) -> bool {
    !select::candidates(&Place::on_disk(folder)).is_empty()
}

fn refuse_quantized(description: &Description, adapted: Option<&Adapted>) -> Result<()> {
    let Some(method) = description.quantization() else { return Ok(()) };
    Err(match adapted {
        Some(Adapted { base, .. }) => Error::input(format!("the adapter's base, {base}, is quantized ({method})"))
            .with_hint("pass --base with the model that it was quantized from"),
        None => {
            Error::input(format!("{} describes a quantized checkpoint ({method})", description.config_path.display()))
                .with_hint("convert the original weights, with --dtype int8 for a small export")
        }
    })
}
