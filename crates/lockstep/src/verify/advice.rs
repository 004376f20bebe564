//! What to do about an export that is of another model than its reference, for each kind of reference.

use lockstep_verify::Recording;
use lockstep_verify::report::{Blame, Report};

use crate::CheckOptions;

pub fn for_checkpoint(report: &mut Report) {
    if report.blame == Some(Blame::Weights) {
        report.advice.push(
            "if the model was retrained, convert it again; otherwise pass the checkpoint that the export was made from"
                .into(),
        );
    }
}

pub fn for_other_reference(report: &mut Report) {
    if report.blame == Some(Blame::Weights) {
        report.advice.push("export the model again, or check that both sides are of the same training run".into());
    }
}

/// `command` makes the recording anew.
pub fn for_recording(report: &mut Report, command: &str) {
    let fails_only_gates =
        report.blame.is_none() && report.problems.len() == report.gates.iter().filter(|gate| !gate.passed).count();
    if report.passed || fails_only_gates || matches!(report.blame, Some(Blame::Optimiser | Blame::Provider)) {
        return;
    }
    let has_same_weights = report.weights.as_ref().is_some_and(|weights| weights.are_all_compared());
    let passes_exactly_in_part = report.condition.is_some() && report.precision == "fp32";
    if report.blame == Some(Blame::Weights) || !(has_same_weights || passes_exactly_in_part) {
        report.advice.push(format!(
            "if the model was retrained or changed on purpose, record it again, with any other flags that it was \
             recorded with: {command}"
        ));
    }
    if report.blame == Some(Blame::Graph) {
        report
            .advice
            .push("to find the module that diverges, verify against the model in place of the recording".into());
    }
}

/// The command line for a new recording at `path`, which takes its signature from the `export`.
pub fn record_command(recording: &Recording, path: &str, export: &str, options: &CheckOptions) -> String {
    let skipped = recording.skipped().iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let precision = options.dtype.or(recording.pinned().precision).unwrap_or_default();
    let mut words =
        vec!["lockstep".to_owned(), "record".into(), "MODEL".into(), path.into(), "--export".into(), export.into()];
    if precision != Default::default() {
        words.extend(["--dtype".into(), precision.to_string()]);
    }
    if recording.has_samples() {
        words.extend(["--samples".into(), recording.samples_file().map_or("FILE".into(), |file| file.name.clone())]);
    }
    if !skipped.is_empty() {
        words.extend(["--skip".into(), skipped]);
    }
    // Only a name with a NUL in it cannot be quoted, and no file has one.
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_else(|_| "lockstep record".into())
}
