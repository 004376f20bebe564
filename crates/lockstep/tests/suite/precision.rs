//! Which rule an export is judged by, and what the rule for smaller types still catches.

use lockstep_onnx::Element;
use lockstep_onnx::proto::Attribute;

use crate::coverage::exported;
use crate::patch::{self, Patch};
use crate::support::Sandbox;

const FILE: &str = "out/model.onnx";

fn disown(sandbox: &Sandbox) {
    patch::edit_model(&sandbox.path(FILE), |model| {
        (model.producer_name, model.metadata_props) = ("other".into(), Vec::new())
    });
}

fn last_line(stdout: &str) -> &str {
    stdout.lines().last().unwrap()
}

#[test]
fn another_tools_precision_follows_from_its_products_and_the_last_line_names_the_rule() {
    for family in ["bert", "gpt2"] {
        for dtype in ["fp32", "fp16", "int8"] {
            let sandbox = exported(&format!("models/{family}"), &format!("--no-verify --dtype {dtype}"));
            disown(&sandbox);
            let stdout = sandbox.run(0, "verify model out --report r.json").stdout;
            assert_eq!(sandbox.json("r.json")["precision"], dtype);
            assert_eq!(last_line(&stdout).contains(&format!("under the {dtype} rule")), dtype != "fp32", "{stdout}");
        }
    }
}

#[test]
fn a_stated_precision_wins_over_the_graph() {
    let sandbox = exported("models/bert", "--no-verify --dtype int8");
    assert!(sandbox.run(1, "verify model out --dtype fp32").stdout.contains("pass --dtype int8"));
    sandbox.run(0, "record model fp32.safetensors");
    assert!(sandbox.run(1, "verify fp32.safetensors out").stdout.contains("the recording states fp32"));
    sandbox.run(0, "verify fp32.safetensors out --dtype int8");
}

#[test]
fn stored_bytes_and_stray_products_never_loosen_the_rule() {
    let sandbox = exported("models/bert", "--no-verify --set layer_norm_eps=1e-4");
    sandbox.write("out/config.json", sandbox.read("model/config.json"));
    disown(&sandbox);
    patch::output(&sandbox.path(FILE), "logits", |patch, x| {
        // Many bytes that nothing reads, many products that nothing reads, and one product that adds nothing.
        patch.constant(Element::Float16, &[512, 512], &vec![0; 1 << 19]);
        let (zeros, half) = (patch.constant(Element::Float16, &[3, 3], &[0; 18]), patch.cast(x, 10));
        let products: Vec<_> = (0..50).map(|_| patch.op("MatMul", &[&half, &zeros])).collect();
        let nothing = patch.cast(&products[0], 1);
        patch.op("Add", &[x, &nothing])
    });
    assert!(sandbox.run(1, "verify model out --report r.json").stdout.contains("does not loosen the rule"));
    assert_eq!(sandbox.json("r.json")["precision"], "fp32");
}

/// The export must pass, and then fail against both the model and a recording once `fault` changes an output.
fn is_caught(sandbox: &Sandbox, dtype: &str, output: &str, fault: impl FnOnce(&mut Patch<'_>, &str) -> String) {
    sandbox.run(0, &format!("convert model out --dtype {dtype}"));
    sandbox.run(0, &format!("record model baseline.safetensors --dtype {dtype}"));
    sandbox.run(0, "verify baseline.safetensors out");
    patch::output(&sandbox.path(FILE), output, fault);
    sandbox.run(1, "verify model out");
    sandbox.run(1, "verify baseline.safetensors out");
}

#[test]
fn an_offset_in_every_embedding_fails() {
    for dtype in ["fp16", "int8"] {
        let sandbox = Sandbox::with_model("variants/bert-feature-extraction");
        is_caught(&sandbox, dtype, "last_hidden_state", |patch, x| patch.add(x, &[1.0]));
    }
}

#[test]
fn a_classifier_that_is_blank_for_long_texts_fails() {
    is_caught(&Sandbox::with_model("models/bert"), "int8", "logits", |patch, x| {
        let (is_long, zero) = (patch.is_longer("input_ids", 1, 100), patch.floats(&[0.0]));
        patch.op("Where", &[&is_long, &zero, x])
    });
}

#[test]
fn two_classes_that_are_swapped_fail_though_the_cosine_holds() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.edit_weights(|name, _, values| match name {
        "classifier.weight" => values.iter_mut().for_each(|value| *value *= 0.1),
        "classifier.bias" => *values = vec![6.0, 4.0, -30.0],
        _ => {}
    });
    is_caught(&sandbox, "int8", "logits", |patch, x| {
        let order = patch.constant(Element::Int64, &[3], bytemuck::cast_slice(&[1_i64, 0, 2]));
        patch.with("Gather", &[x, &order], vec![Attribute::int("axis", 1)])
    });
}

#[test]
fn one_token_that_always_wins_fails() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.grow("vocab_size", 20_000);
    // One token is then clearly the likeliest, and the other's lead hardly moves the cosine.
    sandbox.edit_weights(|name, _, values| {
        if name.ends_with("ln_f.weight") {
            values.iter_mut().for_each(|value| *value *= 20.0);
        }
    });
    let mut bias = vec![0.0; 20_000];
    bias[1234] = 150.0;
    is_caught(&sandbox, "int8", "logits", |patch, x| patch.add(x, &bias));
}

#[test]
fn a_smaller_decoder_does_not_loosen_its_encoders_rule() {
    let sandbox = exported("models/t5", "--no-verify");
    sandbox.run(0, "convert model small --no-verify --dtype int8");
    sandbox.write("out/decoder_model_merged.onnx", sandbox.read("small/decoder_model_merged.onnx"));
    let encoder = sandbox.path("out/encoder_model.onnx");
    patch::edit_model(&encoder, |model| model.producer_name = "other".into());
    sandbox.run(0, "verify model out");
    patch::output(&encoder, "last_hidden_state", |patch, x| patch.add(x, &[0.01]));
    sandbox.run(1, "verify model out");
}
