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
        } else if rank_of_ids == Some(3) {
            Some(Task::MultipleChoice)
        } else if gives(names::START_LOGITS) || gives(names::END_LOGITS) {
            Some(Task::QuestionAnswering)
        } else if gives(names::SENTENCE_EMBEDDING) {
            Some(Task::SentenceEmbedding)
        } else if (gives(names::LAST_HIDDEN_STATE) || gives(names::TOKEN_EMBEDDINGS)) && !gives(names::LOGITS) {
            Some(Task::FeatureExtraction)
        } else {
            None
        }
    }

    /// What it takes to feed the export, with no model at hand. A signature states no facts, so there are none. Where
    /// the task is not evident, the outputs are taken as they come, as features.
    pub fn interface(&self) -> Interface {
        let (task, facts) = (self.evident_task().unwrap_or(Task::FeatureExtraction), Facts::default());
        let all_stages: &[Stage] = match (self.has_encoder(), self.has_cache()) {
            (false, _) => &[Stage::Whole],
            (true, false) => &[Stage::Encoder, Stage::FirstStep],
            (true, true) => &[Stage::Encoder, Stage::FirstStep, Stage::NextStep],
        };
        let mut stages = BTreeMap::new();
        for &stage in all_stages {
            let ports = |names: &[Option<String>], values: &[Value]| {
                let port = |(name, value): (&Option<String>, &Value)| {
                    let name = name.as_ref()?;
                    let meaning = Meaning::by_convention(name, task, &facts);
                    Some(Port::new(name, dtype(value.element), axes(value, &meaning), meaning, stage, &facts))
                };
                names.iter().zip(values).filter_map(port).collect()
            };
            let part = self.part(stage);
            let inputs = ports(&part.inputs, &part.signature.inputs);
            stages.insert(stage, Ports { inputs, outputs: ports(&part.outputs, &part.signature.outputs) });
        }
        Interface { task, facts, stages }
    }
}

fn dtype(element: Element) -> Dtype {
    match element {
        Element::Bool => Dtype::Bool,
        Element::Uint8 | Element::Int8 | Element::Int32 | Element::Int64 => Dtype::Int,
        _ => Dtype::Float,
    }
}

/// Exporters label axes as they like, so a dynamic one is known by its place in a port of that meaning.
fn axes(value: &Value, meaning: &Meaning) -> Vec<Axis> {
    let rank = value.axes.as_ref().map_or(0, Vec::len);
    let dynamic = |axis: usize| match (meaning, axis) {
        (_, 0) => Axis::Batch,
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
