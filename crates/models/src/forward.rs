//! One call of a trunk's `forward`: its arguments, its cache, and what its layers leave for the outputs.

use std::cell::RefCell;

use lockstep_graph::{AttentionMask, Dim, Dtype, Symbol, Tensor, shape};
use lockstep_interface::{CacheKind, names};

pub struct Forward<'g> {
    /// `[rows, tokens]`
    pub input_ids: Tensor<'g>,
    /// `[rows, cached and new tokens]`, true at real ones. An encoder-decoder's decoder has none.
    pub attention_mask: Option<Tensor<'g>>,
    pub token_type_ids: Option<Tensor<'g>>,
    pub position_ids: Option<Tensor<'g>>,
    /// `[rows, queries, keys]`
    pub perm_mask: Option<Tensor<'g>>,
    /// `[rows, predictions, tokens]`
    pub target_mapping: Option<Tensor<'g>>,
    /// Whether each layer takes `mems`, and gives new ones.
    pub has_mems: bool,
    pub cache: Cache,
    /// Whether each layer has two caches, which their names then tell apart.
    pub has_cross_attention: bool,
    pub recorded: RefCell<Recorded<'g>>,
}

/// What a decoder's cross-attention reads.
#[derive(Clone, Copy)]
pub struct EncoderOutput<'g> {
    pub hidden_states: Tensor<'g>,
    pub attention_mask: Option<Tensor<'g>>,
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
pub struct Recorded<'g> {
    /// What each layer was given.
    pub layer_inputs: Vec<Tensor<'g>>,
    /// The probabilities of each layer's self-attention.
    pub attentions: Vec<Tensor<'g>>,
    /// The cache's inputs.
    pub pasts: Vec<CacheEntry<'g>>,
    /// The cache's outputs.
    pub presents: Vec<CacheEntry<'g>>,
    /// Each layer's `mems` for later calls.
    pub new_mems: Vec<Tensor<'g>>,
}

/// The keys, or the values, of one attention.
pub struct CacheEntry<'g> {
    /// What follows `past_key_values.` or `present.` in the port's name.
    pub name: String,
    pub kind: CacheKind,
    pub tensor: Tensor<'g>,
}

/// Each is `[rows, KV heads, tokens, head size]`.
#[derive(Clone, Copy)]
pub struct KeyValue<'g> {
    pub key: Tensor<'g>,
    pub value: Tensor<'g>,
}

impl<'g> Forward<'g> {
    pub fn new(input_ids: Tensor<'g>, attention_mask: Option<Tensor<'g>>) -> Self {
        Self {
            input_ids,
            attention_mask,
            token_type_ids: None,
            position_ids: None,
            perm_mask: None,
            target_mapping: None,
            has_mems: false,
            cache: Cache::Off,
            has_cross_attention: false,
            recorded: RefCell::default(),
        }
    }

    /// The number of new tokens.
    pub fn tokens(&self) -> Dim {
        self.input_ids.dim(1)
    }

    /// The number of tokens in the cache.
    pub fn past_length(&self) -> Dim {
        if self.cache == Cache::Continue { Symbol::Past.into() } else { 0.into() }
    }

    /// `[tokens]`: where each new token stands, counting cached and padded ones.
    fn cache_position(&self) -> Tensor<'g> {
        let offsets = self.input_ids.builder().range(self.tokens());
        if self.cache == Cache::Continue { offsets + self.past_length() } else { offsets }
    }

    /// `[rows or 1, tokens]`: `position_ids`, or transformers' default for them.
    pub fn positions(&self) -> Tensor<'g> {
        self.position_ids.unwrap_or_else(|| self.cache_position().unsqueeze(0))
    }

    /// `[queries, keys]`: how far each key stands after each query.
    pub fn relative_positions(&self) -> Tensor<'g> {
        let keys = self.input_ids.builder().range(self.past_length() + self.tokens());
        keys.unsqueeze(0) - self.cache_position().unsqueeze(1)
    }

    /// The attention mask, or one that is true everywhere.
    pub fn real_tokens(&self) -> Tensor<'g> {
        self.attention_mask.unwrap_or_else(|| self.input_ids.greater(-1))
    }

    /// Lets each token attend to every real one.
    pub fn bidirectional_mask(&self) -> AttentionMask<'g> {
        AttentionMask { keys: self.attention_mask, ..AttentionMask::default() }
    }

    /// Each layer calls this first. Its input is the next of `hidden_states`.
    pub fn begin_layer(&self, input: Tensor<'g>) {
        self.recorded.borrow_mut().layer_inputs.push(input);
    }

    /// Passes the current layer's new keys and values through the cache, and gives all that its self-attention reads.
    pub fn update_cache(&self, new: KeyValue<'g>) -> KeyValue<'g> {
        let side = if self.has_cross_attention { ".decoder" } else { "" };
        let update = |what: &str, new: Tensor<'g>| {
            let (name, kind) = (format!("{}{side}.{what}", self.layer()), CacheKind::SelfAttention);
            let mut all = new;
            if self.cache == Cache::Continue {
                all = new.builder().concat(&[self.past(&name, kind, new, Symbol::Past.into()), new], 2);
            }
            self.present(name, kind, all)
        };
        KeyValue { key: update("key", new.key), value: update("value", new.value) }
    }

    /// The keys and values of the encoder's output. The first step computes them, and later ones read the cache.
    pub fn cross_attention_cache(&self, computed: KeyValue<'g>) -> KeyValue<'g> {
        let choose = |what: &str, computed: Tensor<'g>| {
            let (name, kind) = (format!("{}.encoder.{what}", self.layer()), CacheKind::CrossAttention);
            match self.cache {
                Cache::Continue => self.past(&name, kind, computed, computed.dim(2)),
                Cache::Off | Cache::Start => self.present(name, kind, computed),
            }
        };
        KeyValue { key: choose("key", computed.key), value: choose("value", computed.value) }
    }

    /// Declares the current layer's `mems`, which are `[earlier tokens, rows, width]`, if it takes any.
    pub fn mems(&self, width: usize) -> Option<Tensor<'g>> {
        let (name, shape) = (format!("{}{}", names::MEMS, self.layer()), shape![Symbol::Memory, Symbol::Batch, width]);
        self.has_mems.then(|| self.input_ids.builder().input(&name, Dtype::Float, shape))
    }

    /// The index of the layer that was begun last.
    fn layer(&self) -> usize {
        self.recorded.borrow().layer_inputs.len().saturating_sub(1)
    }

    /// Declares the cache's input for `length` keys or values that are shaped `like` others.
    fn past(&self, name: &str, kind: CacheKind, like: Tensor<'g>, length: Dim) -> Tensor<'g> {
        let shape = shape![like.dim(0), like.dim(1), length, like.dim(3)];
        let tensor = like.builder().input(&format!("{}{name}", names::PAST), Dtype::Float, shape);
        self.recorded.borrow_mut().pasts.push(CacheEntry { name: name.into(), kind, tensor });
        tensor
    }

    fn present(&self, name: String, kind: CacheKind, tensor: Tensor<'g>) -> Tensor<'g> {
        if self.cache != Cache::Off {
            self.recorded.borrow_mut().presents.push(CacheEntry { name, kind, tensor });
        }
        tensor
    }
}
