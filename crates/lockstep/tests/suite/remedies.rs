//! A failure says whose fault it is and what to do, in a terminal, in JSON and on a page.

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::patch;
use crate::spoil::{self, edit_file};
use crate::support::{self, Sandbox, sentences};

/// With the tiny BERT as `model`, and in `out` an export of it that has this fault.
fn spoiled(fault: &str) -> Sandbox {
    let sandbox = Sandbox::with_model("models/bert");
    let checkpoint = support::open(&sandbox.path("model"), None);
    let model = lockstep_models::define(&checkpoint, &Default::default()).unwrap();
    std::fs::create_dir(sandbox.path("out")).unwrap();
    assert!(spoil::export(&checkpoint, &model, spoil::named(fault), &Default::default(), &sandbox.path("out")));
    sandbox
}

/// The flag and its value, where a hint offers it.
fn offered(stdout: &str, flag: &str) -> Option<String> {
    let (_, rest) = stdout.lines().filter(|line| line.starts_with("hint: ")).find_map(|line| line.split_once(flag))?;
    Some(format!("{flag} {}", rest.trim_start().split([' ', ';']).next()?))
}

#[test]
fn a_retrained_weight_is_named_in_any_form_of_export() {
    for (family, weight) in
        [("bert", "bert.encoder.layer.1.attention.self.value.weight"), ("gpt2", "transformer.h.1.attn.c_attn.weight")]
    {
        let (sandbox, original) = (Sandbox::with_model(&format!("models/{family}")), format!("@models/{family}"));
        sandbox.run(0, &format!("record {original} baseline.safetensors"));
        sandbox.run(0, &format!("convert {original} old --no-verify"));
        sandbox.retrain(1.05, |name| name == weight);
        for flags in ["", "--optimize"] {
            sandbox.run(0, &format!("convert model out --no-verify {flags}"));
            for reference in [&original, "baseline.safetensors"] {
                let report = sandbox.report(1, &format!("verify {reference} out"));
                let differing = report["weights"]["differing"].as_array().unwrap();
                // `--optimize` joins the three projections.
                assert!(
                    differing.contains(&weight.into()) && differing.len() <= if flags.is_empty() { 1 } else { 3 },
                    "{differing:?}"
                );
            }
            assert_eq!(sandbox.report(1, "compare old out")["passed"], false);
        }
        let stdout = sandbox.run(1, &format!("verify {original} out")).stdout;
        assert!(
            stdout.contains("other weights") && !stdout.contains("--atol") && !stdout.contains("at fault"),
            "{stdout}"
        );
    }
}

#[test]
fn a_retrained_model_is_recorded_again_with_the_command_that_is_offered() {
    for dtype in ["fp32", "int8"] {
        let sandbox = Sandbox::with_model("models/bert");
        sandbox.write("my dev.txt", sentences(5).join("\n"));
        sandbox.run(0, &format!("record model baseline.safetensors --dtype {dtype} --samples my~dev.txt --skip holes"));
        // This is within what int8 may lose, and leaves all that it keeps in fp32 as it was.
        sandbox.retrain(1.002, |name| name.ends_with("value.weight"));
        sandbox.run(0, &format!("convert model out --dtype {dtype}"));
        assert_eq!(sandbox.report(1, "verify @models/bert out")["blame"], "weights");
        let stdout = sandbox.run(1, "verify baseline.safetensors out").stdout;
        let command = stdout.lines().find_map(|line| line.split_once(": lockstep ")).unwrap().1;
        sandbox.run(0, &command.replace("MODEL", "model").replace("'my dev.txt'", "my~dev.txt"));
        let report = sandbox.report(0, "verify baseline.safetensors out");
        assert_eq!(
            (&report["samples"], &report["precision"], &report["skipped"]),
            (&5.into(), &dtype.into(), &json!(["holes"]))
        );
    }
}

#[test]
fn a_broken_graph_is_not_taken_for_other_weights_or_for_rounding() {
    for fault in ["Another epsilon", "A transposed weight", "Keys and values swapped"] {
        let stdout = spoiled(fault).run(1, "verify model out").stdout;
        assert!(stdout.contains("the graph is at fault") && !stdout.contains("hint"), "{fault}: {stdout}");
    }
}

#[test]
fn the_flag_that_is_offered_for_some_kinds_of_case_passes() {
    for (fault, expected) in [
        ("Right padding assumed", "--skip left-padding,holes"),
        ("Wrong for a single token", "--skip one-token"),
        ("Segments ignored", "--skip pairs"),
        ("The first row's mask for all rows", "--skip right-padding,left-padding,holes"),
        ("Wrong past 128 tokens", "--longest 128"),
    ] {
        let (sandbox, flag) = (spoiled(fault), expected.split(' ').next().unwrap());
        let stdout = sandbox.run(1, "verify model out").stdout;
        assert_eq!(offered(&stdout, flag).as_deref(), Some(expected), "{stdout}");
        assert!(stdout.contains("stays wrong") && !stdout.contains("--atol"), "{stdout}");
        sandbox.run(0, &format!("verify model out {expected}"));

        sandbox.run(0, "record model baseline.safetensors");
        let skip = offered(&sandbox.run(1, "verify baseline.safetensors out").stdout, "--skip").unwrap();
        sandbox.run(0, &format!("verify baseline.safetensors out {skip}"));
    }
}

