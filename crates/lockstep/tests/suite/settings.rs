//! Every setting of a config is implemented, refused or harmless.
//!
//! `goldens.rs` holds each implemented setting to transformers. These tests hold other spellings to those graphs.

use std::path::Path;

use lockstep_checkpoint::Checkpoint;
use lockstep_interface::Meaning;
use lockstep_models::{Definition, FAMILIES, Request, Treatment, define};
use serde_json::{Value, json};

use crate::support::{self, Sandbox, testdata};

/// As a value, takes the key out of the config.
const ABSENT: &str = "(absent)";
const VERSION_4: &str = "4.57.6";

pub fn with_config(folder: &str, changes: &Value) -> Checkpoint {
    let mut checkpoint = support::open(Path::new(&testdata(folder)), None);
    for (key, value) in changes.as_object().unwrap() {
        if value == ABSENT {
            checkpoint.description.config.remove(key);
        } else {
            checkpoint.description.config.insert(key.clone(), value.clone());
        }
    }
    checkpoint
}

#[track_caller]
pub fn defined(folder: &str, changes: Value) -> Definition {
    match define(&with_config(folder, &changes), &Request::default()) {
        Ok(definition) => definition,
        Err(error) => panic!("{folder} with {changes}: {error}"),
    }
}

#[track_caller]
pub fn graphs(folder: &str, changes: Value) -> String {
    format!("{:?}", defined(folder, changes).graphs)
}

#[track_caller]
pub fn assert_refused(checkpoint: &Checkpoint, request: &Request, named: &[&str]) {
    let Err(error) = define(checkpoint, request) else { panic!("not refused for {named:?}") };
    let message = format!("{error} {}", error.hint().unwrap_or_default());
    assert_eq!(error.kind(), lockstep::ErrorKind::Input, "{message}");
    assert!(named.iter().all(|word| message.contains(word)), "{named:?} in {message}");
}

fn keys_of(model_type: &str) -> Vec<String> {
    let listed = std::fs::read_to_string(testdata(&format!("models/{model_type}/golden-keys.txt"))).unwrap();
    listed.lines().map(String::from).collect()
}

#[test]
fn every_key_that_transformers_reads_is_on_a_list() {
    for family in FAMILIES {
        let mut keys = keys_of(family.model_type);
        assert!(keys.len() > 20, "{}", family.name);
        keys.retain(|key| family.treatment(key).unwrap().is_none());
        assert!(keys.is_empty(), "{} does not list {keys:?}", family.name);
    }
}

