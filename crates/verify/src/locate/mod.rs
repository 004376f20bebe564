//! Finds the first module whose output diverges, or where the export has no value for some, the range that it is in.

mod matching;

use lockstep_error::Result;
use lockstep_interface::{Call, Reference};

use crate::Subject;
use crate::judge::{ROUNDING_FACTOR, module_allowance};
use crate::report::{Divergence, Layer, ModuleRange};
use matching::{Match, Module, match_modules};

/// Beyond this, the nearest value of another tool's graph may not be the module's at all.
const UNRELATED: f64 = 0.5;
/// In a call that passes, the module's own value is no further off than this, or than its type allows.
const MATCHED: f64 = 1e-3;

/// The modules of one call, in the order in which they are computed.
pub struct Location {
    modules: Vec<(Module, State)>,
    allowance: f64,
    /// Whether a call that passes has shown which modules the export has a value for.
    knows_matches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Agrees,
    /// A module that is computed from it agrees, so it is right whether or not the export has a value for it.
    Implied,
    Differs,
    Unmatched,
}

/// The error at each module that the export has a value for.
pub fn measure_passing(reference: &mut dyn Reference, subject: Subject<'_>, call: &Call) -> Result<Vec<Layer>> {
    let modules = match_modules(reference, subject, call)?;
    let allowance = module_allowance(subject.precisions.of(call.stage));
    let is_matched = |module: &&Module| has_own_value(module, allowance);
    Ok(modules.iter().filter(is_matched).filter_map(|module| layer(module, allowance)).collect())
}

/// `passing` is a call of the same stage on which the export is right.
pub fn find_divergence(
    reference: &mut dyn Reference,
    subject: Subject<'_>,
    call: &Call,
    passing: Option<&Call>,
) -> Result<Location> {
    let modules = match_modules(reference, subject, call)?;
    let is_in_doubt = modules.iter().any(|module| module.nearest.as_ref().is_some_and(|found| !found.is_certain));
    let passing = passing.filter(|_| is_in_doubt).map(|call| match_modules(reference, subject, call)).transpose()?;
    Ok(Location::new(modules, passing.as_deref(), module_allowance(subject.precisions.of(call.stage))))
}

/// For a module of a call that passes.
fn has_own_value(module: &Module, allowance: f64) -> bool {
    module.nearest.as_ref().is_some_and(|found| found.is_certain || found.error <= MATCHED.max(allowance))
}

fn layer(module: &Module, allowance: f64) -> Option<Layer> {
    Some(Layer { module: module.name.clone(), error: module.nearest.as_ref()?.error, allowance })
}

impl Location {
    fn new(modules: Vec<Module>, passing: Option<&[Module]>, allowance: f64) -> Self {
        let state_of = |module: &Module| {
            let Some(Match { error, is_certain, is_by_name, .. }) = module.nearest else { return State::Unmatched };
            let twin = passing.and_then(|passing| passing.iter().find(|twin| twin.name == module.name));
            let usual_error = twin.filter(|twin| has_own_value(twin, allowance)).and_then(|twin| twin.nearest.as_ref());
            match usual_error.map(|found| found.error) {
                _ if error <= allowance => State::Agrees,
                Some(usual) if usual <= MATCHED && error <= ROUNDING_FACTOR * usual => State::Agrees,
                Some(_) => State::Differs,
                None if is_certain || (twin.is_none() && (is_by_name || error < UNRELATED)) => State::Differs,
                None => State::Unmatched,
            }
        };
        let mut states: Vec<State> = modules.iter().map(state_of).collect();
        for (place, module) in modules.iter().enumerate().rev() {
            if matches!(states[place], State::Agrees | State::Implied) {
                for &source in &module.sources {
                    let is_certain = modules[source].nearest.as_ref().is_some_and(|found| found.is_certain);
                    if states[source] != State::Agrees && !is_certain {
                        states[source] = State::Implied;
                    }
                }
            }
        }
        Self { modules: modules.into_iter().zip(states).collect(), allowance, knows_matches: passing.is_some() }
    }

    pub fn layers(&self) -> Vec<Layer> {
        let measured = self.modules.iter().filter(|(_, state)| matches!(state, State::Agrees | State::Differs));
        measured.filter_map(|(module, _)| layer(module, self.allowance)).collect()
    }

    /// `output` is the one that fails in the `case`.
    pub fn divergence(&self, output: &str, case: &str) -> Divergence {
        let differing = self.modules.iter().position(|(_, state)| *state == State::Differs);
        let first = differing.map(|place| &self.modules[place].0);
        let until = first.map_or(output, |module| &module.name).to_owned();
        let nearest = first.and_then(|module| module.nearest.as_ref());
        let node = nearest.filter(|found| !found.is_by_name).map(|found| found.value.clone());
        let Some(suspect) = self.first_suspect(differing) else {
            return Divergence { module: until, node, case: case.into(), range: None };
        };
        let agreeing = self.modules[..suspect].iter().rfind(|(_, state)| *state == State::Agrees);
        Divergence {
            // Without a call that passes, a module may only seem to have no value because that is so far off.
            module: if self.knows_matches { until.clone() } else { self.modules[suspect].0.name.clone() },
            node,
            case: case.into(),
            range: Some(ModuleRange { after: agreeing.map(|(module, _)| module.name.clone()), until }),
        }
    }

    /// The first unmatched module that leads to the `differing` one, or else to the output.
    fn first_suspect(&self, differing: Option<usize>) -> Option<usize> {
        let is_unmatched = |place: &usize| self.modules[*place].1 == State::Unmatched;
        let Some(differing) = differing else { return (0..self.modules.len()).find(is_unmatched) };
        let mut leads_there = vec![false; differing + 1];
        leads_there[differing] = true;
        for place in (0..=differing).rev() {
            if leads_there[place] {
                for &source in self.modules[place].0.sources.iter().filter(|source| is_unmatched(source)) {
                    leads_there[source] = true;
                }
            }
        }
        (0..differing).find(|&place| leads_there[place])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A chain of modules with these errors, matched by value.
    fn chain(errors: [f64; 4]) -> Vec<Module> {
        let module = |(place, name): (usize, &str)| Module {
            name: name.into(),
            sources: place.checked_sub(1).into_iter().collect(),
            nearest: Some(Match { value: "v".into(), error: errors[place], is_by_name: false, is_certain: false }),
        };
        ["embeddings", "query", "attention", "output"].into_iter().enumerate().map(module).collect()
    }

    fn found(errors: [f64; 4], passing: Option<[f64; 4]>) -> (String, Option<String>) {
        let divergence = Location::new(chain(errors), passing.map(chain).as_deref(), 2e-5).divergence("logits", "");
        (divergence.module, divergence.range.map(|range| format!("{} to {}", range.after.unwrap(), range.until)))
    }

    #[test]
    fn a_module_that_is_fused_away_is_not_named() {
        let range = Some("embeddings to attention".into());
        assert_eq!(found([0.0, 0.3, 0.9, 0.9], Some([0.0, 0.3, 1e-7, 1e-7])), ("attention".into(), range));
        assert_eq!(found([0.0, 0.9, 1e-7, 0.1], None), ("output".into(), None));
    }

    #[test]
    fn a_module_that_is_fused_or_far_off_starts_a_range() {
        assert_eq!(found([0.0, 0.9, 0.2, 0.2], None), ("query".into(), Some("embeddings to attention".into())));
        assert_eq!(found([0.0, 0.9, 0.9, 0.9], None), ("query".into(), Some("embeddings to logits".into())));
        assert_eq!(found([0.0, 0.01, 0.2, 0.2], None), ("query".into(), None));
    }
}
