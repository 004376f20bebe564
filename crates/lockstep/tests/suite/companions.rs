//! The files beside the graph: what is written, and how they are held to the source's.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Sandbox, expect, folders_in};

/// Sets the value at a JSON pointer in one file of the export, and the check must fail with `named` in its words.
struct Fault {
    file: &'static str,
    pointer: &'static str,
    value: Value,
    named: &'static str,
}

fn fault(file: &'static str, pointer: &'static str, value: Value, named: &'static str) -> Fault {
    Fault { file, pointer, value, named }
}

fn set(sandbox: &Sandbox, file: &str, pointer: &str, value: Value) {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    sandbox.edit_json(file, |json| json.pointer_mut(parent).unwrap()[key] = value);
}

fn truncation(max_length: usize) -> Value {
    json!({"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0})
}

fn padding(length: usize) -> Value {
    json!({"strategy": {"Fixed": length}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"})
}

/// Checks against a recording, which needs no libtorch for each fault, and the first fault against the model too.
fn each_fault_fails(model: &str, faults: &[Fault]) {
    let sandbox = Sandbox::with_model(model);
    sandbox.run(0, "convert model out --no-verify");
    sandbox.run(0, "record model baseline.safetensors");
    sandbox.run(0, "verify baseline.safetensors out");
    for (index, Fault { file, pointer, value, named }) in faults.iter().enumerate() {
        let file = format!("out/{file}");
        let original = sandbox.read(&file);
        set(&sandbox, &file, pointer, value.clone());
        let sources: &[&str] = if index == 0 { &["baseline.safetensors", "model"] } else { &["baseline.safetensors"] };
        for source in sources {
            let stdout = sandbox.run(1, &format!("verify {source} out")).stdout;
            assert!(stdout.contains(named), "{file}{pointer} against {source}: {stdout}");
        }
        sandbox.write(&file, original);
    }
}

#[test]
fn a_classifiers_folder_is_held_to_its_source() {
    let labels_swapped = json!({"bad": 1, "fair": 0, "good": 2});
    each_fault_fails(
        "models/bert",
        &[
            fault("tokenizer.json", "/normalizer/clean_text", json!(false), "tokenizer.json gives the ids"),
            fault("tokenizer.json", "/added_tokens/1/single_word", json!(true), "special or added tokens"),
            fault("tokenizer.json", "/model/max_input_chars_per_word", json!(60), "splits words"),
            fault("tokenizer.json", "/post_processor/pair/3/Sequence/type_id", json!(0), "segment ids"),
            fault("tokenizer.json", "/truncation", truncation(32), "cuts every text to 32"),
            fault("tokenizer.json", "/padding", padding(32), "pads every text"),
            fault("tokenizer.json", "/model", json!(null), "cannot be loaded"),
            fault("tokenizer_config.json", "/do_lower_case", json!(false), "tokenizer gives the ids"),
            fault("tokenizer_config.json", "/padding_side", json!("left"), "padding_side"),
            fault("tokenizer_config.json", "/truncation_side", json!("left"), "truncation_side"),
            fault("tokenizer_config.json", "/model_max_length", json!(16), "model_max_length"),
            fault("tokenizer_config.json", "/model_input_names", json!(["input_ids"]), "token_type_ids"),
            fault("special_tokens_map.json", "/pad_token", json!("[MASK]"), "pad_token"),
            fault("config.json", "/id2label", json!(null), "id2label"),
            fault("config.json", "/label2id", labels_swapped, "label2id"),
            fault("config.json", "/problem_type", json!("multi_label_classification"), "problem_type"),
            fault("config.json", "/max_position_embeddings", json!(64), "max_position_embeddings"),
        ],
    );
}

#[test]
fn a_decoders_folder_is_held_to_its_source() {
    each_fault_fails(
        "models/gpt2",
        &[
            fault("generation_config.json", "/eos_token_id", json!(13), "eos_token_id"),
            fault("generation_config.json", "/eos_token_id", json!(null), "eos_token_id"),
            fault("generation_config.json", "/forced_bos_token_id", json!(5), "forced_bos_token_id"),
            fault("generation_config.json", "/repetition_penalty", json!(1.3), "repetition_penalty"),
            fault("config.json", "/n_head", json!(2), "n_head"),
            fault("config.json", "/model_type", json!("llama"), "model_type"),
            fault("tokenizer_config.json", "/add_bos_token", json!(true), "add_bos_token"),
            fault("tokenizer_config.json", "/model_input_names", json!(["input_ids"]), "attention_mask"),
            fault("vocab.json", "/a", json!(1), "vocab.json is not the model's"),
            fault("tokenizer.json", "/decoder", json!(null), "decodes"),
            fault("tokenizer.json", "/normalizer", json!({"type": "NFKC"}), "gives the ids"),
        ],
    );
}

#[test]
fn a_sentence_models_folder_is_held_to_its_source() {
    each_fault_fails(
        "variants/bert-sentence-new",
        &[
            fault("1_Pooling/config.json", "/pooling_mode", json!("mean"), "pooling"),
            fault("1_Pooling/config.json", "/include_prompt", json!(false), "include_prompt"),
            fault("2_Dense/config.json", "/activation_function", json!("torch.nn.ReLU"), "activation_function"),
            fault("modules.json", "/3/type", json!("sentence_transformers.models.Dropout"), "modules.json"),
            fault("modules.json", "/1/path", json!("elsewhere"), "not there"),
            fault("sentence_bert_config.json", "/max_seq_length", json!(16), "length limit"),
            fault("config_sentence_transformers.json", "/prompts/query", json!("search: "), "prompts"),
            fault("config_sentence_transformers.json", "/truncate_dim", json!(4), "truncate_dim"),
        ],
    );
}

#[test]
fn the_users_texts_and_samples_are_compared_too() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.run(0, "convert model out --no-verify");
    let replace = json!({"type": "Replace", "pattern": {"String": "zebra"}, "content": "horse"});
    set(&sandbox, "out/tokenizer.json", "/normalizer", replace);
    sandbox.write("texts.txt", "the dog\na zebra\n");
    for flags in ["--text a~zebra", "--samples texts.txt"] {
        let stdout = sandbox.run(1, &format!("verify model out {flags}")).stdout;
        assert!(stdout.contains("tokenizer.json gives the ids") && stdout.contains("a zebra"), "{stdout}");
    }
}

#[test]
fn a_stale_truncation_is_not_exported_and_is_only_noted_in_a_copy() {
    let sandbox = Sandbox::with_model("variants/bert-sentence-old");
    set(&sandbox, "model/tokenizer.json", "/truncation", truncation(24));
    set(&sandbox, "model/tokenizer.json", "/padding", padding(24));
    set(&sandbox, "model/sentence_bert_config.json", "/max_seq_length", json!(96));
    sandbox.run(0, "convert model out --no-verify");
    let exported = sandbox.json("out/tokenizer.json");
    assert!(exported["truncation"].is_null() && exported["padding"].is_null());
    assert_eq!(sandbox.json("out/tokenizer_config.json")["model_max_length"], 96);

    sandbox.run(0, "record model baseline.safetensors");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        sandbox.write(&format!("out/{name}"), sandbox.read(&format!("model/{name}")));
    }
    for source in ["model", "baseline.safetensors"] {
        let stdout = sandbox.run(0, &format!("verify {source} out")).stdout;
        assert!(stdout.contains("note: the export's tokenizer.json cuts every text to 24"), "{stdout}");
    }
}

#[test]
fn the_other_versions_tokenizer_is_only_noted() {
    // Version 4 keeps these tokens, and version 5 trims them.
    let sandbox = Sandbox::with_model("models/bert");
    let vocabulary = String::from_utf8(sandbox.read("model/vocab.txt")).unwrap();
    sandbox.write("model/vocab.txt", vocabulary.replace("about\nadd\n", "\u{2028}\n##\u{2028}\n"));
    set(&sandbox, "model/config.json", "/transformers_version", json!("4.57.0"));
    sandbox.run(0, "convert model out --no-verify");
    assert_eq!(sandbox.json("out/tokenizer.json")["model"]["vocab"]["##\u{2028}"], 74);
    set(&sandbox, "model/config.json", "/transformers_version", json!("5.0.0"));
    assert!(sandbox.run(0, "verify model out").stdout.contains("another version of transformers"));
}

/// A check skips the tokenizer where its files are byte for byte our own, and this is why it may.
#[test]
fn every_familys_export_loads_as_the_tokenizer_that_it_was_written_from() {
    use lockstep_text::{Fingerprint, Relevance, Tokenizer, TokenizerSource};
    for folder in folders_in("models") {
        for version in ["4.57.0", "5.0.0"] {
            let name = folder.file_name().unwrap().to_str().unwrap();
            let sandbox = Sandbox::with_model(&format!("models/{name}"));
            set(&sandbox, "model/config.json", "/transformers_version", json!(version));
            // Every family has this task, and the two versions disagree on some heads' weights.
            sandbox.run(0, "convert model out --no-verify --task feature-extraction");
            let family = lockstep_models::FAMILIES.iter().find(|family| family.model_type == name).unwrap();
            let load = |folder: &str| {
                let path = sandbox.path(folder).display().to_string();
                let description = lockstep_checkpoint::Source { model: path, ..Default::default() }.describe().unwrap();
                let source = TokenizerSource {
                    is_bare: false,
                    files: &description.files,
                    model_config: &description.config,
                    default_class: Some(family.tokenizer.default_class),
                    imposed_class: family.tokenizer.imposed_class,
                    positions: None,
                    lowercase: None,
                };
                source.load_export(None).unwrap().into_tokenizer().unwrap()
            };
            let expected = Fingerprint::of(&load("model")).unwrap();
            for exported in [Tokenizer::from_file(&sandbox.path("out/tokenizer.json")).unwrap(), load("out")] {
                let difference = expected.difference(&exported, Relevance { segments: true, decoding: true });
                assert_eq!(difference.unwrap(), None, "{name} by {version}");
            }
        }
    }
}

#[test]
fn whatever_modules_json_names_exists() {
    let sandbox = Sandbox::with_model("variants/bert-sentence-new");
    fs::remove_dir_all(sandbox.path("model/3_Normalize")).unwrap();
    fs::create_dir(sandbox.path("model/0_Transformer")).unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"] {
        fs::rename(sandbox.path("model").join(name), sandbox.path("model/0_Transformer").join(name)).unwrap();
    }
    set(&sandbox, "model/modules.json", "/0/path", json!("0_Transformer"));
    sandbox.run(0, "convert model out");
    for module in sandbox.json("out/modules.json").as_array().unwrap() {
        assert!(sandbox.path("out").join(module["path"].as_str().unwrap()).join("config.json").is_file(), "{module}");
    }
    let mut weights = sandbox.read("out/2_Dense/model.safetensors");
    assert_eq!(weights, sandbox.read("model/2_Dense/model.safetensors"));

    *weights.last_mut().unwrap() ^= 1;
    sandbox.write("out/2_Dense/model.safetensors", weights);
    assert!(sandbox.run(1, "verify model out").stdout.contains("other weights"));
    // Exports of version 1 have no such file.
    fs::remove_file(sandbox.path("out/2_Dense/model.safetensors")).unwrap();
    assert!(sandbox.run(0, "verify model out").stdout.contains("note: sentence-transformers cannot load"));
}

#[test]
fn a_lost_key_fails_where_its_default_is_another() {
    for (model, file, key) in [
        ("models/llama", "config.json", "num_key_value_heads"),
        ("models/bert", "config.json", "id2label"),
        ("variants/bert-sentence-new", "2_Dense/config.json", "activation_function"),
    ] {
        let sandbox = Sandbox::with_model(model);
        if file != "config.json" {
            set(&sandbox, &format!("model/{file}"), &format!("/{key}"), json!("torch.nn.modules.linear.Identity"));
        }
        sandbox.run(0, "convert model out --no-verify");
        sandbox.edit_json(&format!("out/{file}"), |config| drop(config.as_object_mut().unwrap().remove(key)));
        assert!(sandbox.run(1, "verify model out").stdout.contains(key), "{model}");
    }
}

#[test]
fn the_files_around_onnx_are_checked_however_the_export_is_named() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.run(0, "convert model out --no-verify --layout hub");
    let right = sandbox.read("out/config.json");
    set(&sandbox, "out/config.json", "/id2label/0", json!("other"));
    expect(1, sandbox.command("verify ../../model .").current_dir(sandbox.path("out/onnx")));
    sandbox.write("out/onnx/config.json", right);
    sandbox.run(1, "verify model out");
    sandbox.run(0, "verify model out/onnx");
}

#[test]
fn files_that_stay_in_the_folder_are_checked_with_the_export() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.write("out/added_tokens.json", r#"{"<mine>": 100000}"#);
    assert!(sandbox.run(1, "convert model out").stderr.contains("added_tokens.json"));
    assert!(!sandbox.path("out/model.onnx").exists());

    let sandbox = Sandbox::with_model("models/bert");
    let stdout = sandbox.run(1, r#"convert model model --set id2label=["a","b","c"]"#).stdout;
    assert!(stdout.contains("id2label"), "{stdout}");
}

/// A live check takes our own tokenizer files as they are, and a recording loads them again.
#[test]
fn each_familys_folder_reads_back_as_its_source() {
    for folder in crate::support::folders_in("models") {
        let (sandbox, model) = (Sandbox::new(), folder.display());
        sandbox.run(0, &format!("convert {model} out --no-verify"));
        sandbox.run(0, &format!("record {model} r.safetensors --longest 8"));
        sandbox.run(0, "verify r.safetensors out");
    }
}
