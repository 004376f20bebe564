//! Which files and outputs of an export are checked, and what becomes of values that are not finite.

use std::fs;

use lockstep_onnx::Element;
use lockstep_onnx::proto::{self, Attribute};

use crate::coverage::exported;
use crate::patch;
use crate::support::Sandbox;

const FILE: &str = "out/model.onnx";

fn negate(sandbox: &Sandbox, file: &str) {
    patch::output(&sandbox.path(file), "logits", |patch, x| patch.op("Neg", &[x]));
}

#[test]
fn every_onnx_file_is_checked_by_its_own_precision_and_has_a_row() {
    let sandbox = exported("models/bert", "--no-verify");
    sandbox.run(0, "convert model small --no-verify --dtype int8");
    sandbox.write("out/onnx/model_quantized.onnx", sandbox.read("small/model.onnx"));
    sandbox.write("out/model_O1.onnx", sandbox.read(FILE));
    let stdout = sandbox.run(0, "verify model out").stdout;
    assert!(stdout.ends_with("PASS: 3 of 3 exports are in parity, some under the int8 rule\n"), "{stdout}");

    negate(&sandbox, "out/model_O1.onnx");
    sandbox.run(1, "verify model out --report r.json --report r.xml");
    let json = sandbox.json("r.json");
    let files = json["files"].as_array().unwrap().iter();
    let rows: Vec<_> =
        files.map(|file| format!("{} {} {}", file["export"], file["precision"], file["passed"])).collect();
    let expected = [
        r#""model.onnx" "fp32" true"#,
        r#""model_O1.onnx" "fp32" false"#,
        r#""onnx/model_quantized.onnx" "int8" true"#,
    ];
    assert_eq!((&json["passed"], rows), (&false.into(), expected.map(String::from).into()));
    assert_eq!(String::from_utf8(sandbox.read("r.xml")).unwrap().matches("<testcase").count(), 3);

    sandbox.run(0, "verify model out --file model_quantized.onnx");
    sandbox.run(1, "verify model out --file model_O1.onnx");
    sandbox.refuses("verify model out --file other.onnx", &["other.onnx", "model_O1.onnx"]);
}

#[test]
fn an_encoder_decoder_may_have_a_suffix_on_each_name() {
    let sandbox = exported("models/t5", "--no-verify");
    for stem in ["encoder_model", "decoder_model_merged"] {
        fs::rename(sandbox.path(&format!("out/{stem}.onnx")), sandbox.path(&format!("out/{stem}_O2.onnx"))).unwrap();
    }
    assert!(sandbox.run(0, "verify model out").stdout.contains("logits"));
    negate(&sandbox, "out/decoder_model_merged_O2.onnx");
    sandbox.run(1, "verify model out");
}

#[test]
fn an_encoder_decoder_may_have_no_cache() {
    let sandbox = exported("models/t5", "--no-verify");
    let decoder = sandbox.path("out/decoder_model.onnx");
    fs::rename(sandbox.path("out/decoder_model_merged.onnx"), &decoder).unwrap();
    patch::edit_graph(&decoder, |graph| {
        let first_step = graph.node[0].attribute.iter().find(|branch| branch.name == "else_branch").unwrap();
        let first_step = first_step.g.clone().unwrap();
        let (input, output) = (vec![first_step.output[0].name.clone()], vec!["logits".into()]);
        graph.node = first_step.node;
        graph.node.push(proto::Node { op_type: "Identity".into(), input, output, ..Default::default() });
        graph.input.truncate(3);
        graph.output.truncate(1);
    });
    assert!(sandbox.run(0, "verify model out").stdout.contains("logits"));
    negate(&sandbox, "out/decoder_model.onnx");
    sandbox.run(1, "verify model out");
}

