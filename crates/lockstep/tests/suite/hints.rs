//! Following a hint works. Those about the Hub, publishing, settings and Python are followed in those suites.

use serde_json::json;

use crate::support::Sandbox;

/// `line` must be refused with a hint that has `words`, and `followed` then succeeds. There, `...` stands for `line`.
#[track_caller]
fn follow(sandbox: &Sandbox, line: &str, words: &str, followed: &str) {
    let stderr = sandbox.run(2, line).stderr;
    let hint = stderr.lines().find(|line| line.starts_with("hint: "));
    assert!(hint.is_some_and(|hint| hint.contains(words)), "{line}: {words:?} in {stderr}");
    sandbox.run(0, &followed.replace("...", line));
}

#[test]
fn hints_about_the_model() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("bare/weights.safetensors", sandbox.read("model/model.safetensors"));
    sandbox.run(0, "convert model out");
    for (line, words, followed) in [
        ("convert model small.onnx", "pass small,", "convert model small"),
        ("convert ./modle a", "did you mean ./model?", "convert ./model a"),
        ("convert bare a", "--config", "... --config model"),
        (
            "convert @checkpoints/home-made.pt a --head y=nothing:cls",
            "lockstep inspect",
            "inspect @checkpoints/home-made.pt",
        ),
        ("convert model a --task text-generation", "--task with one of", "convert model a --task feature-extraction"),
        ("convert model a --rename x=y", "input_ids", "convert model a --rename input_ids=y"),
        ("convert @models/gpt2 a --sequence-length 8", "--task text-generation", "... --task text-generation"),
        (
            "convert model a --task sentence-embedding",
            "feature-extraction",
            "convert model a --task feature-extraction",
        ),
        (
            "convert model a --set num_hidden_layers=1",
            "--leave-out bert.encoder.layer.1",
            "... --leave-out bert.encoder.layer.1",
        ),
        ("convert @variants/bert-fill-mask a --text dog", "--tokenizer", "... --tokenizer model"),
        ("verify out out", "lockstep compare", "compare out out"),
        ("verify model oot", "did you mean out?", "verify model out"),
        ("verify model out --file a.onnx", "it has model.onnx", "verify model out --file model.onnx"),
        ("record model model/config.json", "baseline.safetensors", "record model baseline.safetensors"),
        ("record model baseline.safetensors --atol 1", "lockstep verify", "verify baseline.safetensors out --atol 1"),
    ] {
        follow(&sandbox, line, words, followed);
    }
}

#[test]
fn a_checkpoint_without_a_config_shows_its_tensors() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("bare/weights.safetensors", sandbox.read("model/model.safetensors"));
    assert_eq!(sandbox.report(0, "inspect bare")["shapes"]["classifier.weight"], json!([3, 24]));
    assert!(sandbox.run(0, "inspect bare/weights.safetensors").stdout.contains("classifier.bias: "));
}

#[test]
fn hints_about_samples_and_gates() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("dev.csv", "text,truth\nthe dog,good\na film,bad\n");
    sandbox.write("odd.csv", "body,category,mood\nthe dog,pets,good\n");
    sandbox.write("pairs.csv", "text,other,score\nthe dog,a dog,4\nthe dog,rain,0\n");
    sandbox.run(0, "convert model out");
    sandbox.run(0, "record model plain.safetensors");
    let masks = "convert @variants/bert-fill-mask masks --tokenizer model --samples dev.csv";
    let embeddings = "convert @variants/bert-sentence-new vectors --samples pairs.csv --min ndcg@10=0";
    let last_logits = "convert @models/gpt2 next --samples dev.csv --max perplexity=1e9";
    for (line, words, followed) in [
        ("verify model out --min accuracy=0", "--samples", "... --samples dev.csv --label-column truth"),
        ("verify model out --samples dev.csv --min-share 0.9", "--label-column", "... --label-column truth"),
        (
            "verify model out --samples dev.csv --min f1=0",
            "top_label",
            "verify model out --samples dev.csv --min top_label=0",
        ),
        ("verify model out --samples odd.csv --text-column body", "--label-column", "... --label-column mood"),
        (
            "verify model out --samples dev.csv --max-length 1",
            "raise --max-length",
            "verify model out --samples dev.csv --max-length 4",
        ),
        (&format!("{masks} --min-share 0.9"), "--min top_token=0.99", &format!("{masks} --min top_token=0.99")),
        (embeddings, "--pair-column", "... --pair-column other"),
        (&format!("{last_logits} --last-logits"), "without --last-logits", last_logits),
        (
            "verify plain.safetensors out --samples dev.csv",
            "lockstep record",
            "record model dev.safetensors --samples dev.csv --label-column truth",
        ),
        (
            "verify plain.safetensors out --min accuracy=0",
            "again with --samples",
            "verify dev.safetensors out --min accuracy=0",
        ),
        (
            "record model dev.safetensors --samples dev.csv --min-share 1",
            "lockstep verify",
            "verify dev.safetensors out --min-share 1",
        ),
        ("run out", "--text", "... --text dog"),
        ("run masks --text dog", "[MASK]", "run masks --text dog~[MASK]"),
        ("run out --text dog --task token-classification", "--task", "run out --text dog --task text-classification"),
    ] {
        follow(&sandbox, line, words, followed);
    }
}

#[test]
fn an_adapters_classes_get_their_names_as_the_hint_says() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.edit_json("model/config.json", |config| config["id2label"] = json!(null));
    sandbox.write("dev.csv", "text,label\nthe dog,no\na film,yes\n");
    let line = "convert @variants/bert-lora out --base model --samples dev.csv --min accuracy=0";
    follow(&sandbox, line, "--set 'id2label=[", r#"... --set id2label=["no","maybe","yes"]"#);
    let label = &sandbox.report(0, "run out --text dog")["label"];
    assert!(["no", "maybe", "yes"].iter().any(|name| label == name), "{label}");
}

#[test]
fn an_adapter_over_a_quantized_base_takes_the_original() {
    let sandbox = Sandbox::with_model("models/bert");
    let method = json!({"quant_method": "bitsandbytes", "load_in_4bit": true});
    sandbox.edit_json("model/config.json", |config| config["quantization_config"] = method);
    let line = "convert @variants/bert-lora out --base";
    follow(&sandbox, &format!("{line} model"), "--base with the model that", &format!("{line} @models/bert"));
}

#[test]
fn a_masked_lm_with_an_unknown_module_is_exported_as_the_hint_says() {
    let sandbox = Sandbox::with_model("variants/bert-fill-mask");
    let module = |index: usize, path: &str, kind: &str| {
        let kind = format!("sentence_transformers.sparse_encoder.models.{kind}");
        json!({"idx": index, "name": index.to_string(), "path": path, "type": kind})
    };
    sandbox.write(
        "model/modules.json",
        json!([module(0, "", "MLMTransformer"), module(1, "1_Other", "OtherPooling")]).to_string(),
    );
    follow(&sandbox, "convert model out", "--task fill-mask", "... --task fill-mask");
}
