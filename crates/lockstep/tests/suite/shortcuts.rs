//! What makes a check fast changes none of its results.

use lockstep_interface::Chain;
use lockstep_interface::{Arithmetic, Array, Arrays, Backend, Reference, Stage, Task, names};
use lockstep_models::Request;
use lockstep_onnx::proto::Tensor;
use lockstep_session::Export;
use ndarray::ArcArray;
use proptest::prelude::*;
use prost::Message;

use crate::support::{self, Sandbox, folders_in};

fn batch(rows: usize, tokens: usize, seed: usize) -> Arrays {
    let filled = |value: &dyn Fn(usize, usize) -> usize| {
        Array::I64(ArcArray::from_shape_fn((rows, tokens), |(row, at)| value(row, at) as i64).into_dyn())
    };
    Arrays::from([
        (names::INPUT_IDS.into(), filled(&|row, at| 5 + (seed + 7 * row + 3 * at) % 40)),
        (names::ATTENTION_MASK.into(), filled(&|row, at| usize::from(at == 0 || at + row < tokens))),
        (names::TOKEN_TYPE_IDS.into(), filled(&|_, _| 0)),
        (names::POSITION_IDS.into(), filled(&|_, at| at)),
    ])
}

proptest! {
    #![proptest_config(support::seeded(3))]

    #[test]
    fn batches_give_the_same_side_by_side(shapes in prop::collection::vec((1..4_usize, 1..12_usize), 2..5)) {
        let batches: Vec<_> = shapes.iter().zip(0..).map(|(&(rows, tokens), seed)| batch(rows, tokens, seed)).collect();
        for folder in folders_in("models") {
            let checkpoint = support::open(&folder, None);
            let request = Request { task: Some(Task::FeatureExtraction), ..Request::default() };
            let graphs = lockstep_models::define(&checkpoint, &request).unwrap().graphs;
            let mut libtorch = support::libtorch(&graphs, &checkpoint.weights);
            let alone: Vec<_> = batches.iter().map(|inputs| libtorch.run(Stage::Whole, inputs).unwrap()).collect();
            for arithmetic in [Arithmetic::Fast, Arithmetic::Single, Arithmetic::Double] {
                libtorch.set_arithmetic(arithmetic);
                let together = libtorch.run_each(Stage::Whole, &batches).unwrap();
                prop_assert_eq!(together.len(), alone.len());
                for pair in together.iter().zip(&alone) {
                    let [together, alone] = [pair.0, pair.1].map(|outputs| outputs[names::LAST_HIDDEN_STATE].to_f32());
                    prop_assert_eq!(together.shape(), alone.shape());
                    prop_assert!((&together - &alone).iter().all(|gap| gap.abs() < 1e-4), "{folder:?} {arithmetic:?}");
                }
            }
        }
    }
}

#[test]
fn skipping_long_padding_changes_no_real_token() {
    let is_real = |row: usize, at: usize| if row == 0 { at < 5 } else { at >= 26 };
    let mask = ArcArray::from_shape_fn((2, 30), |(row, at)| i64::from(is_real(row, at)));
    let mut inputs = batch(2, 30, 0);
    inputs.insert(names::ATTENTION_MASK.into(), Array::I64(mask.into_dyn()));
    for folder in folders_in("models") {
        let checkpoint = support::open(&folder, None);
        let request = Request { task: Some(Task::FeatureExtraction), ..Request::default() };
        let graphs = lockstep_models::define(&checkpoint, &request).unwrap().graphs;
        let mut libtorch = support::libtorch(&graphs, &checkpoint.weights);
        let [fast, full] = [Arithmetic::FastAtRealTokens, Arithmetic::Single].map(|arithmetic| {
            libtorch.set_arithmetic(arithmetic);
            libtorch.run(Stage::Whole, &inputs).unwrap()[names::LAST_HIDDEN_STATE].to_f32()
        });
        let gaps = (&fast - &full).mapv(f32::abs);
        let differs = |real| gaps.indexed_iter().any(|(at, &gap)| is_real(at[0], at[1]) == real && gap > 1e-4);
        // BART's decoder reads the padding, so there it is computed.
        assert!(
            !differs(true) && differs(false) != ["bart", "mbart"].iter().any(|name| folder.ends_with(name)),
            "{folder:?}"
        );
    }
}

