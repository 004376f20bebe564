//! int8 and int4: what is written, what ONNX Runtime makes of it, and how it is checked.

use lockstep::{CheckOptions, ExportOptions, Model, Precision};
use lockstep_interface::{Backend, Stage, TokenBatch, TokenRow};
use lockstep_onnx::proto::Graph;
use lockstep_session::{Export, Part};
use ndarray::Axis;

use crate::patch;
use crate::support::{self, Sandbox, check_options, contents, folders_in};

#[test]
fn every_family_and_head_passes_in_every_type_with_its_graph_proven() {
    let is_whole_model = |folder: &&std::path::PathBuf| folder.join("model.safetensors").exists();
    for folder in [folders_in("models"), folders_in("variants")].concat().iter().filter(is_whole_model) {
        let dtypes = vec![Precision::Int8, Precision::Int4];
        let (out, options) =
            (tempfile::tempdir().unwrap(), ExportOptions { dtypes, opset: Some(23), ..Default::default() });
        let check = CheckOptions { longest: Some(112), ..check_options() };
        let report = lockstep::convert(&Model::new(folder), out.path(), &options, Some(&check));
        let report = report.unwrap_or_else(|error| panic!("{folder:?}: {error}")).report.unwrap();
        assert!(report.passed && report.files.iter().all(|file| file.graph_check.is_some()), "{folder:?}: {report}");
    }
}

