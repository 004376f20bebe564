//! Weights under a module's path, asked for with the shape expected, and the layers that are made of them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use lockstep_checkpoint::{Description, Element, Weights};
use lockstep_error::Error;
use lockstep_graph::{Builder, Layout, Tensor};
use lockstep_interface::Facts;

use crate::Family;
use crate::config::Config;
use crate::locate::Prefixes;

/// What all of a model's graphs are built from, and what building them has found out.
pub struct Context<'a> {
    pub description: &'a Description,
    pub weights: &'a Weights,
    pub family: &'static Family,
    pub config: Config<'a>,
    pub prefixes: Prefixes,
    pub facts: RefCell<Facts>,
    /// Stored names that were asked for, or found to be tied.
    pub used: RefCell<BTreeSet<String>>,
    /// By stored name, what is wrong with a tensor.
    pub problems: RefCell<BTreeMap<String, String>>,
    /// By stored name, whether a tensor equals the token embeddings.
    tied: RefCell<BTreeMap<String, bool>>,
    may_read: bool,
}

impl<'a> Context<'a> {
    pub fn new(
        description: &'a Description,
        weights: &'a Weights,
        family: &'static Family,
        prefixes: Prefixes,
        may_read: bool,
    ) -> Self {
        let config = Config::new(&description.config, &description.config_path, family.defaults, family.aliases);
        let facts = RefCell::new(Facts { pad_token: config.token("pad_token_id"), ..Facts::default() });
        let (used, problems, tied) = Default::default();
        Self { description, weights, family, config, prefixes, facts, used, problems, tied, may_read }
    }

    /// The stored name of the token embeddings. Of tied tensors, a file may keep any one.
    fn table(&self) -> String {
        let names = self.family.tables.iter().map(|name| format!("{}{name}.weight", self.prefixes.trunk));
        let head = self.config.flag("tie_word_embeddings").then(|| format!("{}lm_head.weight", self.prefixes.root));
        let mut names: Vec<_> = names.chain(head).collect();
        names.swap_remove(names.iter().position(|name| self.weights.get(name).is_some()).unwrap_or(0))
    }

    fn is_copy_of_table(&self, name: &str) -> bool {
        *self.tied.borrow_mut().entry(name.into()).or_insert_with(|| {
            let (Some(own), Some(table)) = (self.weights.get(name), self.weights.get(&self.table())) else {
                return false;
            };
            self.may_read && own.equals(table).map_err(|error| self.config.fail(error)).unwrap_or(false)
        })
    }
}

/// A module: where its weights are stored, and the path that its values are named by.
#[derive(Clone)]
pub struct Scope<'g> {
    pub cx: &'g Context<'g>,
    pub g: &'g Builder,
    /// Both are empty or end in a separator.
    stored: String,
    path: String,
}

impl<'g> Scope<'g> {
    pub fn new(cx: &'g Context<'g>, g: &'g Builder, stored: &str, path: &str) -> Self {
        Self { cx, g, stored: stored.into(), path: if path.is_empty() { String::new() } else { format!("{path}.") } }
    }

    /// The whole model, where its heads are.
    pub fn root(&self) -> Self {
        Self::new(self.cx, self.g, &self.cx.prefixes.root, "")
    }

    pub fn trunk(&self) -> Self {
        Self::new(self.cx, self.g, &self.cx.prefixes.trunk, self.cx.family.base)
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { stored: format!("{}{name}.", self.stored), path: format!("{}{name}.", self.path), ..*self }
    }

    pub fn config(&self) -> &'g Config<'g> {
        &self.cx.config
    }

    /// Marks `x` as the output of the submodule `name`.
    pub fn name(&self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        x.named(&format!("{}{name}", self.path))
    }

    pub fn has(&self, name: &str) -> bool {
        self.cx.weights.get(&format!("{}{name}", self.stored)).is_some()
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Tensor<'g> {
        self.weight_as(name, shape, shape)
    }

