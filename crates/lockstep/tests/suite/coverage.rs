//! Faults that only some inputs show, and that the built-in cases or the tables must reach.

use lockstep_onnx::proto::Attribute;

use crate::patch::{self, Patch};
use crate::support::Sandbox;

const DECODER: &str = "out/decoder_model_merged.onnx";

/// With a right export of the model in `out`.
pub fn exported(source: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::with_model(source);
    sandbox.run(0, &format!("convert model out {flags}"));
    sandbox
}

/// What `verify` says of an export whose logits are negated under a condition.
fn failure_when(source: &str, file: &str, condition: impl FnOnce(&mut Patch<'_>) -> String) -> String {
    let sandbox = exported(source, "--no-verify");
    patch::negate_when(&sandbox.path(file), "logits", condition);
    sandbox.run(1, "verify model out").stdout
}

#[test]
fn batches_past_32_rows_are_tried() {
    let stdout = failure_when("models/bert", "out/model.onnx", |patch| patch.is_longer("input_ids", 0, 32));
    assert!(stdout.contains("only with a large batch"), "{stdout}");
}

#[test]
fn long_runs_of_padding_are_tried_on_both_sides() {
    let stdout = failure_when("models/bert", "out/model.onnx", |patch| {
        let real = patch.with("ReduceSum", &["attention_mask"], vec![Attribute::ints("axes", &[1])]);
        let tokens = patch.length("attention_mask", 1);
        let padding = patch.op("Sub", &[&tokens, &real]);
        patch.exceeds(&padding, 50)
    });
    assert!(stdout.contains("only with long right padding and long left padding"), "{stdout}");
}

#[test]
fn a_chunk_is_tried_after_a_long_cache() {
    let stdout = failure_when("models/mistral", "out/model.onnx", |patch| {
        let is_chunk = patch.is_longer("input_ids", 1, 1);
        let is_late = patch.is_longer("past_key_values.0.key", 2, 130);
        patch.op("And", &[&is_chunk, &is_late])
    });
    assert!(stdout.contains("only with the longest"), "{stdout}");
}

#[test]
fn a_decoder_is_as_long_as_the_cap() {
    let stdout = failure_when("models/t5", DECODER, |patch| patch.is_longer("input_ids", 1, 500));
    assert!(stdout.contains("only past 500 tokens"), "{stdout}");
}

#[test]
fn every_segment_is_tried() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.edit_json("model/config.json", |config| config["type_vocab_size"] = 5.into());
    sandbox.edit_weights(|name, shape, values| {
        if name.contains("token_type_embeddings") {
            (shape[0], *values) = (5, values.iter().cycle().take(5 * shape[1]).copied().collect());
        }
    });
    sandbox.run(0, "convert model out");
    patch::negate_when(&sandbox.path("out/model.onnx"), "logits", |patch| {
        let highest = patch.with("ReduceSum", &["token_type_ids"], vec![Attribute::ints("axes", &[1])]);
        let twice_each = patch.int(2 * (1 + 2 + 3 + 4));
        patch.op("Equal", &[&highest, &twice_each])
    });
    assert!(sandbox.run(1, "verify model out").stdout.contains("every segment"));
}

#[test]
fn special_tokens_are_tried_even_in_a_large_vocabulary() {
    let sandbox = Sandbox::with_model("models/bert");
    let vocabulary = String::from_utf8(sandbox.read("model/vocab.txt")).unwrap();
    let mask_id = vocabulary.lines().position(|token| token == "[MASK]").unwrap() as i64;
    sandbox.grow("vocab_size", 50_000);
    sandbox.run(0, "convert model out");
    patch::negate_when(&sandbox.path("out/model.onnx"), "logits", |patch| {
        let id = patch.int(mask_id);
        let is_mask = patch.op("Equal", &["input_ids", &id]);
        let is_mask = patch.cast(&is_mask, 7);
        let count = patch.with("ReduceSum", &[&is_mask], vec![Attribute::ints("axes", &[1])]);
        patch.exceeds(&count, 0)
    });
    sandbox.run(1, "verify model out");
}

