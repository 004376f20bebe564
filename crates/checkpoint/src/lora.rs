//! PEFT's LoRA adapters, added to the base's tensors as those are read.

use std::path::PathBuf;
use std::sync::Arc;

use lockstep_error::{Error, Result};
use lockstep_files::read_json;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayViewMut2, s};
use regex::Regex;
use serde_json::Value;

use crate::place::Place;
use crate::weights::{Data, Stored, Weights};

const MERGE_FIRST: &str = "merge it with PEFT's merge_and_unload, save the result, and convert that";
/// Options that, when set, make the update something other than a scaled product.
const UNSUPPORTED: [&str; 9] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];
/// GPT-2's layers, which store their weights as `[inputs, outputs]`.
const TRANSPOSED_LAYERS: [&str; 3] = ["c_attn", "c_proj", "c_fc"];

pub struct Adapter {
    config: Value,
    path: PathBuf,
}

/// `scale * up @ down`, or its transpose.
pub(crate) struct Update {
    down: Stored,
    up: Stored,
    scale: f32,
    transposed: bool,
}

/// The update's factors, such that `left @ right` has the layout of the base's tensor.
pub(crate) struct UpdateReader {
    left: Array2<f32>,
    right: Array2<f32>,
    scale: f32,
}

impl Adapter {
    pub fn find(place: &Place) -> Result<Option<Self>> {
        let names_other_weights = place.chosen_file().is_some_and(|file| !file.starts_with("adapter"));
        if names_other_weights || !place.has("adapter_config.json") {
            return Ok(None);
        }
        let path = place.fetch("adapter_config.json")?;
        let adapter = Self { config: read_json(&path)?, path };
        match adapter.unsupported() {
            Some(what) => Err(adapter.refusal(format!("only plain LoRA can be merged, and this adapter has {what}"))),
            None => Ok(Some(adapter)),
        }
    }

    fn unsupported(&self) -> Option<String> {
        let is_set = |key: &&str| match &self.config[key] {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            _ => true,
        };
        // The other ways to start (PiSSA, OLoRA, LoftQ and more) also change the base.
        let start = self.config["init_lora_weights"].as_str().unwrap_or("gaussian");
        let key = if self.config["peft_type"] != "LORA" {
            "peft_type"
        } else if !["gaussian", "eva", "orthogonal"].contains(&start) {
            "init_lora_weights"
        } else {
            UNSUPPORTED.into_iter().find(is_set)?
        };
        Some(format!("{key} = {}", self.config[key]))
    }

    fn refusal(&self, problem: String) -> Error {
        Error::input(problem).within(self.path.display()).with_hint(MERGE_FIRST)
    }

    pub fn base(&self, progress: bool) -> Result<Place> {
        let name = self.config["base_model_name_or_path"].as_str().unwrap_or_default();
        Place::find(name, self.config["revision"].as_str(), progress).map_err(|error| {
            let place = format!("the base model named in {}", self.path.display());
            error.within(place).with_hint("pass --base with the model that the adapter was trained on")
        })
    }

    /// The ending of the transformers class that the adapter was trained in.
    pub fn architecture(&self) -> Option<&str> {
        Some(match self.config["task_type"].as_str() {
            Some("SEQ_CLS") => "ForSequenceClassification",
            Some("TOKEN_CLS") => "ForTokenClassification",
            Some("QUESTION_ANS") => "ForQuestionAnswering",
            Some("CAUSAL_LM") => "ForCausalLM",
            Some("SEQ_2_SEQ_LM") => "ForConditionalGeneration",
            Some("FEATURE_EXTRACTION") => "Model",
            _ => self.config["auto_mapping"]["base_model_class"].as_str()?,
        })
    }

    pub fn merge(&self, place: &Place, base: &mut Weights) -> Result<()> {
        let file = ["adapter_model.safetensors", "adapter_model.bin"].into_iter().find(|name| place.has(name));
        let file = file.ok_or_else(|| Error::input(format!("there is no adapter_model.safetensors in {place}")))?;
        let adapter = Weights::open(&place.fetch(file)?)?;
        let plain = |name: &str| name.trim_start_matches("base_model.model.").replace(".base_layer.", ".");

        // Whole tensors come first, since an update may apply to one of them.
        for (name, tensor) in adapter.iter().filter(|(name, _)| !name.contains(".lora_")) {
            let name = plain(name);
            let data = Data::Adapted(Arc::new((tensor.clone(), None)));
            base.0.insert(name_in_base(base, &name).unwrap_or(name), Stored { data, ..tensor.clone() });
        }
        for (name, down) in adapter.iter() {
            let Some((module, part)) = name.split_once(".lora_") else { continue };
            let (partner, embedding) = match part {
                "A.weight" => ("B.weight", false),
                "embedding_A" => ("embedding_B", true),
                "B.weight" | "embedding_B" => {
                    adapter.require(&format!("{module}.lora_{}", part.replace('B', "A")))?;
                    continue;
                }
                _ => return Err(self.refusal(format!("the adapter's tensor {name} is not part of plain LoRA"))),
            };
            let up = adapter.require(&format!("{module}.lora_{partner}"))?;
            self.add_update(base, &plain(module), down, up, embedding)?;
        }
        Ok(())
    }

