//! Metrics on the user's samples, bounds on them, and the samples that changed: against a model and a recording.

use serde_json::{Value, json};

use crate::patch;
use crate::support::{Sandbox, golden, sentences};

#[track_caller]
fn assert_close(actual: &Value, expected: &Value) {
    let (found, wanted) = (actual.as_f64().unwrap_or(f64::NAN), expected.as_f64().unwrap());
    assert!((found - wanted).abs() <= 1e-4 * wanted.abs(), "{actual}, not {expected}");
}

/// The reports on `out` against the model, and against a recording of it.
fn reports(sandbox: &Sandbox, code: i32, golden: &Value) -> [Value; 2] {
    sandbox.write_lines("s.jsonl", golden["samples"].as_array().unwrap());
    sandbox.run(0, "record model baseline.safetensors --samples s.jsonl --batch-size 2");
    ["verify model out --samples s.jsonl --batch-size 3", "verify baseline.safetensors out"]
        .map(|line| sandbox.report(code, line))
}

fn assert_metrics_match(sandbox: &Sandbox, name: &str) {
    sandbox.run(0, "convert model out --no-verify");
    let golden = golden(name);
    for report in reports(sandbox, 0, &golden) {
        for (name, expected) in golden["metrics"].as_object().unwrap() {
            assert_close(&report["metrics"][name]["reference"], expected);
            assert_close(&report["metrics"][name]["onnx"], expected);
        }
    }
}

#[test]
fn embeddings_are_scored_as_scipy_and_scikit_learn_score_them() {
    assert_metrics_match(&Sandbox::with_model("variants/bert-sentence-old"), "embeddings");
}

#[test]
fn a_reranker_is_scored_as_scipy_and_scikit_learn_score_it() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.edit_json("model/config.json", |config| config["id2label"] = json!({"0": "score"}));
    sandbox.edit_weights(|name, shape, values| {
        if name.starts_with("classifier.") {
            values.truncate(values.len() / std::mem::replace(&mut shape[0], 1));
        }
    });
    assert_metrics_match(&sandbox, "reranker");
}

#[test]
fn perplexity_and_divergence_are_those_of_transformers() {
    for family in ["gpt2", "t5"] {
        let (sandbox, golden) = (Sandbox::with_model(&format!("models/{family}")), golden(family));
        sandbox.run(0, &format!("convert model out --no-verify --set layer_norm_epsilon={}", golden["epsilon"]));
        let [live, recorded] = reports(&sandbox, 1, &golden);
        assert_close(&live["agreement"]["kl_divergence"], &golden["kl_divergence"]);
        for (report, side) in [(&live, "reference"), (&live, "onnx"), (&recorded, "reference"), (&recorded, "onnx")] {
            assert_close(&report["metrics"]["perplexity"][side], &golden["perplexity"][side]);
        }
        sandbox.refuses("verify baseline.safetensors out --max kl_divergence=1", &["recording", "perplexity"]);
    }
}

#[test]
fn a_share_of_a_perplexity_bounds_it_from_above() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.write("s.txt", sentences(4).join("\n"));
    let report = sandbox.report(0, "convert model out --samples s.txt --min-share 0.5 --max kl_divergence=1e-6");
    let reference = report["metrics"]["perplexity"]["reference"].as_f64().unwrap();
    assert_eq!(report["gates"][1]["limit"], "max");
    assert_close(&report["gates"][1]["bound"], &(2.0 * reference).into());
    sandbox.run(1, &format!("verify model out --samples s.txt --max perplexity={}", reference - 1.0));
}

/// With its export in `out`, and `dev.jsonl`, of whose 40 labels the model gets 30 right.
fn classifier(flags: &str) -> Sandbox {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("s.txt", sentences(40).join("\n"));
    sandbox.run(0, "convert model out --no-verify");
    let predictions = sandbox.run(0, "run out --samples s.txt --json").stdout;
    let sample = |(at, line): (usize, &str)| {
        let prediction: Value = serde_json::from_str(line).unwrap();
        let wrong = if prediction["label"] == "bad" { "good" } else { "bad" };
        json!({"text": prediction["text"], "label": if at < 10 { wrong.into() } else { prediction["label"].clone() }})
    };
    sandbox.write_lines("dev.jsonl", &predictions.lines().enumerate().map(sample).collect::<Vec<_>>());
    sandbox.run(0, &format!("convert model out --no-verify {flags}"));
    sandbox
}

