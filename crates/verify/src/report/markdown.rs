//! Markdown for a job summary. All text that users have a hand in is inside code, where nothing is markup.

use super::{Row, Status, all_passed, printable, tally};

pub fn render(rows: &[Row]) -> String {
    let mut lines = vec![
        format!("## Lockstep: {}\n\n{}.\n", if all_passed(rows) { "in parity" } else { "not in parity" }, tally(rows)),
        "| Check | Result | Time | Detail |\n|---|---|--:|---|".into(),
    ];
    for row in rows {
        let status = if row.status == Status::Passed { "passed".into() } else { format!("**{}**", row.status) };
        lines.push(format!("| {} | {status} | {:.1} s | {} |", cell(&row.name), row.seconds, cell(&row.message)));
    }
    for (row, report) in rows.iter().filter_map(|row| Some((row, row.report.as_ref()?))) {
        if !report.passed || rows.len() == 1 || !report.gates.is_empty() {
            let texts = report
                .cases
                .iter()
                .filter_map(|case| Some(format!("\n{}: {}", case.name, printable(case.text.as_ref()?))));
            let text = format!("{report}{}", texts.collect::<String>());
            lines.push(format!("\n### {}\n\n{fence}\n{text}\n{fence}", code(&row.name), fence = ticks(&text, 3)));
        }
    }
    lines.join("\n") + "\n"
}

fn cell(text: &str) -> String {
    // A bar ends a cell even inside code, and whether a backslash stops that depends on the backslashes before it.
    code(&text.replace('|', "¦"))
}

fn code(text: &str) -> String {
    format!("{ticks} {} {ticks}", printable(text), ticks = ticks(text, 1))
}

/// A run of backticks that is longer than any in the text.
fn ticks(text: &str, least: usize) -> String {
    "`".repeat(text.split(|each| each != '`').map(|run| run.len() + 1).fold(least, usize::max))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_cell() {
        assert_eq!(cell("a ``|\n<b>"), "``` a ``¦\\n<b> ```");
    }
}
