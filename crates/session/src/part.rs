//! One ONNX file of an export.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Arrays, names};
use lockstep_onnx::{Element, Signature, Value, proto};
use ndarray::ArcArray;
use ort::session::{Session, SessionInputValue};
use prost::Message;

use crate::provider::PlacementLog;
use crate::values::{floats, numbers, tensor, view};
use crate::{Runtime, naming};

#[derive(Clone)]
pub struct Part {
    pub path: PathBuf,
    /// Without its weights in memory.
    pub model: Arc<proto::Model>,
    pub signature: Signature,
    /// The conventional name of each input of the signature, where it has one.
    pub inputs: Vec<Option<String>>,
    pub outputs: Vec<Option<String>>,
    /// Whether the model is no longer what the file holds.
    is_edited: bool,
}

impl Part {
    pub fn read(path: &Path) -> Result<Self> {
        let model = lockstep_onnx::read(path)?;
        let signature = model.graph.as_ref().map(Signature::of).unwrap_or_default();
        let mut part = Self {
            path: path.to_owned(),
            model: model.into(),
            signature,
            inputs: Vec::new(),
            outputs: Vec::new(),
            is_edited: false,
        };
        part.match_names(&BTreeMap::new());
        Ok(part)
    }

    /// Changes the graph that is run, and not the file.
    pub(crate) fn edit(&mut self, edit: impl FnOnce(&mut proto::Graph)) {
        let mut model = self.model_to_edit();
        edit(model.graph.get_or_insert_default());
        (self.model, self.is_edited) = (model.into(), true);
    }

    /// Where it can, it refers to its weights in the file, so that handing it to the runtime does not copy them.
    fn model_to_edit(&self) -> proto::Model {
        let in_place = (!self.is_edited).then(|| lockstep_onnx::with_weights_in_place(&self.path)).flatten();
        in_place
            .and_then(|bytes| proto::Model::decode(&bytes[..]).ok())
            .unwrap_or_else(|| proto::Model::clone(&self.model))
    }

    /// Whether any of its graphs has this operator.
    pub fn has_operator(&self, operator: &str) -> bool {
        let graphs = self.model.graph.iter().flat_map(proto::Graph::with_subgraphs);
        graphs.flat_map(|graph| &graph.node).any(|node| node.op_type == operator)
    }

    pub fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// Whether Lockstep wrote it, and no tool that signs its work has changed it since.
    pub fn is_by_lockstep(&self) -> bool {
        self.model.producer_name == "lockstep"
    }

    /// Whether a value of the same name in another export of the model is likely to be the same as this node's. Ours
    /// number the values inside a module, and name only the one at its end.
    pub fn has_lasting_name(&self, node: &proto::Node) -> bool {
        let is_numbered = self.is_by_lockstep() && node.output.first().is_some_and(|name| name.starts_with('/'));
        !is_numbered && node.op_type != "Constant"
    }

    /// The file, and those with its external data.
    pub fn files(&self) -> BTreeSet<PathBuf> {
        let entries =
            self.model.graph.iter().flat_map(|graph| graph.tensors()).flat_map(|tensor| &tensor.external_data);
        let data = entries.filter(|entry| entry.key == "location").map(|entry| self.path.with_file_name(&entry.value));
        data.chain([self.path.clone()]).collect()
    }

    /// Bytes of all [`Self::files`].
    pub fn size(&self) -> u64 {
        self.files().iter().filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum()
    }

    /// `renames` lead from conventional names to this file's.
    pub fn match_names(&mut self, renames: &BTreeMap<String, String>) {
        self.inputs = self.signature.inputs.iter().map(|value| naming::input(&value.name, renames)).collect();
        self.outputs = self.signature.outputs.iter().map(|value| naming::output(&value.name, renames)).collect();
    }