#[test]
fn each_gate_is_shown_with_its_bound_whether_it_passes_or_not() {
    let sandbox = classifier("");
    sandbox.run(0, "record model baseline.safetensors --samples dev.jsonl");
    for command in ["verify model out --samples dev.jsonl", "verify baseline.safetensors out"] {
        let stdout = sandbox.run(1, &format!("{command} --min Accuracy=0.75 --max accuracy=0.7 --min-share 1")).stdout;
        let gates: Vec<_> = stdout
            .lines()
            .filter(|line| line.starts_with("accuracy") && line.contains(" at "))
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        assert_eq!(
            gates,
            [
                "accuracy 0.75 at least 0.75 --min ok",
                "accuracy 0.75 at most 0.7 --max FAIL",
                "accuracy 0.75 at least 0.75 --min-share 1 ok",
                "accuracy is 0.75, and --max asks for at most 0.7"
            ]
        );
        assert!(!stdout.contains("hint"), "{stdout}");
        sandbox.refuses(&format!("{command} --min acuracy=0.5"), &["accuracy and top_label"]);
        sandbox.refuses(&format!("{command} --min accuracy=75"), &["fraction"]);
        sandbox.refuses(&format!("{command} --min accuracy=nan"), &["finite"]);
    }
    for (bound, code) in [(0.7, 0), (0.8, 1)] {
        let check =
            format!("[[check]]\nmodel = 'baseline.safetensors'\nexport = 'out'\nmin = {{ accuracy = {bound} }}");
        sandbox.write("lockstep.toml", check);
        assert!(
            sandbox
                .run(code, "check")
                .stdout
                .contains(&format!("accuracy is 0.75, and --min asks for at least {bound}"))
        );
        assert_eq!(sandbox.report(code, "check")["rows"][0]["report"]["gates"][0]["bound"], bound);
    }
}

#[test]
fn a_least_agreement_replaces_that_of_the_type() {
    let sandbox = classifier("--dtype int8");
    let sources = |flags: &str| {
        let report = sandbox.report(0, &format!("verify model out --samples dev.jsonl {flags}"));
        let gates = report["gates"].as_array().unwrap().iter();
        (gates.map(|gate| gate["source"].clone()).collect::<Value>(), report["looser_rules"].clone())
    };
    assert_eq!(sources(""), (json!(["the int8 rule"]), json!(["the int8 rule"])));
    assert_eq!(sources("--max top_label=1").0, json!(["--max", "the int8 rule"]));
    assert_eq!(
        sources("--min top_label=0.5"),
        (json!(["--min"]), json!(["the int8 rule", "your lower bound on top_label"]))
    );
}

#[test]
fn a_fault_that_only_a_sample_shows_fails_and_is_listed_against_a_recording_too() {
    let sandbox = classifier("");
    let long = "a ".repeat(95);
    let mut samples = String::from_utf8(sandbox.read("dev.jsonl")).unwrap();
    samples += &json!({"text": long, "label": "good"}).to_string();
    sandbox.write("dev.jsonl", samples);
    let flags = "--samples dev.jsonl --batch-size 1 --longest 64";
    sandbox.run(0, &format!("record model baseline.safetensors {flags}"));
    patch::negate_when(&sandbox.path("out/model.onnx"), "logits", |patch| patch.is_longer("input_ids", 1, 90));
    sandbox.run(0, "verify model out --longest 64");
    for command in [format!("verify model out {flags}"), "verify baseline.safetensors out".into()] {
        let report = sandbox.report(1, &command);
        let sample = &report["changed_samples"][0];
        assert_eq!((&report["changed"], &sample["row"], &sample["label"]), (&1.into(), &41.into(), &"good".into()));
        assert!(sample["text"] == long && sample["reference"] != sample["onnx"], "{sample}");
    }
}

#[test]
fn a_recording_gives_the_figures_of_the_model_for_every_task() {
    let texts = sentences(5);
    let tagged = json!({"tokens": ["the", "dog", "left"], "ner_tags": ["O", "B-PER", "O"]});
    let question = json!({"question": "who", "context": texts.join(" ").repeat(4), "answers": ["the dog"]});
    for (variant, sample) in [
        ("token-classification", tagged),
        ("question-answering", question),
        ("multiple-choice", json!({"text": "the dog", "choices": texts, "label": 2})),
        ("fill-mask", json!({"text": "the [MASK] left"})),
        ("feature-extraction", json!({"premise": "the dog", "hypothesis": "a crew", "label": "entailment"})),
    ] {
        let sandbox = Sandbox::with_model(&format!("variants/bert-{variant}"));
        sandbox.write_lines("s.jsonl", &vec![sample; 20]);
        let flags = "--tokenizer @models/bert --samples s.jsonl --batch-size 1 --window-overlap 16";
        let live = sandbox.report(0, &format!("convert model out {flags}"));
        sandbox.run(0, &format!("record model baseline.safetensors {flags}"));
        let recorded = sandbox.report(0, "verify baseline.safetensors out");
        assert_eq!((&recorded["samples"], &recorded["metrics"]), (&20.into(), &live["metrics"]), "{variant}");
        for (name, share) in live["agreement"].as_object().unwrap() {
            assert_close(&recorded["agreement"][name], share);
        }
    }
}

#[test]
fn a_recording_with_damaged_samples_is_refused() {
    let sandbox = classifier("");
    sandbox.run(0, "record model baseline.safetensors --samples dev.jsonl");
    let sound = sandbox.read("baseline.safetensors");
    for (old, new) in
        [("\"part\":0", "\"part\":7"), ("\"items\":", "\"itemz\":"), ("\"input_ids\":{", "\"input_idz\":{")]
    {
        let mut damaged = sound.clone();
        let place = damaged.windows(old.len()).rposition(|bytes| bytes == old.as_bytes()).unwrap();
        damaged[place..place + old.len()].copy_from_slice(new.as_bytes());
        sandbox.write("baseline.safetensors", damaged);
        sandbox.refuses("verify baseline.safetensors out", &["damaged"]);
    }
}
