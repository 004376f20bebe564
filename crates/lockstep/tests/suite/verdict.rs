//! `verify` on exports as other tools write them, tolerances, recordings and reports.

use lockstep_onnx::proto;

use crate::spoil::edit_file;
use crate::support::{Sandbox, expect};

/// With `model` exported to `out` as by another tool, and then edited.
fn foreign(source: &str, flags: &str, edit: impl FnOnce(&mut proto::Graph)) -> Sandbox {
    let sandbox = Sandbox::with_model(source);
    sandbox.run(0, &format!("convert model out --no-verify {flags}"));
    edit_file(&sandbox.path("out"), |model| {
        (model.producer_name, model.metadata_props) = ("pytorch".into(), Vec::new());
        edit(model.graph.as_mut().unwrap());
    });
    sandbox
}

/// Makes an input a constant that is `value` everywhere, as a tracer does with one that is not used.
fn drop_input(graph: &mut proto::Graph, name: &str, value: i64) {
    graph.input.retain(|input| input.name != name);
    let scalar = |name: &str, value| proto::Tensor {
        name: name.into(),
        data_type: 7,
        int64_data: vec![value],
        ..Default::default()
    };
    let node = |op: &str, input: [&str; 2], output: &str| proto::Node {
        op_type: op.into(),
        input: input.map(String::from).into(),
        output: vec![output.into()],
        ..Default::default()
    };
    graph.initializer.extend([scalar("zero", 0), scalar("value", value)]);
    graph.node.splice(..0, [node("Mul", ["input_ids", "zero"], "zeros"), node("Add", ["zeros", "value"], name)]);
}

#[test]
fn names_order_and_types_of_inputs_are_matched_by_convention() {
    let flags = "--input-type int32 --rename attention_mask=input_mask --rename token_type_ids=segment_ids --rename logits=output_0";
    let sandbox = foreign("models/bert", flags, |graph| graph.input.reverse());
    assert!(sandbox.run(0, "verify model out").stdout.contains("\"output_0\" is taken to be logits"));
}

#[test]
fn an_unknown_input_needs_a_rename() {
    let sandbox = foreign("models/bert", "--rename attention_mask=m", |_| {});
    sandbox.refuses("verify model out", &["\"m\"", "--rename"]);
    sandbox.run(0, "verify model out/model.onnx --rename attention_mask=m");
}

#[test]
fn the_task_comes_from_the_signature() {
    for (source, task) in [
        ("bert", "feature-extraction"),
        ("gpt2", "text-generation"),
        ("t5", "text2text-generation-with-past"),
        ("t5", "feature-extraction"),
    ] {
        let sandbox = foreign(&format!("models/{source}"), &format!("--task {task}"), |_| {});
        assert!(sandbox.run(0, "verify model out").stdout.contains(&format!("PASS: {task},")));
    }
}

#[test]
fn a_graph_without_a_mask_fails_unless_padding_is_switched_off() {
    let sandbox = foreign("models/bert", "", |graph| drop_input(graph, "attention_mask", 1));
    assert!(sandbox.run(1, "verify model out").stdout.contains("no attention_mask input"));
    sandbox.run(0, "verify model out --skip padding");
}

#[test]
fn missing_segments_take_their_default_and_the_report_says_so() {
    let sandbox = foreign("models/bert", "", |graph| drop_input(graph, "token_type_ids", 0));
    assert!(sandbox.run(0, "verify model out").stdout.contains("no token_type_ids input"));
}

