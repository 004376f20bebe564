//! What a report says, in lines that every form quotes. Control characters in them are spelled out.

use std::fmt::{self, Display};

use lockstep_interface::Rerun;

use super::words::{count, list, number, printable, short_list};
use super::{Blame, Criterion, Divergence, OutputReport, Report, Untried, Weights};

/// How many outputs, weights and tensors that were left out are named. The JSON report has them all.
const MAX_OUTPUTS: usize = 3;
const MAX_WEIGHTS: usize = 4;
const MAX_LEFT_OUT: usize = 8;

impl Report {
    /// The verdict's main reason, in a line.
    pub fn headline(&self) -> String {
        let largest = self.outputs.iter().map(|output| output.max_abs).fold(0.0, f64::max);
        let failing = self.outputs.iter().find(|output| !output.passed);
        let line = match (self.blame, self.problems.first(), failing) {
            (Some(Blame::Weights), _, _) => "the export has other weights than the model".into(),
            (_, Some(problem), _) => problem.clone(),
            (_, None, Some(output)) => {
                let place = self.first_divergence.as_ref().filter(|first| first.module != output.name).map(|first| {
                    format!(", from {} on", first.range.as_ref().map_or(&first.module, |range| &range.until))
                });
                format!("{} differs by up to {}{}", output.name, number(output.max_abs), place.unwrap_or_default())
            }
            (_, None, None) => format!("largest difference {}", number(largest)),
        };
        printable(&line)
    }

    /// The outputs, with all layers of a cache or the like as one.
    pub(super) fn grouped_outputs(&self) -> Vec<OutputReport> {
        let mut groups: Vec<OutputReport> = Vec::new();
        for output in &self.outputs {
            let name = output.group.as_ref().unwrap_or(&output.name).clone();
            let Some(group) = groups.iter_mut().find(|group| group.name == name) else {
                groups.push(OutputReport { name, ..output.clone() });
                continue;
            };
            let rank = |output: &OutputReport| (!output.passed, output.decided_by.map(|figure| figure.load()));
            if rank(output) > rank(group) {
                (group.decided_by, group.decided_in) = (output.decided_by, output.decided_in.clone());
            }
            (group.max_abs, group.passed) = (group.max_abs.max(output.max_abs), group.passed && output.passed);
            group.rounding = group.rounding.or(output.rounding);
            group.compared += output.compared;
        }
        groups
    }

    /// Why it failed, a line for each finding. One that starts with a space goes on from the line before.
    pub(super) fn findings(&self) -> Vec<String> {
        let mut lines = self.problems.clone();
        let failing: Vec<_> = self.outputs.iter().filter(|output| !output.passed).collect();
        // With other weights everything differs, and the details would only bury that.
        if self.blame != Some(Blame::Weights) {
            lines.extend(failing.iter().take(MAX_OUTPUTS).flat_map(|output| self.findings_on(output)));
            if failing.len() > MAX_OUTPUTS {
                lines.push(format!("the same goes for {}", count(failing.len() - MAX_OUTPUTS, "more output")));
            }
        }
        lines.extend(self.first_divergence.as_ref().map(ToString::to_string));
        lines.extend(self.condition.as_ref().map(|condition| format!("it fails {condition}")));
        lines.extend(self.blame.map(|blame| self.blame_in_words(blame)));
        if self.graph_check.as_ref().is_some_and(|check| !check.passed) {
            lines.push(
                "the smaller type is not the cause: both sides computed in fp32, on the export's rounded weights"
                    .into(),
            );
        }
        lines.iter().map(|line| printable(line)).collect()
    }

    fn findings_on(&self, output: &OutputReport) -> Vec<String> {
        let OutputReport { name, compared, beyond_tolerance, .. } = output;
        let (Some(figure), Some(case)) = (output.decided_by, &output.decided_in) else {
            return vec![format!("{name}: none of its elements could be compared")];
        };
        if figure.criterion != Criterion::Difference {
            let rule = match self.precision.as_str() {
                "fp32" => "values that are this far below atol need".into(),
                precision => format!("the {precision} rule asks for"),
            };
            return vec![format!("{name}: with {case}, {}, and {rule} {}", figure.measured(), figure.allowed())];
        }
        let (rtol, atol) = (number(output.rtol), number(output.atol));
        let mut lines =
            vec![format!("{name} is beyond rtol {rtol} and atol {atol} in {beyond_tolerance} of {compared} elements")];
        lines.extend(output.worst.as_ref().map(|worst| {
            let (index, case) = (&worst.index, &worst.case);
            format!("  the worst is {index:?} with {case}: {}, where the reference has {}", worst.onnx, worst.reference)
        }));
        lines.extend(output.rounding.map(|rounding| match (rounding.explains, number(rounding.reference)) {
            (true, own) => format!("  this is rounding: the reference's own rounding error is {own}"),
            (false, own) => format!("  this is not rounding: the reference's own rounding error is only {own}"),
        }));
        lines
    }

