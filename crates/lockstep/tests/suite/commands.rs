//! The other commands, and the command line's manners.

use std::process::Stdio;

use lockstep::{
    BenchOptions, CaseKind, CheckOptions, ErrorKind, GenerateOptions, Generated, Model, Precision, Task, TextOptions,
};
use lockstep_interface::{Array, Arrays, Backend, Stage, names};
use lockstep_onnx::proto::Tensor;
use lockstep_session::Export;
use ndarray::arr2;
use serde_json::Value;

use crate::support::{self, Sandbox, expect};

#[test]
fn a_missing_runtime_is_exit_3_with_its_remedy_and_no_verify_needs_none() {
    let sandbox = Sandbox::new();
    let run = |code, line| {
        expect(
            code,
            sandbox
                .command(line)
                .env("LOCKSTEP_CACHE", sandbox.path("empty"))
                .env_remove("LIBTORCH")
                .env_remove("ORT_DYLIB_PATH"),
        )
        .stderr
    };
    run(0, "convert @models/bert out --no-verify");
    for line in ["verify @models/bert out", "doctor"] {
        assert!(run(3, line).contains("lockstep doctor --fetch"));
    }
    assert_eq!(sandbox.run(0, "doctor").stdout.matches(", loads").count(), 2);
}

#[test]
fn generation_is_the_same_with_and_without_a_cache_and_sampling_is_seeded() {
    let sandbox = Sandbox::new();
    let text = |out, flags| {
        sandbox.run(0, &format!("generate {out} --text the~ferry --text soup --max-new-tokens 12 {flags}")).stdout
    };
    for (out, flags) in [("cached", ""), ("plain", "--task text-generation"), ("last", "--last-logits --optimize")] {
        sandbox.run(0, &format!("convert @models/qwen2 {out} {flags}"));
        assert_eq!(text(out, ""), text("cached", "--top-k 1"));
    }
    assert_eq!(text("cached", "--top-p 0.9 --seed 1"), text("cached", "--top-p 0.9 --seed 1"));
    assert_ne!(text("cached", "--top-p 0.9 --seed 1"), text("cached", "--top-p 0.9 --seed 2"));
}

#[test]
fn forced_and_stop_tokens_are_honoured_and_other_settings_named() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bart out --no-verify");
    let id = sandbox.json("out/vocab.json")["Q"].clone();
    sandbox.edit_json("out/generation_config.json", |settings| {
        (settings["forced_bos_token_id"], settings["num_beam_groups"]) = (id.clone(), 4.into())
    });
    let outcome = sandbox.run(0, "generate out --text a --max-new-tokens 5");
    assert!(outcome.stdout.starts_with('Q') && outcome.stderr.contains("num_beam_groups = 4"), "{}", outcome.stdout);
    sandbox.edit_json("out/generation_config.json", |settings| settings["eos_token_id"] = Value::Array(vec![id]));
    assert_eq!(sandbox.run(0, "generate out --text a").stdout, "\n");
}

#[test]
fn a_crowded_feed_forward_is_halved_and_stored_once() {
    for (family, key, width, cut) in [
        ("bert", "intermediate_size", 1024, Some(512)),
        ("bert", "intermediate_size", 1536, None),
        ("gpt2", "n_inner", 3072, Some(1536)),
        ("llama", "intermediate_size", 4096, Some(2304)),
        ("t5", "d_ff", 2048, Some(1280)),
    ] {
        let sandbox = Sandbox::with_model(&format!("models/{family}"));
        sandbox.grow(key, width);
        let [plain, optimized] =
            [("plain", "--no-verify"), ("optimized", "--optimize --longest 16")].map(|(out, flags)| {
                sandbox.run(0, &format!("convert model {out} {flags}"));
                let parts = Export::open(&sandbox.path(out)).unwrap().parts;
                let tensors = parts.into_iter().flat_map(|part| part.model.graph.clone().unwrap().initializer);
                tensors.filter(|tensor| tensor.name.contains("weight")).collect::<Vec<_>>()
            });
        let bytes =
            |tensors: &[Tensor]| tensors.iter().map(|tensor| tensor.raw_data.as_ref().unwrap().len()).sum::<usize>();
        assert_eq!(bytes(&optimized), bytes(&plain), "{family}");
        let has_width = |width| optimized.iter().any(|tensor| tensor.dims.contains(&width));
        assert_eq!((has_width(width as i64), cut.map(has_width)), (cut.is_none(), cut.map(|_| true)), "{family}");
    }
}

#[test]
fn an_optimized_export_gives_padding_harmless_values() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @variants/bert-question-answering out --optimize --outputs hidden_states --no-verify");
    let export = Export::open(&sandbox.path("out")).unwrap();
    for mask in [arr2(&[[0, 1, 0, 1, 0], [0, 0, 0, 0, 0]]), arr2(&[[0; 5]; 2])] {
        let ints = |values: ndarray::Array2<i64>| Array::I64(values.into_dyn().into_shared());
        let inputs = [
            (names::INPUT_IDS, &mask + 9),
            (names::ATTENTION_MASK, mask.clone()),
            (names::TOKEN_TYPE_IDS, ndarray::Array2::zeros(mask.dim())),
        ];
        let inputs: Arrays = inputs.map(|(name, values)| (name.into(), ints(values))).into();
        let outputs = export.load(&support::onnx_runtime()).unwrap().run(Stage::Whole, &inputs).unwrap();
        for ((row, column), &real) in mask.indexed_iter() {
            assert_eq!(outputs[names::END_LOGITS].to_f32()[[row, column]] <= -1e4, real == 0);
            assert_eq!(outputs["hidden_states.1"].to_f32()[[row, column, 3]] == 0.0, real == 0);
        }
    }
}

