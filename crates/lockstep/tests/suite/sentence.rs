//! sentence-transformers folders and PEFT adapters.

use lockstep_checkpoint::{Checkpoint, Source, Weights};
use lockstep_interface::{Array, Arrays, Backend, Stage, names};
use ndarray::{ArcArray, ArrayD, Axis, Slice};
use proptest::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{self, Sandbox, testdata};

const SENTENCE_MODEL: &str = "variants/bert-sentence-new";
const TRANSFORMER: &str = "model/sentence_bert_config.json";
const WHOLE_MODEL: &str = "model/config_sentence_transformers.json";
const POOLING: &str = "model/1_Pooling/config.json";
const DENSE: &str = "model/2_Dense/config.json";
const ADAPTER: &str = "model/adapter_config.json";

fn set(sandbox: &Sandbox, file: &str, key: &str, value: Value) {
    sandbox.edit_json(file, |settings| settings[key] = value);
}

fn open(sandbox: &Sandbox) -> Checkpoint {
    support::open(&sandbox.path("model"), None)
}

/// One of the outputs of `model` for a short text.
fn output(sandbox: &Sandbox, request: &lockstep_models::Request, name: &str) -> ArrayD<f32> {
    let checkpoint = open(sandbox);
    let definition = lockstep_models::define(&checkpoint, request).unwrap();
    let row = |values: Vec<i64>| Array::I64(ArcArray::from_shape_vec(vec![1, 4], values).unwrap());
    let inputs = Arrays::from([
        (names::INPUT_IDS.into(), row(vec![2, 40, 50, 3])),
        (names::ATTENTION_MASK.into(), row(vec![1; 4])),
    ]);
    let outputs = support::libtorch(&definition.graphs, &checkpoint.weights).run(Stage::Whole, &inputs).unwrap();
    outputs[name].to_f32().into_owned()
}

fn embedding(sandbox: &Sandbox) -> ArrayD<f32> {
    output(sandbox, &Default::default(), names::SENTENCE_EMBEDDING)
}

#[test]
fn truncate_dim_keeps_the_start_of_the_normalised_embedding() {
    let sandbox = Sandbox::with_model(SENTENCE_MODEL);
    let whole = embedding(&sandbox);
    for (truncate_dim, kept) in [(3, 3), (-2, 5), (100, 7)] {
        set(&sandbox, WHOLE_MODEL, "truncate_dim", truncate_dim.into());
        assert_eq!(embedding(&sandbox), whole.slice_axis(Axis(1), Slice::from(..kept)), "{truncate_dim}");
    }
    set(&sandbox, WHOLE_MODEL, "truncate_dim", 3.into());
    sandbox.run(0, "convert model out --longest 8");
    assert!(sandbox.run(0, "inspect out").stdout.contains("sentence_embedding: float32[batch_size, 3]"));
}

#[test]
fn modality_config_chooses_the_layer_that_is_pooled() {
    let sandbox = Sandbox::with_model(SENTENCE_MODEL);
    let with_layers =
        lockstep_models::Request { outputs: vec![lockstep_models::Extra::HiddenStates], ..Default::default() };
    let layer = output(&sandbox, &with_layers, "hidden_states.1");
    let from_last_layer = embedding(&sandbox);
    let text = json!({"method": "forward", "method_output_name": ["hidden_states", -2]});
    set(&sandbox, TRANSFORMER, "modality_config", json!({"text": text}));
    assert_eq!(output(&sandbox, &Default::default(), names::TOKEN_EMBEDDINGS), layer);
    assert_ne!(embedding(&sandbox), from_last_layer);
    sandbox.run(0, "convert model out --longest 8 --optimize");
}

#[test]
fn the_transformers_settings_override_the_config_under_each_of_their_names() {
    for name in lockstep_checkpoint::sentence::TRANSFORMER_SETTINGS_NAMES {
        let sandbox = Sandbox::with_model(SENTENCE_MODEL);
        sandbox.write(TRANSFORMER, "{}");
        let settings = json!({"config_args": {"hidden_act": "relu"}, "config_kwargs": {"hidden_act": "tanh"}});
        sandbox.write(&format!("model/{name}"), settings.to_string());
        let description = open(&sandbox).description;
        assert_eq!(description.config["hidden_act"], "relu");
        assert!(description.files["sentence_bert_config.json"].ends_with(name));
    }
}