#[test]
fn a_tolerance_is_offered_for_rounding_and_passes() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.run(0, "convert model out --no-verify");
    let atol = offered(&sandbox.run(1, "verify model out --rtol 0 --atol 0").stdout, "--atol").unwrap();
    sandbox.run(0, &format!("verify model out --rtol 0 {atol}"));
    let own = offered(&sandbox.run(1, "verify model out --tolerance logits=0,0").stdout, "--tolerance").unwrap();
    sandbox.run(0, &format!("verify model out --tolerance logits=0,0 {own}"));
}

#[test]
fn a_module_that_the_export_has_no_value_for_is_not_named() {
    let sandbox = spoiled("Right padding assumed");
    edit_file(&sandbox.path("out"), |model| model.producer_name = "pytorch".into());
    // As in a fused attention, the query is no value of its own.
    patch::edit_graph(&sandbox.path("out/model.onnx"), |graph| {
        let queries = graph.node.iter_mut().filter(|node| node.output[0].ends_with("self.query"));
        assert_eq!(queries.map(|node| node.op_type = "Sum".into()).count(), 2);
    });
    let first = &sandbox.report(1, "verify model out")["first_divergence"];
    assert!(
        !first["module"].as_str().unwrap().contains("query") && first["range"]["until"] == first["module"],
        "{first}"
    );
    assert!(first["range"]["after"].as_str().unwrap().starts_with("bert.embeddings"), "{first}");
}

#[test]
fn a_failure_in_a_smaller_type_quotes_its_own_rule() {
    let sandbox = Sandbox::with_model("variants/bert-feature-extraction");
    sandbox.run(0, "convert model out --no-verify --dtype fp16");
    patch::output(&sandbox.path("out/model.onnx"), "last_hidden_state", |patch, value| {
        let factor = patch.floats(&[1.03]);
        patch.op("Mul", &[value, &factor])
    });
    // As another tool's export, it is judged by its loss alone.
    patch::edit_model(&sandbox.path("out/model.onnx"), |model| model.producer_name = "other".into());
    let stdout = sandbox.run(1, "verify model out").stdout;
    assert!(stdout.contains("the norm is off by 3%, and the fp16 rule asks for at most 1%"), "{stdout}");
    assert!(!stdout.contains("atol") && !stdout.contains("rtol"), "{stdout}");
    assert!(sandbox.run(1, "verify model out --atol 1e-4").stdout.contains("without one, the fp16 rule applies"));
}

#[test]
fn a_pass_reads_plainly_and_quiet_drops_its_notes() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("one.txt", "the dog");
    let stdout = sandbox.run(0, "convert model out --samples one.txt --skip holes").stdout;
    assert!(stdout.contains(" and 1 sample;") && stdout.contains("note: ") && !stdout.contains("rel"), "{stdout}");
    let quiet = sandbox.run(0, "convert model out --samples one.txt --skip holes --quiet").stdout;
    assert_eq!(
        Vec::from_iter(quiet.lines()),
        Vec::from_iter(stdout.lines().filter(|line| !line.starts_with("note: ")))
    );
}

#[test]
fn json_is_all_of_standard_output_after_a_pass_a_failure_or_an_error() {
    let sandbox = spoiled("Another activation");
    sandbox.write("lockstep.toml", "[[check]]\nmodel = 'model'\nexport = 'out'");
    assert_eq!(sandbox.report(0, "convert model right --no-verify")["verified"], false);
    for (code, line) in [(0, "convert model right"), (1, "verify model out"), (1, "compare right out"), (1, "check")] {
        assert_eq!(sandbox.report(code, line)["passed"], code == 0, "{line}");
    }
    for line in
        ["convert model a.onnx", "verify model nowhere", "compare right out --opset 3", "check none.toml", "run out"]
    {
        let report = sandbox.report(2, line);
        assert!(
            report["passed"] == false && report["error"]["kind"] == "input" && report["error"]["message"] != "",
            "{report}"
        );
    }
    assert_eq!(sandbox.report(3, "verify model right --ort-library none.so")["error"]["kind"], "environment");
}

#[test]
fn the_page_names_what_was_checked_and_marks_the_layers_that_are_off() {
    let sandbox = spoiled("Another activation");
    sandbox.write("dev.csv", "text,label\n<b>the dog</b>,good\n");
    let flags = "--samples dev.csv --min accuracy=0 --report r.html";
    let page = |code, line: &str| {
        sandbox.run(code, &format!("{line} {flags}"));
        String::from_utf8(sandbox.read("r.html")).unwrap()
    };
    let sha256 = |name| Sha256::digest(sandbox.read(name)).iter().map(|byte| format!("{byte:02x}")).collect::<String>();

    let passing = page(0, "convert model right");
    for part in [
        sha256("right/model.onnx"),
        sha256("right/tokenizer.json"),
        sha256("dev.csv"),
        "at least 0".into(),
        "ONNX Runtime".into(),
    ] {
        assert!(passing.contains(&part), "{part}");
    }
    assert!(
        passing.contains("Within the allowance") && !passing.contains("class=\"over\"") && !passing.contains("<b>")
    );
    let failing = page(1, "verify model out");
    assert!(
        failing.contains("Not in parity")
            && failing.contains("class=\"over\"")
            && failing.contains("an element is off by")
    );
}
