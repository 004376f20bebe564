//! A report for a terminal. The other forms quote its lines.

use std::fmt::{self, Display};

use lockstep_interface::Rerun;

use super::{Blame, OutputReport, Report, Untried};

/// How many of the tensors that were left out are named. The JSON report has them all.
const MAX_LEFT_OUT: usize = 8;

/// Text with its control characters spelled out, so that it cannot steer a terminal or break a line.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|each| if each.is_control() { each.escape_default().collect() } else { vec![each] }).collect()
}

impl Report {
    /// The verdict's main reason, in a line.
    pub fn headline(&self) -> String {
        let largest = self.outputs.iter().map(|output| output.max_abs).fold(0.0, f64::max);
        let line = match (self.problems.first(), self.outputs.iter().find(|output| !output.passed)) {
            (Some(problem), _) => problem.clone(),
            (None, Some(output)) => {
                let place = self.first_divergence.as_ref().map(|first| format!(", from {} on", first.module));
                format!("{} differs by up to {:.1e}{}", output.name, output.max_abs, place.unwrap_or_default())
            }
            (None, None) => format!("largest difference {largest:.1e}"),
        };
        printable(&line)
    }

    /// The outputs, with all layers of a cache or the like on one line.
    pub(super) fn grouped_outputs(&self) -> Vec<OutputReport> {
        let mut groups: Vec<OutputReport> = Vec::new();
        for output in &self.outputs {
            let name = output.group.as_ref().unwrap_or(&output.name).clone();
            let Some(group) = groups.iter_mut().find(|group| group.name == name) else {
                groups.push(OutputReport { name, ..output.clone() });
                continue;
            };
            (group.max_abs, group.max_rel) = (group.max_abs.max(output.max_abs), group.max_rel.max(output.max_rel));
            (group.passed, group.cosine) = (group.passed && output.passed, group.cosine.min(output.cosine));
            (group.compared, group.rounding) = (group.compared + output.compared, group.rounding.or(output.rounding));
            group.histogram.iter_mut().zip(&output.histogram).for_each(|(sum, count)| *sum += count);
        }
        groups
    }

    /// Why it failed, a line for each finding.
    pub(super) fn findings(&self) -> Vec<String> {
        const MAX_OUTPUTS: usize = 3;
        let mut lines = self.problems.clone();
        let failing: Vec<_> = self.outputs.iter().filter(|output| !output.passed).collect();
        failing.iter().take(MAX_OUTPUTS).for_each(|output| lines.extend(self.findings_on(output)));
        if failing.len() > MAX_OUTPUTS {
            lines.push(format!("{} more outputs fail", failing.len() - MAX_OUTPUTS));
        }
        lines.extend(self.first_divergence.as_ref().map(|first| {
            let node = first.node.as_ref().map(|node| format!(" (in the export, {node})")).unwrap_or_default();
            format!("first divergence: {}{node}, with {}", first.module, first.case)
        }));
        lines.extend(self.condition.as_ref().map(|condition| format!("it fails {condition}")));
        lines.extend(self.blame.map(|blame| match blame {
            Blame::Graph => "the graph is at fault: it also fails without ONNX Runtime's optimisations".into(),
            Blame::Provider => "the provider is at fault: the graph passes on the CPU".into(),
            Blame::Optimiser => {
                "ONNX Runtime's optimiser is at fault: the graph passes without it (--level none)".into()
            }
        }));
        lines.iter().map(|line| printable(line)).collect()
    }

    fn findings_on(&self, output: &OutputReport) -> Vec<String> {
        let OutputReport { name, rtol, atol, compared, beyond_tolerance, .. } = output;
        if *beyond_tolerance == 0 && *compared > 0 && self.precision == "fp32" {
            return vec![format!(
                "{name}: its values are too small for atol {atol:e} to tell anything, and it is off by over 1% of their size; \
                 if that does not matter, pass --atol"
            )];
        }
        let mut lines = vec![format!(
            "{name}: {beyond_tolerance} of {compared} elements are beyond rtol {rtol:e} and atol {atol:e}"
        )];
        if self.precision != "fp32" {
            let agreement =
                output.agreement.map(|share| format!(", and {share:.3} of clear decisions agree")).unwrap_or_default();
            lines.push(format!(
                "  its cosine is {:.5} and its norm {:.3} of the reference's{agreement}",
                output.cosine, output.scale
            ));
        }
        lines.extend(output.worst.as_ref().map(|worst| {
            format!(
                "  the worst is {:?} with {}: {} against the reference's {}",
                worst.index, worst.case, worst.onnx, worst.reference
            )
        }));
        // Rounded up, so that the figure shown does pass.
        lines.push(format!("  it would pass with --atol {:.1e}", output.atol_needed * 1.06));
        lines.extend(output.rounding.map(|rounding| {
            let verdict = if rounding.explains {
                "this is rounding, and passes without your tolerances"
            } else {
                "this is not rounding"
            };
            let (rerun, first) = self.rerun_in_words();
            format!(
                "  the export is {:.1e} from {rerun}, and {first} is {:.1e} from that: {verdict}",
                rounding.onnx, rounding.reference
            )
        }));
        lines
    }

