//! One page that needs no other file. The template engine escapes every value.

use minijinja::{Environment, context};
use serde_json::json;

use super::{OutputReport, Report, Row, all_passed, printable, tally};

/// Errors by layer are drawn on a logarithmic scale from 10 to this power up to 1.
const SMALLEST_POWER: f64 = -9.0;

pub fn render(rows: &[Row]) -> Result<String, String> {
    let row = |row: &Row| {
        json!({
            "name": printable(&row.name), "status": row.status, "seconds": format!("{:.1}", row.seconds),
            "message": printable(&row.message), "report": row.report.as_ref().map(report),
        })
    };
    let page =
        context! { passed => all_passed(rows), tally => tally(rows), rows => rows.iter().map(row).collect::<Vec<_>>() };
    Environment::new()
        .render_named_str("report.html", include_str!("report.html"), page)
        .map_err(|cause| cause.to_string())
}

fn report(report: &Report) -> serde_json::Value {
    let cases = report.cases.iter().map(|case| {
        json!({
            "name": printable(&case.name), "shape": format!("{} × {}", case.shape[0], case.shape[1]), "passed": case.passed,
            "max_abs": format!("{:.1e}", case.max_abs), "text": printable(case.text.as_deref().unwrap_or_default()),
        })
    });
    let layers = report.layers.iter().map(|layer| {
        json!({
            "module": printable(&layer.module), "error": format!("{:.1e}", layer.error),
            "share": format!("{:.1}", 100.0 * (1.0 - layer.error.log10() / SMALLEST_POWER).clamp(0.005, 1.0)),
            "is_first": report.first_divergence.as_ref().is_some_and(|first| first.module == layer.module),
        })
    });
    json!({
        "setting": report.setting(), "findings": report.findings(), "remarks": report.remarks(),
        "outputs": report.grouped_outputs().iter().map(output).collect::<Vec<_>>(),
        "cases": cases.collect::<Vec<_>>(), "layers": layers.collect::<Vec<_>>(),
    })
}

fn output(output: &OutputReport) -> serde_json::Value {
    let most = output.histogram.iter().copied().max().unwrap_or(0).max(1);
    // Counts are on a logarithmic scale too, so that a few large errors stay visible.
    let bars = output.histogram.iter().map(
        |&count| json!({"count": count, "share": (100.0 * (count as f64).ln_1p() / (most as f64).ln_1p()).round()}),
    );
    json!({
        "name": printable(&output.name), "passed": output.passed, "verdict": output.verdict(), "compared": output.compared,
        "max_abs": format!("{:.1e}", output.max_abs), "max_rel": format!("{:.1e}", output.max_rel), "bars": bars.collect::<Vec<_>>(),
    })
}