#[test]
fn a_model_that_reads_its_padding_gets_true_metrics() {
    let sandbox = Sandbox::with_model("variants/xlnet-mean");
    sandbox.write("texts.txt", "the dog ".repeat(40) + &"\na cat".repeat(15));
    let line = "convert model out --tokenizer @models/xlnet --samples texts.txt --atol 100 --report r.json";
    sandbox.run(0, line);
    let report = sandbox.json("r.json");
    let samples = report["cases"].as_array().unwrap().last().unwrap();
    assert!(samples["name"] == "samples" && samples["max_abs"].as_f64().unwrap() < 1e-4, "{samples}");
    assert_eq!(report["agreement"]["top_label"], 1.0);
}

#[test]
fn weights_in_place_give_the_same_bits_as_a_plain_load() {
    for (source, flags) in [("models/t5", ""), ("variants/gpt2-untied", "--task text-generation --dtype int8")] {
        let sandbox = Sandbox::with_model(source);
        sandbox.grow("vocab_size", 5000);
        sandbox.run(0, &format!("convert model out --no-verify {flags}"));
        let export = Export::open(&sandbox.path("out")).unwrap();
        assert!(export.parts.iter().all(|part| lockstep_onnx::with_weights_in_place(&part.path).is_some()));
        let interface = export.interface();
        let [quick, plain] =
            [support::onnx_runtime().without_arena(), support::onnx_runtime().loading_plainly()].map(|runtime| {
                let (mut onnx, mut chain) = (export.load(&runtime).unwrap(), Chain::new(&interface));
                [0, 1, 2].map(|seed| chain.step(&mut onnx, batch(2, 5, seed)).unwrap())
            });
        assert!(quick[2].contains_key(names::LOGITS) && quick == plain, "{source}");
    }
}

#[test]
fn a_spoiled_file_fails_in_place_too() {
    let sandbox = Sandbox::with_model("variants/gpt2-untied");
    sandbox.grow("vocab_size", 5000);
    sandbox.run(0, "convert model out --longest 8");
    let (path, mut bytes) = (sandbox.path("out/model.onnx"), sandbox.read("out/model.onnx"));
    // The head's matrix is the last tensor.
    let last = bytes.len() - size_of::<f32>();
    bytes[last..].copy_from_slice(&9_f32.to_le_bytes());
    sandbox.write("out/model.onnx", &bytes);
    assert!(lockstep_onnx::with_weights_in_place(&path).is_some());
    assert_eq!(sandbox.report(1, "verify model out --longest 8")["outputs"][0]["worst"]["index"][2], 4999);

    // An embedding table with more bytes than its shape needs, which no plain load accepts.
    let rows = |count: i64| Tensor { dims: vec![count, 24], ..Tensor::default() }.encode_to_vec();
    let at = bytes.windows(rows(5000).len()).position(|window| window == rows(5000)).unwrap();
    bytes.splice(at..at + rows(5000).len(), rows(4999));
    sandbox.write("out/model.onnx", bytes);
    assert!(lockstep_onnx::with_weights_in_place(&path).is_some());
    assert!(sandbox.run(1, "verify model out --longest 8").stdout.contains("cannot load"));
}

#[test]
fn each_shortcut_says_which_way_it_went() {
    let sandbox = Sandbox::with_model("variants/gpt2-untied");
    sandbox.grow("vocab_size", 5000);
    let stderr = sandbox.run(0, "convert model out --longest 8 --verbose").stderr;
    assert!(stderr.contains("uses the weights of model.onnx in place"), "{stderr}");
    assert!(stderr.contains("maps 29 of 29 weights"), "{stderr}");
    // Of the pinned builds, only those for x86-64 are sure to have it.
    assert!(stderr.contains(if cfg!(target_arch = "x86_64") { "layers on oneDNN" } else { "oneDNN" }), "{stderr}");

    crate::patch::edit_model(&sandbox.path("out/model.onnx"), |model| model.producer_name = "x".into());
    let stderr = sandbox.run(0, "verify model out --longest 8 --verbose").stderr;
    assert!(stderr.contains("loads model.onnx plainly") && stderr.contains("onnxruntime"), "{stderr}");
}

#[test]
fn weights_that_are_not_packed_give_the_same_but_for_rounding() {
    let sandbox = Sandbox::with_model("models/bert");
    sandbox.grow("intermediate_size", 600);
    sandbox.run(0, "convert model out --no-verify --task feature-extraction");
    let export = Export::open(&sandbox.path("out")).unwrap();
    let [packed, unpacked] =
        [support::onnx_runtime(), support::onnx_runtime().without_packed_weights()].map(|runtime| {
            export.load(&runtime).unwrap().run(Stage::Whole, &batch(2, 5, 0)).unwrap()[names::LAST_HIDDEN_STATE]
                .to_f32()
        });
    assert!((&packed - &unpacked).iter().all(|gap| gap.abs() < 1e-5));
}
