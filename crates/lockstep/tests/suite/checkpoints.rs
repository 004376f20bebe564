//! Each form of checkpoint gives the same export as a tidy folder.

use lockstep_checkpoint::Weights;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::{self, Sandbox, expect, testdata};

/// The weights and the graph, apart from the names that wrappers change.
fn essence(sandbox: &Sandbox, out: &str) -> (usize, Vec<Vec<u8>>) {
    let graph = lockstep_onnx::read(&sandbox.path(out).join("model.onnx")).unwrap().graph.unwrap();
    (graph.node.len(), graph.initializer.iter().map(|tensor| tensor.raw_data.as_deref().unwrap().to_vec()).collect())
}

#[test]
fn every_way_to_save_a_model_gives_the_same_export() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @checkpoints tidy --no-verify");
    for (at, file) in [
        "before-1.6.bin",
        "whole-module.pth",
        "lightning.ckpt",
        "deepspeed.pt",
        "gamma-beta.bin",
        "strided.bin",
        "shared-storage.bin",
        "bf16.weights",
        "shards.index.json",
        "traced.pt",
        "averaged.pt --prefix ema",
    ]
    .into_iter()
    .enumerate()
    {
        let stderr = sandbox.run(0, &format!("convert @checkpoints/{file} out{at}")).stderr;
        assert!(essence(&sandbox, &format!("out{at}")) == essence(&sandbox, "tidy"), "{file}");
        assert_eq!(stderr.contains("warning"), file.contains("averaged"), "{file}: {stderr}");
    }
    assert!(!sandbox.path("a-pickle-ran-code").exists());
}

#[test]
fn a_training_runs_folder_is_searched() {
    let file = |name: &str| std::fs::read(testdata(&format!("checkpoints/{name}"))).unwrap();
    let sandbox = Sandbox::new();
    for run in ["trainer", "deepspeed"] {
        ["config.json", "vocab.txt"].into_iter().for_each(|name| sandbox.write(&format!("{run}/{name}"), file(name)));
    }
    sandbox.write("deepspeed/latest", "global_step9\n");
    sandbox.write("deepspeed/global_step9/mp_rank_00_model_states.pt", file("deepspeed.pt"));
    sandbox.write("deepspeed/global_step9/zero_pp_rank_0_mp_rank_00_optim_states.pt", file("list.pt"));
    sandbox.write("trainer/checkpoint-5/best.anything", file("strided.bin"));
    sandbox.write("trainer/checkpoint-5/optimizer.pt", file("list.pt"));
    for run in ["trainer", "deepspeed"] {
        sandbox.run(0, &format!("convert {run} {run}-out --no-verify"));
        assert!(sandbox.path(&format!("{run}-out/tokenizer.json")).exists());
    }
    sandbox.write("trainer/checkpoint-6/model.safetensors", file("model.safetensors"));
    sandbox.refuses("convert trainer out", &["checkpoint-5", "checkpoint-6"]);
}

#[test]
fn two_trunks_are_named_with_the_flag_that_picks_one() {
    Sandbox::new().refuses("convert @checkpoints/averaged.pt out", &["ema.bert", "plain.bert", "--prefix"]);
}

#[test]
fn an_archives_own_forward_can_be_the_reference() {
    let sandbox = Sandbox::new();
    assert!(sandbox.run(0, "convert @checkpoints/traced.pt out --archive-forward").stdout.contains("own forward"));
    // The same weights, but a forward that our definition does not describe.
    sandbox.run(0, "verify @checkpoints/traced-shifted.pt out");
    sandbox.run(1, "verify @checkpoints/traced-shifted.pt out --archive-forward");
}

