//! Feeds a model step by step from its own cache, on any back end.

use lockstep_error::Result;
use lockstep_graph::{Arrays, Backend, Stage, names};

/// What a back end has given so far that later steps take.
pub struct Chain {
    carried: Arrays,
    next: Stage,
}

/// One call of a back end.
#[derive(Clone)]
pub struct Feed {
    pub stage: Stage,
    pub inputs: Arrays,
}

impl Chain {
    /// `cache` is what a decoder without an encoder starts with, which is empty but has a shape.
    pub fn new(has_encoder: bool, cache: Arrays) -> Self {
        if has_encoder {
            Self { carried: Arrays::new(), next: Stage::Encoder }
        } else {
            Self { carried: cache, next: Stage::Whole }
        }
    }

    /// Where there is an encoder, the first step runs that, and those after it its decoder.
    pub fn step(&mut self, backend: &mut dyn Backend, inputs: Arrays) -> Result<Arrays> {
        let feed = self.feed(inputs);
        let outputs = backend.run(feed.stage, &feed.inputs)?;
        Ok(self.advance(&feed, outputs))
    }

    /// The next call.
    pub fn feed(&self, mut inputs: Arrays) -> Feed {
        inputs.extend(self.carried.clone());
        Feed { stage: self.next, inputs }
    }

    /// Takes in what that call gave. Returns the outputs that mean something.
    pub fn advance(&mut self, feed: &Feed, mut outputs: Arrays) -> Arrays {
        if feed.stage == Stage::Encoder {
            let mask = (names::ENCODER_ATTENTION_MASK, feed.inputs.get(names::ATTENTION_MASK));
            let hidden = (names::ENCODER_HIDDEN_STATES, outputs.get(names::LAST_HIDDEN_STATE));
            self.carried
                .extend([mask, hidden].into_iter().filter_map(|(name, array)| Some((name.into(), array?.clone()))));
        }
        // After the first step these are placeholders.
        outputs.retain(|name, _| feed.stage != Stage::NextStep || !name.contains(".encoder."));
        self.carried.extend(outputs.iter().filter_map(|(name, array)| Some((names::past_for(name)?, array.clone()))));
        self.next = match feed.stage {
            Stage::Whole => Stage::Whole,
            Stage::Encoder => Stage::FirstStep,
            Stage::FirstStep | Stage::NextStep => Stage::NextStep,
        };
        outputs
    }
}