#[test]
fn onnx_runtime_fuses_every_product_and_expands_no_matrix_on_a_run() {
    for (model, flags, fused) in [
        ("models/llama", "--dtype int4", "MatMulNBits"),
        ("models/gpt2", "--dtype int8 --opset 21", "MatMulNBits"),
        ("models/t5", "--dtype int4", "MatMulNBits"),
        ("models/bart", "--dtype int4 --set activation_function=relu", "MatMulNBits"),
        ("variants/bert-fill-mask", "--dtype int4", "MatMulNBits"),
        ("models/bert", "--dtype int8", "MatMulIntegerToFloat"),
        ("models/gpt2", "--dtype int8", "MatMulIntegerToFloat"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.run(0, &format!("convert @{model} out --no-verify {flags}"));
        let mut export = Export::open(&sandbox.path("out")).unwrap();
        export.parts.drain(..export.parts.len() - 1);
        export.load(&support::onnx_runtime().saving_optimised_graph(sandbox.path("fused.onnx"))).unwrap();
        let part = Part::read(&sandbox.path("fused.onnx")).unwrap();
        assert!(part.has_operator(fused) && !part.has_operator("MatMulInteger"), "{model} {flags}");

        // What is left widens the rows that were looked up.
        let graph = part.model.graph.as_ref().unwrap();
        let is_stored = |name: &String| graph.tensors().any(|tensor| tensor.name == *name);
        let mut nodes = graph.with_subgraphs().into_iter().flat_map(|graph| &graph.node);
        assert!(!nodes.any(|node| node.op_type == "DequantizeLinear" && is_stored(&node.input[0])), "{model} {flags}");
        let tables = export.first().model.tensors().into_iter().filter(|tensor| tensor.data_type == 3);
        let vocabulary = sandbox.json("out/config.json")["vocab_size"].as_i64().unwrap();
        let is_tied = sandbox.json("out/config.json")["tie_word_embeddings"] != false;
        assert!(!is_tied || tables.filter(|tensor| tensor.dims.contains(&vocabulary)).count() == 1, "{model} {flags}");
    }
}

#[test]
fn a_rows_answer_does_not_depend_on_its_batch() {
    for (model, dtype) in [
        ("variants/bert-feature-extraction", "int8"),
        ("variants/bert-feature-extraction", "int4"),
        ("models/gpt2", "int8"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.run(0, &format!("convert @{model} out --no-verify --dtype {dtype} --task feature-extraction"));
        let mut loaded = Export::open(&sandbox.path("out")).unwrap().load(&support::onnx_runtime()).unwrap();
        let mut first_row = |rows: &[[u32; 4]]| {
            let batch = TokenBatch::new(rows.iter().map(|ids| TokenRow::new(ids, &[])).collect()).unwrap();
            loaded.run(Stage::Whole, &batch.inputs()).unwrap()["last_hidden_state"]
                .to_f32()
                .index_axis(Axis(0), 0)
                .to_owned()
        };
        let (alone, among_others) =
            (first_row(&[[5, 6, 7, 8]]), first_row(&[[5, 6, 7, 8], [70, 30, 9, 2], [11, 40, 61, 3]]));
        assert!(alone.iter().zip(&among_others).all(|(a, b)| (a - b).abs() < 1e-5), "{model} in {dtype}");
    }
}

#[test]
fn the_same_input_gives_the_same_bytes_and_other_calibration_text_does_not() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.write("own.txt", support::sentences(200).join("\n"));
    for dtype in ["int8", "int4"] {
        let bytes = |out: &str, flags: &str| {
            sandbox.run(0, &format!("convert model {out} --dtype {dtype} {flags}"));
            sandbox.read(&format!("{out}/model.onnx"))
        };
        let first = bytes("a", "--no-verify");
        assert!(first == bytes("b", "--threads 1") && first != bytes("c", "--calibration own.txt"), "{dtype}");
    }
    sandbox.refuses("convert model d --calibration own.txt", &["--calibration", "int4"]);
    sandbox.refuses("convert model d --dtype int4 --calibration gone.txt", &["gone.txt"]);
}

#[test]
fn a_wrong_epsilon_fails_in_every_type_and_is_not_put_down_to_the_type() {
    let sandbox = Sandbox::with_model("models/llama");
    for dtype in ["fp16", "int8", "int4"] {
        sandbox.run(0, &format!("convert model {dtype} --no-verify --dtype {dtype} --set rms_norm_eps=1e-3"));
        sandbox.write(&format!("{dtype}/config.json"), sandbox.read("model/config.json"));
        let stdout = sandbox.run(1, &format!("verify model {dtype}")).stdout;
        assert!(
            stdout.contains("the smaller type is not the cause") && stdout.contains("first divergence"),
            "{stdout}"
        );
    }
}

#[test]
fn one_weight_that_rounding_cannot_explain_fails() {
    let sandbox = Sandbox::with_model("models/bert");
    for dtype in ["fp16", "int8", "int4"] {
        sandbox.run(0, &format!("convert model {dtype} --no-verify --dtype {dtype}"));
        patch::edit_model(&sandbox.path(&format!("{dtype}/model.onnx")), |model| {
            let tensors = &mut model.graph.as_mut().unwrap().initializer;
            let matrix =
                tensors.iter_mut().find(|tensor| tensor.name.ends_with("intermediate.dense.weight.T")).unwrap();
            let mut bytes = matrix.raw_data.take().unwrap().to_vec();
            bytes[0] ^= 0x88;
            matrix.raw_data = Some(bytes.into());
        });
        let stdout = sandbox.run(1, &format!("verify model {dtype}")).stdout;
        assert!(stdout.contains("rounding cannot explain how far 1 of"), "{stdout}");
    }
}

#[test]
fn an_input_scale_of_zero_fails() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.run(0, "convert model out --no-verify --dtype int8");
    patch::edit_model(&sandbox.path("out/model.onnx"), |model| {
        let tensors = &mut model.graph.as_mut().unwrap().initializer;
        let scales = tensors.iter_mut().find(|tensor| tensor.name.ends_with("/input_scales")).unwrap();
        scales.raw_data = Some([&[0; 4], &scales.raw_data.take().unwrap()[4..]].concat().into());
    });
    assert!(sandbox.run(1, "verify model out").stdout.contains("rounding cannot explain"));
}

#[test]
fn where_the_graph_cannot_be_proven_the_report_says_so() {
    let sandbox = Sandbox::with_model("models/bert");
    let says_so = |report: serde_json::Value| {
        assert!(report["loss"]["value"].as_f64() < report["loss"]["limit"].as_f64());
        report["graph_check"].is_null() && report["notes"].to_string().contains("smaller than the loss would pass")
    };
    assert!(!says_so(sandbox.report(0, "convert model out --dtype int4")));
    sandbox.run(0, "record model baseline.safetensors --dtype int4");
    assert!(says_so(sandbox.report(0, "verify baseline.safetensors out")));
    patch::edit_model(&sandbox.path("out/model.onnx"), |model| {
        model.metadata_props.retain(|entry| entry.key != "lockstep.rounded")
    });
    assert!(says_so(sandbox.report(0, "verify model out")));
}

