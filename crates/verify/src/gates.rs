//! Bounds on the figures of a whole file of samples: the user's own, and those that come with a smaller type.

use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Precision};
use lockstep_metrics::{Goal, is_loss};

use crate::judge::Budget;
use crate::report::{Gate, Limit, Report, list};
use crate::samples::goal;
use crate::{Bound, Settings};

/// The agreement that the built-in case of generation gives, against a live reference.
pub const GREEDY_CONTINUATION: &str = "greedy_continuation";

/// The gates of one check.
#[derive(Clone, Copy)]
pub struct Gates<'a> {
    interface: &'a Interface,
    settings: &'a Settings,
    is_recorded: bool,
}

impl<'a> Gates<'a> {
    /// Refuses a gate that could not be measured, before anything runs.
    pub fn new(interface: &'a Interface, settings: &'a Settings, has_samples: bool, is_recorded: bool) -> Result<Self> {
        let gates = Self { interface, settings, is_recorded };
        let needs_samples = |flag: &str| {
            Error::input(format!("{flag} applies to samples, and there are none")).with_hint(match is_recorded {
                true => "record the model again with --samples FILE",
                false => "pass --samples FILE",
            })
        };
        for bound in &settings.bounds {
            gates.check_bound(bound)?;
            if !has_samples && bound.name != GREEDY_CONTINUATION {
                return Err(needs_samples(&format!("{} {}", bound.limit.flag(), bound.name)));
            }
        }
        let goal = goal(interface);
        match settings.min_share {
            Some(_) if !has_samples => Err(needs_samples("--min-share")),
            Some(_) if goal.metrics().is_empty() => {
                Err(Error::input(format!("--min-share compares metrics, and {} has none", interface.task))
                    .with_hint(agreement_hint(goal)))
            }
            _ => Ok(gates),
        }
    }

    fn check_bound(self, Bound { name, limit, value }: &Bound) -> Result<()> {
        let (goal, flag) = (goal(self.interface), limit.flag());
        let mut known = [goal.metrics(), goal.agreements()].concat();
        known.extend(goal.generates().then_some(GREEDY_CONTINUATION));
        if !known.contains(&name.as_str()) {
            let task = self.interface.task;
            return Err(Error::input(format!("{flag} {name}: this {task} model has no such metric or agreement"))
                .with_hint(format!("it has {}", list(&known, "and"))));
        }
        if self.is_recorded && ["kl_divergence", GREEDY_CONTINUATION].contains(&name.as_str()) {
            return Err(Error::input(format!("{flag} {name}: a recording does not hold enough to measure that"))
                .with_hint("bound top_token or perplexity, or verify against the model"));
        }
        if !is_loss(name) && value.abs() > 1.0 {
            return Err(Error::input(format!("{flag} {name}={value}: {name} is at most 1"))
                .with_hint("give a fraction, such as 0.9 for 90%"));
        }
        Ok(())
    }

    /// Enters each gate in the `report`, which has all its figures, and a problem for each that fails.
    pub fn apply(self, precision: Precision, report: &mut Report) -> Result<()> {
        // A graph that has failed may have given no figure, and that is not the samples' fault.
        let has_failed = report.cases.iter().any(|case| !case.passed);
        let mut gates = Vec::new();
        for Bound { name, limit, value: bound } in &self.settings.bounds {
            match report.metrics.get(name).map(|both| both.onnx).or(report.agreement.get(name).copied()) {
                Some(value) => gates.push(Gate::new(name, value, *limit, *bound, limit.flag().into())),
                None if has_failed => {}
                None => return Err(self.not_measured(&format!("{} {name}", limit.flag()), name)),
            }
        }
        if let Some(share) = self.settings.min_share {
            if let Some(name) =
                goal(self.interface).metrics().first().filter(|_| report.metrics.is_empty() && !has_failed)
            {
                return Err(self.not_measured("--min-share", name));
            }
            for (name, both) in &report.metrics {
                let (limit, bound) = match is_loss(name) {
                    true => (Limit::Max, (both.reference / share).min(f64::MAX)),
                    false => (Limit::Min, both.reference - (1.0 - share) * both.reference.abs()),
                };
                gates.push(Gate::new(name, both.onnx, limit, bound, format!("--min-share {share}")));
            }
        }
        if let Some(budget) = Budget::of(precision) {
            gates.extend(self.of_type(precision, budget.agreement, report));
        }
        for gate in gates.iter().filter(|gate| !gate.passed) {
            report.problem(gate.to_string());
        }
        report.gates = gates;
        Ok(())
    }

    /// The `least` agreement of a smaller type, for each measure that has no `--min` of the user's.
    fn of_type(self, precision: Precision, least: f64, report: &mut Report) -> Vec<Gate> {
        let mut gates = Vec::new();
        for &name in goal(self.interface).agreements().iter().filter(|name| !is_loss(name)) {
            let Some(&value) = report.agreement.get(name) else { continue };
            let own = self.settings.bounds.iter().filter(|bound| bound.name == name && bound.limit == Limit::Min);
            match own.map(|bound| bound.value).reduce(f64::max) {
                Some(own) if own < least => report.looser_rules.push(format!("your lower bound on {name}")),
                Some(_) => {}
                None => gates.push(Gate::new(name, value, Limit::Min, least, format!("the {precision} rule"))),
            }
        }
        gates
    }

    fn not_measured(self, gate: &str, name: &str) -> Error {
        let goal = goal(self.interface);
        let (needs, flags) = match (name, goal) {
            ("ndcg@10" | "mrr@10", _) => {
                ("pairs of a query and a text, several for most queries, with labels from 0 up", PAIR_COLUMNS)
            }
            ("rank_correlation", _) => ("scores that are not all the same", "--text-column"),
            (_, Goal::Embedding) => ("pairs of texts with numbers as labels, not all the same", PAIR_COLUMNS),
            (_, Goal::Score) => ("labels that are not all the same", "--label-column"),
            (_, Goal::TargetTokens) => ("the text to write as each one's label", "--label-column"),
            (_, Goal::NextTokens) => {
                return Error::input(format!("{gate} needs logits for every token, and texts of more than one"))
                    .with_hint(format!("convert without --last-logits, or {}", agreement_hint(goal)));
            }
            _ => ("labels", "--label-column"),
        };
        let place = if self.is_recorded { " of `lockstep record`" } else { "" };
        Error::input(format!("{gate} cannot be measured on these samples: it needs {needs}"))
            .with_hint(format!("if the file has them, name them with {flags}{place}; or {}", agreement_hint(goal)))
    }
}

const PAIR_COLUMNS: &str = "--pair-column and --label-column";

fn agreement_hint(goal: Goal) -> String {
    let examples = goal.agreements().iter().take(1).map(|name| format!("--min {name}=0.99"));
    format!("bound how alike the two sides are, as in {}", examples.collect::<String>())
}
