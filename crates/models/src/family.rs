//! What a family tells the rest of this crate. The families themselves are in `families/`.

use lockstep_checkpoint::Description;
use lockstep_error::{Error, Result};
use lockstep_graph::Tensor;
use lockstep_interface::{Meaning, Task};
use serde_json::Value;

use crate::FAMILIES;
use crate::config::keys::{COMMON, Keys, Treatment};
use crate::context::Context;
use crate::forward::{EncoderOutput, Forward};
use crate::scope::Scope;
use crate::sentence::STATIC_EMBEDDING;
use crate::task;

/// An architecture.
pub struct Family {
    pub name: &'static str,
    /// The config's `model_type`.
    pub model_type: &'static str,
    pub tokenizer: FamilyTokenizer,
    /// Every config key that transformers reads for it, beyond the common ones.
    pub(crate) keys: &'static [Keys],
    pub(crate) remote_code: Option<RemoteCode>,
    pub(crate) layout: TensorLayout,
    pub(crate) kind: Kind,
    pub(crate) facts: fn(&Context<'_>, Task) -> FamilyFacts,
    /// From the trunk's scope, `last_hidden_state`.
    pub(crate) trunk: Trunk,
    /// From the whole model's scope and the trunk's output, a task's logits.
    pub(crate) head: for<'g> fn(&Scope<'g>, &Forward<'g>, Tensor<'g>, Task) -> Tensor<'g>,
}

pub(crate) type Trunk = for<'g> fn(&Scope<'g>, &Forward<'g>) -> Tensor<'g>;
/// From the whole model's scope and the trunk's output, each output with its name and meaning.
pub(crate) type OwnHead = for<'g> fn(&Scope<'g>, Tensor<'g>) -> Vec<(&'static str, Tensor<'g>, Meaning)>;
pub(crate) type Decoder = for<'g> fn(&Scope<'g>, &Forward<'g>, EncoderOutput<'g>) -> Tensor<'g>;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Encoder,
    Decoder,
    /// Generation runs these two in place of the trunk.
    EncoderDecoder {
        encoder: Trunk,
        decoder: Decoder,
    },
}

/// The code that a family's first checkpoints name in their `auto_map`, and that transformers has since taken in.
#[derive(Clone, Copy)]
pub(crate) struct RemoteCode {
    /// How the names of its classes start.
    pub classes: &'static [&'static str],
    /// Its `model_type` and its `base_model_prefix`, where they are not the family's.
    pub other_name: Option<&'static str>,
}

/// transformers' names for a family's tensors.
///
/// In the lists, a name stands for that tensor, or for the weight and bias of that module. `*` stands for a layer's
/// index, and a name that ends in a dot for everything below it.
pub(crate) struct TensorLayout {
    /// What a model with a head calls the trunk.
    pub base_model_prefix: &'static str,
    /// A tensor that every trunk has, by which it is found.
    pub anchor: &'static str,
    /// In the trunk: the token embeddings.
    pub input_embeddings: &'static str,
    /// In the trunk: the modules that share them.
    pub tied_embeddings: &'static [&'static str],
    /// Beside the trunk: the linear layer that scores the vocabulary, which `tie_word_embeddings` ties to them.
    pub output_embeddings: &'static str,
    /// In the trunk: the linear layer that makes `pooler_output`.
    pub pooler: Option<&'static str>,
    /// In the trunk: what checkpoints hold, and only training or some tasks read.
    pub optional: &'static [&'static str],
    /// Beside the trunk: what only pretraining reads, apart from the modules in `heads`.
    pub pretraining: &'static [&'static str],
    /// Each task beyond features. Their order is that of the manual, and the first that generates is the default.
    pub heads: &'static [TaskHead],
    /// The modules of transformers' further heads, in the order in which each runs them.
    pub other_heads: &'static [&'static [&'static str]],
}

/// One of transformers' heads.
pub(crate) struct TaskHead {
    pub task: Task,
    /// The modules beside the trunk that show it to be in a checkpoint, in the order in which it runs them.
    pub modules: &'static [&'static str],
}

pub(crate) const fn task_head(task: Task, modules: &'static [&'static str]) -> TaskHead {
    TaskHead { task, modules }
}

