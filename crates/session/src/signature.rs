//! An export's own interface, as far as its signature tells it.

use std::collections::BTreeMap;

use lockstep_interface::{Axis, Dtype, Facts, Interface, Meaning, Port, Ports, Stage, Task, names};
use lockstep_onnx::{Element, Value};

use crate::Export;

impl Export {
    /// The task, where the names and the rank of `input_ids` leave no doubt.
    pub fn evident_task(&self) -> Option<Task> {
        let part = self.first();
        let gives = |name| part.output(name).is_some();
        let rank_of_ids = part.input(names::INPUT_IDS).and_then(|ids| ids.axes.as_ref()).map(Vec::len);
        if self.has_encoder() {
            Some(Task::Text2textGenerationWithPast)
        } else if self.has_cache() {
            Some(Task::TextGenerationWithPast)
        } else if !part.takes_tokens() {
            None
        } else if rank_of_ids == Some(3) {
            Some(Task::MultipleChoice)
        } else if gives(names::START_LOGITS) || gives(names::END_LOGITS) || gives(names::START_TOP_INDEX) {
            Some(Task::QuestionAnswering)
        } else if gives(names::SENTENCE_EMBEDDING) {
            Some(Task::SentenceEmbedding)
        } else if (gives(names::LAST_HIDDEN_STATE) || gives(names::TOKEN_EMBEDDINGS)) && !gives(names::LOGITS) {
            Some(Task::FeatureExtraction)
        } else {
            None
        }
    }

    /// What it takes to feed the export, with no model at hand. A signature states no facts, so there are none.
    pub fn interface(&self) -> Interface {
        self.interface_for(self.evident_task().unwrap_or(Task::Custom), Facts::default())
    }

    /// The same where the model is known. The axes of outputs are only as sure as their names make them.
    pub fn interface_for(&self, task: Task, facts: Facts) -> Interface {
        let ports_of = |stage: Stage| {
            let part = self.part(stage);
            let ports = |names: &[Option<String>], values: &[Value], is_conventional: bool| -> Vec<Port> {
                let port = |(name, value): (&Option<String>, &Value)| {
                    let name = name.as_ref().filter(|name| *name != names::USE_CACHE_BRANCH)?;
                    let meaning =
                        if is_conventional { Meaning::by_convention(name, task, &facts) } else { Meaning::Opaque };
                    Some(Port::new(name, dtype(value.element), axes(value, &meaning), meaning, stage, &facts))
                };
                names.iter().zip(values).filter_map(port).collect()
            };
            Ports {
                inputs: ports(&part.inputs, &part.signature.inputs, part.takes_tokens()),
                outputs: ports(&part.outputs, &part.signature.outputs, true),
            }
        };
        if !self.has_encoder() {
            return Interface { task, stages: BTreeMap::from([(Stage::Whole, ports_of(Stage::Whole))]), facts };
        }

        // A merged decoder has the ports of both steps, and a separate one for the next steps leaves out some inputs.
        let is_past = |port: &Port| matches!(port.meaning, Meaning::Past(_));
        let mut first_step = ports_of(Stage::FirstStep);
        first_step.inputs.retain(|port| !is_past(port));
        let mut stages = BTreeMap::from([(Stage::Encoder, ports_of(Stage::Encoder))]);
        if self.has_cache() {
            let mut next_step = ports_of(Stage::NextStep);
            next_step.inputs.retain(is_past);
            next_step.inputs.splice(..0, first_step.inputs.iter().cloned());
            next_step.outputs.retain(|port| !port.meaning.is_cross_attention_output());
            stages.insert(Stage::NextStep, next_step);
        }
        stages.insert(Stage::FirstStep, first_step);
        Interface { task, facts, stages }
    }
}

fn dtype(element: Element) -> Dtype {
    match element {
        Element::Bool => Dtype::Bool,
        Element::Int8 | Element::Int16 | Element::Int32 | Element::Int64 => Dtype::Int,
        Element::Uint8 | Element::Uint16 | Element::Uint32 | Element::Uint64 => Dtype::Int,
        _ => Dtype::Float,
    }
}

/// Exporters label axes as they like, so a dynamic one is known by its place in a port of that meaning.
fn axes(value: &Value, meaning: &Meaning) -> Vec<Axis> {
    let rank = value.axes.as_ref().map_or(0, Vec::len);
    let dynamic = |axis: usize| match (meaning, axis) {
        (Meaning::Memory | Meaning::NewMemory, 0) => Axis::Dynamic,
        (Meaning::Memory | Meaning::NewMemory, 1) | (_, 0) => Axis::Batch,
        (Meaning::TokenIds | Meaning::AttentionMask | Meaning::SegmentIds, 1) if rank == 3 => Axis::Choices,
        (Meaning::TokenIds | Meaning::SegmentIds | Meaning::PositionIds, _) => Axis::Tokens,
        (Meaning::Hidden | Meaning::LayerHidden, 1) => Axis::Tokens,
        (Meaning::AttentionMask, _) | (Meaning::Present { .. }, 2) => Axis::Keys,
        (Meaning::Past(_), 2) => Axis::Past,
        (Meaning::EncoderStates | Meaning::EncoderMask, 1) => Axis::Source,
        _ => Axis::Dynamic,
    };
    (0..rank).map(|axis| value.fixed(axis).map_or_else(|| dynamic(axis), Axis::Fixed)).collect()
}
