//! Holds both back ends to what transformers computed. This is what proves the families' definitions.

use std::collections::BTreeMap;
use std::path::Path;

use lockstep_convert::Options;
use lockstep_interface::{Array, Arrays, Backend, Stage, Task, names};
use lockstep_interface::{Chain, Interface};
use lockstep_models::{Extra, FAMILIES, Request};
use lockstep_session::Export;
use ndarray::{ArcArray, Axis, Slice};
use rayon::prelude::*;
use safetensors::SafeTensors;

use crate::support::{self, folders_in, testdata};

struct Golden {
    task: Task,
    batches: Vec<(Arrays, Vec<Expected>)>,
}

struct Expected {
    name: String,
    shape: Vec<usize>,
    elements: Vec<(i32, f32)>,
}

impl Golden {
    fn read(folder: &Path) -> Self {
        let bytes = std::fs::read(folder.join("golden.safetensors")).unwrap();
        let (_, header) = SafeTensors::read_metadata(&bytes).unwrap();
        let header: serde_json::Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["golden"]).unwrap();
        let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(header["shapes"].clone()).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let batch = |at: usize| {
            let inputs = file.iter().filter_map(|(name, tensor)| {
                let values =
                    bytemuck::pod_collect_to_vec::<u8, i16>(tensor.data()).into_iter().map(i64::from).collect();
                Some((
                    name.strip_prefix(&format!("{at}/input/"))?.into(),
                    Array::I64(ArcArray::from_shape_vec(tensor.shape(), values).unwrap()),
                ))
            });
            let outputs = shapes.iter().filter_map(|(key, shape)| {
                let name = key.strip_prefix(&format!("{at}/"))?;
                let data = |kind| file.tensor(&format!("{at}/{kind}/{name}")).unwrap().data();
                let elements = bytemuck::pod_collect_to_vec(data("index"))
                    .into_iter()
                    .zip(bytemuck::pod_collect_to_vec(data("value")));
                Some(Expected { name: name.into(), shape: shape.clone(), elements: elements.collect() })
            });
            (inputs.collect(), outputs.collect())
        };
        Self { task: header["task"].as_str().unwrap().parse().unwrap(), batches: (0..3).map(batch).collect() }
    }

    /// The task is left to be inferred, so that this is tested too.
    fn request(&self) -> Request {
        let is_recorded =
            |extra: &Extra| self.batches[0].1.iter().any(|output| output.name.starts_with(&extra.to_string()));
        Request {
            outputs: [Extra::PoolerOutput, Extra::HiddenStates, Extra::Attentions]
                .into_iter()
                .filter(is_recorded)
                .collect(),
            ..Request::default()
        }
    }

    fn hold(&self, backend: &mut dyn Backend, model: &Interface, what: &str) {
        for (inputs, expected) in &self.batches {
            let outputs = run(backend, model, inputs);
            assert!(!expected.is_empty());
            for Expected { name, shape, elements } in expected {
                let actual = outputs.get(name).unwrap_or_else(|| panic!("{what} has no {name}")).to_f32();
                assert_eq!(actual.shape(), shape, "{what}: {name}");
                let actual: Vec<_> = actual.into_iter().collect();
                for &(at, value) in elements {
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
    let (mut chain, mut inputs) = (Chain::new(model), inputs.clone());
    if let Some(ids) = inputs.remove("decoder_input_ids") {
        chain.step(backend, std::mem::replace(&mut inputs, Arrays::from([(names::INPUT_IDS.into(), ids)]))).unwrap();
    } else if model.task != Task::TextGenerationWithPast {
        return backend.run(Stage::Whole, &inputs).unwrap();
    }
    let length = inputs[names::INPUT_IDS].shape()[1];
    let steps = [0, length - 5, length - 4, length - 1, length]
        .windows(2)
        .map(|cut| {
            let piece = inputs.iter().map(|(name, array)| {
                let Array::I64(array) = array else { panic!("{name} is not of integers") };
                let start = if name == names::ATTENTION_MASK { 0 } else { cut[0] };
                (
                    name.clone(),
                    Array::I64(array.slice_axis(Axis(1), Slice::from(start..cut[1])).as_standard_layout().to_shared()),
                )
            });
            chain.step(backend, piece.collect()).unwrap()[names::LOGITS].to_f32()
        })
        .collect::<Vec<_>>();
    let logits = ndarray::concatenate(Axis(1), &steps.iter().map(|step| step.view()).collect::<Vec<_>>()).unwrap();
    Arrays::from([(names::LOGITS.into(), Array::F32(logits.into_shared()))])
}

fn hold_all(folders: Vec<std::path::PathBuf>, exports: &[Options]) {
    folders.par_iter().for_each(|folder| {
        let name = folder.file_name().unwrap().to_str().unwrap();
        let checkpoint =
            support::open(folder, name.strip_suffix("-lora").map(|family| testdata(&format!("models/{family}"))));
        let golden = Golden::read(folder);
        let lockstep_models::Definition { interface: model, graphs, .. } =
            lockstep_models::define(&checkpoint, &golden.request()).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(model.task, golden.task, "{name}");
        golden.hold(&mut support::libtorch(&graphs, &checkpoint.weights), &model, &format!("{name} on libtorch"));
        for options in exports {
            let out = tempfile::tempdir().unwrap();
            lockstep_convert::write(&model, &graphs, &checkpoint.weights, options, &[], out.path())
                .unwrap_or_else(|error| panic!("{name}: {error}"));
            let (export, what) = (
                Export::open(out.path()).unwrap(),
                format!("{name} at opset {}, optimize {}", options.opset, options.optimize),
            );
            golden.hold(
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
    hold_all(
        folders,
        &plain
            .chain([11, 18, 23].map(|opset| Options { opset, optimize: true, ..Options::default() }))
            .collect::<Vec<_>>(),
    );
}

#[test]
fn every_head_and_config_branch_matches_transformers() {
    hold_all(folders_in("variants"), &[Options::default(), Options { optimize: true, ..Options::default() }]);
}