#[test]
fn samples_go_through_the_cache() {
    for (source, file, cache) in [
        ("models/gpt2", "out/model.onnx", "past_key_values.0.key"),
        ("models/t5", DECODER, "past_key_values.0.decoder.key"),
    ] {
        let sandbox = exported(source, "--no-verify");
        sandbox.write("texts.txt", "the dog sat\nthe night ferry left\n".repeat(20));
        let verify = "verify model out --samples texts.txt --batch-size 40";
        sandbox.run(0, verify);
        patch::negate_when(&sandbox.path(file), "logits", |patch| {
            let (has_cache, is_large) = (patch.is_longer(cache, 2, 0), patch.is_longer("input_ids", 0, 39));
            patch.op("And", &[&has_cache, &is_large])
        });
        assert!(sandbox.run(1, verify).stdout.contains("only with samples"), "{source}");
    }
}

#[test]
fn one_wrong_row_of_a_table_fails_in_every_type_and_against_a_recording() {
    for dtype in ["fp32", "fp16", "int8"] {
        let sandbox = Sandbox::with_model("models/gpt2");
        sandbox.grow("vocab_size", 5000);
        let flags = format!("--task text-generation --dtype {dtype} --longest 16");
        sandbox.run(0, &format!("convert model out {flags}"));
        sandbox.run(0, &format!("record model baseline.safetensors {flags}"));
        sandbox.run(0, "verify baseline.safetensors out");
        patch::edit_graph(&sandbox.path("out/model.onnx"), |graph| {
            let table = graph.initializer.iter_mut().find(|tensor| tensor.dims == [5000, 24]).unwrap();
            let mut bytes = table.raw_data.take().unwrap().to_vec();
            let row = bytes.len() / 5000;
            bytes[4321 * row..][..row].fill(0);
            table.raw_data = Some(bytes.into());
        });
        for verify in ["verify model out --longest 16", "verify baseline.safetensors out"] {
            let stdout = sandbox.run(1, verify).stdout;
            assert!(stdout.contains("in 1 of 5000 rows, first in row 4321"), "{dtype}: {stdout}");
        }
    }
}

#[test]
fn what_the_cap_leaves_untried_is_said() {
    let sandbox = exported("models/mistral", "--no-verify");
    let stdout = sandbox.run(0, "verify model out --longest 4").stdout;
    assert!(stdout.contains("takes 142 tokens, and none past 4 was tried"), "{stdout}");
    assert!(stdout.contains("window of 5 tokens was not reached"), "{stdout}");
    assert!(!sandbox.run(0, "verify model out").stdout.contains("--longest"));
}

#[test]
fn rows_differ_in_their_segments_and_a_long_case_has_several() {
    let stdout = failure_when("models/bert", "out/model.onnx", |patch| {
        let in_columns = patch.with("ReduceSum", &["token_type_ids"], vec![Attribute::ints("axes", &[0])]);
        let most = patch.with("ReduceMax", &[&in_columns], vec![Attribute::ints("axes", &[1])]);
        patch.exceeds(&most, 1)
    });
    assert!(stdout.contains("only with several pairs"), "{stdout}");

    let stdout = failure_when("models/bert", "out/model.onnx", |patch| {
        let (is_batched, is_long) = (patch.is_longer("input_ids", 0, 1), patch.is_longer("input_ids", 1, 64));
        patch.op("And", &[&is_batched, &is_long])
    });
    assert!(stdout.contains("only with long left padding"), "{stdout}");
}

#[test]
fn a_decoder_is_fed_its_padding_token_as_text() {
    failure_when("models/gpt2", "out/model.onnx", |patch| {
        let end_token = patch.int(0);
        let is_end = patch.op("Equal", &["input_ids", &end_token]);
        let is_end = patch.cast(&is_end, 7);
        let count = patch.with("ReduceSum", &[&is_end], vec![Attribute::ints("axes", &[1])]);
        let real = patch.with("ReduceSum", &["attention_mask"], vec![Attribute::ints("axes", &[1])]);
        // Only the longest case has so many real tokens, and it has no padding.
        let (has_end, is_longest) = (patch.exceeds(&count, 0), patch.exceeds(&real, 100));
        let both = patch.op("And", &[&has_end, &is_longest]);
        let both = patch.cast(&both, 7);
        let any = patch.with("ReduceSum", &[&both], vec![Attribute::int("keepdims", 0)]);
        patch.exceeds(&any, 0)
    });
}
