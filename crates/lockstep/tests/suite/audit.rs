//! No trained tensor is dropped: it is exported, excused, or named by the user.

use std::path::Path;

use lockstep::Task;
use lockstep_checkpoint::{Checkpoint, Weights};
use lockstep_interface::{Array, Arrays, Backend, Meaning, Stage, names};
use lockstep_models::{Definition, FAMILIES, Request, define};
use ndarray::{ArcArray, Array1, Array2, Axis, Ix2, Ix3};
use proptest::prelude::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::settings::{assert_refused, graphs, with_config};
use crate::support::{self, Sandbox, testdata};

const WIDTH: usize = 24;

/// A copy of a folder of the test data, with further tensors of random values.
fn with_tensors(source: &str, added: &[(&str, &[usize])]) -> Sandbox {
    let sandbox = Sandbox::with_model(source);
    let stored = Weights::open(&sandbox.path("model/model.safetensors")).unwrap();
    let mut tensors: Vec<_> =
        stored.iter().map(|(name, tensor)| (name, tensor.shape.clone(), tensor.to_vec().unwrap())).collect();
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for &(name, shape) in added {
        let lowest = if name.ends_with("running_var") { 0.5 } else { -1.0 };
        let values = (0..shape.iter().product()).map(|_| random.random_range(lowest..1.0)).collect();
        tensors.push((name, shape.to_vec(), values));
    }
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    sandbox.write("model/model.safetensors", safetensors::serialize(views, None).unwrap());
    sandbox
}

fn open(sandbox: &Sandbox) -> Checkpoint {
    support::open(&sandbox.path("model"), None)
}

fn leaving_out(prefix: &str) -> Request {
    Request { leave_out: vec![prefix.into()], ..Request::default() }
}

fn with_head(head: &str) -> Request {
    Request { heads: vec![head.parse().unwrap()], ..Request::default() }
}

#[test]
fn a_trained_tensor_beside_a_head_is_refused_until_it_is_named() {
    for (source, name, shape, prefix) in [
        ("models/bert", "lstm.weight_ih_l0", &[4, WIDTH][..], "lstm"),
        ("models/bert", "pooler.weight", &[1, WIDTH], "pooler"),
        ("models/bert", "scaler.weight", &[1, WIDTH], "scaler"),
        ("models/bert", "optimizer.weight", &[1, WIDTH], "optimizer"),
        ("models/bert", "cls.weight", &[3, WIDTH], "cls"),
        ("models/bert", "temperature", &[], "temperature"),
        ("models/bert", "crf.transitions", &[3, 3], "crf"),
        ("models/bert", "bert.pooler.attention.weight", &[1, WIDTH], "bert.pooler.attention"),
        ("variants/distilbert-token-classification", "pre_classifier.weight", &[WIDTH, WIDTH], "pre_classifier"),
        ("variants/llama-text-classification", "score.bias", &[3], "score.bias"),
        ("models/gpt2", "lm_head.bias", &[5], "lm_head.bias"),
        ("variants/bert-sentence-old", "linear.weight", &[8, WIDTH], "linear"),
    ] {
        let sandbox = with_tensors(source, &[(name, shape)]);
        let checkpoint = open(&sandbox);
        assert_refused(&checkpoint, &Request::default(), &[name, &format!("--leave-out {prefix}")]);
        let audit = define(&checkpoint, &leaving_out(prefix)).unwrap_or_else(|error| panic!("{name}: {error}")).audit;
        assert!(audit.left_out.iter().any(|left| left == name) && audit.unexpected == [name], "{audit:?}");
    }
}

#[test]
fn transformers_own_tensors_and_a_trainers_are_excused_and_listed() {
    let added: [(&str, &[usize]); 8] = [
        ("cls.predictions.bias", &[5]),
        ("cls.seq_relationship.weight", &[2, WIDTH]),
        ("qa_outputs.weight", &[2, WIDTH]),
        ("bert.embeddings.position_ids", &[1, 142]),
        ("criterion.weight", &[5]),
        ("opt.state.0.exp_avg", &[3]),
        ("opt.state.1.exp_avg", &[3]),
        ("best_loss", &[]),
    ];
    let sandbox = with_tensors("variants/bert-token-classification", &added);
    let audit = define(&open(&sandbox), &Request::default()).unwrap().audit;
    assert!(audit.unexpected.is_empty(), "{audit:?}");
    let mut expected: Vec<_> = added.iter().map(|(name, _)| *name).filter(|name| !name.starts_with("opt")).collect();
    expected.push("opt.*");
    expected.sort();
    assert_eq!(audit.left_out, expected);
}

