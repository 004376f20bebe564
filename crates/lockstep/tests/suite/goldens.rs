//! Holds both back ends to what transformers computed. This is what proves the families' definitions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use lockstep_convert::Options;
use lockstep_interface::{Array, Arrays, Backend, Stage, Task, names};
use lockstep_interface::{Chain, Interface};
use lockstep_models::{Extra, ExtraInput, FAMILIES, Request};
use lockstep_session::Export;
use ndarray::{ArcArray, Axis, Slice};
use rayon::prelude::*;
use safetensors::SafeTensors;

use crate::support::{self, folders_in, testdata};

const BATCHES: usize = 3;

struct Golden {
    task: Task,
    batches: Vec<Batch>,
}

struct Batch {
    inputs: Arrays,
    outputs: Vec<Expected>,
}

struct Expected {
    name: String,
    shape: Vec<usize>,
    /// A sample of the elements: where they are in the flattened output, and their values.
    indices: Vec<i32>,
    values: Vec<f32>,
}

impl Batch {
    fn read(file: &SafeTensors<'_>, shapes: &BTreeMap<String, Vec<usize>>, index: usize) -> Self {
        let mut inputs = Arrays::new();
        for (key, tensor) in file.iter() {
            let Some(name) = key.strip_prefix(&format!("{index}/input/")) else { continue };
            if tensor.dtype() == safetensors::Dtype::F32 {
                let values = bytemuck::pod_collect_to_vec(tensor.data());
                inputs.insert(name.into(), Array::F32(ArcArray::from_shape_vec(tensor.shape(), values).unwrap()));
                continue;
            }
            let values = bytemuck::pod_collect_to_vec::<u8, i16>(tensor.data()).into_iter().map(i64::from).collect();
            inputs.insert(name.into(), Array::I64(ArcArray::from_shape_vec(tensor.shape(), values).unwrap()));
        }
        let mut outputs = Vec::new();
        for (key, shape) in shapes {
            let Some(name) = key.strip_prefix(&format!("{index}/")) else { continue };
            let data = |kind| file.tensor(&format!("{index}/{kind}/{name}")).unwrap().data();
            outputs.push(Expected {
                name: name.into(),
                shape: shape.clone(),
                indices: bytemuck::pod_collect_to_vec(data("index")),
                values: bytemuck::pod_collect_to_vec(data("value")),
            });
        }
        Self { inputs, outputs }
    }
}

impl Golden {
    fn read(folder: &Path) -> Self {
        let bytes = std::fs::read(folder.join("golden.safetensors")).unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let header: serde_json::Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["golden"]).unwrap();
        let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(header["shapes"].clone()).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let batches = (0..BATCHES).map(|index| Batch::read(&file, &shapes, index)).collect();
        Self { task: header["task"].as_str().unwrap().parse().unwrap(), batches }
    }

    /// The task is left to be inferred, so that this is tested too.
    fn request(&self) -> Request {
        let is_recorded =
            |extra: &Extra| self.batches[0].outputs.iter().any(|output| output.name.starts_with(&extra.to_string()));
        let is_fed =
            |input: &ExtraInput| self.batches[0].inputs.keys().any(|name| name.starts_with(&input.to_string()));
        Request {
            inputs: [ExtraInput::PermMask, ExtraInput::TargetMapping, ExtraInput::Mems]
                .into_iter()
                .filter(is_fed)
                .collect(),
            outputs: [Extra::PoolerOutput, Extra::HiddenStates, Extra::Attentions]
                .into_iter()
                .filter(is_recorded)
                .collect(),
            ..Request::default()
        }
    }

    fn assert_matches(&self, backend: &mut dyn Backend, model: &Interface, what: &str) {
        for Batch { inputs, outputs: expected } in &self.batches {
            let outputs = run(backend, model, inputs);
            assert!(!expected.is_empty());
            for Expected { name, shape, indices, values } in expected {
                let actual = outputs.get(name).unwrap_or_else(|| panic!("{what} has no {name}")).to_f32();
                assert_eq!(actual.shape(), shape, "{what}: {name}");
                let actual: Vec<_> = actual.into_iter().collect();
                for (&at, &value) in indices.iter().zip(values) {
                    let ours = actual[at as usize];
                    assert!(
                        (ours - value).abs() <= 2e-5 * (1.0 + value.abs()),
                        "{what}: {name}{shape:?}[{at}] is {ours}, not {value}"
                    );
                }
            }
        }
    }
}

