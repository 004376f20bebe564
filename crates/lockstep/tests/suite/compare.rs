//! One export held to another, and execution providers.

use lockstep_onnx::proto::Model;

use crate::patch::edit_model;
use crate::support::{Sandbox, folders_in};

/// Changes the first element of a small tensor, which lies in the graph itself.
fn spoil(model: &mut Model, name: &str) {
    let tensors = &mut model.graph.as_mut().unwrap().initializer;
    let tensor = tensors.iter_mut().find(|tensor| tensor.name == name).unwrap();
    let mut bytes = tensor.raw_data.clone().unwrap().to_vec();
    bytes[..4].copy_from_slice(&1.5_f32.to_le_bytes());
    tensor.raw_data = Some(bytes.into());
}

#[test]
fn every_family_agrees_with_itself_at_another_opset_and_optimized() {
    for folder in folders_in("models") {
        let (sandbox, model) = (Sandbox::new(), folder.display());
        sandbox.run(0, &format!("convert {model} old --no-verify"));
        sandbox.run(0, &format!("convert {model} new --no-verify --opset 23 --optimize"));
        let stdout = sandbox.run(0, "compare old new --longest 40 --threads 1").stdout;
        assert!(!stdout.contains("untried"), "{model}: {stdout}");
    }
}

#[test]
fn the_first_value_that_differs_is_named() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert old --no-verify");
    sandbox.run(0, "convert @models/bert new --no-verify --opset 17 --rename logits=scores");
    sandbox.run(0, "compare old new");
    edit_model(&sandbox.path("new/model.onnx"), |model| spoil(model, "bert.encoder.layer.1.intermediate.dense.bias"));
    let stdout = sandbox.run(1, "compare old new").stdout;
    assert!(stdout.contains("first divergence: bert.encoder.layer.1.intermediate.dense,"), "{stdout}");
}

#[test]
fn a_smaller_type_on_either_side_sets_the_rule_and_samples_are_scored() {
    let sandbox = Sandbox::new();
    sandbox.write("dev.tsv", "sentence\tlabel\nthe dog\t0\nthe dog\t1\nthe dog\t2\n");
    sandbox.run(0, "convert @models/bert wide --no-verify");
    sandbox.run(0, "convert @models/bert half --no-verify --dtype fp16");
    for pair in ["wide half", "half wide"] {
        sandbox.run(0, &format!("compare {pair} --samples dev.tsv --report r.json"));
        let report = sandbox.json("r.json");
        assert_eq!(report["precision"], "fp16");
        assert_eq!(report["metrics"]["accuracy"]["onnx"], 1.0 / 3.0);
    }
}

#[test]
fn the_files_beside_the_graph_are_compared() {
    let sandbox = Sandbox::new();
    for folder in ["old", "new"] {
        sandbox.run(0, &format!("convert @models/bert {folder} --no-verify"));
    }
    sandbox.edit_json("new/config.json", |config| config["id2label"]["0"] = "another".into());
    assert!(sandbox.run(1, "compare old new").stdout.contains("id2label"));
}

#[test]
fn an_export_is_recorded() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/gpt2 out --no-verify");
    sandbox.run(0, "record out r.safetensors --longest 40");
    assert!(sandbox.run(0, "verify r.safetensors out").stdout.contains("a recording of out on ONNX Runtime"));
    edit_model(&sandbox.path("out/model.onnx"), |model| spoil(model, "transformer.ln_f.bias"));
    sandbox.run(1, "verify r.safetensors out");
}

#[test]
fn a_checkpoint_is_recorded_for_an_existing_export() {
    let sandbox = Sandbox::new();
    sandbox.run(
        0,
        "convert @models/bert out --no-verify --input-type int32 --rename input_ids=x --task feature-extraction",
    );
    sandbox.run(0, "record @models/bert r.safetensors --export out --longest 16");
    sandbox.run(0, "verify r.safetensors out");
}

#[test]
fn what_cannot_be_compared_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/gpt2 cached --no-verify");
    sandbox.run(0, "convert @models/gpt2 plain --no-verify --task text-generation");
    sandbox.refuses("compare plain cached", &["a cache"]);
    sandbox.refuses("verify cached cached", &["lockstep compare"]);
    sandbox.refuses("compare cached cached --reference transformers", &["--reference"]);
    sandbox.refuses("compare cached cached --set n_layer=1", &["--set"]);
    sandbox.write("nets.py", "");
    sandbox.refuses("record nets.py:build r.safetensors", &["--export"]);
    sandbox.refuses("convert nets.py:build out", &["torch.onnx.export"]);
}

#[test]
fn a_missing_provider_is_never_a_pass_on_the_cpu() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/gpt2 out --no-verify");
    for line in ["verify @models/gpt2 out", "compare out out", "bench out", "generate out --text a"] {
        let stderr = sandbox.run(3, &format!("{line} --provider CUDA")).stderr;
        assert!(stderr.contains("no provider cuda") && stderr.contains("--ort-library"), "{stderr}");
        sandbox.refuses(&format!("{line} --provider-option a=b"), &["--provider"]);
        sandbox.refuses(&format!("{line} --provider abacus"), &["openvino"]);
    }
}

#[test]
fn a_users_own_tokens_are_a_case() {
    use lockstep_interface::{Array, Arrays};
    let sandbox = Sandbox::new();
    let write = |id: i64| {
        let filled = |value| Array::I64(ndarray::ArcArray::from_elem(vec![2, 5], value));
        let inputs = [("input_ids", id), ("attention_mask", 1), ("token_type_ids", 0)];
        let arrays: Arrays = inputs.into_iter().map(|(name, value)| (name.into(), filled(value))).collect();
        sandbox.write("in.safetensors", safetensors::serialize(&arrays, None).unwrap());
    };
    write(7);
    sandbox.run(0, "convert @models/bert out --longest 8 --tensors in.safetensors --report r.json");
    assert_eq!(sandbox.json("r.json")["cases"].as_array().unwrap().last().unwrap()["name"], "in.safetensors");
    write(1 << 40);
    sandbox.refuses("verify @models/bert out --tensors in.safetensors", &["in.safetensors", "ids"]);
    sandbox.write("in.safetensors", "1,2,3");
    sandbox.refuses("verify @models/bert out --tensors in.safetensors", &["in.safetensors", "numpy.savez"]);
}