#[test]
fn a_key_that_a_family_does_not_read_changes_nothing() {
    let all_keys: Vec<String> = FAMILIES.iter().flat_map(|family| keys_of(family.model_type)).collect();
    for family in FAMILIES {
        let is_unread = |key: &&String| matches!(family.treatment(key).unwrap(), None | Some(Treatment::Harmless));
        let changes: Value = all_keys.iter().filter(is_unread).map(|key| (key.clone(), json!(7))).collect();
        let folder = format!("models/{}", family.model_type);
        assert!(graphs(&folder, changes) == graphs(&folder, json!({})), "{}", family.name);
    }
    for (folder, changes) in [
        ("variants/bert-fill-mask", json!({"embedding_size": 16})),
        ("models/mpnet", json!({"type_vocab_size": 2, "position_embedding_type": "relative_key", "is_causal": true})),
        ("models/modernbert", json!({"rope_theta": 50, "rope_parameters": ABSENT, "transformers_version": VERSION_4})),
        ("models/albert", json!({"is_decoder": true, "add_cross_attention": true})),
        ("models/bart", json!({"normalize_before": true, "static_position_embeddings": true})),
        ("models/llama", json!({"sliding_window": 3, "pruned_heads": {"0": [1]}})),
    ] {
        assert!(graphs(folder, changes) == graphs(folder, json!({})), "{folder}");
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    for (family, changes, named) in [
        ("gpt2", json!({"is_causal": false}), &["is_causal", "cache", "text-generation"][..]),
        ("t5", json!({"is_causal": false}), &["is_causal", "cache"]),
        ("llama", json!({"is_causal": null}), &["is_causal"]),
        ("bert", json!({"is_causal": true}), &["is_causal"]),
        ("bart", json!({"is_causal": true}), &["is_causal"]),
        ("bert", json!({"position_embedding_type": null}), &["position_embedding_type"]),
        ("bert", json!({"per_layer_config": {"0": {"hidden_act": "relu"}}}), &["per_layer_config"]),
        ("bert", json!({"pruned_heads": {"0": [1]}, "transformers_version": VERSION_4}), &["pruned_heads"]),
        ("mpnet", json!({"is_decoder": true, "transformers_version": VERSION_4}), &["is_decoder"]),
        ("bart", json!({"tie_encoder_decoder": true, "transformers_version": VERSION_4}), &["tie_encoder_decoder"]),
        ("mt5", json!({"tie_encoder_decoder": true, "transformers_version": VERSION_4}), &["tie_encoder_decoder"]),
        ("xlnet", json!({"hidden_size": 12}), &["d_head", "hidden_size = 12"]),
        ("xlnet", json!({"num_attention_heads": 2}), &["d_head", "num_attention_heads = 2"]),
        ("mistral", json!({"sliding_window": 0}), &["sliding_window"]),
        ("qwen2", json!({"layer_types": ["full_attention", "sliding_attention"]}), &["use_sliding_window"]),
        ("qwen2", json!({"layer_types": ["full_attention"]}), &["layer_types"]),
        ("qwen2", json!({"rope_scaling": {"rope_type": "linear", "factor": 0}}), &["rope_scaling", "factor"]),
        ("t5", json!({"relative_attention_max_distance": 16}), &["relative_attention_max_distance"]),
        // The message names the spelling that is in force.
        ("gpt2", json!({"num_attention_heads": 5}), &["--set num_attention_heads="]),
    ] {
        assert_refused(&with_config(&format!("models/{family}"), &changes), &Request::default(), named);
    }
}

#[test]
fn an_alias_wins_over_its_key() {
    for (family, changes) in [
        ("t5", json!({"d_kv": 1, "head_dim": 5, "num_heads": 1, "num_attention_heads": 3})),
        ("bart", json!({"encoder_attention_heads": 2, "num_attention_heads": 4})),
        ("bart", json!({"encoder_layers": 9, "num_hidden_layers": 1})),
        ("modernbert", json!({"local_attention": 100, "sliding_window": 4})),
    ] {
        let folder = format!("models/{family}");
        assert!(graphs(&folder, changes) == graphs(&folder, json!({})), "{family}");
    }
}

#[test]
fn rope_scaling_replaces_rope_parameters_whole_unless_it_is_empty() {
    let folder = "variants/qwen2-yarn";
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32});
    let expected = graphs(folder, json!({}));
    assert!(graphs(folder, json!({"rope_scaling": {}})) == expected);
    assert!(graphs(folder, json!({"rope_scaling": yarn, "rope_theta": 500})) == expected);
    // The base inside `rope_parameters` goes with the rest of it.
    let default_base = graphs(folder, json!({"rope_scaling": yarn, "rope_theta": 10000}));
    assert!(graphs(folder, json!({"rope_scaling": yarn})) == default_base && default_base != expected);
}

#[test]
fn the_version_that_saved_a_config_settles_what_4_and_5_read_differently() {
    let linear_in_4 = json!({"type": "linear", "rope_type": "default", "factor": 4.0});
    // Each has a stored variant's graph if transformers 4 saved it.
    for (folder, mut changes, key) in [
        (
            "variants/llama-linear-rope",
            json!({"rope_parameters": ABSENT, "rope_scaling": linear_in_4, "rope_theta": 500}),
            "rope_scaling",
        ),
        ("models/bart", json!({"num_hidden_layers": 12}), "num_hidden_layers"),
        ("models/modernbert", json!({"rope_parameters": ABSENT, "sliding_window": 2}), "sliding_window"),
    ] {
        let expected = graphs(folder, json!({}));
        let in_5 = define(&with_config(folder, &changes), &Request::default());
        assert!(in_5.is_err() || graphs(folder, changes.clone()) != expected, "{folder}");
        changes["transformers_version"] = VERSION_4.into();
        assert!(graphs(folder, changes.clone()) == expected, "{folder}");
        changes["transformers_version"] = ABSENT.into();
        assert_refused(&with_config(folder, &changes), &Request::default(), &[key, "transformers 4", "transformers 5"]);
    }
}