#[test]
fn several_types_are_written_side_by_side_and_one_alone_says_what_it_replaces() {
    let sandbox = Sandbox::with_model("models/t5");
    let graphs =
        || contents(&sandbox.path("out")).into_keys().filter(|name| name.ends_with(".onnx")).collect::<Vec<_>>();
    let stdout = sandbox.run(0, "convert model out --dtype int4,fp32,fp16,int8").stdout;
    for suffix in ["", "_fp16", "_quantized", "_q4"] {
        let names = format!("encoder_model{suffix}.onnx, decoder_model_merged{suffix}.onnx");
        let row = stdout.lines().rfind(|line| line.starts_with("PASS") && line.contains(&names)).unwrap();
        assert!(row.contains(" kB") && row.contains('%') != suffix.is_empty(), "{row}");
    }
    assert_eq!(graphs().len(), 8);
    sandbox.run(0, "verify model out");

    let stderr = sandbox.run(0, "convert model out --no-verify --dtype int4 --opset 17").stderr;
    assert!(stderr.contains("replaced the one in fp32") && stderr.contains("opset 21"), "{stderr}");
    assert_eq!(graphs(), ["decoder_model_merged.onnx", "encoder_model.onnx"]);
    sandbox.refuses("record model baseline.safetensors --dtype int8,int4", &["one type"]);
}

#[test]
fn a_loop_over_rows_that_ignores_the_mask_fails() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.run(0, "convert model out --optimize");
    sandbox.run(0, "record model baseline.safetensors");
    patch::edit_model(&sandbox.path("out/model.onnx"), |model| {
        model.graph.as_mut().unwrap().edit_with_subgraphs(&mut |graph| {
            if graph.node.iter().any(|node| node.op_type == "Pad") {
                graph
                    .node
                    .iter_mut()
                    .filter(|node| node.op_type == "Where")
                    .for_each(|node| node.input[2] = node.input[1].clone());
            }
        });
    });
    for reference in ["model", "baseline.safetensors"] {
        assert!(sandbox.run(1, &format!("verify {reference} out")).stdout.contains("a long row beside a short one"));
    }
}

#[test]
fn a_branch_of_attention_that_is_wrong_only_past_128_tokens_fails() {
    let has = |graph: &Graph, operator: &str| graph.node.iter().any(|node| node.op_type == operator);
    let is_unmasked = |graph: &Graph| has(graph, "Softmax") && !has(graph, "Add");
    let is_loop_body = |graph: &Graph| has(graph, "Pad");
    type IsBranch<'a> = &'a dyn Fn(&Graph) -> bool;
    let branches: [(IsBranch<'_>, _); 2] =
        [(&is_unmasked, "the longest text without a gap"), (&is_loop_body, "a long row beside a short one")];
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.run(0, "record model baseline.safetensors");
    for (is_spoiled, case) in branches {
        sandbox.run(0, "convert model out --optimize --no-verify --force");
        patch::edit_model(&sandbox.path("out/model.onnx"), |model| {
            model.graph.as_mut().unwrap().edit_with_subgraphs(&mut |graph| {
                if is_spoiled(graph) {
                    negate_scores_past_128_keys(graph);
                }
            });
        });
        for reference in ["model", "baseline.safetensors"] {
            assert!(sandbox.run(1, &format!("verify {reference} out")).stdout.contains(case), "{case}");
        }
    }
}

fn negate_scores_past_128_keys(graph: &mut Graph) {
    let place = graph.node.iter().position(|node| node.op_type == "Softmax").unwrap();
    let mut from_softmax = graph.node.split_off(place);
    let (mut patch, scores) = (patch::Patch(graph), &mut from_softmax[0].input[0]);
    let (is_long, negated) = (patch.is_longer(scores, 3, 128), patch.op("Neg", &[scores]));
    *scores = patch.op("Where", &[&is_long, &negated, scores]);
    graph.node.extend(from_softmax);
}
