//! Feeds cases to a back end, several side by side.

use std::slice;

use lockstep_error::Result;
use lockstep_graph::{Arrays, Backend};
use lockstep_session::{Chain, Feed};

use crate::{Case, Interface};

/// Cases run side by side up to this many tokens, which the built-in ones stay under. More would only cost memory.
const MOST_TOKENS: usize = 1024;

/// A call of a back end, and what it gave.
pub type Step = (Feed, Arrays);

impl Case {
    pub(crate) fn run(&mut self, backend: &mut dyn Backend, interface: &Interface) -> Result<Vec<Step>> {
        Ok(side_by_side(slice::from_mut(self), backend, interface)?.into_iter().flatten().collect())
    }
}

/// Each case's steps.
pub fn run_all(cases: &mut [Case], backend: &mut dyn Backend, interface: &Interface) -> Result<Vec<Vec<Step>>> {
    let mut done = Vec::new();
    for group in groups(cases) {
        done.extend(side_by_side(group, backend, interface)?);
    }
    Ok(done)
}

/// The runs of cases that go side by side.
pub fn groups(mut cases: &mut [Case]) -> Vec<&mut [Case]> {
    let mut groups = Vec::new();
    while !cases.is_empty() {
        let totals = cases.iter().scan(0, |total, case| {
            *total += case.shape().iter().product::<usize>();
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= MOST_TOKENS).count().max(1);
        let group;
        (group, cases) = cases.split_at_mut(count);
        groups.push(group);
    }
    groups
}

/// All first calls go to the back end at once, then all second ones, and so on. Those of a round share their stage.
fn side_by_side(cases: &mut [Case], backend: &mut dyn Backend, interface: &Interface) -> Result<Vec<Vec<Step>>> {
    let chain = |case: &Case| Chain::new(interface.has_encoder(), interface.empty_cache(case.rows.len()));
    let (mut chains, mut done): (Vec<_>, Vec<_>) = cases.iter().map(|case| (chain(case), Vec::new())).unzip();
    for call in 0.. {
        let feed = |at: usize| Some((at, chains[at].feed(cases[at].inputs_of(call, interface)?)));
        let feeds: Vec<_> = (0..cases.len()).filter_map(feed).collect();
        let Some((_, Feed { stage, .. })) = feeds.first() else { break };
        let outputs =
            backend.run_each(*stage, &feeds.iter().map(|(_, feed)| feed.inputs.clone()).collect::<Vec<_>>())?;
        for ((at, feed), outputs) in feeds.into_iter().zip(outputs) {
            let outputs = chains[at].advance(&feed, outputs);
            cases[at].extend_after(call, &outputs, interface);
            done[at].push((feed, outputs));
        }
    }
    Ok(done)
}
