//! What all of a model's graphs are built from, and the record of which tensors they read.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use lockstep_checkpoint::{Checkpoint, Description, Element, Weights};
use lockstep_error::{Error, Result};

use crate::Family;
use crate::config::Config;
use crate::config::version::TRANSFORMERS_5;
use crate::locate::{self, Prefixes};

pub struct Context<'a> {
    pub description: &'a Description,
    pub weights: &'a Weights,
    pub family: &'static Family,
    pub config: Config<'a>,
    pub prefixes: Prefixes,
    /// Stored names that were asked for, or found to be tied to one that was.
    pub used: RefCell<BTreeSet<String>>,
    /// By stored name, why a tensor that was asked for cannot be had.
    pub problems: RefCell<BTreeMap<String, String>>,
    /// By stored name, whether a tensor equals the token embeddings. Finding out reads both.
    equals_table: RefCell<BTreeMap<String, bool>>,
    access: Access,
}

/// How much of a checkpoint's tensors may be looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Their names, types and shapes.
    Headers,
    Values,
}

impl<'a> Context<'a> {
    pub fn new(checkpoint: &'a Checkpoint, prefix: Option<&str>, access: Access) -> Result<Self> {
        let Checkpoint { description, weights, .. } = checkpoint;
        let family = Family::of(description)?;
        let config = Config::new(description, family)?;
        let prefixes = locate::find_trunk(weights, family, prefix);
        if prefixes.is_err() {
            // The trunk is found by its first layer, so a config without layers is the better explanation.
            config.refuse_no_layers()?;
        }
        Ok(Self {
            description,
            weights,
            family,
            prefixes: prefixes?,
            config,
            used: RefCell::default(),
            problems: RefCell::default(),
            equals_table: RefCell::default(),
            access,
        })
    }

    /// Notes that the model reads the tensor `name`, and what is wrong if there is none of that shape.
    pub fn require(&self, name: &str, shape: &[usize]) {
        self.used.borrow_mut().insert(name.into());
        let problem = match self.weights.get(name) {
            None => "is missing".into(),
            Some(tensor) if matches!(tensor.element, Element::Other(_)) => {
                format!("holds {}, as in a quantized checkpoint", tensor.element.name())
            }
            Some(tensor) if tensor.shape.first() == Some(&0) => {
                "has no rows, as with a num_labels or vocab_size of 0".into()
            }
            Some(tensor) if tensor.shape != shape => format!("has the shape {:?}, not {shape:?}", tensor.shape),
            Some(_) => return,
        };
        self.problems.borrow_mut().insert(name.into(), problem);
    }

    /// The length of a tensor's first axis, for sizes that the tensors decide. Where there is none, requiring the
    /// tensor with the one row that this gives reports it.
    pub fn rows_of(&self, name: &str) -> usize {
        self.weights.get(name).and_then(|tensor| tensor.shape.first().copied()).unwrap_or(1).max(1)
    }

    /// The rows of the token embeddings.
    pub fn vocabulary(&self) -> usize {
        self.rows_of(&self.token_table())
    }

    /// The stored name of the token embeddings. Of tied tensors, a file may keep any one.
    pub fn token_table(&self) -> String {
        let (layout, Prefixes { trunk, root, .. }) = (&self.family.layout, &self.prefixes);
        let own = format!("{trunk}{}.weight", layout.input_embeddings);
        let mut tied: Vec<_> = layout.tied_embeddings.iter().map(|name| format!("{trunk}{name}.weight")).collect();
        if self.config.flag("tie_word_embeddings") {
            tied.push(format!("{root}{}.weight", layout.output_embeddings));
        }
        if self.weights.get(&own).is_some() {
            return own;
        }
        tied.into_iter().find(|name| self.weights.get(name).is_some()).unwrap_or(own)
    }

    /// The tensor to read for the weight `own`, which transformers may tie to the token embeddings: `own` itself if
    /// it is stored and differs from them, and otherwise they.
    pub fn resolve_tie(&self, own: String) -> String {
        let table = self.token_table();
        self.used.borrow_mut().extend([own.clone(), table.clone()]);
        let (Some(stored), Some(embeddings)) = (self.weights.get(&own), self.weights.get(&table)) else { return table };
        if own == table || self.access == Access::Headers {
            return own;
        }
        let compare = || {
            stored.equals(embeddings).unwrap_or_else(|error| {
                self.config.fail(error);
                false
            })
        };
        if *self.equals_table.borrow_mut().entry(own.clone()).or_insert_with(compare) {
            return table;
        }
        // An adapter's copy of a module is its own, whatever the base ties.
        let is_from_adapter = stored.is_adapted() || embeddings.is_adapted();
        if self.config.flag("tie_word_embeddings") && !self.config.is_for_5() && !is_from_adapter {
            let problem = format!(
                "with {}, {own} is tied to {table}, and their stored values differ; \
                 transformers 4 keeps one of them, and transformers 5 uses each as it is stored",
                // With `torchscript`, transformers 4 trains a copy, and then loses it when it loads the model.
                self.config.quote(&["tie_word_embeddings", "torchscript"])
            );
            self.config.fail_here(Error::input(problem).with_hint(format!(
                "to use each as it is stored, pass --set transformers_version={TRANSFORMERS_5}; \
                 to tie them, load the model with transformers 4 and save it again"
            )));
        }
        own
    }
}