    /// A tensor that is stored in `shape`, viewed in another.
    pub fn weight_as(&self, name: &str, shape: &[usize], view: &[usize]) -> Tensor<'g> {
        self.stored_weight(format!("{}{name}", self.stored), shape, view)
    }

    /// The first of several names for one tensor that is stored. The others are then not missed.
    pub fn weight_any(&self, names: &[&str], shape: &[usize]) -> Tensor<'g> {
        self.cx.used.borrow_mut().extend(names.iter().map(|name| format!("{}{name}", self.stored)));
        self.weight(names.iter().find(|name| self.has(name)).unwrap_or(&names[0]), shape)
    }

    fn stored_weight(&self, name: String, shape: &[usize], view: &[usize]) -> Tensor<'g> {
        let problem = match self.cx.weights.get(&name) {
            None => Some("is missing".into()),
            Some(tensor) if matches!(tensor.element, Element::Other(_)) => {
                Some(format!("holds {}, as in a quantized checkpoint", tensor.element.name()))
            }
            Some(tensor) => (tensor.shape != shape).then(|| format!("has the shape {:?}, not {shape:?}", tensor.shape)),
        };
        self.cx.problems.borrow_mut().extend(problem.map(|problem| (name.clone(), problem)));
        let weight = self.g.weight(&name, view);
        self.cx.used.borrow_mut().insert(name);
        weight
    }

    /// The stored length of a tensor's first axis, for sizes that the tensors decide.
    fn rows_of(&self, stored: &str) -> usize {
        self.cx.weights.get(stored).and_then(|tensor| tensor.shape.first().copied()).unwrap_or(1).max(1)
    }

    /// `torch.nn.Linear`
    pub fn linear(&self, name: &str, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
        self.linear_with(name, x, outputs, true)
    }

    pub fn linear_with(&self, name: &str, x: Tensor<'g>, outputs: usize, bias: bool) -> Tensor<'g> {
        let weight = self.at(name).weight("weight", &[outputs, x.width()]);
        let bias = bias.then(|| self.at(name).weight("bias", &[outputs]));
        self.name(name, x.linear(Layout::OutputsFirst, weight, bias))
    }

    /// A linear layer with as many outputs as are stored, such as one for each label.
    pub fn project(&self, name: &str, x: Tensor<'g>, bias: bool) -> Tensor<'g> {
        self.linear_with(name, x, self.rows_of(&format!("{}{name}.weight", self.stored)), bias)
    }

    pub fn layer_norm(&self, name: &str, x: Tensor<'g>, epsilon: f64) -> Tensor<'g> {
        self.layer_norm_with(name, x, epsilon, true)
    }

    pub fn layer_norm_with(&self, name: &str, x: Tensor<'g>, epsilon: f64, bias: bool) -> Tensor<'g> {
        let parameter = |names: [&str; 2]| self.at(name).weight_any(&names, &[x.width()]);
        let (weight, bias) = (parameter(["weight", "gamma"]), bias.then(|| parameter(["bias", "beta"])));
        self.name(name, x.layer_norm(weight, bias, epsilon))
    }

    pub fn rms_norm(&self, name: &str, x: Tensor<'g>, epsilon: f64) -> Tensor<'g> {
        self.name(name, x.rms_norm(self.at(name).weight("weight", &[x.width()]), epsilon))
    }

    pub fn embedding(&self, name: &str, indices: Tensor<'g>, shape: [usize; 2]) -> Tensor<'g> {
        self.name(name, self.at(name).weight("weight", &shape).gather(0, indices))
    }

    /// Looks tokens up in the module `name`, whose table may be shared. It has as many rows as are stored.
    pub fn embed_tokens(&self, name: &str, ids: Tensor<'g>, width: usize) -> Tensor<'g> {
        let stored = self.own_or_table(name);
        let shape = [self.rows_of(&stored), width];
        self.cx.facts.borrow_mut().vocabulary = shape[0];
        self.name(name, self.stored_weight(stored, &shape, &shape).gather(0, ids))
    }

    /// Scores for the vocabulary. The bias is the first of `biases` that is stored.
    pub fn unembed(&self, name: &str, x: Tensor<'g>, biases: &[&str]) -> Tensor<'g> {
        let stored = match self.has(&format!("{name}.weight")) {
            false if !self.config().flag("tie_word_embeddings") => format!("{}{name}.weight", self.stored),
            false if self.cx.weights.get(&self.cx.table()).is_some_and(|table| table.is_adapted()) => {
                let problem = format!("the adapter changes the token embeddings, to which {name} is tied");
                self.config()
                    .fail(Error::input(problem).with_hint("merge it with PEFT, save the result, and convert that"));
                self.cx.table()
            }
            _ => self.own_or_table(name),
        };
        let shape = [self.cx.facts.borrow().vocabulary, x.width()];
        let bias = (!biases.is_empty()).then(|| self.weight_any(biases, &shape[..1]));
        self.name(name, x.linear(Layout::OutputsFirst, self.stored_weight(stored, &shape, &shape), bias))
    }

    /// A module's own weight if it is stored and differs from the token embeddings, whatever the config says.
    fn own_or_table(&self, name: &str) -> String {
        let (own, table) = (format!("{}{name}.weight", self.stored), self.cx.table());
        self.cx.used.borrow_mut().extend([own.clone(), table.clone()]);
        let is_own = own != table && self.cx.weights.get(&own).is_some() && !self.cx.is_copy_of_table(&own);
        if is_own { own } else { table }
    }
}
