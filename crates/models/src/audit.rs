//! Accounts for every tensor of a checkpoint.

use std::collections::BTreeSet;

use lockstep_checkpoint::Element;
use lockstep_error::{Error, Result};
use serde::Serialize;

use crate::scope::Context;

/// Parts of the names under which trainers save their own tensors.
const TRAINING_STATE: [&str; 8] =
    ["optimizer", "exp_avg", "momentum_buffer", "scheduler", "rng_state", "callbacks.", "loops.", "scaler."];
/// Buffers, and parts that only some tasks use.
const NEVER_MISSED: [&str; 4] = [".position_ids", ".token_type_ids", ".inv_freq", ".pooler."];
/// How many tensors a message names.
const MOST_NAMED: usize = 8;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    /// Tensors that the model needs and cannot have, each with the reason.
    pub missing: Vec<String>,
    /// Tensors inside the trunk that the model does not read, which means that it is not that model.
    pub unused: Vec<String>,
    /// Tensors outside the trunk that the model does not read, apart from transformers' other heads.
    pub left_out: Vec<String>,
}

impl Audit {
    pub(crate) fn of(cx: &Context<'_>) -> Self {
        let (used, trunk) = (cx.used.borrow(), &cx.prefixes.trunk);
        let part = |name: &str| name.strip_prefix(trunk)?.split('.').next().map(String::from);
        let trunk_parts: BTreeSet<_> = used.iter().filter_map(|name| part(name)).collect();
        // A trunk without a prefix of its own shares one with whatever was saved beside it.
        let is_in_trunk =
            |name| part(name).is_some_and(|part| *trunk != cx.prefixes.root || trunk_parts.contains(&part));
        let is_known = |name: &str| {
            let dotted = format!(".{name}");
            let head = name.strip_prefix(&cx.prefixes.root).and_then(|name| name.split('.').next());
            NEVER_MISSED.iter().chain(cx.family.unused).chain(&TRAINING_STATE).any(|part| dotted.contains(part))
                || head.is_some_and(|head| cx.family.pretraining_heads.contains(&head))
        };

        let missing = cx.problems.borrow().iter().map(|(name, problem)| format!("{name} {problem}")).collect();
        let mut audit = Self { missing, ..Self::default() };
        for (name, tensor) in cx.weights.iter().filter(|(name, _)| !used.contains(*name) && !is_known(name)) {
            if is_in_trunk(name) {
                audit.unused.push(name.into());
            } else if !matches!(tensor.element, Element::Other(_)) && !tensor.shape.is_empty() {
                audit.left_out.push(name.into());
            }
        }
        audit
    }

    pub(crate) fn verdict(&self) -> Result<()> {
        if !self.missing.is_empty() {
            return Err(Error::input(format!(
                "the checkpoint does not fit the model: {}",
                Self::shorten(&self.missing)
            ))
            .with_hint(
                "check --task, and that the config belongs to these weights; nothing is ever initialised at random",
            ));
        }
        if !self.unused.is_empty() {
            let names = Self::shorten(&self.unused);
            return Err(Error::input(format!("the trunk has tensors that the config does not account for: {names}"))
                .with_hint("check that the config belongs to these weights, and its number of layers"));
        }
        Ok(())
    }

    /// A list for a message.
    pub fn shorten(items: &[String]) -> String {
        let shown = items[..items.len().min(MOST_NAMED)].join(", ");
        if items.len() > MOST_NAMED { format!("{shown} and {} more", items.len() - MOST_NAMED) } else { shown }
    }
}
