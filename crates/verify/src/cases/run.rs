//! Feeds cases to a back end, several side by side.

use std::slice;

use lockstep_error::Result;
use lockstep_interface::{Arrays, Backend, Call, Chain, Interface, Meaning};
use lockstep_metrics::top;
use ndarray::Axis;

use crate::Case;

/// Cases run side by side up to this many tokens, which the built-in ones stay under. More would only cost memory.
const MAX_GROUP_TOKENS: usize = 1536;

/// A call of a back end, and what it gave.
#[derive(Clone)]
pub struct Step {
    pub call: Call,
    pub outputs: Arrays,
}

impl Case {
    pub(crate) fn run(&mut self, backend: &mut dyn Backend, interface: &Interface) -> Result<Vec<Step>> {
        Ok(run_side_by_side(slice::from_mut(self), backend, interface)?.into_iter().flatten().collect())
    }
}

/// Each case's steps.
pub fn run_all(cases: &mut [Case], backend: &mut dyn Backend, interface: &Interface) -> Result<Vec<Vec<Step>>> {
    let mut done = Vec::new();
    for group in groups(cases) {
        done.extend(run_side_by_side(group, backend, interface)?);
    }
    Ok(done)
}

/// The runs of cases that go side by side.
pub fn groups(mut cases: &mut [Case]) -> Vec<&mut [Case]> {
    let mut groups = Vec::new();
    while !cases.is_empty() {
        let mut tokens = 0_usize;
        let fitting = cases.iter().take_while(|case| {
            tokens = tokens.saturating_add(case.shape[0].saturating_mul(case.shape[1]));
            tokens <= MAX_GROUP_TOKENS
        });
        let count = fitting.count().max(1);
        let group;
        (group, cases) = cases.split_at_mut(count);
        groups.push(group);
    }
    groups
}

/// All first calls go to the back end at once, then all second ones, and so on. Those of a round share their stage.
fn run_side_by_side(cases: &mut [Case], backend: &mut dyn Backend, interface: &Interface) -> Result<Vec<Vec<Step>>> {
    let mut chains: Vec<_> = cases.iter().map(|_| Chain::new(interface)).collect();
    let mut done: Vec<Vec<Step>> = cases.iter().map(|_| Vec::new()).collect();
    for round in 0.. {
        let running: Vec<usize> = (0..cases.len()).filter(|&case| round < cases[case].calls.len()).collect();
        let next_call = |&case: &usize| chains[case].next_call(cases[case].inputs(round, interface)?);
        let calls = running.iter().map(next_call).collect::<Result<Vec<_>>>()?;
        let Some(first) = calls.first() else { break };
        let inputs: Vec<_> = calls.iter().map(|call| call.inputs.clone()).collect();
        let results = backend.run_each(first.stage, &inputs)?;
        for ((case, call), outputs) in running.into_iter().zip(calls).zip(results) {
            let outputs = chains[case].advance(&call, outputs)?;
            let step = Step { call, outputs };
            if round + 1 == cases[case].calls.len() {
                cases[case].continue_after(&step, interface)?;
            }
            done[case].push(step);
        }
    }
    Ok(done)
}

/// For each row, the likeliest token after its last. Nothing unless the step gave logits for each token.
pub fn next_tokens(interface: &Interface, step: &Step) -> Option<Vec<i64>> {
    let ports = interface.stages.get(&step.call.stage)?;
    let port = ports.outputs.iter().find(|port| port.meaning == Meaning::SoftmaxLogits)?;
    let logits = step.outputs.get(&port.name)?.to_f32();
    let &[_, tokens, _] = logits.shape() else { return None };
    let last = logits.index_axis(Axis(1), tokens.checked_sub(1)?);
    Some(last.outer_iter().map(|row| top(row.iter().copied()) as i64).collect())
}
