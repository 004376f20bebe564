//! One run of a trunk: its inputs, its cache, and what its layers leave for the outputs.

use std::cell::RefCell;

use lockstep_graph::{AttentionMask, Dim, Dtype, Symbol, Tensor, shape};
use lockstep_interface::names;

pub struct Pass<'g> {
    /// `[rows, tokens]`
    pub ids: Tensor<'g>,
    /// `[rows, cached and new tokens]`, true at real ones. An encoder-decoder's decoder has none.
    pub mask: Option<Tensor<'g>>,
    pub segments: Option<Tensor<'g>>,
    /// Where they are an input.
    pub position_ids: Option<Tensor<'g>>,
    /// What a decoder attends to: an encoder's output, and its mask.
    pub source: Option<(Tensor<'g>, Option<Tensor<'g>>)>,
    pub cache: Cache,
    pub trace: RefCell<Trace<'g>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cache {
    Off,
    /// Keys and values are outputs.
    Start,
    /// They are inputs too.
    Continue,
}

#[derive(Default)]
pub struct Trace<'g> {
    pub hidden_states: Vec<Tensor<'g>>,
    pub attentions: Vec<Tensor<'g>>,
    /// With their outputs' names.
    pub presents: Vec<(String, Tensor<'g>)>,
}

impl<'g> Pass<'g> {
    pub fn new(ids: Tensor<'g>, mask: Option<Tensor<'g>>) -> Self {
        Self {
            ids,
            mask,
            segments: None,
            position_ids: None,
            source: None,
            cache: Cache::Off,
            trace: RefCell::default(),
        }
    }

    pub fn tokens(&self) -> Dim {
        self.ids.dim(1)
    }

    fn past(&self) -> Dim {
        if self.cache == Cache::Continue { Symbol::Past.into() } else { 0.into() }
    }

    /// Where each new token stands, counting cached and padded ones.
    fn places(&self) -> Tensor<'g> {
        let places = self.ids.builder().range(self.tokens());
        if self.cache == Cache::Continue { places + self.past() } else { places }
    }

    /// `[rows or 1, tokens]`
    pub fn positions(&self) -> Tensor<'g> {
        self.position_ids.unwrap_or_else(|| self.places().unsqueeze(0))
    }

    /// `[queries, keys]`: how far each key stands after each query.
    pub fn distances(&self) -> Tensor<'g> {
        self.ids.builder().range(self.past() + self.tokens()).unsqueeze(0) - self.places().unsqueeze(1)
    }

    /// The mask, or one that is true everywhere.
    pub fn real(&self) -> Tensor<'g> {
        self.mask.unwrap_or_else(|| self.ids.greater(-1))
    }

    /// Every real token.
    pub fn sight(&self) -> AttentionMask<'g> {
        AttentionMask { keys: self.mask, ..AttentionMask::default() }
    }

    /// Notes `x` as the next of `hidden_states`.
    pub fn hidden(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.trace.borrow_mut().hidden_states.push(x);
        x
    }

    /// Self-attention over split heads, through the cache. The heads come back merged.
    pub fn attend(&self, [query, key, value]: [Tensor<'g>; 3], scale: f64, sight: AttentionMask<'g>) -> Tensor<'g> {
        let layer = self.trace.borrow().attentions.len();
        let side = if self.source.is_some() { ".decoder" } else { "" };
        let [key, value] = [("key", key), ("value", value)].map(|(kind, new)| {
            let name = format!("{layer}{side}.{kind}");
            let all = match self.cache {
                Cache::Continue => new.builder().concat(&[cached(&name, new, Symbol::Past.into()), new], 2),
                _ => new,
            };
            self.present(&name, all)
        });
        let (mixed, probabilities) = query.attend(key, value, scale, sight);
        self.trace.borrow_mut().attentions.push(probabilities);
        mixed.merge_heads()
    }

    /// Attention to the encoder's output, after the same layer's [`attend`](Self::attend). `project` makes its keys and
    /// values, which later steps take from the cache.
    pub fn attend_to_source(
        &self,
        query: Tensor<'g>,
        scale: f64,
        project: impl FnOnce(Tensor<'g>) -> [Tensor<'g>; 2],
    ) -> Tensor<'g> {
        let Some((source, keys)) = self.source else { return query.merge_heads() };
        let layer = self.trace.borrow().attentions.len().saturating_sub(1);
        let [key, value] = project(source);
        let [key, value] = [("key", key), ("value", value)].map(|(kind, new)| {
            let name = format!("{layer}.encoder.{kind}");
            if self.cache == Cache::Continue { cached(&name, new, new.dim(2)) } else { self.present(&name, new) }
        });
        query.attend(key, value, scale, AttentionMask { keys, ..AttentionMask::default() }).0.merge_heads()
    }

    fn present(&self, name: &str, value: Tensor<'g>) -> Tensor<'g> {
        if self.cache != Cache::Off {
            self.trace.borrow_mut().presents.push((format!("{}{name}", names::PRESENT), value));
        }
        value
    }
}

/// The cache input for keys or values like `new`.
fn cached<'g>(name: &str, new: Tensor<'g>, length: Dim) -> Tensor<'g> {
    let shape = shape![new.dim(0), new.dim(1), length, new.dim(3)];
    new.builder().input(&format!("{}{name}", names::PAST), Dtype::Float, shape)
}