    /// Whether it takes rows of token ids, and so text.
    pub fn takes_tokens(&self) -> bool {
        self.input(names::INPUT_IDS).is_some_and(|ids| {
            let is_conventional = ids.name == names::INPUT_IDS;
            let has_rows = ids.axes.as_ref().is_none_or(|axes| axes.len() == 2 || (axes.len() == 3 && is_conventional));
            matches!(ids.element, Element::Int32 | Element::Int64) && has_rows
        })
    }

    pub fn input(&self, conventional: &str) -> Option<&Value> {
        self.inputs.iter().position(|name| name.as_deref() == Some(conventional)).map(|at| &self.signature.inputs[at])
    }

    pub fn output(&self, conventional: &str) -> Option<&Value> {
        self.outputs.iter().position(|name| name.as_deref() == Some(conventional)).map(|at| &self.signature.outputs[at])
    }

    /// On the CPU. An error is ONNX Runtime's verdict on the file itself.
    pub(crate) fn load(&self, runtime: &Runtime) -> Result<Session> {
        if self.is_edited {
            let loaded = self.load_restated(runtime, &self.model.encode_to_vec());
            return loaded.map_err(|cause| self.failure("cannot load", cause));
        }
        if runtime.loads_quickly {
            let restated = lockstep_onnx::with_weights_in_place(&self.path);
            match restated.map(|model| self.load_restated(runtime, &model)) {
                Some(Ok(session)) => {
                    tracing::info!("ONNX Runtime uses the weights of {} in place", self.file_name());
                    return Ok(session);
                }
                Some(Err(cause)) => tracing::info!("ONNX Runtime loads {} plainly: {cause}", self.file_name()),
                None => tracing::info!("ONNX Runtime loads {} plainly: it has no weights to map", self.file_name()),
            }
        }
        runtime
            .builder()
            .and_then(|mut builder| builder.commit_from_file(&self.path))
            .map_err(|cause| self.failure("cannot load", cause))
    }

    pub(crate) fn load_on_provider(&self, runtime: &Runtime, log: &PlacementLog) -> Result<Session> {
        runtime.builder_on_provider(log)?.commit_from_file(&self.path).or_else(|cause| {
            // A file that the CPU refuses too is at fault itself.
            self.load(runtime)?;
            let (provider, file) = (runtime.provider, self.file_name());
            Err(Error::environment(format!("the provider {provider} cannot load {file}: {}", cause.to_string().trim())))
        })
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
        let mut outputs = Arrays::new();
        for (name, declared) in self.outputs.iter().zip(&self.signature.outputs) {
            let Some(name) = name else { continue };
            let numbers = results.get(&declared.name).and_then(numbers).ok_or_else(|| {
                Error::input(format!(
                    "the output {:?} of {} is not a tensor of numbers",
                    declared.name,
                    self.file_name()
                ))
            })?;
            outputs.insert(name.clone(), numbers);
        }
        Ok(outputs)
    }

    /// Runs the graph for the float values inside it that `wanted` picks, by their own names.
    pub fn probe(
        &self,
        runtime: &Runtime,
        inputs: &Arrays,
        wanted: impl Fn(&proto::Node) -> bool,
    ) -> Result<Vec<(String, Array)>> {
        // For one run, a packed copy of the weights would only double the memory.
        let (runtime, mut model) = (&runtime.without_packed_weights(), self.model_to_edit());
        let graph = model.graph.get_or_insert_default();
        // Values inside a branch cannot be outputs, so the branch that will run takes the place of its `If`.
        let switch = self.input(names::USE_CACHE_BRANCH).map(|value| value.name.clone());
        let is_switch = |node: &proto::Node| node.op_type == "If" && node.input.first() == switch.as_ref();
        if let Some(at) = graph.node.iter().position(is_switch) {
            let taken = if has_cache(inputs) { "then_branch" } else { "else_branch" };
            let attribute = graph.node[at].attribute.iter().find(|attribute| attribute.name == taken);
            let branch = attribute.and_then(|attribute| attribute.g.clone());
            let branch =
                branch.ok_or_else(|| Error::input(format!("the If of {} has no {taken}", self.file_name())))?;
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
                // A merged decoder's first step does not read its caches, so any length will do where none is declared.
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
