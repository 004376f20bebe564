//! One ONNX file of an export.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use lockstep_error::{Error, Result};
use lockstep_graph::{Array, Arrays, names};
use lockstep_onnx::{Element, Signature, Value, proto};
use ndarray::ArcArray;
use ort::session::{Session, SessionInputValue};
use prost::Message;

use crate::values::{floats, tensor, view};
use crate::{Runtime, naming};

pub struct Part {
    pub path: PathBuf,
    /// Without its weights in memory.
    pub model: proto::Model,
    pub signature: Signature,
    /// The conventional name of each input of the signature, where it has one.
    pub inputs: Vec<Option<String>>,
    pub outputs: Vec<Option<String>>,
}

impl Part {
    pub fn read(path: &Path) -> Result<Self> {
        let model = lockstep_onnx::read(path)?;
        let signature = model.graph.as_ref().map(Signature::of).unwrap_or_default();
        let mut part = Self { path: path.to_owned(), model, signature, inputs: Vec::new(), outputs: Vec::new() };
        part.match_names(&BTreeMap::new());
        Ok(part)
    }

    pub fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// Bytes of the file and of its external data.
    pub fn size(&self) -> u64 {
        let entries =
            self.model.graph.iter().flat_map(|graph| graph.tensors()).flat_map(|tensor| &tensor.external_data);
        let data = entries.filter(|entry| entry.key == "location").map(|entry| self.path.with_file_name(&entry.value));
        let files: BTreeSet<_> = data.chain([self.path.clone()]).collect();
        files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
    }

    /// `renames` lead from conventional names to this file's.
    pub fn match_names(&mut self, renames: &BTreeMap<String, String>) {
        self.inputs = self.signature.inputs.iter().map(|value| naming::input(&value.name, renames)).collect();
        self.outputs = self.signature.outputs.iter().map(|value| naming::output(&value.name, renames)).collect();
    }

    pub fn input(&self, conventional: &str) -> Option<&Value> {
        self.inputs.iter().position(|name| name.as_deref() == Some(conventional)).map(|at| &self.signature.inputs[at])
    }

    pub fn output(&self, conventional: &str) -> Option<&Value> {
        self.outputs.iter().position(|name| name.as_deref() == Some(conventional)).map(|at| &self.signature.outputs[at])
    }

    /// The cache inputs, by their conventional names.
    pub fn caches(&self) -> impl Iterator<Item = (&str, &Value)> {
        let named =
            self.inputs.iter().zip(&self.signature.inputs).filter_map(|(name, value)| Some((name.as_deref()?, value)));
        named.filter(|(name, _)| name.starts_with(names::PAST))
    }

    /// The type that the graph keeps its weights in, if that is below fp32. It loosens a check, so a stored mask of bytes
    /// or one small tensor does not count.
    pub fn reduced_precision(&self) -> Option<Element> {
        let graph = self.model.graph.as_ref()?;
        let count = |wanted: &[Element]| -> f64 {
            let tensors = graph.tensors().filter(|tensor| wanted.contains(&Element::of(tensor.data_type)));
            tensors.map(|tensor| tensor.dims.iter().map(|&length| length as f64).product::<f64>()).sum()
        };
        let holds_weights = |elements: &[Element]| 10.0 * count(elements) > count(&[Element::Float32]);
        let is_quantizing = |node: &proto::Node| {
            ["Integer", "Quantize", "quantize", "QLinear", "NBits"].iter().any(|part| node.op_type.contains(part))
        };
        if holds_weights(&[Element::Int8, Element::Uint8])
            && graph.with_subgraphs().iter().flat_map(|graph| &graph.node).any(is_quantizing)
        {
            return Some(Element::Int8);
        }
        holds_weights(&[Element::Float16]).then_some(Element::Float16)
    }

    /// An error is ONNX Runtime's verdict on the file itself.
    pub(crate) fn load(&self, runtime: &Runtime) -> Result<Session> {
        let restated = runtime.loads_quickly.then(|| lockstep_onnx::with_weights_in_place(&self.path)).flatten();
        if let Some(session) = restated.and_then(|model| self.load_restated(runtime, &model).ok()) {
            return Ok(session);
        }
        runtime
            .builder()
            .and_then(|mut builder| builder.commit_from_file(&self.path))
            .map_err(|cause| self.failure("cannot load", cause))
    }