#[test]
fn an_override_that_transformers_may_ignore_is_left_to_the_user() {
    let sandbox = Sandbox::with_model(SENTENCE_MODEL);
    set(&sandbox, TRANSFORMER, "config_kwargs", json!({"use_cache": false, "is_causal": false}));
    sandbox.refuses("convert model out", &["config_kwargs", "--set is_causal="]);
    sandbox.run(0, "convert model out --no-verify --set is_causal=false");
}

#[test]
fn a_sentence_setting_that_is_not_implemented_is_refused_by_name() {
    for (file, key, value) in [
        (WHOLE_MODEL, "truncate_dim", json!(0)),
        (WHOLE_MODEL, "model_type", json!("CrossEncoder")),
        (TRANSFORMER, "modality_config", json!({"text": {"method": "forward", "method_output_name": "pooler_output"}})),
        (TRANSFORMER, "module_output_name", json!("sentence_embedding")),
        (TRANSFORMER, "model_args", json!({"variant": "fp16"})),
        (TRANSFORMER, "of_a_later_release", json!(true)),
        (POOLING, "pooling_mode", json!("median")),
        (DENSE, "activation_function", json!("my_package.ReLU")),
        (DENSE, "module_input_name", json!("token_embeddings")),
    ] {
        let sandbox = Sandbox::with_model(SENTENCE_MODEL);
        set(&sandbox, file, key, value);
        sandbox.refuses("convert model out", &[key, file.trim_start_matches("model/")]);
    }
    let sandbox = Sandbox::with_model(SENTENCE_MODEL);
    std::fs::remove_file(sandbox.path(DENSE)).unwrap();
    sandbox.refuses("convert model out", &["2_Dense/config.json"]);
}

#[test]
fn settings_that_change_no_embedding_refuse_nothing() {
    let sandbox = Sandbox::with_model(SENTENCE_MODEL);
    let before = embedding(&sandbox);
    set(&sandbox, WHOLE_MODEL, "prompts", json!({"query": "", "document": null}));
    set(&sandbox, POOLING, "include_prompt", false.into());
    set(&sandbox, TRANSFORMER, "model_kwargs", json!({"attn_implementation": "eager"}));
    set(&sandbox, WHOLE_MODEL, "never_read", 1.into());
    set(&sandbox, DENSE, "never_read", 1.into());
    assert_eq!(embedding(&sandbox), before);
}

#[test]
fn the_files_beside_the_weights_are_sorted_by_what_they_hold() {
    let sandbox = Sandbox::with_model(SENTENCE_MODEL);
    let heads = ["colbert_linear.pt", "model_head.pkl", "sparse_linear.pt"];
    let others = ["pytorch_model.bin", "rust_model.ot", "tf_model.h5", "training_args.bin", "random_states_0.pkl"];
    let templates = ["chat_template.jinja", "additional_chat_templates/tools.jinja"];
    for name in [&heads[..], &others, &templates].concat() {
        sandbox.write(&format!("model/{name}"), "");
    }
    let Checkpoint { description, unread_files, .. } = open(&sandbox);
    assert_eq!(unread_files, heads);
    assert_eq!(Vec::from_iter(description.module_files.keys()), ["2_Dense/model.safetensors"]);
    assert!(templates.iter().all(|name| description.files.contains_key(*name)), "{:?}", description.files);
}

/// A tensor of an adapter that a test makes up. Its elements are `first`, `first + 1` and so on.
struct Counting {
    name: String,
    shape: Vec<usize>,
    first: f32,
}

fn counting(name: &str, shape: &[usize], first: f32) -> Counting {
    Counting { name: format!("base_model.model.{name}"), shape: shape.into(), first }
}

impl Counting {
    fn values(&self) -> Vec<f32> {
        (0..self.shape.iter().product()).map(|index: usize| self.first + index as f32).collect()
    }
}