#[test]
fn fixed_axes_are_respected() {
    let sandbox = foreign("models/bert", "--sequence-length 16", |graph| {
        let shapes = graph
            .input
            .iter_mut()
            .map(|input| input.r#type.as_mut().unwrap().tensor_type.as_mut().unwrap().shape.as_mut().unwrap());
        shapes.for_each(|shape| shape.dim[0] = proto::Dimension { dim_value: Some(2), ..Default::default() });
    });
    sandbox.write("texts.txt", "one\ntwo\nthree\n");
    sandbox.run(0, "verify model out --text a --samples texts.txt --report r.json");
    assert!(
        sandbox.json("r.json")["cases"]
            .as_array()
            .unwrap()
            .iter()
            .all(|case| case["shape"] == serde_json::json!([2, 16]))
    );
}

#[test]
fn a_stored_mask_of_bytes_does_not_loosen_the_check() {
    let raw_data = Some(vec![1; 1 << 16].into());
    let mask =
        proto::Tensor { name: "causal".into(), data_type: 2, dims: vec![256, 256], raw_data, ..Default::default() };
    foreign("models/gpt2", "--set layer_norm_epsilon=1e-3", |graph| graph.initializer.push(mask))
        .run(1, "verify model out");
}

#[test]
fn comparing_nothing_is_no_pass() {
    let sandbox = foreign("models/bert", "--rename logits=start_scores", |_| {});
    sandbox.refuses("verify model out --task text-classification", &["no output", "--rename"]);
}

#[test]
fn the_exports_tokenizer_and_labels_must_be_the_models() {
    let sandbox = foreign("models/bert", "", |_| {});
    sandbox.edit_json("out/config.json", |config| config["id2label"]["0"] = "good".into());
    sandbox.edit_json("out/tokenizer_config.json", |config| config["do_lower_case"] = false.into());
    let stdout = sandbox.run(1, "verify model out").stdout;
    assert!(stdout.contains("id2label") && stdout.contains("the export's tokenizer gives the ids"), "{stdout}");
}

#[test]
fn rounding_passes_by_default_but_given_tolerances_are_final() {
    // Logits this large make f32's own error exceed the default tolerances.
    let sandbox = Sandbox::with_model("models/t5");
    sandbox.edit_weights(|name, _, values| {
        if name == "decoder.final_layer_norm.weight" {
            values.iter_mut().for_each(|value| *value *= 1e5);
        }
    });

    assert!(sandbox.run(0, "convert model out").stdout.contains("ok (rounding)"));
    assert!(sandbox.run(1, "verify model out --atol 1e-4").stdout.contains("this is rounding"));
    sandbox.run(0, "verify model out --tolerance logits=,1");
    sandbox.run(0, "record model baseline.safetensors");
    assert!(sandbox.run(0, "verify baseline.safetensors out").stdout.contains("ok (rounding)"));
}

#[test]
fn a_recording_needs_no_libtorch_and_pins_the_signature() {
    let sandbox = Sandbox::with_model("models/gpt2");
    sandbox.run(0, "record model baseline.safetensors --text a~text");
    let first = sandbox.read("baseline.safetensors");
    sandbox.run(0, "record model baseline.safetensors --text a~text");
    assert!(first == sandbox.read("baseline.safetensors"));
    for (flags, code, words) in [
        ("--opset 17 --optimize", 0, "PASS"),
        ("--set layer_norm_epsilon=0.01", 1, "the graph is at fault"),
        ("--input-type int32", 1, "is now input_ids: int32"),
        ("--rename logits=scores", 1, "is gone"),
    ] {
        sandbox.run(0, &format!("convert model out --no-verify {flags}"));
        let stdout = expect(code, sandbox.command("verify baseline.safetensors out").env("LIBTORCH", "nowhere")).stdout;
        assert!(stdout.contains(words), "{flags}: {stdout}");
    }
    sandbox.refuses("verify baseline.safetensors out --text more", &["recording"]);
    sandbox.refuses("record model model/model.safetensors", &["not a recording"]);
}

#[test]
fn users_text_stays_text_in_every_report() {
    let sandbox = foreign("models/bert", "--set layer_norm_eps=0.1", |_| {});
    std::fs::rename(sandbox.path("out"), sandbox.path("a&b`")).unwrap();
    let long = "a~".repeat(200);
    sandbox.run(1, &format!("verify model a&b` --text <script>```|\u{7} --text {long} --report r.json --report r.xml --report r.md --report r.html"));
    let text = |name| String::from_utf8(sandbox.read(name)).unwrap();
    assert!(text("r.html").contains("&lt;script&gt;") && !text("r.html").contains("<script"));
    assert!(
        text("r.xml").contains("a&amp;b") && text("r.xml").contains("<failure") && !text("r.xml").contains('\u{7}')
    );
    assert!(text("r.md").contains("`` a&b` ``") && text("r.md").contains("\n````\n"));
    let json = sandbox.json("r.json");
    assert_eq!((&json["version"], &json["passed"], &json["truncated"]), (&1.into(), &false.into(), &1.into()));
    assert_eq!(json["first_divergence"]["module"], "bert.embeddings.LayerNorm");
}

#[test]
#[cfg(target_os = "linux")]
fn a_check_keeps_no_telemetry() {
    let sandbox = foreign("models/bert", "", |_| {});
    std::fs::create_dir(sandbox.path("home")).unwrap();
    let mut verify = sandbox.command("verify model out");
    verify.env_remove("ORT_DISABLE_TELEMETRY").env_remove("XDG_CACHE_HOME");
    verify.env("LOCKSTEP_CACHE", lockstep_runtimes::cache_dir().unwrap());
    expect(0, verify.env("HOME", sandbox.path("home")).env("TMPDIR", sandbox.path("home")));
    assert_eq!(Vec::from_iter(crate::support::contents(&sandbox.path("home")).into_keys()), [""; 0]);
}
