//! Sparse, late-interaction and static embeddings, prompts, and `--truncate-dim`.

use serde_json::{Value, json};

use crate::patch;
use crate::support::Sandbox;

const WITH_QUERIES: [&str; 6] = [
    "bert-splade-max",
    "bert-splade-sum",
    "bert-multi-vector",
    "bert-pylate",
    "bert-without-prompt",
    "static-embedding",
];
const WHOLE_MODEL: &str = "config_sentence_transformers.json";

fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().map_or_else(|| vec![value.as_f64().unwrap()], |all| all.iter().flat_map(numbers).collect())
}

#[test]
fn run_embeds_a_query_as_sentence_transformers_does() {
    for name in WITH_QUERIES {
        let sandbox = Sandbox::with_model(&format!("variants/{name}"));
        let golden = sandbox.json("model/golden-queries.json");
        let texts = golden["texts"].as_array().unwrap();
        sandbox.write_lines("texts.jsonl", &texts.iter().map(|text| json!({"text": text})).collect::<Vec<_>>());
        sandbox.run(0, "convert model out --optimize --samples texts.jsonl --prompt query");
        sandbox.run(0, "verify model out --longest 8");

        let printed = sandbox.run(0, "run out --samples texts.jsonl --prompt query --json").stdout;
        assert_eq!(printed.lines().count(), texts.len());
        for (line, expected) in printed.lines().zip(golden["vectors"].as_array().unwrap()) {
            let ours = numbers(&serde_json::from_str::<Value>(line).unwrap()["embedding"]);
            let expected = numbers(expected);
            assert_eq!(ours.len(), expected.len(), "{name}");
            assert!(ours.iter().zip(&expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-4), "{name}");
        }
    }
}

#[test]
fn a_prompt_that_the_model_lacks_is_refused_with_those_that_it_has() {
    let sandbox = Sandbox::with_model("variants/bert-without-prompt");
    sandbox.run(0, "convert model out --no-verify");
    sandbox.refuses("run out --text rain --prompt passage", &["passage", "query"]);
}

#[test]
fn an_export_that_pools_the_prompt_fails() {
    let sandbox = Sandbox::with_model("variants/bert-without-prompt");
    sandbox.run(0, "convert model out --no-verify");
    let (file, right) = (sandbox.path("out/model.onnx"), sandbox.read("out/model.onnx"));
    patch::zero_input(&file, "prompt_length");
    sandbox.run(1, "verify model out");

    // One row's length for all.
    sandbox.write("out/model.onnx", right);
    patch::replace_input(&file, "prompt_length", "ReduceMax", 1);
    sandbox.run(1, "verify model out");
}

#[test]
fn an_optimized_export_keeps_the_padding_that_expands_a_query() {
    let sandbox = Sandbox::with_model("variants/bert-pylate");
    sandbox.run(0, "convert model expanding --optimize");
    sandbox.edit_json(&format!("model/{WHOLE_MODEL}"), |settings| *settings = json!({"model_type": "ColBERT"}));
    sandbox.run(0, "convert model out --no-verify");
    patch::output(&sandbox.path("out/model.onnx"), "token_embeddings", |patch, x| {
        let mask = patch.cast("attention_mask", 1);
        let mask = patch.with("Unsqueeze", &[&mask], vec![lockstep_onnx::proto::Attribute::ints("axes", &[2])]);
        patch.op("Mul", &[x, &mask])
    });
    sandbox.run(1, "verify model out");
}

#[test]
fn a_sparse_model_can_still_be_exported_as_its_logits() {
    let sandbox = Sandbox::with_model("variants/bert-splade-max");
    sandbox.run(0, "convert model out --task fill-mask --longest 8");
    sandbox.edit_json(&format!("model/{WHOLE_MODEL}"), |settings| settings["max_active_dims"] = 4.into());
    sandbox.refuses("convert model pooled", &["max_active_dims"]);
}

