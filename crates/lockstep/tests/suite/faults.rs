//! Every spoiled export fails, and no right one does.

use std::path::Path;

use lockstep::{CheckOptions, ExportOptions, Model, Precision, Report, Task};
use lockstep_convert::Options;
use lockstep_graph::Op;
use lockstep_models::Request;
use rayon::prelude::*;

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

#[test]
fn every_fault_is_caught_in_every_family_that_it_applies_to() {
    let pairs: Vec<_> = folders_in("models")
        .into_iter()
        .flat_map(|folder| FAULTS.iter().map(move |fault| (folder.clone(), fault)))
        .collect();
    let verdicts: Vec<_> = (pairs.par_iter())
        .filter_map(|(folder, (name, fault))| {
            Some((folder, *name, verdict(folder, *fault, &Options::default(), &check_options(), |_| {})?.passed))
        })
        .collect();
    let missed: Vec<_> = verdicts.iter().filter(|(.., passed)| *passed).collect();
    assert!(missed.is_empty(), "{missed:#?}");
    for folder in folders_in("models") {
        assert!(verdicts.iter().filter(|(own, ..)| **own == folder).count() >= 20, "{folder:?}");
    }
    let manual = std::fs::read_to_string(support::root().join("docs/verdict.md")).unwrap();
    let row = |(name, _): &(&str, Fault)| {
        format!("| {name} | {} |\n", verdicts.iter().filter(|(_, own, _)| own == name).count())
    };
    let table: String = FAULTS.iter().map(row).collect();
    assert!(manual.contains(&table), "docs/verdict.md lacks\n{table}");
}

#[test]
fn no_right_export_fails_over_fifty_seeds() {
    folders_in("models").par_iter().for_each(|folder| {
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
    folders_in("models").par_iter().for_each(|folder| {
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
    assert_eq!(condition("Right padding assumed").unwrap(), "only with left padding, masks with holes");
    assert_eq!(condition("Another activation"), None);
}

#[test]
fn a_kind_of_case_can_be_switched_off_and_the_report_says_so() {
    let skip = vec![lockstep::CaseKind::LeftPadding, lockstep::CaseKind::Holes];
    let report = of_bert("Right padding assumed", &CheckOptions { skip, ..check_options() });
    assert!(report.passed && report.to_string().contains("not proven: left-padding, holes"), "{report}");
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
    assert_eq!(failing, ["kept: a pair"]);
}

#[test]
fn smaller_types_pass_and_their_broken_forms_fail() {
    let one_scale_for_all = Fault::File(|graph| {
        let scales = graph
            .initializer
            .iter_mut()
            .filter(|tensor| tensor.name.ends_with("/scales"))
            .filter_map(|tensor| tensor.raw_data.as_mut());
        scales.for_each(|data| {
            *data = data[..4]
                .repeat(data.len() / 4)
                .chunks(4)
                .flat_map(|bytes| (f32::from_le_bytes(bytes.try_into().unwrap()) * 1.5).to_le_bytes())
                .collect()
        });
        true
    });
    folders_in("models").par_iter().for_each(|folder| {
        for precision in [Precision::Fp16, Precision::Int8] {
            let options = Options { precision, ..Options::default() };
            let run = |fault| verdict(folder, fault, &options, &check_options(), |_| {}).unwrap();
            let right = run(Fault::File(|_| true));
            assert!(right.passed && right.precision == precision.to_string(), "{folder:?}: {right}");
            if right.task != Task::TextClassification.to_string() {
                let broken = match precision {
                    Precision::Int8 => [one_scale_for_all, spoil::named("Keys and values swapped")],
                    _ => ["Another activation", "The mask ignored"].map(spoil::named),
                };
                assert!(!broken.map(run).iter().any(|report| report.passed), "{folder:?} in {precision}");
            }
        }
    });
}
