//! Accounts for every tensor of a checkpoint: it is read, or excused, or left out at the user's word.

mod excuses;
pub mod names;

use std::collections::BTreeSet;

use lockstep_error::{Error, Result};
use lockstep_interface::Task;
use serde::Serialize;

use crate::Request;
use crate::context::Context;
use crate::heads::home_made;
use names::is_under;

/// How many tensors a message names.
const MAX_NAMED: usize = 8;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Audit {
    /// Tensors that the model needs and cannot have, each with the reason.
    pub missing: Vec<String>,
    /// Tensors inside the trunk that the model does not read, which means that it is not that model.
    pub unused: Vec<String>,
    /// Every other tensor that the model does not read. A trainer's state is one entry, which ends in `*`.
    pub left_out: Vec<String>,
    /// Those of `left_out` that a user should hear of: all but buffers, a trainer's state and transformers' own.
    pub unexpected: Vec<String>,
    /// Those of `unexpected` that `--leave-out` does not name, and that are not another copy of the model.
    pub unaccounted: Vec<String>,
    /// The shortest prefixes that name `unused` and `unaccounted`.
    #[serde(skip)]
    modules_to_name: Vec<String>,
    /// The prefixes of `Request::leave_out` that name nothing that is left over.
    #[serde(skip)]
    idle_prefixes: Vec<String>,
}

impl Audit {
    pub(crate) fn of(context: &Context<'_>, request: &Request) -> Self {
        let used = context.used.borrow();
        let missing = context.problems.borrow().iter().map(|(name, problem)| format!("{name} {problem}")).collect();
        let mut audit = Self { missing, idle_prefixes: request.leave_out.clone(), ..Self::default() };
        let family_patterns = excuses::family_patterns(context, request);
        let other_copies = BTreeSet::from_iter(excuses::other_copies(context));
        let trunk_modules = trunk_modules(context, request);

        for (name, tensor) in context.weights.iter().filter(|(name, _)| !used.contains(*name)) {
            let names_it = |prefix: &String| is_named_by(context, name, prefix);
            audit.idle_prefixes.retain(|prefix| !names_it(prefix));
            if let Some(state) = excuses::training_state(context, name, tensor) {
                audit.left_out.push(if state == name { name.into() } else { format!("{state}.*") });
                continue;
            }
            let is_excused = excuses::is_untrained_buffer(name, tensor)
                || family_patterns.iter().any(|pattern| pattern.matches(name));
            let is_named = request.leave_out.iter().chain(&request.leave_out_if_present).any(names_it);
            let is_accounted_for = is_excused || is_named || other_copies.contains(name);
            if !is_accounted_for {
                audit.modules_to_name.push(unread_module(context, name).into());
            }
            if !is_accounted_for && trunk_modules.iter().any(|module| is_under(name, module)) {
                audit.unused.push(name.into());
                continue;
            }
            audit.left_out.push(name.into());
            if !is_excused {
                audit.unexpected.push(name.into());
            }
            if !is_accounted_for {
                audit.unaccounted.push(name.into());
            }
        }
        audit.left_out.dedup();
        audit.modules_to_name.dedup();
        audit
    }

    /// Fails unless the export is the whole model. Without a head, it only claims to be the trunk.
    pub(crate) fn verdict(&self, task: Task, request: &Request) -> Result<()> {
        self.check_fit()?;
        if let Some(prefix) = self.idle_prefixes.first() {
            let left_over = if self.left_out.is_empty() { "none is".into() } else { Self::shorten(&self.left_out) };
            return Err(Error::input(format!("--leave-out {prefix:?} names no tensor that is left over: {left_over}"))
                .with_hint("give a module's whole name, or drop the option"));
        }
        let has_head = task != Task::FeatureExtraction || !request.heads.is_empty();
        if has_head { self.require_all_accounted_for() } else { Ok(()) }
    }