    /// `model` stands in for the file, and finds its external data in the file's folder.
    fn load_restated(&self, runtime: &Runtime, model: &[u8]) -> ort::Result<Session> {
        let folder = lockstep_files::folder_of(&self.path).to_string_lossy();
        runtime
            .builder()?
            .with_config_entry("session.model_external_initializers_file_folder_path", folder)?
            .commit_from_memory(model)
    }

    pub(crate) fn run(&self, session: &mut Session, inputs: &Arrays) -> Result<Arrays> {
        let results = session.run(self.feed(inputs)?).map_err(|cause| self.failure("fails on", cause))?;
        let named = self
            .outputs
            .iter()
            .zip(&self.signature.outputs)
            .filter_map(|(name, value)| Some((name.clone()?, &value.name)));
        Ok(named.filter_map(|(name, own)| Some((name, floats(results.get(own)?)?))).collect())
    }

    /// Runs the graph for the float values inside it that `wanted` picks, by their own names.
    pub fn probe(
        &self,
        runtime: &Runtime,
        inputs: &Arrays,
        wanted: impl Fn(&proto::Node) -> bool,
    ) -> Result<Vec<(String, Array)>> {
        let mut model = self.model.clone();
        let graph = model.graph.get_or_insert_default();
        // Values inside a branch cannot be outputs, so the branch that will run takes the place of its `If`.
        let switch = self.input(names::USE_CACHE_BRANCH).map(|value| value.name.clone());
        if let Some(at) =
            graph.node.iter().position(|node| node.op_type == "If" && node.input.first() == switch.as_ref())
        {
            let taken = if has_cache(inputs) { "then_branch" } else { "else_branch" };
            let branch = graph.node[at]
                .attribute
                .iter()
                .find(|attribute| attribute.name == taken)
                .and_then(|attribute| attribute.g.clone());
            let branch = branch.unwrap_or_default();
            graph.node.splice(at..=at, branch.node);
            graph.initializer.extend(branch.initializer);
        }
        let values = graph.node.iter().filter(|node| wanted(node)).filter_map(|node| node.output.first());
        graph.output = values.map(|name| proto::ValueInfo { name: name.clone(), ..Default::default() }).collect();

        let mut session =
            self.load_restated(runtime, &model.encode_to_vec()).map_err(|cause| self.failure("cannot load", cause))?;
        let results = session.run(self.feed(inputs)?).map_err(|cause| self.failure("fails on", cause))?;
        Ok(results.iter().filter_map(|(name, value)| Some((name.to_owned(), floats(&value)?))).collect())
    }

    fn feed<'v>(&self, inputs: &'v Arrays) -> Result<Vec<(String, SessionInputValue<'v>)>> {
        let rows = inputs.get(names::INPUT_IDS).and_then(|ids| ids.shape().first().copied()).unwrap_or(1);
        let value = |(name, declared): (&Option<String>, &Value)| {
            let name = name.as_deref().unwrap_or(&declared.name);
            if let Some(view) = inputs.get(name).and_then(|array| view(array, declared.element)) {
                return Ok((declared.name.clone(), view));
            }
            let array = match inputs.get(name) {
                Some(array) => array.clone(),
                None if name == names::USE_CACHE_BRANCH => {
                    Array::I64(ArcArray::from_elem(vec![1], has_cache(inputs).into()))
                }
                None if name.starts_with(names::PAST) && !has_cache(inputs) => Array::F32(ArcArray::zeros(vec![
                    rows,
                    declared.fixed(1).unwrap_or(1),
                    0,
                    declared.fixed(3).unwrap_or(1),
                ])),
                None => {
                    return Err(Error::input(format!(
                        "nothing gives the input {} of {}",
                        declared.name,
                        self.file_name()
                    )));
                }
            };
            let tensor = tensor(&array, declared.element).map_err(|cause| self.failure("cannot be fed", cause))?;
            Ok((declared.name.clone(), tensor))
        };
        self.inputs.iter().zip(&self.signature.inputs).map(value).collect()
    }

    fn failure(&self, what: &str, cause: ort::Error) -> Error {
        Error::input(format!("ONNX Runtime {what} {}: {}", self.file_name(), cause.to_string().trim()))
    }
}

fn has_cache(inputs: &Arrays) -> bool {
    inputs.iter().any(|(name, array)| name.starts_with(names::PAST) && !array.shape().contains(&0))
}