#[test]
fn any_other_head_of_a_family_may_stand_beside_the_one_exported() {
    for family in FAMILIES {
        for task in family.tasks() {
            let folder = format!("variants/{}-{task}", family.model_type);
            if Path::new(&testdata(&folder)).exists() {
                let trunk = Request { task: Some(Task::FeatureExtraction), ..Request::default() };
                let audit = define(&with_config(&folder, &json!({})), &trunk).unwrap().audit;
                assert!(audit.unexpected.is_empty(), "{folder}: {audit:?}");
            }
        }
    }
}

#[test]
fn a_prefix_that_names_nothing_is_an_error_unless_an_export_stored_it() {
    let sandbox = with_tensors("models/bert", &[("lstm.weight_ih_l0", &[4, WIDTH])]);
    for prefix in ["lst", "", "classifier"] {
        assert_refused(&open(&sandbox), &leaving_out(prefix), &["names no tensor", "lstm.weight_ih_l0"]);
    }
    sandbox.run(0, "convert model out --leave-out lstm --no-verify");
    sandbox.run(0, "verify model out --longest 8 --report report.json");
    assert_eq!(sandbox.json("report.json")["left_out"], json!(["lstm.weight_ih_l0"]));
    sandbox.run(0, "verify @models/bert out --longest 8");
    sandbox.refuses("verify @models/bert out --leave-out lstm", &["names no tensor"]);

    // The export is right for all that we know, so it is the reference that is refused.
    sandbox.run(0, "convert @models/bert plain --no-verify");
    sandbox.refuses("verify model plain", &["lstm.weight_ih_l0"]);
}

#[test]
fn another_tools_export_is_not_blamed_for_a_layer_that_the_reference_lacks() {
    let sandbox = with_tensors("variants/bert-feature-extraction", &[("linear.weight", &[WIDTH, WIDTH])]);
    let checkpoint = open(&sandbox);
    let Definition { interface, graphs, .. } = define(&checkpoint, &with_head("output=linear:tokens")).unwrap();
    // Without our metadata, its one output has the shape of the trunk's.
    std::fs::create_dir(sandbox.path("theirs")).unwrap();
    let options = lockstep_convert::Options::default();
    lockstep_convert::write(
        &interface,
        &graphs,
        &checkpoint.weights,
        &options,
        &Default::default(),
        &sandbox.path("theirs"),
    )
    .unwrap();
    sandbox.refuses("verify model theirs", &["linear.weight", "--head"]);
    sandbox.run(0, "verify model theirs --head output=linear:tokens --longest 8");
}

#[test]
fn a_config_without_layers_is_named_rather_than_the_missing_trunk() {
    // GPT-2's tensors have no BERT layer either.
    let checkpoint = with_config("models/gpt2", &json!({"model_type": "bert", "num_hidden_layers": 0}));
    assert_refused(&checkpoint, &Request::default(), &["num_hidden_layers = 0"]);
}

#[test]
fn a_head_that_skips_a_layer_is_refused() {
    let roberta = with_config("models/roberta", &json!({}));
    assert_refused(&roberta, &with_head("logits=classifier.out_proj:cls"), &["classifier.dense.weight"]);
    let sandbox = with_tensors("models/bert", &[("out.weight", &[2, WIDTH])]);
    assert_refused(&open(&sandbox), &with_head("logits=out:cls"), &["classifier.weight"]);
    assert_refused(&roberta, &with_head("logits=classifier.dense,tahn,classifier.out_proj:cls"), &["tahn"]);
    assert_refused(&roberta, &with_head("input_ids=classifier.dense,tanh,classifier.out_proj:cls"), &["input_ids"]);

    let whole = define(&roberta, &with_head("logits=classifier.dense,tanh,dropout,classifier.out_proj:cls")).unwrap();
    assert!(format!("{:?}", whole.graphs) == graphs("models/roberta", json!({})));
    assert_eq!(whole.interface.outputs().next().unwrap().meaning, Meaning::Scores);
}

