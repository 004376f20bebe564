//! Feeds a model step by step from its own cache, on any back end.

use lockstep_error::Result;
use lockstep_graph::{Array, Arrays, Backend, Stage, names};

/// What a back end has given so far that later steps take.
#[derive(Default)]
pub struct Chain {
    carried: Arrays,
    /// Nothing for a model without an encoder.
    next: Option<Stage>,
}

/// One call of a back end.
#[derive(Clone)]
pub struct Feed {
    pub stage: Stage,
    pub inputs: Arrays,
}

impl Chain {
    /// Starts with `cache` as a decoder's cache, which is empty but has a shape.
    pub fn new(cache: Arrays) -> Self {
        Self { carried: cache, next: None }
    }

    /// Runs an encoder. The steps after it are its decoder's.
    pub fn encode(&mut self, backend: &mut dyn Backend, inputs: Arrays) -> Result<(Feed, Arrays)> {
        let outputs = backend.run(Stage::Encoder, &inputs)?;
        let mask = inputs.get(names::ATTENTION_MASK).map(|mask| (names::ENCODER_ATTENTION_MASK.into(), mask.clone()));
        let hidden =
            outputs.get(names::LAST_HIDDEN_STATE).map(|hidden| (names::ENCODER_HIDDEN_STATES.into(), hidden.clone()));
        *self = Self { carried: mask.into_iter().chain(hidden).collect(), next: Some(Stage::FirstStep) };
        Ok((Feed { stage: Stage::Encoder, inputs }, outputs))
    }

    pub fn step(&mut self, backend: &mut dyn Backend, mut inputs: Arrays) -> Result<(Feed, Arrays)> {
        let stage = self.next.unwrap_or(Stage::Whole);
        inputs.extend(self.carried.clone());
        let mut outputs = backend.run(stage, &inputs)?;
        // After the first step these are placeholders.
        outputs.retain(|name, _| stage != Stage::NextStep || !name.contains(".encoder."));
        let presents =
            outputs.iter().filter_map(|(name, array): (_, &Array)| Some((names::past_for(name)?, array.clone())));
        self.carried.extend(presents);
        self.next = self.next.map(|_| Stage::NextStep);
        Ok((Feed { stage, inputs }, outputs))
    }
}
