//! What Python is asked, and what it answers. `python/lockstep/_server.py` is the other side.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lockstep_checkpoint::Json;
use lockstep_interface::{Stage, WeightSummary};
use serde::{Deserialize, Serialize};

#[derive(Serialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub(super) enum Request<'a> {
    Load { source: &'a ModelSource, threads: Option<usize> },
    Run(Run<'a>),
    Tables,
    Weights,
    Tokenize(&'a Tokenize),
}

#[derive(Deserialize)]
pub(super) struct Weights {
    pub weights: Vec<WeightSummary>,
}

/// Where Python gets its model.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum ModelSource {
    Checkpoint(Box<Pretrained>),
    /// A function that returns a module.
    Function {
        file: PathBuf,
        function: String,
    },
    /// A file from `torch.export.save`.
    Program {
        file: PathBuf,
    },
    /// The module of the Python that started this program.
    Live,
}

/// A checkpoint for transformers to load.
#[derive(Serialize)]
pub struct Pretrained {
    /// With a `revision`, a Hub id.
    pub folder: PathBuf,
    pub revision: Option<String>,
    pub config: PathBuf,
    /// The keys of the config that differ from its file's.
    pub overrides: Json,
    /// The first that transformers has for the config is taken.
    pub classes: Vec<String>,
    pub adapter: Option<PathBuf>,
    /// If given, sentence-transformers loads this in place of all the above.
    pub sentence_folder: Option<PathBuf>,
    /// sentence-transformers' class for that folder.
    pub sentence_class: &'static str,
    /// In place of the folder's own.
    pub truncate_dim: Option<u32>,
    pub eager_attention: bool,
    pub trust_remote_code: bool,
}

/// A loaded model.
#[derive(Deserialize)]
pub struct Described {
    pub(super) torch: String,
    /// Its version, if the model's `forward` is one of transformers' or of sentence-transformers'.
    pub transformers: Option<String>,
    pub is_sentence_model: bool,
    /// Empty unless the model derives from such a one.
    pub config: Json,
    pub(super) parameters: Vec<Parameter>,
    /// Of each embedding table.
    pub table_rows: Vec<usize>,
    /// The weights that the checkpoint lacks, and the tensors that the model has no use for.
    pub missing: Vec<String>,
    pub unexpected: Vec<String>,
}

/// Of the model's `forward`.
#[derive(Deserialize)]
pub(super) struct Parameter {
    /// Nothing for `**kwargs`.
    pub name: Option<String>,
    pub required: bool,
}

#[derive(Serialize)]
pub(super) struct Run<'a> {
    pub stage: Stage,
    pub double: bool,
    pub trace: bool,
    /// Nothing for a call by transformers' conventions.
    pub arguments: Option<&'a Arguments>,
    /// The type of each input that is sent as integers and is not of int64: torch's name for it, or `float`.
    pub integer_types: &'a BTreeMap<String, String>,
    /// The outputs to send. Nothing for all.
    pub wanted: Option<Vec<&'a str>>,
    #[serde(flatten)]
    pub conventions: &'a Conventions,
}

/// The inputs that `forward` is given.
#[derive(Debug, Default, PartialEq, Serialize)]
pub(super) struct Arguments {
    pub positional: Vec<String>,
    /// From a parameter to an input.
    pub keywords: BTreeMap<String, String>,
    /// From a key to an input, if the only argument is a dict.
    pub in_one_dict: BTreeMap<String, String>,
}

/// What a model of transformers is asked for.
#[derive(Default, Serialize)]
pub(super) struct Conventions {
    pub gives_cache: bool,
    /// `hidden_states` and `attentions`.
    pub extra_outputs: Vec<&'static str>,
    pub trunk_only: bool,
    pub last_logits: bool,
}

#[derive(Deserialize)]
pub(super) struct Ran {
    /// In the order in which the model gave them, each by its keys and places joined with dots.
    pub outputs: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Traced {
    pub modules: Vec<TracedModule>,
}

#[derive(Deserialize)]
pub(super) struct TracedModule {
    pub name: String,
    pub sources: Vec<usize>,
}

/// Texts for transformers' tokenizer to encode.
#[derive(Serialize)]
pub struct Tokenize {
    pub folder: PathBuf,
    pub lowercase: Option<bool>,
    pub trust_remote_code: bool,
    /// Each with its pair.
    pub texts: Vec<(String, Option<String>)>,
}

#[derive(Deserialize)]
pub(super) struct Tokenized {
    pub rows: Vec<TokenizedRow>,
}

#[derive(Deserialize)]
pub struct TokenizedRow {
    pub ids: Vec<u32>,
    pub segments: Vec<u32>,
}