#[test]
fn a_tied_mt5_scales_its_output_only_in_transformers_4() {
    let as_mt5 = |version| {
        let changes = json!({"model_type": "mt5", "tie_word_embeddings": true, "transformers_version": version});
        graphs("models/t5", changes)
    };
    assert!(as_mt5(VERSION_4) == graphs("models/t5", json!({"scale_decoder_outputs": true})));
    assert!(as_mt5("5.0.0") == graphs("models/t5", json!({"scale_decoder_outputs": false})));
    assert!(as_mt5(VERSION_4) != as_mt5("5.0.0"));
}

#[test]
fn an_untied_t5_without_a_head_is_tied_only_by_transformers_5() {
    let mut untied = json!({"tie_word_embeddings": false, "scale_decoder_outputs": ABSENT});
    assert!(graphs("models/t5", untied.clone()) == graphs("models/t5", json!({"scale_decoder_outputs": false})));
    untied["transformers_version"] = VERSION_4.into();
    assert_refused(&with_config("models/t5", &untied), &Request::default(), &["lm_head.weight is missing"]);
}

#[test]
fn an_mt5_without_a_head_is_tied_by_default_in_transformers_5() {
    let as_mt5 = |tied| graphs("models/t5", json!({"model_type": "mt5", "tie_word_embeddings": tied}));
    assert!(as_mt5(json!(ABSENT)) == as_mt5(json!(true)));
}

#[test]
fn a_setting_of_5_in_a_config_of_4_names_both_readings() {
    for (folder, version, key) in [
        ("variants/gpt2-bidirectional", "5.1.0", "is_causal"),
        ("variants/gpt2-scaling", VERSION_4, "scale_attn_weights"),
        ("variants/qwen2-yarn", VERSION_4, "--set rope_parameters=null"),
        // Its stored head differs from the embeddings that the config ties it to.
        ("models/mt5", VERSION_4, "tie_word_embeddings"),
    ] {
        let checkpoint = with_config(folder, &json!({"transformers_version": version}));
        assert_refused(&checkpoint, &Request::default(), &[key, "--set transformers_version=5"]);
    }
    let scaling = "variants/gpt2-scaling";
    assert!(graphs(scaling, json!({"transformers_version": "4.9.0"})) == graphs(scaling, json!({})));
    // With no version, the keys themselves show which is meant.
    for folder in ["variants/gpt2-bidirectional", "variants/qwen2-yarn"] {
        assert!(graphs(folder, json!({"transformers_version": ABSENT})) == graphs(folder, json!({})), "{folder}");
    }
}

#[test]
fn the_facts_have_the_windows_in_use_and_only_real_limits() {
    let facts = |folder| defined(folder, json!({})).interface.facts;
    assert_eq!(facts("models/mistral").windows, [4]);
    assert_eq!(facts("variants/mistral-bidirectional").windows, [5]);
    assert_eq!(facts("models/modernbert").windows, [4]);
    assert_eq!(facts("variants/qwen2-window").windows, [4]);
    assert!(facts("models/qwen2").windows.is_empty() && facts("variants/modernbert-mean").windows.is_empty());
    assert_eq!(facts("variants/deberta-v2-past-its-positions").positions, None);
    assert_eq!(facts("variants/deberta-v2-absolute").positions, Some(142));
}

