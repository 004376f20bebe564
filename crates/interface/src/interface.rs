//! A model as seen from outside: its task, its ports, and what inputs make sense for it.

use std::collections::BTreeMap;

use lockstep_error::{Error, Result};
use lockstep_graph::{Graph, NamedType};
use serde::{Deserialize, Serialize};

use crate::{Axis, Dtype, Meaning, Port, Task, names};

/// Recordings store it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub task: Task,
    pub facts: Facts,
    /// [`Stage::Whole`] alone, or the others. An encoder-decoder without a cache has no [`Stage::NextStep`].
    pub stages: BTreeMap<Stage, Ports>,
}

/// Which part of a model is run. The order is the one in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Stage {
    Whole,
    /// `input_ids`, `attention_mask` to `last_hidden_state`.
    Encoder,
    /// A decoder with no cache yet: `encoder_attention_mask`, `input_ids`, `encoder_hidden_states` to `logits` and,
    /// for each layer, `present.{i}.decoder.key`, `.decoder.value`, `.encoder.key` and `.encoder.value`.
    FirstStep,
    /// The same inputs, then the caches in the same order, to `logits` and the `.decoder.` caches.
    NextStep,
}

/// One stage's inputs and outputs, in the order of its signature.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

/// What inputs make sense for a model, and what its classes are called.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// Rows of the token embedding table.
    pub vocabulary: usize,
    /// How many values `token_type_ids` can take; zero where it is not an input.
    pub segments: usize,
    /// The most tokens that fit in a row, where there is a limit.
    pub positions: Option<usize>,
    /// The position from which on the model rotates another way, if there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_positions_from: Option<usize>,
    /// The fewest tokens that a batch's rows may have, where one is too few.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_tokens: Option<usize>,
    /// For each width of sliding window in use, the greatest distance at which a query sees a key.
    #[serde(default)]
    pub windows: Vec<usize>,
    pub pad_token: Option<u32>,
    /// A token that every row must hold, because the head reads it.
    pub required_token: Option<u32>,
    /// The first token that an encoder-decoder's decoder is fed.
    pub decoder_start_token: Option<u32>,
    /// Whether a padded token may have no key to attend to. Implementations disagree on what it then holds.
    #[serde(alias = "blind_padding")]
    pub padding_may_see_nothing: bool,
    /// Whether what the model computes at padding is read, so that `--optimize` must not skip it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_padding: bool,
    /// Class names by id; empty where the task has no classes.
    pub labels: Vec<String>,
    pub multi_label: bool,
}

impl Facts {
    /// What made-up inputs start a decoder with. Any token serves them, so it is the first where the config has none.
    pub fn first_decoder_token(&self) -> u32 {
        self.decoder_start_token.filter(|&id| (id as usize) < self.vocabulary).unwrap_or(0)
    }
}

impl Interface {
    /// The interface of a definition's graphs, whose ports mean what `meaning` says of their names.
    pub fn of_graphs(
        task: Task,
        facts: Facts,
        graphs: &BTreeMap<Stage, Graph>,
        meaning: impl Fn(&str) -> Meaning,
    ) -> Self {
        let mut stages = BTreeMap::new();
        for (&stage, graph) in graphs {
            let ports = |values: Vec<NamedType>| -> Vec<Port> {
                let port =
                    |value: &NamedType| Port::of_type(&value.name, &value.ty, meaning(&value.name), stage, &facts);
                values.iter().map(port).collect()
            };
            let mut ports = Ports { inputs: ports(graph.input_ports()), outputs: ports(graph.output_ports()) };
            // Unless they are pooled, the tokens' embeddings are no by-product.
            if ports.output(names::SENTENCE_EMBEDDING).is_none() {
                for port in ports.outputs.iter_mut().filter(|port| port.name == names::TOKEN_EMBEDDINGS) {
                    port.required = true;
                    if let Some(mask) = &mut port.mask {
                        mask.counts_padding = facts.reads_padding && !facts.padding_may_see_nothing;
                    }
                }
            }
            stages.insert(stage, ports);
        }
        Self { task, facts, stages }
    }

    pub fn ports(&self, stage: Stage) -> Result<&Ports> {
        self.stages.get(&stage).ok_or_else(|| Error::input(format!("the model has no stage {stage:?}")))
    }

    pub fn has_encoder(&self) -> bool {
        self.stages.contains_key(&Stage::Encoder)
    }

    /// Whether it is fed its own keys and values from earlier calls.
    pub fn has_cache(&self) -> bool {
        let mut inputs = self.stages.values().flat_map(|ports| &ports.inputs);
        inputs.any(|port| matches!(port.meaning, Meaning::Past(_)) && port.required)
    }

    /// For a graph that only starts a cache: it gives keys and values, and every call begins with none.
    pub fn leave_cache_empty(&mut self) {
        for port in self.stages.values_mut().flat_map(|ports| &mut ports.inputs) {
            port.required &= !matches!(port.meaning, Meaning::Past(_));
        }
    }

    /// Gives the first stage a mask of its real tokens.
    pub fn add_attention_mask(&mut self) {
        let (stage, axes) = (self.first_stage(), vec![Axis::Batch, Axis::Keys]);
        let mask = Port::new(names::ATTENTION_MASK, Dtype::Int, axes, Meaning::AttentionMask, stage, &self.facts);
        self.stages.entry(stage).or_default().inputs.push(mask);
    }

    /// Makes an encoder-decoder's decoder take all of its tokens in every call.
    pub fn drop_decoder_cache(&mut self) {
        self.stages.remove(&Stage::NextStep);
        if let Some(ports) = self.stages.get_mut(&Stage::FirstStep) {
            ports.outputs.retain(|port| !matches!(port.meaning, Meaning::Present { .. }));
        }
    }

    /// The stage that takes a text.
    pub fn first_stage(&self) -> Stage {
        if self.has_encoder() { Stage::Encoder } else { Stage::Whole }
    }

    /// The inputs of the first stage, apart from its cache.
    pub fn inputs(&self) -> impl Iterator<Item = &Port> {
        let first = self.stages.get(&self.first_stage()).into_iter();
        first.flat_map(|ports| &ports.inputs).filter(|port| !matches!(port.meaning, Meaning::Past(_)))
    }

    /// Whether the first stage has such an input.
    pub fn takes(&self, meaning: &Meaning) -> bool {
        self.inputs().any(|port| port.meaning == *meaning)
    }

    /// The outputs of all stages.
    pub fn outputs(&self) -> impl Iterator<Item = &Port> {
        self.stages.values().flat_map(|ports| &ports.outputs)
    }
}

impl Ports {
    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }

    pub fn output(&self, name: &str) -> Option<&Port> {
        self.outputs.iter().find(|port| port.name == name)
    }
}
