//! Every setting of a config is implemented, refused or harmless, and no trained tensor is dropped.
//!
//! `goldens.rs` holds each implemented setting to transformers. These tests hold other spellings to those graphs.

use std::path::Path;

use lockstep::Task;
use lockstep_checkpoint::{Checkpoint, Weights};
use lockstep_interface::{Array, Arrays, Backend, Meaning, Stage, names};
use lockstep_models::{Definition, FAMILIES, Request, Treatment, define};
use ndarray::{ArcArray, Array1, Array2, Axis, Ix2, Ix3};
use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{self, Sandbox, testdata};

const WIDTH: usize = 24;
/// As a value, takes the key out of the config.
const ABSENT: &str = "(absent)";
const VERSION_4: &str = "4.57.6";

fn with_config(folder: &str, changes: &Value) -> Checkpoint {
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
fn defined(folder: &str, changes: Value) -> Definition {
    match define(&with_config(folder, &changes), &Request::default()) {
        Ok(definition) => definition,
        Err(error) => panic!("{folder} with {changes}: {error}"),
    }
}

#[track_caller]
fn graphs(folder: &str, changes: Value) -> String {
    format!("{:?}", defined(folder, changes).graphs)
}

#[track_caller]
fn assert_refused(checkpoint: &Checkpoint, request: &Request, named: &[&str]) {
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
        let interface = define(&open(&sandbox), &Request::default()).unwrap().interface;
        assert_eq!((interface.facts.segments, interface.takes(&Meaning::SegmentIds)), (segments, segments > 0));
    }

    // The input is checked even if `verify` is not told of the tokenizer that called for it.
    sandbox.run(0, "convert model out --no-verify");
    sandbox.write("model/tokenizer_config.json", "{}");
    sandbox.edit_weights(|name, _, values| {
        if name.contains("token_type") {
            values[WIDTH] += 1.0;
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

/// A copy of a folder of the test data, with further tensors of random values.
fn with_tensors(source: &str, added: &[(&str, &[usize])]) -> Sandbox {
    let sandbox = Sandbox::with_model(source);
    let stored = Weights::open(&sandbox.path("model/model.safetensors")).unwrap();
    let mut tensors: Vec<_> =
        stored.iter().map(|(name, tensor)| (name, tensor.shape.clone(), tensor.to_vec().unwrap())).collect();
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for &(name, shape) in added {
        let lowest = if name.ends_with("running_var") { 0.5 } else { -1.0 };
        let values = (0..shape.iter().product()).map(|_| random.random_range(lowest..1.0)).collect();
        tensors.push((name, shape.to_vec(), values));
    }
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    sandbox.write("model/model.safetensors", safetensors::serialize(views, None).unwrap());
    sandbox
}

fn open(sandbox: &Sandbox) -> Checkpoint {
    support::open(&sandbox.path("model"), None)
}

fn leaving_out(prefix: &str) -> Request {
    Request { leave_out: vec![prefix.into()], ..Request::default() }
}

fn with_head(head: &str) -> Request {
    Request { heads: vec![head.parse().unwrap()], ..Request::default() }
}

#[test]
fn a_trained_tensor_beside_a_head_is_refused_until_it_is_named() {
    for (source, name, shape, prefix) in [
        ("models/bert", "lstm.weight_ih_l0", &[4, WIDTH][..], "lstm"),
        ("models/bert", "pooler.weight", &[1, WIDTH], "pooler"),
        ("models/bert", "scaler.weight", &[1, WIDTH], "scaler"),
        ("models/bert", "optimizer.weight", &[1, WIDTH], "optimizer"),
        ("models/bert", "cls.weight", &[3, WIDTH], "cls"),
        ("models/bert", "temperature", &[], "temperature"),
        ("models/bert", "crf.transitions", &[3, 3], "crf"),
        ("models/bert", "bert.pooler.attention.weight", &[1, WIDTH], "bert.pooler.attention"),
        ("variants/distilbert-token-classification", "pre_classifier.weight", &[WIDTH, WIDTH], "pre_classifier"),
        ("variants/llama-text-classification", "score.bias", &[3], "score.bias"),
        ("models/gpt2", "lm_head.bias", &[5], "lm_head.bias"),
        ("variants/bert-sentence-old", "linear.weight", &[8, WIDTH], "linear"),
    ] {
        let sandbox = with_tensors(source, &[(name, shape)]);
        let checkpoint = open(&sandbox);
        assert_refused(&checkpoint, &Request::default(), &[name, &format!("--leave-out {prefix}")]);
        let audit = define(&checkpoint, &leaving_out(prefix)).unwrap_or_else(|error| panic!("{name}: {error}")).audit;
        assert!(audit.left_out.iter().any(|left| left == name) && audit.unexpected == [name], "{audit:?}");
    }
}

#[test]
fn transformers_own_tensors_and_a_trainers_are_excused_and_listed() {
    let added: [(&str, &[usize]); 8] = [
        ("cls.predictions.bias", &[5]),
        ("cls.seq_relationship.weight", &[2, WIDTH]),
        ("qa_outputs.weight", &[2, WIDTH]),
        ("bert.embeddings.position_ids", &[1, 142]),
        ("criterion.weight", &[5]),
        ("opt.state.0.exp_avg", &[3]),
        ("opt.state.1.exp_avg", &[3]),
        ("best_loss", &[]),
    ];
    let sandbox = with_tensors("variants/bert-token-classification", &added);
    let audit = define(&open(&sandbox), &Request::default()).unwrap().audit;
    assert!(audit.unexpected.is_empty(), "{audit:?}");
    let mut expected: Vec<_> = added.iter().map(|(name, _)| *name).filter(|name| !name.starts_with("opt")).collect();
    expected.push("opt.*");
    expected.sort();
    assert_eq!(audit.left_out, expected);
}

#[test]
fn any_other_head_of_a_family_may_stand_beside_the_one_exported() {
    for family in FAMILIES {
        for task in family.tasks() {
            let folder = format!("variants/{}-{task}", family.model_type);
            if Path::new(&testdata(&folder)).exists() {
                let trunk = Request { task: Some(Task::FeatureExtraction), ..Request::default() };
                let audit = define(&with_config(&folder, &json!({})), &trunk).unwrap().audit;
                assert!(audit.unexpected.is_empty(), "{folder}: {audit:?}");
            }
        }
    }
}

#[test]
fn a_prefix_that_names_nothing_is_an_error_unless_an_export_stored_it() {
    let sandbox = with_tensors("models/bert", &[("lstm.weight_ih_l0", &[4, WIDTH])]);
    for prefix in ["lst", "", "classifier"] {
        assert_refused(&open(&sandbox), &leaving_out(prefix), &["names no tensor", "lstm.weight_ih_l0"]);
    }
    sandbox.run(0, "convert model out --leave-out lstm --no-verify");
    sandbox.run(0, "verify model out --longest 8 --report report.json");
    assert_eq!(sandbox.json("report.json")["left_out"], json!(["lstm.weight_ih_l0"]));
    sandbox.run(0, "verify @models/bert out --longest 8");
    sandbox.refuses("verify @models/bert out --leave-out lstm", &["names no tensor"]);

    // The export is right for all that we know, so it is the reference that is refused.
    sandbox.run(0, "convert @models/bert plain --no-verify");
    sandbox.refuses("verify model plain", &["lstm.weight_ih_l0"]);
}

#[test]
fn another_tools_export_is_not_blamed_for_a_layer_that_the_reference_lacks() {
    let sandbox = with_tensors("variants/bert-feature-extraction", &[("linear.weight", &[WIDTH, WIDTH])]);
    let checkpoint = open(&sandbox);
    let Definition { interface, graphs, .. } = define(&checkpoint, &with_head("output=linear:tokens")).unwrap();
    // Without our metadata, its one output has the shape of the trunk's.
    std::fs::create_dir(sandbox.path("theirs")).unwrap();
    let options = lockstep_convert::Options::default();
    lockstep_convert::write(
        &interface,
        &graphs,
        &checkpoint.weights,
        &options,
        &Default::default(),
        &sandbox.path("theirs"),
    )
    .unwrap();
    sandbox.refuses("verify model theirs", &["linear.weight", "--head"]);
    sandbox.run(0, "verify model theirs --head output=linear:tokens --longest 8");
}

#[test]
fn a_config_without_layers_is_named_rather_than_the_missing_trunk() {
    // GPT-2's tensors have no BERT layer either.
    let checkpoint = with_config("models/gpt2", &json!({"model_type": "bert", "num_hidden_layers": 0}));
    assert_refused(&checkpoint, &Request::default(), &["num_hidden_layers = 0"]);
}

#[test]
fn a_head_that_skips_a_layer_is_refused() {
    let roberta = with_config("models/roberta", &json!({}));
    assert_refused(&roberta, &with_head("logits=classifier.out_proj:cls"), &["classifier.dense.weight"]);
    let sandbox = with_tensors("models/bert", &[("out.weight", &[2, WIDTH])]);
    assert_refused(&open(&sandbox), &with_head("logits=out:cls"), &["classifier.weight"]);
    assert_refused(&roberta, &with_head("logits=classifier.dense,tahn,classifier.out_proj:cls"), &["tahn"]);
    assert_refused(&roberta, &with_head("input_ids=classifier.dense,tanh,classifier.out_proj:cls"), &["input_ids"]);

    let whole = define(&roberta, &with_head("logits=classifier.dense,tanh,dropout,classifier.out_proj:cls")).unwrap();
    assert!(format!("{:?}", whole.graphs) == graphs("models/roberta", json!({})));
    assert_eq!(whole.interface.outputs().next().unwrap().meaning, Meaning::Scores);
}

#[test]
fn a_chain_computes_its_layers_norms_and_activations_in_turn() {
    let added: [(&str, &[usize]); 10] = [
        ("head.0.weight", &[6, WIDTH]),
        ("head.0.bias", &[6]),
        ("head.1.weight", &[6]),
        ("head.1.bias", &[6]),
        ("head.3.weight", &[6]),
        ("head.3.bias", &[6]),
        ("head.3.running_mean", &[6]),
        ("head.3.running_var", &[6]),
        ("head.4.weight", &[6]),
        ("head.5.weight", &[3, 6]),
    ];
    let sandbox = with_tensors("variants/bert-feature-extraction", &added);
    let checkpoint = open(&sandbox);
    let head = "scores=head.0,head.1@0.1,relu,head.3,head.4@rms,head.5,normalize:cls";
    assert_refused(&checkpoint, &with_head(&head.replace("@rms", "")), &["head.4@layer or head.4@rms"]);

    let ids = |values: [i64; 6]| Array::I64(ArcArray::from_shape_vec(vec![2, 3], values.into()).unwrap());
    let inputs = Arrays::from([
        (names::INPUT_IDS.into(), ids([9, 10, 11, 12, 13, 14])),
        (names::ATTENTION_MASK.into(), ids([1; 6])),
        (names::TOKEN_TYPE_IDS.into(), ids([0; 6])),
    ]);
    let run = |request: &Request, output: &str| {
        let graphs = define(&checkpoint, request).unwrap().graphs;
        support::libtorch(&graphs, &checkpoint.weights).run(Stage::Whole, &inputs).unwrap()[output].to_f32()
    };
    let vector = |name: &str| Array1::from(checkpoint.weights.get(name).unwrap().to_vec().unwrap());
    let matrix = |name: &str, rows: usize, columns: usize| vector(name).into_shape_with_order((rows, columns)).unwrap();
    let row_means = |x: &Array2<f32>| x.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1));

    let hidden = run(&Request::default(), names::LAST_HIDDEN_STATE).into_dimensionality::<Ix3>().unwrap();
    let x = hidden.index_axis(Axis(1), 0).dot(&matrix("head.0.weight", 6, WIDTH).t()) + vector("head.0.bias");
    let centred = &x - row_means(&x);
    let x = &centred / (row_means(&centred.pow2()) + 0.1).sqrt() * vector("head.1.weight") + vector("head.1.bias");
    let x =
        (x.mapv(|value| value.max(0.0)) - vector("head.3.running_mean")) / (vector("head.3.running_var") + 1e-5).sqrt();
    let x = x * vector("head.3.weight") + vector("head.3.bias");
    let x = &x / (row_means(&x.pow2()) + 1e-5).sqrt() * vector("head.4.weight");
    let x = x.dot(&matrix("head.5.weight", 3, 6).t());
    let expected = &x / (row_means(&x.pow2()) * 3.0).sqrt();
    let actual = run(&with_head(head), "scores").into_dimensionality::<Ix2>().unwrap();
    assert!((&actual - &expected).iter().all(|error| error.abs() < 1e-5), "{actual} is not {expected}");

    let tokens = head.replace(":cls", ":tokens");
    for flags in ["", "--optimize", "--dtype fp16"] {
        sandbox.run(0, &format!("convert model out --longest 8 --head {tokens} {flags}"));
    }
    sandbox.run(0, "verify model out --longest 8");
}

#[test]
fn a_head_that_version_1_stored_still_reads() {
    let stored = json!({"heads": [{"name": "tags", "prefix": "slots", "input": "tokens"}]});
    assert_eq!(serde_json::from_value::<Request>(stored).unwrap(), with_head("tags=slots.weight:tokens"));
}

proptest! {
    #![proptest_config(support::seeded(24))]

    #[test]
    fn a_layer_whose_name_only_resembles_an_excused_one_is_refused(
        name in "(my_|net\\.)?(pooler|cls|lm_head|optimizer|scaler|scheduler|callbacks|loss)(2|_net|\\.proj)?\\.weight",
    ) {
        let sandbox = with_tensors("models/bert", &[(&name, &[2, WIDTH])]);
        assert_refused(&open(&sandbox), &Request::default(), &[&name]);
    }
}
