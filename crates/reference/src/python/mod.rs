//! A model in the user's own Python, as a [`Reference`]: transformers on a checkpoint, or a module of theirs.
//!
//! Python only loads and runs the model. Which class, which arguments and which outputs are all decided here.

mod binding;
mod connection;
mod messages;
mod process;

use std::collections::BTreeMap;

use lockstep_error::{Error, ErrorKind, Result};
use lockstep_interface::{
    Abilities, Arithmetic, Array, Arrays, Backend, Interface, Meaning, ModuleOutput, Port, Reference, Rerun, Stage,
    Table, TraceNames, WeightSummary, names,
};
use ndarray::{ArcArray, Ix2};
use serde::de::{DeserializeOwned, IgnoredAny};

pub use binding::is_by_product;
use binding::{Binding, Matched, Returned};
pub use connection::Connection;
pub(crate) use connection::keep_connections;
use messages::{Arguments, Conventions, Ran, Request, Run, Tokenized, Traced, Weights};
pub use messages::{Described, ModelSource, Pretrained, Tokenize, TokenizedRow};
pub use process::stop_all;

/// A model that Python has loaded.
pub struct LoadedModel {
    connection: Connection,
    /// In words.
    name: String,
    pub described: Described,
}

/// What an export calls the ports of its first stage.
#[derive(Default)]
pub struct ExportNames {
    /// In the order of its signature.
    pub inputs: Vec<ExportInput>,
    /// By the ports' names.
    pub outputs: BTreeMap<String, String>,
}

pub struct ExportInput {
    /// The port's.
    pub name: String,
    pub own_name: String,
    /// Unless it is int64, torch's name of its type, or `float` for any of those.
    pub torch_type: Option<String>,
}

/// Such a model, with the way in which it is called.
pub struct PythonModel {
    model: LoadedModel,
    interface: Interface,
    names: ExportNames,
    /// Nothing for a call by transformers' conventions.
    arguments: Option<Arguments>,
    integer_types: BTreeMap<String, String>,
    conventions: Conventions,
    /// What a user should know of how it is called.
    pub notes: Vec<String>,
    /// Settled by each stage's first call.
    outputs: BTreeMap<Stage, Vec<Matched>>,
    arithmetic: Arithmetic,
}

impl LoadedModel {
    /// `name` is the model as the user named it.
    pub fn load(connection: Connection, source: &ModelSource, name: &str, threads: Option<usize>) -> Result<Self> {
        tracing::info!("Python is loading {name}");
        let reply = connection.call(&Request::Load { source, threads }, &Arrays::new())?;
        let (described, _): (Described, _) = reply.map_err(|raised| raised.into_error(&format!("loading {name}")))?;
        let torch = &described.torch;
        let name = match (source, &described.transformers) {
            (ModelSource::Checkpoint(_), Some(version)) => format!("transformers {version} on torch {torch}"),
            _ => format!("{name} on torch {torch}"),
        };
        Ok(Self { connection, name, described })
    }

