//! Every spoiled export fails, and no right one does.

use std::path::Path;

use lockstep::{CheckOptions, ExportOptions, Model, Precision, Report};
use lockstep_convert::Options;
use lockstep_graph::Op;
use lockstep_models::Request;

use crate::spoil::{self, FAULTS, Fault};
use crate::support::{self, check_options, folders_in, testdata};

/// Nothing if the fault does not apply. `edit` is a last change to the ONNX file.
fn verdict(
    folder: &Path,
    fault: Fault,
    options: &Options,
    check: &CheckOptions,
    edit: fn(&mut lockstep_onnx::proto::Model),
) -> Option<Report> {
    let (checkpoint, out) = (support::open(folder, None), tempfile::tempdir().unwrap());
    let model = lockstep_models::define(&checkpoint, &Request::default()).unwrap();
    spoil::export(&checkpoint, &model, fault, options, out.path()).then(|| {
        spoil::edit_file(out.path(), edit);
        lockstep::verify(&Model::new(folder), out.path(), check).unwrap()
    })
}

fn of_bert(fault: &str, check: &CheckOptions) -> Report {
    verdict(Path::new(&testdata("models/bert")), spoil::named(fault), &Options::default(), check, |_| {}).unwrap()
}

fn in_type(folder: &Path, fault: Fault, precision: Precision) -> Option<Report> {
    // Blocks have float products in the file, so only a statement gives them their rule.
    let (opset, dtype) = if precision == Precision::Int4 { (21, Some(precision)) } else { (11, None) };
    let check = CheckOptions { longest: Some(160), dtype, ..check_options() };
    verdict(folder, fault, &Options { precision, opset, ..Options::default() }, &check, |_| {})
}

/// On plain threads. A check uses rayon itself, and would take up further jobs on its own stack while it waits.
fn in_parallel<T: Sync, R: Send>(items: &[T], job: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let share = items.len().div_ceil(std::thread::available_parallelism().unwrap().get());
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            items.chunks(share).map(|items| scope.spawn(|| items.iter().map(&job).collect::<Vec<_>>())).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

const TYPES: [Precision; 4] = [Precision::Fp32, Precision::Fp16, Precision::Int8, Precision::Int4];
/// In some family, rounding may move a weight as far.
const WITHIN_ROUNDING: [(&str, &[Precision]); 2] =
    [("A weight that is 2% off", &[Precision::Fp32, Precision::Fp16]), ("Weights rounded to bf16", &[Precision::Fp32])];

/// A tiny, random model may lose too much in a smaller type whatever its graph.
fn finds_no_fault(report: &Report) -> bool {
    report.passed || (report.graph_check.as_ref().is_some_and(|check| check.passed) && report.problems.is_empty())
}

/// The types in which a fault must be caught in every family.
fn caught_in(fault: &str) -> &'static [Precision] {
    WITHIN_ROUNDING.iter().find(|(name, _)| *name == fault).map_or(&TYPES, |(_, types)| types)
}

#[test]
fn every_fault_is_caught_in_every_family_and_type_that_it_applies_to() {
    let (mut missed, mut table) = (Vec::new(), String::new());
    for (name, fault) in FAULTS {
        let mut families = 0;
        for &precision in caught_in(name) {
            let folders = folders_in("models");
            let verdicts = in_parallel(&folders, |folder| Some(finds_no_fault(&in_type(folder, *fault, precision)?)));
            families = families.max(verdicts.iter().flatten().count());
            let passing = folders.iter().zip(verdicts).filter(|(_, passed)| *passed == Some(true));
            missed.extend(passing.map(|(folder, _)| format!("{name} in {precision}: {folder:?}")));
        }
        assert!(families > 0, "{name} applies to no family");
        let types: Vec<_> = caught_in(name).iter().map(Precision::to_string).collect();
        table += &format!("| {name} | {families} | {} |\n", types.join(", "));
    }
    assert!(missed.is_empty(), "{missed:#?}");
    let manual = std::fs::read_to_string(support::root().join("docs/verdict.md")).unwrap();
    assert!(manual.contains(&table), "docs/verdict.md lacks\n{table}");
}

#[test]
fn no_right_export_fails_over_fifty_seeds() {
    in_parallel(&folders_in("models"), |folder| {
        let (model, out) = (Model::new(folder), tempfile::tempdir().unwrap());
        for optimize in [false, true] {
            lockstep::convert(&model, out.path(), &ExportOptions { optimize, ..Default::default() }, None).unwrap();
            for seed in 0..if optimize { 5 } else { 50 } {
                let report = lockstep::verify(&model, out.path(), &CheckOptions { seed, ..check_options() }).unwrap();
                assert!(report.passed, "{folder:?} at seed {seed}: {report}");
            }
        }
    });
}