    /// The result that rounding is measured from, and the reference's usual one.
    pub(crate) fn rerun_in_words(&self) -> (&'static str, &'static str) {
        match self.rerun {
            Rerun::F64 => ("the reference's f64", "its f32"),
            Rerun::Reordered => ("the reference with its sums reordered", "its usual result"),
        }
    }

    /// A line for each flag that would leave some out.
    fn untried_lines(&self) -> Vec<String> {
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

    /// Metrics, then what was assumed or left out.
    pub(super) fn remarks(&self) -> Vec<String> {
        let mut lines: Vec<_> = self
            .metrics
            .iter()
            .map(|(name, both)| format!("{name}: reference {:.4}, onnx {:.4}", both.reference, both.onnx))
            .collect();
        lines.extend(self.agreement.iter().map(|(name, share)| format!("agreement in {name}: {share:.4}")));
        lines.extend(self.untried_lines());
        if self.truncated > 0 {
            lines.push(format!("note: texts truncated to fit: {}", self.truncated));
        }
        if !self.skipped.is_empty() {
            lines.push(format!(
                "note: switched off, and so not proven: {}",
                self.skipped.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            ));
        }
        if !self.left_out.is_empty() {
            let (shown, more) = self.left_out.split_at(self.left_out.len().min(MAX_LEFT_OUT));
            let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
            lines.push(printable(&format!("note: left out of the export: {}{more}", shown.join(", "))));
        }
        lines.extend(self.notes.iter().map(|note| format!("note: {}", printable(note))));
        lines
    }

    pub(super) fn setting(&self) -> String {
        let samples = if self.samples > 0 { format!(" and {} samples", self.samples) } else { String::new() };
        let cases = self.cases.iter().filter(|case| case.name != "samples").count();
        let untried =
            if self.untried.is_empty() { String::new() } else { format!(" ({} untried)", self.untried.len()) };
        let place = self.provider.as_ref().map_or(format!("on the CPU ({})", self.cpu), ToString::to_string);
        printable(&format!(
            "{}, {cases} cases{untried}{samples}{}; {} (level {}) against {}; {place}",
            self.task,
            self.rules(),
            self.runtime,
            self.level,
            self.reference,
        ))
    }

    /// Such as ", under the int8 rule". It is empty where the default tolerances alone applied.
    fn rules(&self) -> String {
        if self.looser_rules.is_empty() {
            String::new()
        } else {
            format!(", under {}", self.looser_rules.join(" and "))
        }
    }

    fn result(&self) -> &'static str {
        if self.passed { "PASS" } else { "FAIL" }
    }

    /// Each export's own report, then a line for each, then the verdict on them all.
    fn fmt_files(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for file in &self.files {
            writeln!(f, "{}\n{file}\n", printable(&file.export))?;
        }
        let mut rules = Vec::new();
        for file in &self.files {
            writeln!(f, "{}  {}{}", file.result(), printable(&file.export), file.rules())?;
            rules.extend(file.looser_rules.iter().map(String::as_str));
        }
        rules.sort_unstable();
        rules.dedup();
        let rules = if rules.is_empty() { String::new() } else { format!(", some under {}", rules.join(" and ")) };
        let passed = self.files.iter().filter(|file| file.passed).count();
        write!(f, "{}: {passed} of {} exports are in parity{rules}", self.result(), self.files.len())
    }
}

impl OutputReport {
    pub(crate) fn passed_as_rounding(&self) -> bool {
        self.passed && self.rounding.is_some()
    }

    pub(super) fn verdict(&self) -> &'static str {
        match (self.passed, self.rounding) {
            (false, _) => "FAIL",
            (true, Some(_)) => "ok (rounding)",
            (true, None) => "ok",
        }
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

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.files.is_empty() {
            return self.fmt_files(f);
        }
        let outputs = self.grouped_outputs();
        let width = outputs.iter().map(|output| output.name.chars().count()).fold("output".len(), usize::max);
        let cosine = |text: String| if self.precision == "fp32" { String::new() } else { format!("  {text:>8}") };
        if !outputs.is_empty() {
            writeln!(f, "{:width$}  {:>8}  {:>8}{}", "output", "max abs", "max rel", cosine("cosine".into()))?;
        }
        for output in outputs {
            let (name, cosine) = (printable(&output.name), cosine(format!("{:.5}", output.cosine)));
            writeln!(
                f,
                "{name:width$}  {:>8.1e}  {:>8.1e}{cosine}  {}",
                output.max_abs,
                output.max_rel,
                output.verdict()
            )?;
        }
        for line in self.findings().iter().chain(&self.remarks()) {
            writeln!(f, "{line}")?;
        }
        write!(f, "{}: {}", self.result(), self.setting())
    }
}
