//! A report for a terminal.

use std::fmt::{self, Display};

use super::figures::metric;
use super::sentences::result;
use super::words::{excerpt, file_size, list, number, printable};
use super::{ChangedSample, Report};

/// How many changed samples are shown, and how much of each. The JSON and HTML reports have more.
const MAX_CHANGED: usize = 5;
const MAX_TEXT_CHARS: usize = 70;
const MAX_DECISION_CHARS: usize = 60;

struct Text<'a> {
    report: &'a Report,
    has_notes: bool,
}

impl Report {
    /// As it prints, but without the notes on what was assumed or left out.
    pub fn without_notes(&self) -> impl Display {
        Text { report: self, has_notes: false }
    }

    fn pass_or_fail(&self) -> &'static str {
        if self.passed { "PASS" } else { "FAIL" }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text { report: self, has_notes: true }.fmt(f)
    }
}

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.report;
        if !report.files.is_empty() {
            return self.fmt_files(f);
        }
        let mut lines =
            [outputs(report), graph_and_loss(report), figures(report), gates(report), changed_samples(report)].concat();
        lines.extend(report.untried_lines());
        if self.has_notes {
            lines.extend(
                (report.precision != "fp32" && !report.rule.is_empty()).then(|| format!("note: {}", report.rule)),
            );
            lines.extend(report.all_notes().iter().map(|note| format!("note: {note}")));
        }
        // What a user must act on comes last, where a terminal leaves it in sight.
        lines.extend(report.findings());
        lines.extend(report.advice.iter().map(|advice| format!("hint: {}", printable(advice))));
        for line in lines {
            writeln!(f, "{line}")?;
        }
        let Report { task, runtime, level, reference, .. } = report;
        let (inputs, rules, place) = (report.inputs(), report.under_rules(), report.place());
        let setting = format!("{task}, {inputs}{rules}; {runtime} (level {level}) against {reference}; {place}");
        write!(f, "{}: {}", report.pass_or_fail(), printable(&setting))
    }
}

impl Text<'_> {
    /// Each export's own report, then a line for each, then the verdict on them all.
    fn fmt_files(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = &self.report.files;
        for file in files {
            writeln!(f, "{}\n{}\n", printable(&file.export), Text { report: file, ..*self })?;
        }
        let rows = files.iter().map(|file| {
            let loss = file.loss.map(|loss| loss.shown()).unwrap_or_default();
            let rules = list(&file.looser_rules, "and");
            [file.pass_or_fail().into(), printable(&file.export), file_size(file.bytes), loss, rules]
        });
        for line in table(["", "export", "size", "loss", "under"], rows) {
            writeln!(f, "{line}")?;
        }
        let mut rules: Vec<_> = files.iter().flat_map(|file| &file.looser_rules).collect();
        rules.sort_unstable();
        rules.dedup();
        let rules = if rules.is_empty() { String::new() } else { format!(", some under {}", list(&rules, "and")) };
        let passed = files.iter().filter(|file| file.passed).count();
        write!(f, "{}: {passed} of {} exports are in parity{rules}", self.report.pass_or_fail(), files.len())
    }
}

fn outputs(report: &Report) -> Vec<String> {
    let outputs = report.grouped_outputs().into_iter();
    if report.precision == "fp32" {
        let rows = outputs.map(|output| [printable(&output.name), number(output.max_abs), output.verdict().into()]);
        return table(["output", "largest difference", "result"], rows);
    }
    let rows = outputs.map(|output| {
        let [measured, allowed] = output.decided_by.map(|by| [by.measured(), by.allowed()]).unwrap_or_default();
        [printable(&output.name), measured, allowed, output.verdict().into()]
    });
    table(["output", "deciding figure", "allowed", "result"], rows)
}

fn graph_and_loss(report: &Report) -> Vec<String> {
    let graph = report.graph_in_words().map(|words| format!("graph: {words}"));
    graph.into_iter().chain(report.loss_in_words().map(|words| format!("loss: {words}"))).collect()
}

fn figures(report: &Report) -> Vec<String> {
    let metrics = report.metrics.iter().map(|(name, both)| [name.clone(), metric(both.reference), metric(both.onnx)]);
    let mut lines = table(["metric", "reference", "export"], metrics);
    lines.extend(report.agreement.iter().map(|(name, &value)| format!("agreement in {name}: {}", metric(value))));
    lines
}

fn gates(report: &Report) -> Vec<String> {
    let rows = report.gates.iter().map(|gate| {
        [gate.name.clone(), gate.measured(), gate.allowed(), gate.source.clone(), result(gate.passed).into()]
    });
    table(["gate", "export", "bound", "from", "result"], rows)
}

fn changed_samples(report: &Report) -> Vec<String> {
    let line = |sample: &ChangedSample| {
        let [reference, onnx] = [&sample.reference, &sample.onnx].map(|text| excerpt(text, MAX_DECISION_CHARS));
        let label = label_of(sample).map(|label| format!(", labelled {}", excerpt(&label, MAX_DECISION_CHARS)));
        let text = excerpt(&sample.text, MAX_TEXT_CHARS);
        format!("  sample {}: from {reference} to {onnx}{}: \"{text}\"", sample.row, label.unwrap_or_default())
    };
    let worst = if report.changed > MAX_CHANGED { ", and these are the worst" } else { "" };
    let heading = (report.changed > 0).then(|| format!("{}{worst}:", report.changes()));
    heading.into_iter().chain(report.changed_samples.iter().take(MAX_CHANGED).map(line)).collect()
}

pub(super) fn label_of(sample: &ChangedSample) -> Option<String> {
    let label = Some(&sample.label).filter(|label| !label.is_null())?;
    Some(label.as_str().map_or_else(|| label.to_string(), String::from))
}

/// With its columns lined up. It has no lines if there are no `rows`.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    if rows.len() == 1 { Vec::new() } else { rows.iter().map(line).collect() }
}