/// What only the family knows of the inputs that make sense for a model.
#[derive(Default)]
pub(crate) struct FamilyFacts {
    /// The most tokens that fit in a row, where there is a limit.
    pub positions: Option<usize>,
    /// The position from which on the model rotates another way, if there is one.
    pub long_positions_from: Option<usize>,
    /// The fewest tokens in a row, where one is too few.
    pub min_tokens: Option<usize>,
    /// Whether the trunk reads `perm_mask`, `target_mapping` and `mems`.
    pub has_extra_inputs: bool,
    /// A head with several outputs, in the place of the family's usual one.
    pub own_head: Option<OwnHead>,
    /// How many values of `token_type_ids` the trunk tells apart; zero if it ignores them.
    pub segments: usize,
    /// Whether `token_type_ids` is an input.
    pub takes_segments: bool,
    /// Whether a padded token may have no key to attend to.
    pub padding_may_see_nothing: bool,
    /// A token that every row must hold, because the head reads it.
    pub required_token: Option<u32>,
}

/// What a family says about its tokenizer, for those who have no model defined.
#[derive(Clone, Copy)]
pub struct FamilyTokenizer {
    /// transformers' class for it, where the checkpoint names none.
    pub default_class: &'static str,
    /// The class in which transformers 5 loads a `tokenizer.json`, whichever one the files name.
    pub imposed_class: Option<&'static str>,
    /// How many more rows the position table has than a text can have tokens.
    pub reserved_positions: u64,
    /// Whether a text gets no special tokens.
    pub is_bare: bool,
}

impl FamilyTokenizer {
    pub(crate) const fn of_class(default_class: &'static str) -> Self {
        Self { default_class, imposed_class: None, reserved_positions: 0, is_bare: false }
    }

    pub(crate) const fn imposing(self, class: &'static str) -> Self {
        Self { imposed_class: Some(class), ..self }
    }

    pub(crate) const fn reserving(self, reserved_positions: u64) -> Self {
        Self { reserved_positions, ..self }
    }
}

impl Family {
    pub fn of(description: &Description) -> Result<&'static Self> {
        let refusal = |problem: String| Error::input(problem).within(description.config_path.display());
        let model_type = description.config.get("model_type").and_then(Value::as_str);
        let family = model_type.and_then(Self::named);
        let auto_map = description.config.get("auto_map").and_then(Value::as_object);
        let mut classes = auto_map.into_iter().flatten().filter(|(role, _)| role.starts_with("AutoModel"));
        if classes.any(|(_, class)| !family.is_some_and(|family| family.has_taken_in(class))) {
            return Err(refusal("auto_map says that the model is defined by code of its own".into()).with_hint(
                "to check an export against that code, pass --reference transformers --trust-remote-code; \
                     if it computes what transformers' own does, pass --set auto_map=null",
            ));
        }
        if let Some(family) = family {
            return Ok(family);
        }
        let problem = match model_type {
            Some(name) => format!("the model_type {name:?} is not supported"),
            None => "there is no model_type; pass --set model_type=NAME".into(),
        };
        let supported: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
        Err(refusal(problem).with_hint(format!(
            "another tool's export of it can be checked with --reference transformers; \
             those that Lockstep converts are {}",
            supported.join(", ")
        )))
    }

    /// By a config's `model_type`.
    pub fn named(model_type: &str) -> Option<&'static Self> {
        let mut families = FAMILIES.iter().chain([&STATIC_EMBEDDING]);
        families.find(|family| family.model_type == model_type || family.other_name() == Some(model_type))
    }

    pub(crate) fn other_name(&self) -> Option<&'static str> {
        self.remote_code?.other_name
    }

    /// `class` is an entry of `auto_map`, such as `modeling.NewModel`.
    fn has_taken_in(&self, class: &Value) -> bool {
        let name = class.as_str().and_then(|path| path.rsplit('.').next());
        let mut known = self.remote_code.iter().flat_map(|code| code.classes);
        known.any(|start| name.and_then(|name| name.strip_prefix(start)).is_some_and(task::is_class_ending))
    }

    /// Its tasks, apart from `sentence-embedding`, which works over any trunk.
    pub fn tasks(&self) -> impl Iterator<Item = Task> {
        [Task::FeatureExtraction].into_iter().chain(self.layout.heads.iter().map(|head| head.task))
    }

    /// What becomes of a config key. Nothing for one that transformers never reads for this family.
    pub fn treatment(&self, key: &str) -> Result<Option<Treatment>> {
        for keys in self.key_lists().rev() {
            if let Some(treatment) = keys.treatment(key)? {
                return Ok(Some(treatment));
            }
        }
        Ok(None)
    }

    /// The common list, then its own.
    pub(crate) fn key_lists(&self) -> impl DoubleEndedIterator<Item = &'static Keys> + use<> {
        [&COMMON].into_iter().chain(self.keys)
    }
}