#[test]
fn a_chain_computes_its_layers_norms_and_activations_in_turn() {
    let added: [(&str, &[usize]); 10] = [
        ("head.0.weight", &[6, WIDTH]),
        ("head.0.bias", &[6]),
        ("head.1.weight", &[6]),
        ("head.1.bias", &[6]),
        ("head.3.weight", &[6]),
        ("head.3.bias", &[6]),
        ("head.3.running_mean", &[6]),
        ("head.3.running_var", &[6]),
        ("head.4.weight", &[6]),
        ("head.5.weight", &[3, 6]),
    ];
    let sandbox = with_tensors("variants/bert-feature-extraction", &added);
    let checkpoint = open(&sandbox);
    let head = "scores=head.0,head.1@0.1,relu,head.3,head.4@rms,head.5,normalize:cls";
    assert_refused(&checkpoint, &with_head(&head.replace("@rms", "")), &["head.4@layer or head.4@rms"]);

    let ids = |values: [i64; 6]| Array::I64(ArcArray::from_shape_vec(vec![2, 3], values.into()).unwrap());
    let inputs = Arrays::from([
        (names::INPUT_IDS.into(), ids([9, 10, 11, 12, 13, 14])),
        (names::ATTENTION_MASK.into(), ids([1; 6])),
        (names::TOKEN_TYPE_IDS.into(), ids([0; 6])),
    ]);
    let run = |request: &Request, output: &str| {
        let graphs = define(&checkpoint, request).unwrap().graphs;
        support::libtorch(&graphs, &checkpoint.weights).run(Stage::Whole, &inputs).unwrap()[output].to_f32()
    };
    let vector = |name: &str| Array1::from(checkpoint.weights.get(name).unwrap().to_vec().unwrap());
    let matrix = |name: &str, rows: usize, columns: usize| vector(name).into_shape_with_order((rows, columns)).unwrap();
    let row_means = |x: &Array2<f32>| x.mean_axis(Axis(1)).unwrap().insert_axis(Axis(1));

    let hidden = run(&Request::default(), names::LAST_HIDDEN_STATE).into_dimensionality::<Ix3>().unwrap();
    let x = hidden.index_axis(Axis(1), 0).dot(&matrix("head.0.weight", 6, WIDTH).t()) + vector("head.0.bias");
    let centred = &x - row_means(&x);
    let x = &centred / (row_means(&centred.pow2()) + 0.1).sqrt() * vector("head.1.weight") + vector("head.1.bias");
    let x =
        (x.mapv(|value| value.max(0.0)) - vector("head.3.running_mean")) / (vector("head.3.running_var") + 1e-5).sqrt();
    let x = x * vector("head.3.weight") + vector("head.3.bias");
    let x = &x / (row_means(&x.pow2()) + 1e-5).sqrt() * vector("head.4.weight");
    let x = x.dot(&matrix("head.5.weight", 3, 6).t());
    let expected = &x / (row_means(&x.pow2()) * 3.0).sqrt();
    let actual = run(&with_head(head), "scores").into_dimensionality::<Ix2>().unwrap();
    assert!((&actual - &expected).iter().all(|error| error.abs() < 1e-5), "{actual} is not {expected}");

    let tokens = head.replace(":cls", ":tokens");
    for flags in ["", "--optimize", "--dtype fp16"] {
        sandbox.run(0, &format!("convert model out --longest 8 --head {tokens} {flags}"));
    }
    sandbox.run(0, "verify model out --longest 8");
}

#[test]
fn a_head_that_version_1_stored_still_reads() {
    let stored = json!({"heads": [{"name": "tags", "prefix": "slots", "input": "tokens"}]});
    assert_eq!(serde_json::from_value::<Request>(stored).unwrap(), with_head("tags=slots.weight:tokens"));
}

proptest! {
    #![proptest_config(support::seeded(24))]

    #[test]
    fn a_layer_whose_name_only_resembles_an_excused_one_is_refused(
        name in "(my_|net\\.)?(pooler|cls|lm_head|optimizer|scaler|scheduler|callbacks|loss)(2|_net|\\.proj)?\\.weight",
    ) {
        let sandbox = with_tensors("models/bert", &[(&name, &[2, WIDTH])]);
        assert_refused(&open(&sandbox), &Request::default(), &[&name]);
    }
}
