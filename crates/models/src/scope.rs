//! Weights under a module's path, asked for with the shape expected, and the `torch.nn` modules made of them.

use std::fmt::Display;

use lockstep_error::Error;
use lockstep_graph::{Builder, Layout, Tensor};

use crate::config::Config;
use crate::context::Context;

/// A module: where its weights are stored, and the path that its values are named by.
#[derive(Clone)]
pub struct Scope<'g> {
    pub context: &'g Context<'g>,
    pub graph: &'g Builder,
    /// How its tensors' names start in the checkpoint. Empty, or ends in a separator.
    stored: String,
    /// transformers' path of the module, whatever the checkpoint wraps it in. Empty, or ends in a dot.
    path: String,
}

impl<'g> Scope<'g> {
    pub fn new(context: &'g Context<'g>, graph: &'g Builder, stored: &str, path: &str) -> Self {
        let path = if path.is_empty() { String::new() } else { format!("{path}.") };
        Self { context, graph, stored: stored.into(), path }
    }

    /// The whole model, where its heads are.
    pub fn root(&self) -> Self {
        Self::new(self.context, self.graph, &self.context.prefixes.root, "")
    }

    pub fn trunk(&self) -> Self {
        Self::new(self.context, self.graph, &self.context.prefixes.trunk, self.context.family.layout.base_model_prefix)
    }

    /// The submodule `name`. An empty name stays in this module.
    pub fn at(&self, name: impl Display) -> Self {
        let step = name.to_string();
        if step.is_empty() {
            return self.clone();
        }
        Self { stored: format!("{}{step}.", self.stored), path: format!("{}{step}.", self.path), ..*self }
    }

    pub fn config(&self) -> &'g Config<'g> {
        &self.context.config
    }

    /// Marks `x` as the output of the submodule `name`.
    pub fn name(&self, name: &str, x: Tensor<'g>) -> Tensor<'g> {
        x.named(&format!("{}{name}", self.path))
    }

    /// The shape of the tensor `name`, if it is stored.
    pub fn shape_of(&self, name: &str) -> Option<&'g [usize]> {
        self.context.weights.get(&self.stored_name(name)).map(|tensor| tensor.shape.as_slice())
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape_of(name).is_some()
    }

    pub fn weight(&self, name: &str, shape: &[usize]) -> Tensor<'g> {
        self.weight_as(name, shape, shape)
    }

    /// A tensor that is stored in `shape`, viewed in another.
    pub fn weight_as(&self, name: &str, shape: &[usize], view: &[usize]) -> Tensor<'g> {
        let stored = self.stored_name(name);
        self.context.require(&stored, shape);
        self.graph.weight(&stored, view)
    }

    /// A tensor that may be stored under another name, or under both.
    pub fn weight_or(&self, name: &str, other: &str, shape: &[usize]) -> Tensor<'g> {
        self.context.used.borrow_mut().insert(self.stored_name(other));
        self.weight(if self.has(other) && !self.has(name) { other } else { name }, shape)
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
        self.linear_with(name, x, self.context.rows_of(&self.at(name).stored_name("weight")), bias)
    }

    /// transformers' `Conv1D`: a linear layer whose weight is stored transposed.
    pub fn conv1d(&self, name: &str, x: Tensor<'g>, outputs: usize) -> Tensor<'g> {
        let weight = self.at(name).weight("weight", &[x.width(), outputs]);
        let bias = self.at(name).weight("bias", &[outputs]);
        self.name(name, x.linear(Layout::InputsFirst, weight, Some(bias)))
    }

    pub fn layer_norm(&self, name: &str, x: Tensor<'g>, epsilon: f64) -> Tensor<'g> {
        self.layer_norm_with(name, x, epsilon, true)
    }

    /// Checkpoints that were converted from TensorFlow call the parameters `gamma` and `beta`.
    pub fn layer_norm_with(&self, name: &str, x: Tensor<'g>, epsilon: f64, bias: bool) -> Tensor<'g> {
        let weight = self.at(name).weight_or("weight", "gamma", &[x.width()]);
        let bias = bias.then(|| self.at(name).weight_or("bias", "beta", &[x.width()]));
        self.name(name, x.layer_norm(weight, bias, epsilon))
    }

    pub fn rms_norm(&self, name: &str, x: Tensor<'g>, epsilon: f64) -> Tensor<'g> {
        self.name(name, x.rms_norm(self.at(name).weight("weight", &[x.width()]), epsilon))
    }

    /// `torch.nn.Embedding`
    pub fn embedding(&self, name: &str, indices: Tensor<'g>, rows: usize, width: usize) -> Tensor<'g> {
        self.name(name, self.at(name).weight("weight", &[rows, width]).gather(0, indices))
    }

    /// Looks tokens up in the module `name`, whose table may be tied to others. It has as many rows as are stored.
    pub fn embed_tokens(&self, name: &str, ids: Tensor<'g>, width: usize) -> Tensor<'g> {
        let stored = self.context.resolve_tie(self.at(name).stored_name("weight"));
        self.name(name, self.token_matrix(&stored, width).gather(0, ids))
    }

    /// The linear layer `name`, which scores the vocabulary and may be tied to the token embeddings.
    pub fn lm_head(&self, name: &str, x: Tensor<'g>, bias: Option<Tensor<'g>>) -> Tensor<'g> {
        let own = self.at(name).stored_name("weight");
        let is_stored = self.context.weights.get(&own).is_some();
        if !is_stored && self.config().flag("tie_word_embeddings") {
            return self.tied_lm_head(name, x, bias);
        }
        let stored = if is_stored { self.context.resolve_tie(own) } else { own };
        self.name(name, x.linear(Layout::OutputsFirst, self.token_matrix(&stored, x.width()), bias))
    }

    /// The same, where the weight is the token embeddings whatever is stored.
    pub fn tied_lm_head(&self, name: &str, x: Tensor<'g>, bias: Option<Tensor<'g>>) -> Tensor<'g> {
        let table = self.context.token_table();
        if self.context.weights.get(&table).is_some_and(|table| table.is_untied_by_adapter()) {
            let problem = format!("the adapter changes the token embeddings, to which {name} is tied");
            let hint = "merge it with PEFT, save the result, and convert that";
            self.config().fail(Error::input(problem).with_hint(hint));
        }
        // The module has its weight, so a `bias` of it that nothing reads is not that of an unused head.
        self.context.used.borrow_mut().insert(self.at(name).stored_name("weight"));
        self.name(name, x.linear(Layout::OutputsFirst, self.token_matrix(&table, x.width()), bias))
    }

    /// A matrix with a row for each token, by its stored name.
    fn token_matrix(&self, stored: &str, width: usize) -> Tensor<'g> {
        let shape = [self.context.vocabulary(), width];
        self.context.require(stored, &shape);
        self.graph.weight(stored, &shape)
    }

    fn stored_name(&self, name: &str) -> String {
        format!("{}{name}", self.stored)
    }
}
