//! Tells a wrong graph from what a smaller type loses: with the export's own weights on both sides and its activations
//! in fp32, the fp32 rule applies.

use lockstep_convert::RoundedWeights;
use lockstep_error::Result;
use lockstep_interface::{Backend, Interface, Precision};
use lockstep_reference::Libtorch;
use lockstep_session::Part;
use lockstep_text::Tokenizer;
use lockstep_verify::report::{GraphCheck, Report, count, short_list};
use lockstep_verify::{Declared, LiveCheck, Plan, Precisions, Settings, Subject};

const MAX_NAMED_WEIGHTS: usize = 4;

/// What the cases are made from.
pub struct Cases<'a> {
    pub interface: &'a Interface,
    pub declared: &'a Declared,
    pub tokenizer: Option<&'a Tokenizer>,
    pub settings: &'a Settings,
}

/// Whether the export is one of ours in a smaller type, and is judged as such.
fn applies_to(subject: Subject<'_>) -> bool {
    subject.precisions.whole != Precision::Fp32 && subject.export.parts.iter().all(Part::is_by_lockstep)
}

/// For a reference that cannot compute with the export's weights.
pub fn note_that_it_is_left_out(subject: Subject<'_>, report: &mut Report) {
    note_reason(subject, "only libtorch on the checkpoint can compute with the export's weights", report);
}

fn note_reason(subject: Subject<'_>, reason: &str, report: &mut Report) {
    if applies_to(subject) {
        report.notes.push(format!("a fault that is smaller than the loss would pass, since {reason}"));
    }
}

/// Returns whether the loss is still to be measured. If not, `report` is complete, and says where the graph is wrong.
pub fn run(reference: Option<Libtorch>, subject: Subject<'_>, cases: &Cases<'_>, report: &mut Report) -> Result<bool> {
    let Some(mut reference) = reference.filter(|_| applies_to(subject)) else {
        note_that_it_is_left_out(subject, report);
        return Ok(true);
    };
    let weights = reference.own_weights().clone();
    let files: Vec<_> = subject.export.parts.iter().map(|part| (part.path.as_path(), &*part.model)).collect();
    let rounded = match RoundedWeights::of(&files, &weights)? {
        Ok(rounded) => rounded,
        Err(reason) => {
            note_reason(subject, &reason, report);
            return Ok(true);
        }
    };

    tracing::info!("holding {} to the model's", count(rounded.count(), "rounded weight"));
    let too_far = rounded.beyond_bounds(&weights)?;
    if !too_far.is_empty() {
        let (wrong, all, names) = (too_far.len(), rounded.count(), short_list(&too_far, MAX_NAMED_WEIGHTS));
        report
            .problem(format!("rounding cannot explain how far {wrong} of {all} weights are from the model's: {names}"));
        return Ok(true);
    }

    tracing::info!("checking the graph in fp32, on the export's own weights");
    reference.substitute(rounded.widened(&weights)?);
    let mut found = check_in_fp32(reference, subject, cases, Report::about(&report.model, report.export.as_ref()))?;
    let graph_check = Some(GraphCheck::of(&found, rounded.count()));
    if found.passed {
        report.graph_check = graph_check;
        return Ok(true);
    }
    found.graph_check = graph_check;
    found.problems.splice(..0, report.problems.drain(..));
    found.notes.splice(..0, report.notes.drain(..));
    found.left_out = std::mem::take(&mut report.left_out);
    *report = found;
    Ok(false)
}

fn check_in_fp32(
    mut reference: Libtorch,
    subject: Subject<'_>,
    cases: &Cases<'_>,
    mut report: Report,
) -> Result<Report> {
    // Samples and gates are about the loss.
    let settings =
        Settings { samples: None, min_share: None, bounds: Vec::new(), by_layer: false, ..cases.settings.clone() };
    let plan = Plan::new(cases.interface, cases.declared, cases.tokenizer, &settings)?;
    let prepared = LiveCheck::new(plan, &mut reference).prepare()?;

    let (export, runtime) = (subject.export.with_float_activations(), subject.runtime.with_float_activations());
    let subject = Subject { export: &export, runtime: &runtime, precisions: Precisions::all(Precision::Fp32) };
    let mut loaded = export.load(&runtime);
    let loaded = loaded.as_mut().map(|loaded| loaded as &mut dyn Backend).map_err(|error| error.clone());
    prepared.check(subject, loaded, &mut report)?;
    Ok(report)
}