#[test]
fn a_tasks_own_output_is_required_whatever_its_type() {
    const BFLOAT16: i32 = 16;
    for element in [Some(Element::Int64 as i32), Some(BFLOAT16), None] {
        let sandbox = exported("variants/bert-question-answering", "--no-verify --opset 17");
        let Some(element) = element else {
            patch::edit_graph(&sandbox.path(FILE), |graph| graph.output.truncate(1));
            assert!(sandbox.run(1, "verify model out").stdout.contains("lacks the output end_logits"));
            continue;
        };
        patch::output(&sandbox.path(FILE), "end_logits", |patch, x| {
            patch.0.output[1].r#type = None;
            let negated = patch.op("Neg", &[x]);
            patch.cast(&negated, element.into())
        });
        assert!(sandbox.run(1, "verify model out").stdout.contains("end_logits is beyond"), "{element}");
    }
}

#[test]
fn an_unnamed_output_is_matched_by_its_shape() {
    let sandbox = exported("variants/bert-sentence-new", "--no-verify --rename sentence_embedding=embeddings");
    patch::edit_model(&sandbox.path(FILE), |model| {
        model.metadata_props.clear();
        model.graph.as_mut().unwrap().output.remove(0);
    });
    assert!(sandbox.run(0, "verify model out").stdout.contains("\"embeddings\" is taken to be sentence_embedding"));
}

#[test]
fn an_infinity_matches_only_the_same_infinity() {
    let sandbox = Sandbox::with_model("models/bart");
    let set_bias = |bias: f32| {
        sandbox.edit_weights(|name, _, values| {
            if name == "final_logits_bias" {
                values[9] = bias;
            }
        });
    };
    for (out, bias) in [("finite", 100.0), ("positive", f32::INFINITY), ("right", f32::NEG_INFINITY)] {
        set_bias(bias);
        sandbox.run(0, &format!("convert model {out} --no-verify"));
    }
    sandbox.run(0, "record model baseline.safetensors");
    for source in ["model", "baseline.safetensors"] {
        sandbox.run(0, &format!("verify {source} right"));
        for out in ["finite", "positive"] {
            assert!(
                sandbox.run(1, &format!("verify {source} {out}")).stdout.contains("where the reference holds -inf")
            );
        }
    }
}

#[test]
fn a_recording_notices_a_fault_in_any_one_column() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.grow("vocab_size", 60_000);
    sandbox.run(0, "convert model out --no-verify");
    sandbox.run(0, "record model baseline.safetensors --longest 20");
    assert!(sandbox.read("baseline.safetensors").len() < 3_000_000);
    let right = sandbox.read(FILE);
    let bias =
        |column: usize, value: f32| (0..60_000).map(|at| if at == column { value } else { 0.0 }).collect::<Vec<_>>();
    for column in [1000, 1001, 59_999] {
        sandbox.write(FILE, &right);
        patch::output(&sandbox.path(FILE), "logits", |patch, x| patch.add(x, &bias(column, 0.01)));
        assert!(sandbox.run(1, "verify baseline.safetensors out").stdout.contains(&format!(", {column}]")));
    }
    // The vector that is kept whole is from another case, so this takes each vector's summary.
    sandbox.write(FILE, &right);
    patch::output(&sandbox.path(FILE), "logits", |patch, x| {
        let (is_large, biased) = (patch.is_longer("input_ids", 0, 8), patch.add(x, &bias(77, -50.0)));
        patch.op("Where", &[&is_large, &biased, x])
    });
    assert!(sandbox.run(1, "verify baseline.safetensors out").stdout.contains("only with a large batch"));
}

#[test]
fn a_text_that_rounds_badly_excuses_nothing_else() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.grow("vocab_size", 50_000);
    let vocabulary = String::from_utf8(sandbox.read("model/vocab.txt")).unwrap();
    sandbox.write("model/vocab.txt", format!("{vocabulary}kettle\n"));
    let kettle = vocabulary.lines().count();
    // A large mean makes the norm of this one word lose digits.
    sandbox.edit_weights(|name, shape, values| {
        if name.contains("word_embeddings") {
            values[kettle * shape[1]..][..shape[1]].iter_mut().for_each(|value| *value += 3e4);
        }
    });
    sandbox.run(0, "convert model out --task feature-extraction");
    patch::output(&sandbox.path(FILE), "last_hidden_state", |patch, x| patch.add(x, &[1e-3]));
    sandbox.write("texts.txt", "kettle\n");
    for more in ["", "--text kettle", "--samples texts.txt"] {
        sandbox.run(1, &format!("verify model out {more}"));
    }
}

