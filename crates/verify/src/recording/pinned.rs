//! What a recording requires of an export besides its values.

use std::collections::BTreeMap;

use lockstep_interface::Precision;
use lockstep_onnx::{Axis, Signature, Value};
use serde::{Deserialize, Serialize};

use crate::report::Report;

#[derive(Serialize, Deserialize)]
pub struct Pinned {
    /// Of each file.
    pub signatures: Vec<Signature>,
    /// From conventional names to those of the signatures.
    pub renames: BTreeMap<String, String>,
    /// Nothing in a recording of version 1.
    pub precision: Option<Precision>,
    /// What the files beside the graph must say, in the caller's own form.
    pub companions: serde_json::Value,
}

impl Pinned {
    /// Notes in `report` how the export's signatures differ from the pinned ones. Returns whether its inputs do not.
    pub fn compare_signatures(&self, actual: &[&Signature], report: &mut Report) -> bool {
        let (count, pinned_count) = (actual.len(), self.signatures.len());
        if count != pinned_count {
            report.problem(format!("the export has {count} ONNX files, and the recording pins {pinned_count}"));
            return false;
        }
        let mut can_run = true;
        for (pinned, actual) in self.signatures.iter().zip(actual) {
            let inputs = changes("input", &pinned.inputs, &actual.inputs);
            can_run &= inputs.is_empty();
            for change in inputs.into_iter().chain(changes("output", &pinned.outputs, &actual.outputs)) {
                report.problem(change);
            }
        }
        can_run
    }
}

/// Axes compare as fixed or dynamic. An output may leave open what is pinned, since tracers infer few shapes.
fn changes(side: &str, pinned: &[Value], actual: &[Value]) -> Vec<String> {
    let same_axis = |(old, new): (&Axis, &Axis)| match (old, new) {
        (Axis::Fixed(old), Axis::Fixed(new)) => old == new,
        (Axis::Fixed(_), Axis::Dynamic(_)) => side == "output",
        (Axis::Dynamic(_), new) => matches!(new, Axis::Dynamic(_)),
    };
    let same = |old: &Value, new: &Value| {
        let axes = old.axes.as_ref().zip(new.axes.as_ref());
        old.element == new.element
            && axes.map_or(side == "output", |(old, new)| old.len() == new.len() && old.iter().zip(new).all(same_axis))
    };
    let changed = pinned.iter().filter_map(|old| match actual.iter().find(|new| new.name == old.name) {
        None => Some(format!("the pinned {side} {old} is gone")),
        Some(new) => (!same(old, new)).then(|| format!("the pinned {side} {old} is now {new}")),
    });
    let added = actual.iter().filter(|new| pinned.iter().all(|old| old.name != new.name));
    changed.chain(added.map(|new| format!("the {side} {new} is not in the pinned signature"))).collect()
}
