//! Feeds a model call by call from its own cache, on any back end.

use lockstep_error::{Error, Result};
use ndarray::ArcArray;

use crate::{Array, Arrays, Backend, CacheKind, Interface, Meaning, Port, Stage};

/// One call of a back end.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub stage: Stage,
    pub inputs: Arrays,
}

/// What a back end has given so far that later calls take.
pub struct Chain<'a> {
    interface: &'a Interface,
    carried: Arrays,
    next: Stage,
}

impl<'a> Chain<'a> {
    pub fn new(interface: &'a Interface) -> Self {
        Self { interface, carried: Arrays::new(), next: interface.first_stage() }
    }

    /// Makes the next call. Where there is an encoder, the first runs that, and those after it its decoder.
    pub fn step(&mut self, backend: &mut dyn Backend, inputs: Arrays) -> Result<Arrays> {
        let call = self.next_call(inputs)?;
        let outputs = backend.run(call.stage, &call.inputs)?;
        self.advance(&call, outputs)
    }

    /// Adds to `inputs` what earlier calls gave. Before the first, the cache is empty.
    pub fn next_call(&self, mut inputs: Arrays) -> Result<Call> {
        let ports = self.interface.ports(self.next)?;
        let ids = ports.inputs.iter().find(|port| port.meaning == Meaning::TokenIds);
        let rows = ids.and_then(|port| inputs.get(&port.name)?.shape().first().copied());
        inputs.extend(self.carried.clone());
        ports.add_defaults(&mut inputs)?;
        for port in &ports.inputs {
            if matches!(port.meaning, Meaning::Past(_)) && self.next == Stage::Whole && self.carried.is_empty() {
                inputs.insert(port.name.clone(), empty_cache(port, rows)?);
            }
        }
        Ok(Call { stage: self.next, inputs })
    }

    /// Goes on from these of the rows so far, which must all be continuations of one prompt.
    pub fn reorder_beams(&mut self, rows: &[usize]) -> Result<()> {
        let ports = self.interface.ports(self.next)?;
        for (name, array) in &mut self.carried {
            let count = array.shape().first().copied().unwrap_or(0);
            if rows.iter().any(|&row| row >= count) {
                return Err(Error::input(format!("{name} does not have a row for each beam")));
            }
            // What comes from an encoder is the same in every row.
            let differs_by_row =
                ports.input(name).is_some_and(|port| port.meaning == Meaning::Past(CacheKind::SelfAttention));
            if differs_by_row || count != rows.len() {
                *array = array.select_rows(rows);
            }
        }
        Ok(())
    }

    /// Takes in what `call` gave. Returns the outputs that mean something.
    pub fn advance(&mut self, call: &Call, mut outputs: Arrays) -> Result<Arrays> {
        let ports = self.interface.ports(call.stage)?;
        // After the first step, a merged decoder gives placeholders for the cross-attention's cache.
        outputs.retain(|name, _| {
            let is_placeholder =
                |port: &Port| port.meaning.is_cross_attention_output() && call.stage == Stage::NextStep;
            ports.output(name).is_some_and(|port| !is_placeholder(port))
        });
        let has_cache = self.interface.has_cache();
        for port in ports.outputs.iter().filter(|_| has_cache) {
            if let (Meaning::Present { feeds, .. }, Some(array)) = (&port.meaning, outputs.get(&port.name)) {
                self.carried.insert(feeds.clone(), array.clone());
            }
        }
        if call.stage == Stage::Encoder {
            let find = |ports: &[Port], meaning: Meaning, arrays: &Arrays| {
                ports.iter().find(|port| port.meaning == meaning).and_then(|port| arrays.get(&port.name).cloned())
            };
            for port in &self.interface.ports(Stage::FirstStep)?.inputs {
                let from_encoder = match port.meaning {
                    Meaning::EncoderStates => find(&ports.outputs, Meaning::Hidden, &outputs),
                    Meaning::EncoderMask => find(&ports.inputs, Meaning::AttentionMask, &call.inputs),
                    _ => None,
                };
                self.carried.extend(from_encoder.map(|array| (port.name.clone(), array)));
            }
        }
        self.next = match call.stage {
            Stage::Whole => Stage::Whole,
            Stage::Encoder => Stage::FirstStep,
            Stage::FirstStep if !has_cache => Stage::FirstStep,
            Stage::FirstStep | Stage::NextStep => Stage::NextStep,
        };
        Ok(outputs)
    }
}

/// `[rows, heads, 0, size]`
fn empty_cache(port: &Port, rows: Option<usize>) -> Result<Array> {
    let (Some(rows), Some(heads), Some(size)) = (rows, port.fixed(1), port.fixed(3)) else {
        return Err(Error::input(format!("the cache {} does not state its heads and their size", port.name)));
    };
    Ok(Array::F32(ArcArray::zeros(vec![rows, heads, 0, size])))
}