    fn add_update(&self, base: &mut Weights, module: &str, down: &Stored, up: &Stored, embedding: bool) -> Result<()> {
        let misfit = || {
            Error::input(format!("the adapter changes {module}, and the base has no such weight of that shape"))
                .with_hint(format!("pass --base with the model that it was trained on, or {MERGE_FIRST}"))
        };
        let name = name_in_base(base, &format!("{module}.weight")).ok_or_else(misfit)?;
        let target = base.require(&name)?.clone();
        let (&[rank, inputs], &[outputs, up_rank]) = (&down.shape[..], &up.shape[..]) else { return Err(misfit()) };
        let transposed = embedding || TRANSPOSED_LAYERS.iter().any(|layer| module.ends_with(layer));
        if rank == 0
            || rank != up_rank
            || target.shape != if transposed { [inputs, outputs] } else { [outputs, inputs] }
        {
            return Err(misfit());
        }
        let divisor = if self.config["use_rslora"] == true { (rank as f64).sqrt() } else { rank as f64 };
        let scale = (self.alpha(module)? / divisor) as f32;
        let update = Update { down: down.clone(), up: up.clone(), scale, transposed };
        let data = Data::Adapted(Arc::new((target.clone(), Some(update))));
        base.0.insert(name, Stored { data, ..target });
        Ok(())
    }

    /// A key of `alpha_pattern` is a regular expression for the end of a module's path. The first match wins.
    fn alpha(&self, module: &str) -> Result<f64> {
        let mut alpha = &self.config["lora_alpha"];
        for (pattern, value) in self.config["alpha_pattern"].as_object().into_iter().flatten() {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            if regex.map_err(|cause| self.refusal(format!("alpha_pattern: {cause}")))?.is_match(module) {
                alpha = value;
                break;
            }
        }
        alpha.as_f64().ok_or_else(|| self.refusal(format!("lora_alpha is {alpha}, not a number")))
    }
}

/// The base's name for a tensor. Either side may have a leading `bert.` or the like that the other lacks.
fn name_in_base(base: &Weights, name: &str) -> Option<String> {
    fn tail(name: &str) -> Option<&str> {
        name.split_once('.').map(|(_, tail)| tail).filter(|tail| tail.contains('.'))
    }
    let exact = [Some(name), tail(name)].into_iter().flatten().find(|name| base.get(name).is_some());
    exact.or_else(|| base.iter().map(|(stored, _)| stored).find(|stored| tail(stored) == Some(name))).map(String::from)
}

impl Update {
    pub fn reader(&self) -> Result<UpdateReader> {
        let matrix = |tensor: &Stored| {
            Array2::from_shape_vec((tensor.shape[0], tensor.shape[1]), tensor.to_vec()?).map_err(Error::input)
        };
        let (up, down) = (matrix(&self.up)?, matrix(&self.down)?);
        let (left, right) = if self.transposed { (down.reversed_axes(), up.reversed_axes()) } else { (up, down) };
        Ok(UpdateReader { left, right, scale: self.scale })
    }
}

impl UpdateReader {
    /// Adds the update to the elements from `first` on: to whole rows where it can, and to parts at the ends.
    pub fn add(&self, mut first: usize, mut values: &mut [f32]) {
        let width = self.right.ncols();
        while !values.is_empty() {
            let (row, column) = (first / width, first % width);
            let columns = values.len().min(width - column);
            let rows = if columns == width { values.len() / width } else { 1 };
            let (block, rest) = values.split_at_mut(rows * columns);
            if let Ok(mut block) = ArrayViewMut2::from_shape((rows, columns), block) {
                let left = self.left.slice(s![row..row + rows, ..]);
                general_mat_mul(
                    self.scale,
                    &left,
                    &self.right.slice(s![.., column..column + columns]),
                    1.0,
                    &mut block,
                );
            }
            (first, values) = (first + rows * columns, rest);
        }
    }
}