#[test]
fn an_archive_is_read_in_place_with_its_buffers_and_needs_no_temporary_folder() {
    let weights = Weights::open(testdata("checkpoints/traced.pt").as_ref()).unwrap();
    assert_eq!(weights.require("model.bert.embeddings.position_ids").unwrap().shape, [1, 32]);
    let (file, _) = weights.require("model.classifier.weight").unwrap().place().unwrap();
    assert!(file.ends_with("traced.pt"));

    let sandbox = Sandbox::new();
    expect(0, sandbox.command("convert @checkpoints/traced.pt out --no-verify").env("TMPDIR", sandbox.path("absent")));
}

#[test]
fn the_config_may_name_the_weights_file() {
    let sandbox = Sandbox::with_model("checkpoints");
    sandbox.edit_json("model/config.json", |config| config["transformers_weights"] = "other.safetensors".into());
    sandbox.refuses("convert model out", &["transformers_weights", "other.safetensors"]);
    sandbox.write("model/other.safetensors", sandbox.read("model/model.safetensors"));
    let weights = support::open(&sandbox.path("model"), None).weights;
    assert!(weights.iter().all(|(_, tensor)| tensor.place().unwrap().0.ends_with("other.safetensors")));
}

#[test]
fn a_config_may_have_the_numbers_that_only_python_writes() {
    let sandbox = Sandbox::with_model("models/bert");
    let config = String::from_utf8(sandbox.read("model/config.json")).unwrap();
    sandbox
        .write("model/config.json", config.replacen('{', r#"{"best_loss": NaN, "limits": [-Infinity, Infinity],"#, 1));
    sandbox.run(0, "convert model out --no-verify");
}

#[test]
fn a_home_made_module_exports_its_trunk_or_the_heads_that_are_named() {
    let sandbox = Sandbox::new();
    let trunk = "convert @checkpoints/home-made.pt out --task feature-extraction";
    assert!(sandbox.run(0, trunk).stderr.contains("crf.transitions, intent.bias, intent.weight, slots.weight"));
    let heads = "--head intents=intent:pooler --head tags=slots:tokens --head mean=slots:mean --head first=slots:cls";
    assert!(
        sandbox
            .run(0, &format!("convert @checkpoints/home-made.pt out {heads} --leave-out crf"))
            .stderr
            .contains("export: crf.transitions\n")
    );
    let stdout = sandbox.run(0, "inspect out").stdout;
    assert!(
        stdout.contains("intents: float32[batch_size, 3]")
            && stdout.contains("tags: float32[batch_size, sequence_length, 5]"),
        "{stdout}"
    );
    sandbox.run(0, "verify @checkpoints/home-made.pt out");
    sandbox.refuses("convert @checkpoints/home-made.pt out --head a=absent:cls", &["absent.weight"]);
}

#[test]
fn googles_config_and_the_tensors_settle_the_task_and_the_sizes() {
    let sandbox = Sandbox::with_model("variants/bert-question-answering");
    sandbox.edit_json("model/config.json", |config| {
        config.as_object_mut().unwrap().retain(|key, _| !["model_type", "architectures"].contains(&key.as_str()));
        config["vocab_size"] = 30522.into();
    });
    std::fs::rename(sandbox.path("model/config.json"), sandbox.path("model/bert_config.json")).unwrap();
    let flags = "--sequence-length 32 --rename attention_mask=input_mask --rename start_logits=output_start_logits";
    sandbox.run(0, &format!("convert model/model.safetensors out --tokenizer @models/bert/vocab.txt {flags}"));
    assert!(sandbox.run(0, "inspect out/model.onnx").stdout.contains("output_start_logits: float32[batch_size, 32]"));
    let config = sandbox.json("out/config.json");
    assert!(config["model_type"] == "bert" && config["vocab_size"].as_u64() < Some(200), "{config}");
}

#[test]
fn a_base_models_config_does_not_hide_a_tuned_head() {
    let sandbox = Sandbox::new();
    for (variant, task) in
        [("models/bert", "text-classification"), ("variants/bert-token-classification", "token-classification")]
    {
        let stdout = sandbox.run(0, &format!("inspect @{variant} --config @variants/bert-fill-mask")).stdout;
        assert!(stdout.contains(&format!("task: {task}\n")), "{stdout}");
    }
    sandbox.refuses("convert @models/bert out --set architectures=[\"BertForMine\"]", &["BertForMine", "--head"]);
}

#[test]
fn other_adapter_kinds_are_refused_by_name() {
    for (key, value) in
        [("peft_type", "IA3".into()), ("use_dora", true.into()), ("init_lora_weights", serde_json::json!("pissa"))]
    {
        let sandbox = Sandbox::with_model("variants/bert-lora");
        sandbox.edit_json("model/adapter_config.json", |config| config[key] = value);
        sandbox.refuses("convert model out --base @models/bert", &[key]);
    }
    Sandbox::new().refuses("convert @variants/bert-lora out --base @models/distilbert", &["no such weight", "--base"]);
}

#[test]
fn an_unknown_sentence_module_is_refused_and_the_folders_settings_carry_over() {
    let sandbox = Sandbox::with_model("variants/bert-sentence-new");
    sandbox.run(0, "convert model out --layout hub");
    assert_eq!(sandbox.json("out/config_sentence_transformers.json")["prompts"]["query"], "query: ");
    assert_eq!(sandbox.json("out/tokenizer_config.json")["model_max_length"], 140);
    assert!(sandbox.run(0, "inspect out/onnx/model.onnx").stdout.contains("last_hidden_state: float32"));
    sandbox.run(0, "verify model out");
    sandbox.edit_json("model/modules.json", |modules| modules[3]["type"] = "sentence_transformers.models.LSTM".into());
    sandbox.refuses("convert model out", &["LSTM"]);
}

#[test]
fn a_matrix_of_several_bands_is_transposed_and_multiplied_whole() {
    for (source, flags) in [("variants/gpt2-untied", "--last-logits"), ("variants/bert-fill-mask", "")] {
        let sandbox = Sandbox::with_model(source);
        sandbox.grow("vocab_size", 200_003);
        sandbox.run(0, &format!("convert model out --longest 8 {flags}"));
    }
}

#[test]
fn the_reference_reads_every_float_type_at_any_offset() {
    type Encode = fn(f32) -> Vec<u8>;
    let types: [(Dtype, Encode); 4] = [
        (Dtype::F16, |value| half::f16::from_f32(value).to_le_bytes().into()),
        (Dtype::BF16, |value| half::bf16::from_f32(value).to_le_bytes().into()),
        (Dtype::F32, |value| value.to_le_bytes().into()),
        (Dtype::F64, |value| f64::from(value).to_le_bytes().into()),
    ];
    let sandbox = Sandbox::with_model("models/gpt2");
    let original = sandbox.read("model/model.safetensors");
    let tensors = SafeTensors::deserialize(&original).unwrap().tensors();
    for (dtype, encode) in types {
        let data = |tensor: &TensorView<'_>| {
            bytemuck::pod_collect_to_vec(tensor.data()).into_iter().flat_map(encode).collect()
        };
        let data: Vec<Vec<u8>> = tensors.iter().map(|(_, tensor)| data(tensor)).collect();
        let views = tensors
            .iter()
            .zip(&data)
            .map(|((name, tensor), data)| (name, TensorView::new(dtype, tensor.shape().into(), data).unwrap()));
        let aligned = safetensors::serialize(views, None).unwrap();
        let (header, _) = SafeTensors::read_metadata(&aligned).unwrap();
        let shifted =
            [&(header as u64 + 1).to_le_bytes(), &aligned[8..8 + header], b" ", &aligned[8 + header..]].concat();
        let [first, second] = [aligned, shifted].map(|bytes| {
            sandbox.write("model/model.safetensors", bytes);
            sandbox.run(0, "convert model out --longest 8").stdout
        });
        assert_eq!(first, second, "{dtype}");
    }
}