#[test]
fn truncate_dim_reaches_the_graph_and_the_folder() {
    for (name, output) in [
        ("bert-sentence-new", "sentence_embedding: float32[batch_size, 3]"),
        ("bert-multi-vector", "token_embeddings: float32[batch_size, sequence_length, 3]"),
    ] {
        let sandbox = Sandbox::with_model(&format!("variants/{name}"));
        sandbox.run(0, "convert model out --truncate-dim 3 --longest 8");
        assert!(sandbox.run(0, "inspect out").stdout.contains(output), "{name}");
        assert_eq!(sandbox.json(&format!("out/{WHOLE_MODEL}"))["truncate_dim"], 3);
        sandbox.run(0, "verify model out --longest 8");
        sandbox.refuses("convert model trunk --truncate-dim 3 --task feature-extraction", &["--truncate-dim"]);
    }
}

#[test]
fn truncated_token_vectors_have_the_length_one_and_sparse_ones_are_refused() {
    let sandbox = Sandbox::with_model("variants/bert-multi-vector");
    sandbox.run(0, "convert model out --truncate-dim 3 --no-verify");
    let printed: Value = serde_json::from_str(&sandbox.run(0, "run out --text rain --json").stdout).unwrap();
    let vectors = numbers(&printed["embedding"]);
    assert!(!vectors.is_empty());
    assert!(vectors.chunks(3).all(|vector| (vector.iter().map(|x| x * x).sum::<f64>() - 1.0).abs() < 1e-5));
    Sandbox::with_model("variants/bert-splade-max").refuses("convert model out --truncate-dim 3", &["sparse"]);
}

#[test]
fn a_marker_goes_before_the_prompt_of_its_name() {
    let sandbox = Sandbox::with_model("variants/bert-pylate");
    sandbox.run(0, "convert model out --no-verify");
    let query = || sandbox.run(0, "run out --text rain --prompt query --json").stdout;
    let marked = query();
    sandbox.edit_json(&format!("out/{WHOLE_MODEL}"), |settings| settings["prompts"] = json!({"query": ""}));
    assert_eq!(query(), marked);
}

#[test]
fn a_bare_trunk_under_the_name_of_late_interaction_fails() {
    let sandbox = Sandbox::with_model("variants/bert-pylate");
    sandbox
        .run(0, "convert model out --no-verify --task feature-extraction --rename last_hidden_state=token_embeddings");
    patch::edit_model(&sandbox.path("out/model.onnx"), |model| model.metadata_props.clear());
    sandbox.run(1, "verify model out");
}

#[test]
fn a_cross_encoder_without_an_activation_scores_by_its_logit() {
    let sandbox = Sandbox::with_model("variants/qwen3-logit-score");
    sandbox.run(0, "convert model out --no-verify");
    let score = |activation: &str| {
        sandbox.edit_json(&format!("out/{WHOLE_MODEL}"), |settings| settings["activation_fn"] = activation.into());
        let printed = sandbox.run(0, "run out --text rain --pair soup --json").stdout;
        serde_json::from_str::<Value>(&printed).unwrap()["score"].as_f64().unwrap()
    };
    let (logit, probability) =
        (score("torch.nn.modules.linear.Identity"), score("torch.nn.modules.activation.Sigmoid"));
    assert!((probability - 1.0 / (1.0 + (-logit).exp())).abs() < 1e-6);
}

#[test]
fn each_head_passes_in_the_smaller_types_and_against_a_recording() {
    for name in WITH_QUERIES.into_iter().chain(["qwen3-logit-score"]) {
        let sandbox = Sandbox::with_model(&format!("variants/{name}"));
        sandbox.run(0, "convert model small --dtype fp16,int8 --longest 16");
        sandbox.run(0, "convert model out --no-verify");
        sandbox.run(0, "record model recording --longest 16");
        sandbox.run(0, "verify recording out");
    }
}
