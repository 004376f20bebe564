//! `run`, against transformers' pipelines.

use serde_json::{Value, json};

use crate::spoil::edit_file;
use crate::support::{Sandbox, golden};

/// `actual` may have further keys.
#[track_caller]
fn assert_has(actual: &Value, expected: &Value, place: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().for_each(|(key, value)| assert_has(&actual[key], value, &format!("{place}.{key}")));
        }
        (Value::Array(found), Value::Array(wanted)) if found.len() == wanted.len() => {
            found.iter().zip(wanted).for_each(|(found, wanted)| assert_has(found, wanted, place));
        }
        (Value::Number(found), Value::Number(wanted)) => {
            let (found, wanted) = (found.as_f64().unwrap(), wanted.as_f64().unwrap());
            assert!((found - wanted).abs() < 1e-5 * (1.0 + wanted.abs()), "{place}: {found}, not {wanted}");
        }
        _ => assert_eq!(actual, expected, "{place}"),
    }
}

fn predictions(sandbox: &Sandbox, flags: &str) -> Value {
    let stdout = sandbox.run(0, &format!("run out --json {flags}")).stdout;
    stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

#[test]
fn predictions_are_those_of_the_pipelines_from_our_exports_and_others() {
    for run in [golden("predictions"), golden("answers")].iter().flat_map(|runs| runs.as_array().unwrap()) {
        let (model, rows) = (run["model"].as_str().unwrap(), run["rows"].as_array().unwrap());
        let sandbox = Sandbox::with_model(model);
        let family = sandbox.json("model/config.json")["model_type"].as_str().unwrap().to_owned();
        let tokenizer =
            if model.contains("sentence") { String::new() } else { format!("--tokenizer @models/{family}") };
        sandbox.run(0, &format!("convert model out --no-verify {tokenizer}"));
        sandbox.write_lines("s.jsonl", rows);
        let pair = if rows[0]["pair"].is_null() { "" } else { "--pair-column pair" };
        let flags = format!("--samples s.jsonl {pair} {}", run["flags"].as_str().unwrap_or_default());
        assert_has(&predictions(&sandbox, &flags), &run["rows"], model);
        edit_file(&sandbox.path("out"), |model| {
            (model.producer_name, model.metadata_props) = ("pytorch".into(), Vec::new())
        });
        assert_has(&predictions(&sandbox, &flags), &run["rows"], model);
        assert_eq!(sandbox.run(0, &format!("run out {flags}")).stdout.lines().count(), rows.len());
    }
}

#[test]
fn a_fixed_length_or_an_unnamed_output_changes_no_prediction() {
    let sandbox = Sandbox::with_model("variants/bert-token-classification");
    let found = ["", "--sequence-length 24", "--rename logits=output_0"].map(|flags| {
        sandbox.run(0, &format!("convert model out --no-verify --force --tokenizer @models/bert {flags}"));
        edit_file(&sandbox.path("out"), |model| model.metadata_props.clear());
        predictions(&sandbox, "--text the~dog~left --text a~film")
    });
    assert!(!found[0][0]["entities"].as_array().unwrap().is_empty());
    found.iter().for_each(|each| assert_has(each, &found[0], ""));
}

#[test]
fn a_json_string_is_run_as_it_is_and_an_empty_pair_is_none() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @variants/gpt2-text-classification out --no-verify --tokenizer @models/gpt2");
    sandbox.write_lines("s.jsonl", &[json!({"text": " dog ", "text_pair": ""})]);
    assert_eq!(predictions(&sandbox, "--samples s.jsonl"), predictions(&sandbox, "--text ~dog~"));
}

#[test]
fn several_labels_and_a_regression_are_scored_as_the_config_says() {
    let sandbox = Sandbox::with_model("models/bert");
    let [regression, several] = ["regression", "multi_label_classification"].map(|kind| {
        sandbox.run(0, &format!("convert model out --no-verify --set problem_type={kind}"));
        predictions(&sandbox, "--text dog")[0].clone()
    });
    let logit = regression["score"].as_f64().unwrap();
    assert_has(&several, &json!({"label": regression["label"], "score": 1.0 / (1.0 + (-logit).exp())}), "");
    assert_eq!(several["labels"].as_array().unwrap().is_empty(), logit <= 0.0);
}

#[test]
fn a_choice_and_a_continuation_are_predictions_too() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @variants/bert-multiple-choice out --no-verify --tokenizer @models/bert");
    sandbox.refuses("run out --text dog", &["choose", "--samples"]);
    let best = [["left", "a film"], ["a film", "left"]].map(|choices| {
        sandbox.write_lines("s.jsonl", &[json!({"text": "the dog", "choices": choices})]);
        predictions(&sandbox, "--samples s.jsonl")[0].clone()
    });
    assert_has(&best[0], &best[1], "");

    sandbox.run(0, "convert @models/gpt2 out --no-verify");
    let continuation = sandbox.run(0, "generate out --text dog").stdout;
    assert_eq!(
        predictions(&sandbox, "--text dog")[0]["generated_text"],
        format!("dog{}", continuation.strip_suffix('\n').unwrap())
    );
}