#[test]
fn inspect_and_bench_describe_an_export() {
    let sandbox = Sandbox::new();
    let json = |line| serde_json::from_str::<Value>(&sandbox.run(0, line).stdout).unwrap();
    assert_eq!(json("inspect @models/bert --json --set num_hidden_layers=1")["unused"].as_array().unwrap().len(), 16);
    sandbox.run(0, "convert @models/bert full --no-verify --opset 17");
    sandbox.run(0, "convert @models/bert half --no-verify --dtype fp16");
    let export = json("inspect full --json");
    assert_eq!((&export["opset"], &export["operators"]["LayerNormalization"]), (&17.into(), &5.into()));
    let figures = json("bench full half --json --rounds 1");
    assert!(figures[0]["bytes"] == export["bytes"] && figures[1]["texts_per_second"].as_f64() > Some(0.0), "{figures}");
}

#[test]
fn only_pre_norm_models_pay_for_a_second_int8_product() {
    let sandbox = Sandbox::new();
    for (family, pays) in [("bert", false), ("gpt2", true)] {
        sandbox.run(0, &format!("convert @models/{family} out --dtype int8 --no-verify"));
        assert_eq!(sandbox.run(0, "inspect out").stdout.contains("Round"), pays, "{family}");
    }
}

#[test]
fn quiet_says_nothing_and_a_closed_pipe_is_no_error() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.run(0, "convert @models/bert out --quiet").stderr, "");
    sandbox.write("texts.txt", "the dog\n".repeat(100_000));
    for (code, line) in [
        (0, "tokenize out --samples texts.txt"),
        (0, "completions bash"),
        (1, "verify @models/bert out --atol 0 --rtol 0 -q"),
    ] {
        let mut child = sandbox.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(code), Vec::new()), "{line}");
    }
}

#[test]
fn verbose_logs_each_step_to_standard_error_only() {
    let sandbox = Sandbox::new();
    let outcome = sandbox.run(0, "convert @models/bert out --verbose");
    for step in ["writing the graphs", "checking the export", "moving the export"] {
        assert!(outcome.stderr.contains(step) && !outcome.stdout.contains(step), "{step}: {}", outcome.stderr);
    }
    assert!(!sandbox.run(0, "convert @models/bert out --no-verify").stderr.contains("writing the graphs"));
}

#[test]
fn verify_takes_one_file_of_a_folder_and_the_type_to_judge_by() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/bert out --no-verify --dtype int8");
    sandbox.write("out/broken.onnx", "not a graph");
    sandbox.refuses("verify @models/bert out", &["broken.onnx"]);
    sandbox.run(0, "verify @models/bert out --file model.onnx");
    sandbox.run(1, "verify @models/bert out --file model.onnx --dtype fp32");
}

#[test]
fn the_library_generates_and_times_as_the_command_does() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "convert @models/t5 out --no-verify");
    let texts = TextOptions { texts: vec!["the ferry".into(), "soup".into()], ..Default::default() };
    let mut text = String::new();
    let options = GenerateOptions { max_new_tokens: Some(6), top_k: Some(20), ..Default::default() };
    let collect = |generated: Generated<'_>| {
        match generated {
            Generated::Text(piece) => text.push_str(piece),
            Generated::End => text.push('\n'),
            Generated::Note(_) => {}
        }
        Ok(())
    };
    lockstep::generate(sandbox.path("out"), &texts, &options, collect).unwrap();
    assert!(!text.trim().is_empty());
    assert_eq!(text, sandbox.run(0, "generate out --text the~ferry --text soup --max-new-tokens 6 --top-k 20").stdout);

    sandbox.run(0, "convert @models/gpt2 decoder --no-verify");
    sandbox.run(0, "convert @models/bert encoder --no-verify --sequence-length 16");
    let exports = ["out", "decoder", "encoder"].map(|name| sandbox.path(name));
    let timings = lockstep::bench(&exports, &texts, &BenchOptions { rounds: 1, ..Default::default() }).unwrap();
    assert_eq!(timings.iter().map(|timing| timing.step_ms.is_some()).collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn the_options_rules_hold_for_a_caller_of_the_library() {
    let sandbox = Sandbox::new();
    let (model, out) = (Model::new(support::testdata("models/bert")), sandbox.path("out"));
    let refusal = |model: &Model, check: CheckOptions| {
        let error = lockstep::convert(model, &out, &Default::default(), Some(&check)).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && !out.exists(), "{error}");
        error.to_string()
    };
    for (check, named) in [
        (CheckOptions { min_share: Some(0.9), ..Default::default() }, "applies to samples"),
        (CheckOptions { skip: vec![CaseKind::Plain], ..Default::default() }, "plain"),
        (CheckOptions { rtol: Some(f64::NAN), ..Default::default() }, "tolerance"),
        (CheckOptions { dtype: Some(Precision::Int8), ..Default::default() }, "int8"),
    ] {
        assert!(refusal(&model, check).contains(named), "{named}");
    }
    let both = Model { task: Some(Task::FillMask), heads: vec!["a=classifier:cls".parse().unwrap()], ..model };
    assert!(refusal(&both, Default::default()).contains("--head"));
    let no_rounds = BenchOptions { rounds: 0, ..Default::default() };
    assert!(lockstep::bench(&[&out], &Default::default(), &no_rounds).unwrap_err().to_string().contains("--rounds"));
}