/// A model with a cache gets its tokens in pieces, and must give what transformers gave for them in one pass.
fn run(backend: &mut dyn Backend, model: &Interface, inputs: &Arrays) -> Arrays {
    if !model.task.has_cache() {
        return backend.run(Stage::Whole, inputs).unwrap();
    }
    let mut chain = Chain::new(model);
    let mut inputs = inputs.clone();
    if let Some(decoder_ids) = inputs.remove("decoder_input_ids") {
        // The first call runs the encoder.
        chain.step(backend, inputs).unwrap();
        inputs = Arrays::from([(names::INPUT_IDS.into(), decoder_ids)]);
    }
    let length = inputs[names::INPUT_IDS].shape()[1];
    let mut logits = Vec::new();
    for tokens in [0..length - 5, length - 5..length - 4, length - 4..length - 1, length - 1..length] {
        logits.push(chain.step(backend, piece(&inputs, &tokens)).unwrap()[names::LOGITS].to_f32());
    }
    let views: Vec<_> = logits.iter().map(|piece| piece.view()).collect();
    Arrays::from([(names::LOGITS.into(), Array::F32(ndarray::concatenate(Axis(1), &views).unwrap().into_shared()))])
}

/// The inputs for some of the tokens. The mask covers the cached ones too.
fn piece(inputs: &Arrays, tokens: &Range<usize>) -> Arrays {
    let mut piece = Arrays::new();
    for (name, array) in inputs {
        let Array::I64(array) = array else { panic!("{name} is not of integers") };
        let start = if name == names::ATTENTION_MASK { 0 } else { tokens.start };
        let columns = array.slice_axis(Axis(1), Slice::from(start..tokens.end));
        piece.insert(name.clone(), Array::I64(columns.as_standard_layout().to_shared()));
    }
    piece
}

fn assert_all_match(folders: Vec<std::path::PathBuf>, exports: &[Options]) {
    folders.par_iter().for_each(|folder| {
        let name = folder.file_name().unwrap().to_str().unwrap();
        let checkpoint =
            support::open(folder, name.strip_suffix("-lora").map(|family| testdata(&format!("models/{family}"))));
        let golden = Golden::read(folder);
        let lockstep_models::Definition { interface: model, graphs, .. } =
            lockstep_models::define(&checkpoint, &golden.request()).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(model.task, golden.task, "{name}");
        golden.assert_matches(
            &mut support::libtorch(&graphs, &checkpoint.weights),
            &model,
            &format!("{name} on libtorch"),
        );
        for options in exports {
            let out = tempfile::tempdir().unwrap();
            lockstep_convert::write(&model, &graphs, &checkpoint.weights, options, &Default::default(), out.path())
                .unwrap_or_else(|error| panic!("{name}: {error}"));
            let (export, what) = (
                Export::open(out.path()).unwrap(),
                format!("{name} at opset {}, optimize {}", options.opset, options.optimize),
            );
            golden.assert_matches(
                &mut export.load(&support::onnx_runtime()).unwrap_or_else(|error| panic!("{what}: {error}")),
                &model,
                &what,
            );
        }
    });
}

#[test]
fn every_family_matches_transformers_at_every_opset() {
    let folders = folders_in("models");
    assert!(FAMILIES.iter().all(|family| folders.iter().any(|folder| folder.ends_with(family.model_type))));
    let plain = lockstep_convert::OPSETS.map(|opset| Options { opset, ..Options::default() });
    assert_all_match(
        folders,
        &plain
            .chain([11, 18, 23].map(|opset| Options { opset, optimize: true, ..Options::default() }))
            .collect::<Vec<_>>(),
    );
}

#[test]
fn every_head_and_config_branch_matches_transformers() {
    assert_all_match(folders_in("variants"), &[Options::default(), Options { optimize: true, ..Options::default() }]);
}