    fn blame_in_words(&self, blame: Blame) -> String {
        let has_all_weights = self.weights.as_ref().is_none_or(Weights::are_all_compared);
        match (blame, &self.weights) {
            (Blame::Weights, Some(Weights { differing, compared, .. })) => format!(
                "the export has other weights than the model, in {} of the {} that could be compared: {}",
                differing.len(),
                count(*compared, "tensor"),
                short_list(differing, MAX_WEIGHTS)
            ),
            (Blame::Provider, _) => "the provider is at fault: the graph passes on the CPU".into(),
            (Blame::Optimiser, _) => {
                "ONNX Runtime's optimiser is at fault: the graph passes without it (--level none)".into()
            }
            (Blame::Graph, Some(_)) if self.precision != "fp32" && has_all_weights => format!(
                "the export is further off than {} may be, also without ONNX Runtime's optimisations",
                self.precision
            ),
            // In fp32, other weights would show in the plainest case too.
            _ if has_all_weights || (self.condition.is_some() && self.precision == "fp32") => {
                "the graph is at fault: it also fails without ONNX Runtime's optimisations".into()
            }
            _ => "the fault is in the graph, or in weights that could not be compared: it also fails without ONNX \
                  Runtime's optimisations"
                .into(),
        }
    }

    /// What the check of a smaller type's graph showed, if it passed.
    pub(super) fn graph_in_words(&self) -> Option<String> {
        let check = self.graph_check.as_ref().filter(|check| check.passed)?;
        Some(format!(
            "passes the fp32 rule on the export's own weights (largest difference {}), and those are the model's \
             but for rounding",
            number(check.max_abs)
        ))
    }

    pub(super) fn loss_in_words(&self) -> Option<String> {
        let loss = self.loss?;
        Some(format!("{}, and {} allows {}", loss.measured(), self.precision, loss.allowed()))
    }

    /// How the reference's own rounding error is measured.
    pub(crate) fn rerun_in_words(&self) -> &'static str {
        match self.rerun {
            Rerun::F64 => "running it again in f64",
            Rerun::Reordered => "running it again with its sums in another order",
        }
    }

    /// A line for each flag that would leave some out.
    pub(super) fn untried_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (place, first) in self.untried.iter().enumerate() {
            let has_flag = |each: &&Untried| each.flag == first.flag;
            if !self.untried[..place].iter().any(|earlier| has_flag(&earlier)) {
                let cases: Vec<_> = self.untried.iter().filter(has_flag).map(|each| each.case.as_str()).collect();
                lines.push(Untried { case: cases.join(", "), ..first.clone() }.to_string());
            }
        }
        lines
    }

    /// What was assumed or left out.
    pub(super) fn all_notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if self.truncated > 0 {
            notes.push(format!("{} had to be truncated to fit", count(self.truncated, "text")));
        }
        if !self.skipped.is_empty() {
            notes.push(format!("switched off, and so not proven: {}", list(&self.skipped, "and")));
        }
        if !self.left_out.is_empty() {
            notes.push(format!("left out of the export: {}", short_list(&self.left_out, MAX_LEFT_OUT)));
        }
        notes.iter().chain(&self.notes).map(|note| printable(note)).collect()
    }

    /// Such as "12 cases and 200 samples".
    pub(super) fn inputs(&self) -> String {
        let cases = self.cases.iter().filter(|case| case.name != crate::samples::CASE_NAME).count();
        let untried =
            if self.untried.is_empty() { String::new() } else { format!(" ({} untried)", self.untried.len()) };
        let samples = if self.samples > 0 { format!(" and {}", count(self.samples, "sample")) } else { String::new() };
        format!("{}{untried}{samples}", count(cases, "case"))
    }

    /// What ran the export.
    pub(super) fn place(&self) -> String {
        printable(&self.provider.as_ref().map_or(format!("on the CPU ({})", self.cpu), ToString::to_string))
    }

    /// Such as ", under the int8 rule". It is empty where the default tolerances alone applied.
    pub(super) fn under_rules(&self) -> String {
        if self.looser_rules.is_empty() {
            String::new()
        } else {
            format!(", under {}", list(&self.looser_rules, "and"))
        }
    }

    /// Such as "3 of 200 samples changed".
    pub(super) fn changes(&self) -> String {
        format!("{} of {} changed", self.changed, count(self.samples, "sample"))
    }
}

impl OutputReport {
    pub(crate) fn passed_as_rounding(&self) -> bool {
        self.passed && self.rounding.is_some()
    }

    pub(crate) fn criterion(&self) -> Option<Criterion> {
        self.decided_by.map(|figure| figure.criterion)
    }

    pub(super) fn verdict(&self) -> &'static str {
        if self.passed_as_rounding() { "ok (rounding)" } else { result(self.passed) }
    }
}

pub(super) fn result(passed: bool) -> &'static str {
    if passed { "ok" } else { "FAIL" }
}

impl Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let node = self.node.as_ref().map(|node| format!(" (in the export, {node})")).unwrap_or_default();
        let Some(range) = &self.range else {
            return write!(f, "first divergence: {}{node}, with {}", self.module, self.case);
        };
        let after = range.after.as_ref().map_or("the inputs".into(), |module| format!("{module}, which agrees,"));
        write!(
            f,
            "first divergence: between {after} and {}{node}, which does not, with {}; \
             no value in between could be matched",
            range.until, self.case
        )
    }
}

impl Display for Untried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, reason, flag } = self;
        f.write_str(&printable(&format!(
            "untried: {case}, which the reference itself rejects ({reason}); {flag} avoids this"
        )))
    }
}