    /// Fails if trained tensors are left over, since the model may then compute more than its definition does.
    pub fn require_all_accounted_for(&self) -> Result<()> {
        if self.unaccounted.is_empty() {
            return Ok(());
        }
        let problem = format!("these trained tensors would be left out: {}", Self::shorten(&self.unaccounted));
        Err(Error::input(problem).with_hint(format!(
            "if the head runs them, name each layer with --head NAME=LAYER,ACTIVATION,LAYER:cls|pooler|mean|tokens, or \
             export the trunk with --task feature-extraction; if it does not, pass {}",
            self.leave_out_options()
        )))
    }

    /// Fails if a tensor is missing, or if the trunk has one that the config does not account for.
    pub(crate) fn check_fit(&self) -> Result<()> {
        if !self.missing.is_empty() {
            let mut problem = format!("the checkpoint does not fit the model: {}", Self::shorten(&self.missing));
            let mut hint = String::from("check --task, and that the config belongs to these weights");
            if !self.unaccounted.is_empty() {
                problem += &format!("; beside the trunk it has {}", Self::shorten(&self.unaccounted));
                hint += ", or describe a home-made head with --head";
            }
            return Err(Error::input(problem).with_hint(hint + "; nothing is ever initialised at random"));
        }
        if !self.unused.is_empty() {
            let problem =
                format!("the trunk has tensors that the config does not account for: {}", Self::shorten(&self.unused));
            return Err(Error::input(problem).with_hint(format!(
                "check that the config belongs to these weights, and its number of layers; if the model never runs \
                 them, pass {}",
                self.leave_out_options()
            )));
        }
        Ok(())
    }

    /// A list for a message.
    pub fn shorten(items: &[String]) -> String {
        let shown = items[..items.len().min(MAX_NAMED)].join(", ");
        if items.len() > MAX_NAMED { format!("{shown} and {} more", items.len() - MAX_NAMED) } else { shown }
    }

    fn leave_out_options(&self) -> String {
        let options = self.modules_to_name.iter().take(MAX_NAMED).map(|module| format!("--leave-out {module}"));
        let ending = if self.modules_to_name.len() > MAX_NAMED { " and so on" } else { "" };
        options.collect::<Vec<_>>().join(" ") + ending
    }
}

/// Whether `--leave-out prefix` names the tensor. Like a head's layer, it may leave out the modules that wrap the trunk.
fn is_named_by(context: &Context<'_>, name: &str, prefix: &str) -> bool {
    let prefix = prefix.trim_end_matches(['*', '.', '/']);
    let mut unwrapped = context.prefixes.wrappers().filter_map(|wrapper| name.strip_prefix(wrapper));
    !prefix.is_empty() && unwrapped.any(|name| is_under(name, prefix))
}

/// The outermost module around `name` of which the model reads nothing, or else the name itself.
fn unread_module<'n>(context: &Context<'_>, name: &'n str) -> &'n str {
    let used = context.used.borrow();
    let mut modules = name.match_indices(['.', '/']).map(|(end, _)| &name[..end]);
    modules.find(|module| !used.iter().any(|read| is_under(read, module))).unwrap_or(name)
}

/// The stored modules that make up the trunk.
fn trunk_modules(context: &Context<'_>, request: &Request) -> BTreeSet<String> {
    let trunk = &context.prefixes.trunk;
    if *trunk != context.prefixes.root {
        return BTreeSet::from([trunk.trim_end_matches('.').to_owned()]);
    }
    // A trunk without a prefix of its own shares one with whatever was saved beside it. It is then the modules that
    // are read, apart from those of home-made heads.
    let outermost = |name: &str| format!("{trunk}{}", name.split('.').next().unwrap_or_default());
    let used = context.used.borrow();
    let mut modules: BTreeSet<_> = used.iter().filter_map(|name| name.strip_prefix(trunk)).map(outermost).collect();
    for step in request.heads.iter().flat_map(|head| home_made::steps(&head.prefix).unwrap_or_default()) {
        modules.remove(&outermost(step.name));
    }
    modules
}