    /// Settles how it is called for `interface`. `last_logits` keeps a decoder's logits for the last position only.
    ///
    /// If the model takes a mask and the export does not, `interface` gets that port, so that the check sees the loss.
    pub fn bind(self, interface: &mut Interface, names: ExportNames, last_logits: bool) -> PythonModel {
        let Described { parameters, transformers, is_sentence_model, .. } = &self.described;
        let mut binding = Binding::new(&names.inputs, parameters);
        let lacks_mask = interface.takes(&Meaning::TokenIds) && !interface.takes(&Meaning::AttentionMask);
        if lacks_mask && (binding.add_mask(parameters) || *is_sentence_model) {
            interface.add_attention_mask();
        }
        let has_stages = interface.has_encoder() || interface.outputs().any(|port| is_cache(&port.meaning));
        let is_conventional =
            transformers.is_some() && (binding.by_place.is_empty() || has_stages || *is_sentence_model);

        let (mut arguments, mut integer_types, mut notes) = (None, BTreeMap::new(), Vec::new());
        if !is_conventional {
            // With a single input there is nothing to mix up.
            if !binding.by_place.is_empty() && names.inputs.len() > 1 {
                notes.push(format!("by their places, forward is given {}", binding.by_place.join(", ")));
            }
            let unfilled = binding.unfilled(parameters);
            if !unfilled.is_empty() && transformers.is_none() {
                notes.push(format!(
                    "the export has no input for forward's {}, so only the default was tried",
                    unfilled.join(", ")
                ));
            }
            arguments = Some(binding.arguments);
            integer_types
                .extend(names.inputs.iter().filter_map(|input| Some((input.name.clone(), input.torch_type.clone()?))));
        }

        let gives = |meaning: Meaning| interface.outputs().any(|port| port.meaning == meaning);
        let extras = [("hidden_states", Meaning::LayerHidden), ("attentions", Meaning::LayerAttention)];
        let is_trunks = |port: &Port| {
            port.meaning.is_per_layer()
                || [names::LAST_HIDDEN_STATE, names::POOLER_OUTPUT].contains(&port.name.as_str())
        };
        let conventions = Conventions {
            gives_cache: interface.outputs().any(|port| is_cache(&port.meaning)),
            extra_outputs: extras.into_iter().filter_map(|(name, meaning)| gives(meaning).then_some(name)).collect(),
            trunk_only: !interface.has_encoder() && interface.outputs().all(is_trunks),
            last_logits,
        };
        PythonModel {
            model: self,
            interface: interface.clone(),
            names,
            arguments,
            integer_types,
            conventions,
            notes,
            outputs: BTreeMap::new(),
            arithmetic: Arithmetic::default(),
        }
    }
}

impl Connection {
    /// What transformers' own tokenizer makes of the texts.
    pub fn tokenize(&self, request: &Tokenize) -> Result<Vec<TokenizedRow>> {
        let reply = self.call::<Tokenized>(&Request::Tokenize(request), &Arrays::new())?;
        Ok(reply.map_err(|raised| Error::input(raised.first_line()).rejecting(raised.first_line()))?.0.rows)
    }
}

fn is_cache(meaning: &Meaning) -> bool {
    matches!(meaning, Meaning::Present { .. })
}

impl PythonModel {
    fn call<T: DeserializeOwned>(&self, stage: Stage, inputs: &Arrays, trace: bool) -> Result<(T, Arrays)> {
        let ports = self.interface.ports(stage)?;
        let mut inputs = inputs.clone();
        inputs.retain(|name, _| ports.input(name).is_some());
        let run = Run {
            stage,
            double: self.arithmetic == Arithmetic::Double,
            trace,
            arguments: self.arguments.as_ref(),
            integer_types: &self.integer_types,
            wanted: self.outputs.get(&stage).map(|all| all.iter().map(|each| each.returned.as_str()).collect()),
            conventions: &self.conventions,
        };
        self.model.connection.call(&Request::Run(run), &inputs)?.map_err(|raised| {
            let reason = raised.first_line().to_owned();
            let mut error = raised.into_error("the model");
            if self.arguments.is_some() && reason.starts_with("TypeError") {
                error = error.with_hint(
                    "if forward does not take the export's inputs one by one, wrap it in a module that does",
                );
            }
            if error.kind() == ErrorKind::Input { error.rejecting(reason) } else { error }
        })
    }
}

impl Backend for PythonModel {
    fn run(&mut self, stage: Stage, inputs: &Arrays) -> Result<Arrays> {
        let (Ran { outputs: order }, mut arrays) = self.call(stage, inputs, false)?;
        let described = &self.model.described;
        if !self.outputs.contains_key(&stage) {
            // transformers fills a pooler that the checkpoint lacks with random numbers.
            if described.missing.iter().any(|name| name.contains("pooler")) {
                arrays.remove(names::POOLER_OUTPUT);
            }
            let returned: Vec<_> = order
                .iter()
                .filter_map(|name| Some(Returned { name, rank: arrays.get(name)?.shape().len() }))
                .collect();
            let (ports, own_name) =
                (&self.interface.ports(stage)?.outputs, |port: &str| self.names.outputs.get(port).cloned());
            self.outputs.insert(stage, binding::outputs(ports, own_name, &returned, described.transformers.is_none()));
        }

        let mut outputs = Arrays::new();
        for Matched { port, returned } in self.outputs.get(&stage).into_iter().flatten() {
            let reason = || format!("it does not return {port} for these inputs");
            let array = arrays
                .remove(returned)
                .ok_or_else(|| Error::input(reason()).within("the model").rejecting(reason()))?;
            outputs.insert(port.clone(), array);
        }
        Ok(outputs)
    }
}