/// ALBERT's second layer is the second call of its first.
fn is_in_second_layer(module: &str) -> bool {
    module.contains(".1.") || (module.starts_with("albert") && module.ends_with("#2"))
}

#[test]
fn the_module_that_is_wrong_is_named_in_every_family() {
    let in_second_layer = Fault::Once(|g, node, x| {
        let is_it = node.module.as_ref().is_some_and(|module| is_in_second_layer(module));
        (is_it && matches!(node.op, Op::Linear(_))).then(|| g.push(node.op.clone(), x).abs())
    });
    in_parallel(&folders_in("models"), |folder| {
        let graphs = lockstep_models::define(&support::open(folder, None), &Request::default()).unwrap().graphs;
        let linears = graphs.values().flat_map(|graph| &graph.nodes).filter(|node| matches!(node.op, Op::Linear(_)));
        let wrong =
            linears.filter_map(|node| node.module.as_deref()).find(|module| is_in_second_layer(module)).unwrap();
        // Without our name on it, a graph's values are matched and not looked up.
        for edit in [|_: &mut _| {}, |model: &mut lockstep_onnx::proto::Model| model.producer_name = "pytorch".into()] {
            let report = verdict(folder, in_second_layer, &Options::default(), &check_options(), edit).unwrap();
            let found =
                report.first_divergence.as_ref().unwrap_or_else(|| panic!("{folder:?}: {report}")).module.clone();
            // Matched by value, the product before its signs are lost still looks right, so the next module is named.
            assert!(
                found == wrong
                    || (report.layers.iter().any(|layer| layer.module == wrong) && is_in_second_layer(&found)),
                "{found}, not {wrong}"
            );
        }
    });
}

#[test]
fn the_smallest_case_that_shows_a_fault_is_named() {
    let condition = |fault| of_bert(fault, &check_options()).condition;
    assert_eq!(condition("Wrong past 128 tokens").unwrap(), "only past 128 tokens");
    assert_eq!(condition("Wrong for a single token").unwrap(), "only with one token");
    assert_eq!(
        condition("Right padding assumed").unwrap(),
        "only with several pairs, left padding, gaps in the mask and long left padding"
    );
    assert_eq!(condition("Another activation"), None);
}

#[test]
fn a_kind_of_case_can_be_switched_off_and_the_report_says_so() {
    let skip = vec![lockstep::CaseKind::LeftPadding, lockstep::CaseKind::Holes];
    let report = of_bert("Right padding assumed", &CheckOptions { skip, ..check_options() });
    assert!(report.passed && report.to_string().contains("not proven: left-padding and holes"), "{report}");
}

#[test]
fn an_easy_text_does_not_pass_a_wrong_export_and_a_kept_case_fails_again() {
    let report = of_bert("Segments ignored", &CheckOptions { texts: vec!["the dog".into()], ..check_options() });
    assert!(!report.passed && report.cases.last().unwrap().passed);
    let kept = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&kept, serde_json::to_vec(&report.failing_case).unwrap()).unwrap();
    let again =
        CheckOptions { case: Some(kept.path().into()), skip: vec![lockstep::CaseKind::Pairs], ..check_options() };
    let failing: Vec<_> = of_bert("Segments ignored", &again)
        .cases
        .into_iter()
        .filter(|case| !case.passed)
        .map(|case| case.name)
        .collect();
    assert!(matches!(&failing[..], [only] if only.starts_with("kept: ")), "{failing:?}");
}

#[test]
fn smaller_types_pass_and_a_wrong_scale_fails() {
    let one_scale_for_all = Fault::File(|graph| {
        for scales in graph.initializer.iter_mut().filter(|tensor| tensor.name.ends_with("/scales")) {
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(scales.raw_data.as_ref().unwrap());
            scales.raw_data = Some((values[0] * 1.5).to_le_bytes().repeat(values.len()).into());
        }
        true
    });
    in_parallel(&folders_in("models"), |folder| {
        for precision in [Precision::Fp16, Precision::Int8] {
            // No metadata states the type, so this also tests that it follows from the graph.
            let right = in_type(folder, Fault::File(|_| true), precision).unwrap();
            assert!(
                right.passed && right.graph_check.is_some() && right.precision == precision.to_string(),
                "{folder:?}: {right}"
            );
        }
        assert!(!in_type(folder, one_scale_for_all, Precision::Int8).unwrap().passed, "{folder:?}");
    });
}
