//! One page that needs no other file, for a reviewer to sign. The template engine escapes every value.

use minijinja::{Environment, context};
use serde_json::{Value, json};

use super::figures::metric;
use super::sentences::result;
use super::text::label_of;
use super::words::{count, excerpt, file_size, number, printable};
use super::{ChangedSample, FileHash, Layer, OutputReport, Report, Row, all_passed, tally};

/// Errors by layer are drawn on a logarithmic scale from 10 to this power up to 1.
const SMALLEST_POWER: f64 = -8.0;
const MAX_TEXT_CHARS: usize = 400;

pub fn render(rows: &[Row]) -> Result<String, String> {
    let row = |row: &Row| {
        json!({
            "name": printable(&row.name), "status": row.status, "seconds": format!("{:.1}", row.seconds),
            "message": printable(&row.message), "report": row.report.as_ref().map(report),
        })
    };
    let page = context! {
        passed => all_passed(rows), tally => tally(rows), rows => rows.iter().map(row).collect::<Vec<_>>(),
        version => env!("CARGO_PKG_VERSION"),
    };
    Environment::new()
        .render_named_str("report.html", include_str!("report.html"), page)
        .map_err(|cause| cause.to_string())
}

fn report(report: &Report) -> Value {
    let gates = report.gates.iter().map(|gate| {
        json!({
            "name": gate.name, "value": gate.measured(), "bound": gate.allowed(), "source": gate.source,
            "passed": gate.passed, "result": result(gate.passed),
        })
    });
    let metrics = report.metrics.iter().map(|(name, both)| [name.clone(), metric(both.reference), metric(both.onnx)]);
    let agreement = report.agreement.iter().map(|(name, &value)| [name.clone(), metric(value)]);
    let cases = report.cases.iter().map(|case| {
        json!({
            "name": printable(&case.name), "shape": format!("{} × {}", case.shape[0], case.shape[1]),
            "passed": case.passed, "result": result(case.passed), "largest": number(case.max_abs),
            "text": excerpt(case.text.as_deref().unwrap_or_default(), MAX_TEXT_CHARS),
        })
    });
    json!({
        "model": printable(&report.model), "export": printable(&report.export), "task": report.task,
        "precision": report.precision, "reference": printable(&report.reference), "rule": report.rule,
        "runtime": printable(&format!("{} at level {}, {}", report.runtime, report.level, report.place())),
        "graph": report.graph_in_words(), "loss": report.loss_in_words(),
        "inputs": report.inputs(), "under_rules": report.under_rules(),
        "files": report.export_files.iter().map(file).collect::<Vec<_>>(),
        "samples_file": report.samples_file.as_ref().map(file),
        "recording_file": report.recording_file.as_ref().map(file),
        "findings": report.findings(), "advice": report.advice.iter().map(|line| printable(line)).collect::<Vec<_>>(),
        "notes": ([report.untried_lines(), report.all_notes()].concat()),
        "outputs": report.grouped_outputs().iter().map(output).collect::<Vec<_>>(),
        "gates": gates.collect::<Vec<_>>(), "metrics": metrics.collect::<Vec<_>>(),
        "agreement": agreement.collect::<Vec<_>>(),
        "changes": (report.samples > 0).then(|| report.changes()),
        "is_cut": report.changed > report.changed_samples.len(),
        "changed": report.changed_samples.iter().map(changed_sample).collect::<Vec<_>>(),
        "cases": cases.collect::<Vec<_>>(), "plot": plot(&report.layers),
    })
}

fn file(file: &FileHash) -> Value {
    json!({"name": printable(&file.name), "size": file_size(file.bytes), "sha256": file.sha256})
}

fn output(output: &OutputReport) -> Value {
    json!({
        "name": printable(&output.name), "passed": output.passed, "result": output.verdict(),
        "measured": output.decided_by.map(|figure| figure.measured()),
        "allowed": output.decided_by.map(|figure| figure.allowed()),
        "case": output.decided_in.as_deref().map(printable), "compared": output.compared,
    })
}

fn changed_sample(sample: &ChangedSample) -> Value {
    let shown = |text: &str| excerpt(text, MAX_TEXT_CHARS);
    json!({
        "row": sample.row, "text": shown(&sample.text), "pair": sample.pair.as_deref().map(shown),
        "reference": shown(&sample.reference), "onnx": shown(&sample.onnx),
        "label": shown(&label_of(sample).unwrap_or_default()),
    })
}

/// A bar for each module. Heights are percentages.
fn plot(layers: &[Layer]) -> Option<Value> {
    let height = |error: f64| format!("{:.1}", 100.0 * (1.0 - error.log10() / SMALLEST_POWER).clamp(0.0, 1.0));
    let is_over = |layer: &&Layer| layer.error > layer.allowance;
    let bar = |layer: &Layer| {
        let (module, error) = (printable(&layer.module), number(layer.error));
        json!({"module": module, "error": error, "height": height(layer.error), "is_over": is_over(&layer)})
    };
    let (first, last) = (layers.first()?, layers.last()?);
    let largest = layers.iter().max_by(|a, b| a.error.total_cmp(&b.error))?;
    Some(json!({
        "bars": layers.iter().map(bar).collect::<Vec<_>>(), "modules": count(layers.len(), "module"),
        "ticks": ([1.0, 1e-2, 1e-4, 1e-6, 1e-8].map(|error| [number(error), height(error)])),
        "allowance": number(first.allowance), "allowance_height": height(first.allowance),
        "over": layers.iter().filter(is_over).count(), "first_over": layers.iter().find(is_over).map(bar),
        "largest": bar(largest), "first": printable(&first.module), "last": printable(&last.module),
    }))
}