#[test]
fn each_port_states_its_meaning() {
    for family in FAMILIES {
        let interface = defined(&format!("models/{}", family.model_type), json!({})).interface;
        for port in interface.stages.values().flat_map(|ports| ports.inputs.iter().chain(&ports.outputs)) {
            assert_ne!(port.meaning, Meaning::Opaque, "{}", port.name);
            assert_eq!(port.meaning, Meaning::by_convention(&port.name, interface.task, &interface.facts));
        }
    }
    for (problem_type, meaning) in
        [("regression", Meaning::Scores), ("multi_label_classification", Meaning::SigmoidLogits)]
    {
        let interface = defined("models/bert", json!({"problem_type": problem_type})).interface;
        assert_eq!(interface.outputs().next().unwrap().meaning, meaning);
    }
}

#[test]
fn a_roberta_takes_segments_if_it_has_two_and_its_tokenizer_gives_them() {
    let sandbox = Sandbox::with_model("models/roberta");
    sandbox.edit_json("model/config.json", |config| config["type_vocab_size"] = 2.into());
    sandbox.edit_weights(|name, shape, values| {
        if name.contains("token_type") {
            shape[0] = 2;
            *values = values.repeat(2);
        }
    });
    for (settings, segments) in [
        (json!({}), 0),
        (json!({"tokenizer_class": "RobertaTokenizerFast"}), 0),
        (json!({"tokenizer_class": "BertTokenizer"}), 2),
        (json!({"tokenizer_class": "BertTokenizer", "model_input_names": ["input_ids"]}), 0),
        (json!({"model_input_names": ["input_ids", "token_type_ids"]}), 2),
    ] {
        sandbox.write("model/tokenizer_config.json", settings.to_string());
        let interface = define(&support::open(&sandbox.path("model"), None), &Request::default()).unwrap().interface;
        assert_eq!((interface.facts.segments, interface.takes(&Meaning::SegmentIds)), (segments, segments > 0));
    }

    // The input is checked even if `verify` is not told of the tokenizer that called for it.
    sandbox.run(0, "convert model out --no-verify");
    sandbox.write("model/tokenizer_config.json", "{}");
    sandbox.edit_weights(|name, shape, values| {
        if name.contains("token_type") {
            values[shape[1]] += 1.0;
        }
    });
    assert!(sandbox.run(1, "verify model out --longest 16").stdout.contains("only with a pair"));
}

#[test]
fn labels_in_any_form_pass_their_own_check() {
    for (id2label, expected) in
        [(json!({"0": 0, "1": 1, "2": 2}), ["0", "1", "2"]), (json!({"1": "a", "2": "b", "3": "c"}), ["a", "b", "c"])]
    {
        assert_eq!(defined("models/bert", json!({"id2label": id2label})).interface.facts.labels, expected);
    }
}

// Trained tensors

#[test]
fn only_the_code_that_transformers_has_taken_in_is_accepted() {
    let sandbox = Sandbox::with_model("models/gte");
    let name_class = |class: &str| {
        sandbox.edit_json("model/config.json", |config| {
            (config["model_type"], config["auto_map"]) = ("new".into(), serde_json::json!({"AutoModel": class}));
        });
    };
    name_class("modeling.NewModel");
    sandbox.run(0, "convert model out --longest 8");
    name_class("modeling.NewCausalModel");
    sandbox.refuses("convert model other", &["auto_map"]);
}

#[test]
fn ntk_scaling_is_refused_with_the_settings_that_rotate_alike() {
    let sandbox = Sandbox::with_model("models/gte");
    sandbox.edit_json("model/config.json", |config| {
        config.as_object_mut().unwrap().remove("rope_parameters");
        (config["rope_theta"], config["transformers_version"]) = (20_000.into(), "4.39.1".into());
        config["rope_scaling"] = serde_json::json!({"type": "ntk", "factor": 8.0});
    });
    // Its heads have 6 dimensions, and 8 to the power of 2/6 is 2.
    let [theta, scaling] = ["rope_theta=160000", r#"rope_scaling={"rope_type":"linear","factor":2}"#];
    sandbox.refuses("convert model out", &[theta, scaling]);
    sandbox.run(0, &format!("convert model out --no-verify --set {theta} --set {scaling}"));
}