/// An adapter as `model`, on the test data's `base`.
fn adapter(base: &str, settings: Value, tensors: &[Counting]) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write(ADAPTER, settings.to_string());
    set(&sandbox, ADAPTER, "peft_type", "LORA".into());
    set(&sandbox, ADAPTER, "base_model_name_or_path", testdata(base).into());
    let values: Vec<_> = tensors.iter().map(Counting::values).collect();
    let views = tensors.iter().zip(&values).map(|(tensor, values)| {
        (&tensor.name, TensorView::new(Dtype::F32, tensor.shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    sandbox.write("model/adapter_model.safetensors", safetensors::serialize(views, None).unwrap());
    sandbox
}

fn values(weights: &Weights, name: &str) -> Vec<f32> {
    weights.require(name).unwrap().to_vec().unwrap()
}

#[test]
fn an_adapter_of_the_bare_trunk_replaces_norms_that_are_stored_as_gamma_and_beta() {
    let tensors = [
        counting("embeddings.LayerNorm.weight", &[8], 1.0),
        counting("embeddings.LayerNorm.bias", &[8], 20.0),
        counting("encoder.layer.0.attention.self.query.lora_A.weight", &[1, 8], 0.0),
        counting("encoder.layer.0.attention.self.query.lora_B.weight", &[8, 1], 0.0),
    ];
    let settings = json!({"r": 1, "target_modules": ["query"], "modules_to_save": ["embeddings.LayerNorm"]});
    let sandbox = adapter("checkpoints/gamma-beta.bin", settings, &tensors);
    let merged = open(&sandbox).weights;
    assert_eq!(values(&merged, "bert.embeddings.LayerNorm.gamma"), tensors[0].values());
    assert_eq!(values(&merged, "bert.embeddings.LayerNorm.beta"), tensors[1].values());
    let base = Weights::open(testdata("checkpoints/gamma-beta.bin").as_ref()).unwrap();
    assert_eq!(merged.iter().count(), base.iter().count());
}

#[test]
fn the_trained_copy_of_resized_embeddings_counts_and_not_the_original() {
    let shape = [300, 24];
    let tensors = |second_copy: f32| {
        let module = |module: &str, first: f32| {
            [
                counting(&format!("{module}.weight"), &shape, first),
                counting(&format!("{module}.modules_to_save.weight"), &shape, first + second_copy),
                counting(&format!("{module}.original_module.weight"), &shape, 0.0),
            ]
        };
        module("model.embed_tokens", 1.0).into_iter().chain(module("lm_head", 2.0)).collect::<Vec<_>>()
    };
    let settings = json!({"task_type": "CAUSAL_LM", "modules_to_save": ["embed_tokens", "lm_head"]});
    let sandbox = adapter("models/qwen2", settings.clone(), &tensors(0.0));
    let merged = open(&sandbox).weights;
    assert_eq!(["model.embed_tokens.weight", "lm_head.weight"].map(|name| values(&merged, name)[0]), [1.0, 2.0]);
    sandbox.run(0, "convert model out --no-verify");
    assert_eq!(sandbox.json("out/config.json")["vocab_size"], 300);
    adapter("models/qwen2", settings, &tensors(5.0)).refuses("convert model out", &["two different values"]);
}

#[test]
fn trained_tokens_reach_a_tied_head() {
    let rows =
        |module: &str, first| counting(&format!("{module}.token_adapter.trainable_tokens_delta"), &[1, 24], first);
    let settings = json!({"task_type": "CAUSAL_LM", "trainable_token_indices": [9]});
    let sandbox = adapter("models/qwen2", settings.clone(), &[rows("model.embed_tokens", 1.0)]);
    sandbox.run(0, "convert model out --no-verify");
    let apart = adapter("models/qwen2", settings, &[rows("model.embed_tokens", 1.0), rows("lm_head", 2.0)]);
    apart.refuses("convert model out", &["tied"]);
}

#[test]
fn a_tensor_that_peft_would_drop_or_scale_otherwise_is_refused() {
    for (key, value) in [
        ("target_modules", json!(["query", "word_embeddings"])),
        ("target_modules", json!(".*query")),
        ("target_modules", json!("^(?!.*(key|value)).*")),
        ("exclude_modules", json!(["value"])),
        ("layers_to_transform", json!([1])),
        ("r", json!(4)),
        ("kasa_config", json!({})),
        ("ensure_weight_tying", json!(true)),
    ] {
        let sandbox = Sandbox::with_model("variants/bert-lora");
        set(&sandbox, ADAPTER, key, value);
        sandbox.refuses("convert model out --base @models/bert", &[&format!("{key} = ")]);
    }
    let sandbox = Sandbox::with_model("variants/bert-lora");
    set(&sandbox, ADAPTER, "target_modules", "^(?!.*(key|dense)).*".into());
    sandbox.run(0, "inspect model --base @models/bert");
    let scale = counting("h.0.attn.c_attn.lora_magnitude_vector", &[72], 1.0);
    adapter("models/gpt2", json!({}), &[scale]).refuses("convert model out", &["lora_magnitude_vector"]);
}

#[test]
fn an_unknown_key_is_refused_only_if_a_later_peft_may_read_it() {
    let sandbox = Sandbox::with_model("variants/bert-lora");
    set(&sandbox, ADAPTER, "use_something_new", true.into());
    sandbox.run(0, "inspect model --base @models/bert");
    set(&sandbox, ADAPTER, "peft_version", "1.0.0".into());
    sandbox.refuses("inspect model --base @models/bert", &["use_something_new"]);
}

#[test]
fn a_square_conv1d_is_transposed_whatever_fan_in_fan_out_says() {
    let module = "transformer.h.0.attn.c_proj";
    let tensors = [
        counting(&format!("{module}.lora_A.weight"), &[1, 24], 1.0),
        counting(&format!("{module}.lora_B.weight"), &[24, 1], 0.0),
    ];
    let settings = json!({"r": 1, "lora_alpha": 1, "fan_in_fan_out": false});
    let merged = values(&open(&adapter("models/gpt2", settings, &tensors)).weights, &format!("{module}.weight"));
    let base = values(&support::open(testdata("models/gpt2").as_ref(), None).weights, &format!("{module}.weight"));
    // The element at [input, output] gains A[input] * B[output].
    assert_eq!([merged[3], merged[3 * 24]], [base[3] + 3.0, base[3 * 24]]);
}

#[test]
fn an_adapter_beside_a_whole_model_goes_where_the_version_that_saved_it_puts_it() {
    let name = "bert.embeddings.LayerNorm.bias";
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.edit_weights(|own, _, values| values[0] = if own == name { 7.0 } else { values[0] });
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        sandbox
            .write(&format!("model/{file}"), std::fs::read(testdata(&format!("variants/bert-lora/{file}"))).unwrap());
    }
    set(&sandbox, ADAPTER, "base_model_name_or_path", testdata("models/bert").into());
    for (version, is_beside) in [("5.0.0", true), ("4.57.6", false)] {
        set(&sandbox, "model/config.json", "transformers_version", version.into());
        assert_eq!(values(&open(&sandbox).weights, name)[0] == 7.0, is_beside, "{version}");
    }
    set(&sandbox, "model/config.json", "transformers_version", Value::Null);
    sandbox.refuses("convert model out", &["transformers 5", "transformers 4", "--base"]);
    sandbox.run(0, "convert model out --base model --no-verify");
}

#[test]
fn an_adapter_over_a_quantized_base_is_pointed_to_the_flag_that_works() {
    let sandbox = Sandbox::with_model("variants/bert-lora");
    let mut config: Value = lockstep_files::read_json(testdata("models/bert/config.json").as_ref()).unwrap();
    config["quantization_config"] = json!({"quant_method": "bitsandbytes"});
    sandbox.write("small/config.json", config.to_string());
    // Trainers save the base's config with the adapter too.
    sandbox.write("model/config.json", config.to_string());
    set(&sandbox, ADAPTER, "base_model_name_or_path", "small".into());
    sandbox.refuses("convert model out", &["bitsandbytes", "--base"]);
    sandbox.run(0, "convert model out --base @models/bert --no-verify");
    assert!(sandbox.json("out/config.json").get("quantization_config").is_none());
}

proptest! {
    #![proptest_config(support::seeded(24))]

    #[test]
    fn trained_tokens_replace_their_rows_in_any_part_that_is_read(
        tokens in prop::sample::subsequence(Vec::from_iter(0..12_usize), 1..4).prop_shuffle(),
        first in 0..150_usize,
        length in 0..150_usize,
    ) {
        let (module, width) = ("model.embed_tokens", 24);
        let rows = counting(&format!("{module}.token_adapter.trainable_tokens_delta"), &[tokens.len(), width], 9.0);
        let base = Source { model: testdata("models/qwen2"), ..Source::default() }.open().unwrap();
        let mut expected = values(&base.weights, &format!("{module}.weight"));
        for (token, row) in tokens.iter().zip(rows.values().chunks(width)) {
            expected[token * width..][..width].copy_from_slice(row);
        }

        let sandbox = adapter("models/qwen2", json!({"trainable_token_indices": tokens}), &[rows]);
        let merged = open(&sandbox).weights;
        let mut part = vec![0.0; length];
        merged.require(&format!("{module}.weight")).unwrap().reader().unwrap().read(first, &mut part).unwrap();
        prop_assert_eq!(&part[..], &expected[first..][..length]);
    }
}