impl Reference for PythonModel {
    fn abilities(&self) -> Abilities {
        Abilities { rerun: Some(Rerun::F64), trace_names: TraceNames::Modules, cache: true, may_reject: true }
    }

    fn set_arithmetic(&mut self, arithmetic: Arithmetic) {
        self.arithmetic = arithmetic;
    }

    fn trace(&mut self, stage: Stage, inputs: &Arrays) -> Result<Vec<ModuleOutput>> {
        let (Traced { modules }, mut values) = self.call(stage, inputs, true)?;
        let mut outputs = Vec::new();
        for module in modules {
            let value =
                values.remove(&module.name).filter(|_| module.sources.iter().all(|&source| source < outputs.len()));
            let value = value.ok_or_else(|| Error::environment(format!("Python's trace lacks {}", module.name)))?;
            let port = Port::of_shape(&module.name, value.shape(), stage, inputs);
            outputs.push(ModuleOutput { port, value, output: None, sources: module.sources });
        }
        Ok(outputs)
    }

    fn tables(&self) -> Result<Vec<Box<dyn Table>>> {
        let reply = self.model.connection.call::<IgnoredAny>(&Request::Tables, &Arrays::new())?;
        let (_, arrays) = reply.map_err(|raised| raised.into_error("reading the embedding tables"))?;
        let mut tables: Vec<Box<dyn Table>> = Vec::new();
        for (name, array) in arrays {
            let Array::F32(values) = array else { continue };
            let Some(values) = values.into_dimensionality::<Ix2>().ok().filter(|values| !values.is_empty()) else {
                continue;
            };
            // An encoder's and a decoder's own tables say so in their paths. A tied one has the first of its paths.
            let other_side = |stage: &Stage| if *stage == Stage::Encoder { "decoder." } else { "encoder." };
            let is_used = |stage: &Stage| *stage == Stage::Whole || !name.contains(other_side(stage));
            let stages = self.interface.stages.keys().copied().filter(is_used).collect();
            tables.push(Box::new(Embedding { name, values, stages }));
        }
        Ok(tables)
    }

    fn weights(&self) -> Result<Vec<WeightSummary>> {
        let reply = self.model.connection.call::<Weights>(&Request::Weights, &Arrays::new())?;
        Ok(reply.map_err(|raised| raised.into_error("reading the weights"))?.0.weights)
    }

    fn describe(&self) -> String {
        self.model.name.clone()
    }

    /// It stays loaded, since starting Python again would take longer than the check.
    fn release(&mut self) {}
}

/// The weight of a `torch.nn.Embedding`.
struct Embedding {
    name: String,
    values: ArcArray<f32, Ix2>,
    stages: Vec<Stage>,
}

impl Table for Embedding {
    fn name(&self) -> &str {
        &self.name
    }

    fn shape(&self) -> [usize; 2] {
        self.values.dim().into()
    }

    fn stages(&self) -> &[Stage] {
        &self.stages
    }

    fn read(&self, visit: &mut dyn FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        const BLOCK_ROWS: usize = 512;
        let values = self.values.as_slice().ok_or_else(|| Error::environment("a table is not contiguous"))?;
        let mut blocks = (0..).step_by(BLOCK_ROWS).zip(values.chunks(BLOCK_ROWS * self.values.ncols()));
        blocks.try_for_each(|(first, block)| visit(first, block))
    }
}