#[test]
fn a_fault_of_the_optimiser_is_told_from_one_of_the_graph() {
    let sandbox = exported("models/bert", "--no-verify --opset 21");
    // Two products that are equal as written. ONNX Runtime fuses the first into a kernel that rounds its input to int8.
    patch::output(&sandbox.path(FILE), "logits", |patch, x| {
        let spread: Vec<f32> = (0..3 * 32).map(|at| (at * at % 17) as f32 - 8.0).collect();
        let spread = patch.constant(Element::Float32, &[3, 32], bytemuck::cast_slice(&spread));
        let wide = patch.op("MatMul", &[x, &spread]);
        let integers: Vec<i8> = (0..32 * 3).map(|at| (at % 5 - 2) as i8).collect();
        let floats: Vec<f32> = integers.iter().map(|&integer| f32::from(integer) / 16.0).collect();
        let integers = patch.constant(Element::Int8, &[32, 3], bytemuck::cast_slice(&integers));
        let scales = patch.constant(Element::Float32, &[1, 3], bytemuck::cast_slice(&[1.0_f32 / 16.0; 3]));
        let blocks = vec![Attribute::int("axis", 0), Attribute::int("block_size", 32)];
        let quantized = patch.with("DequantizeLinear", &[&integers, &scales], blocks);
        let plain = patch.constant(Element::Float32, &[32, 3], bytemuck::cast_slice(&floats));
        let [fused, plain] = [quantized, plain].map(|weight| patch.op("MatMul", &[&wide, &weight]));
        let nothing = patch.op("Sub", &[&fused, &plain]);
        patch.op("Add", &[x, &nothing])
    });
    sandbox.run(0, "record model baseline.safetensors");
    for source in ["model", "baseline.safetensors"] {
        assert!(sandbox.run(1, &format!("verify {source} out")).stdout.contains("optimiser is at fault"), "{source}");
        sandbox.run(0, &format!("verify {source} out --level none"));
    }
}

#[test]
fn pooling_that_was_added_to_our_export_is_compared() {
    for (source, name) in [
        ("variants/bert-sentence-new", "sentence_embedding"),
        ("variants/bert-sentence-new", "embeddings"),
        ("models/bert", "pooler_output"),
    ] {
        let sandbox = exported(source, "--no-verify --task feature-extraction");
        sandbox.run(0, "verify model out");
        patch::edit_graph(&sandbox.path(FILE), |graph| {
            let (input, output) = (vec![graph.output[0].name.clone()], vec![name.into()]);
            let attribute = vec![Attribute::ints("axes", &[1]), Attribute::int("keepdims", 0)];
            graph.node.push(proto::Node {
                op_type: "ReduceMax".into(),
                input,
                output,
                attribute,
                ..Default::default()
            });
            let mut pooled = proto::ValueInfo { name: name.into(), ..graph.output[0].clone() };
            pooled.r#type.as_mut().unwrap().tensor_type.as_mut().unwrap().shape.as_mut().unwrap().dim.remove(1);
            graph.output.push(pooled);
        });
        sandbox.run(1, "verify model out");
    }
}

#[test]
fn a_cache_that_a_graph_only_gives_is_compared() {
    let sandbox = exported("models/gpt2", "--no-verify");
    patch::edit_model(&sandbox.path(FILE), |model| {
        model.metadata_props.clear();
        let graph = model.graph.as_mut().unwrap();
        for past in graph.input.extract_if(.., |input| input.name.starts_with("past")) {
            let (name, data_type) = (past.name, Element::Float32 as i32);
            graph.initializer.push(proto::Tensor { name, data_type, dims: vec![1, 4, 0, 6], ..Default::default() });
        }
    });
    let verify = "verify model out --skip batch";
    assert!(sandbox.run(0, verify).stdout.contains("present."));
    patch::output(&sandbox.path(FILE), "present.1.value", |patch, x| patch.op("Neg", &[x]));
    sandbox.run(1, verify);
}
