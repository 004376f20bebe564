//! Multi-head attention, with grouped KV heads, rotary positions and the cache.

use lockstep_graph::{AttentionMask, Tensor};

use super::rope::Rope;
use super::{Linear, Norm};
use crate::forward::{EncoderOutput, Forward, KeyValue};
use crate::scope::Scope;

#[derive(Clone, Copy)]
pub struct Attention {
    /// The module, inside the layer, that holds the projections.
    pub module: &'static str,
    pub projections: Projections,
    pub output_projection: Linear,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scaling: f64,
    /// Applied to each head of the queries, before their rotation.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
}

/// The linear layers that make queries, keys and values.
#[derive(Clone, Copy)]
pub enum Projections {
    Separate {
        query: Linear,
        key: Linear,
        value: Linear,
    },
    /// One layer gives the three side by side.
    Fused(Linear),
}

impl Projections {
    pub const fn separate([query, key, value]: [&'static str; 3], bias: bool) -> Self {
        Self::Separate {
            query: Linear::with_bias(query, bias),
            key: Linear::with_bias(key, bias),
            value: Linear::with_bias(value, bias),
        }
    }
}

#[derive(Clone, Copy)]
enum Role {
    Query,
    Key,
    Value,
}

impl Attention {
    /// With a KV head for each head, the usual scaling, and no norms.
    pub fn new(
        module: &'static str,
        projections: Projections,
        output_projection: Linear,
        num_heads: usize,
        head_dim: usize,
    ) -> Self {
        Self {
            module,
            projections,
            output_projection,
            num_heads,
            num_kv_heads: num_heads,
            head_dim,
            scaling: (head_dim as f64).sqrt().recip(),
            query_norm: None,
            key_norm: None,
        }
    }

    /// Self-attention. `scope` is the layer's.
    pub fn forward<'g>(
        &self,
        scope: &Scope<'g>,
        forward: &Forward<'g>,
        x: Tensor<'g>,
        mask: AttentionMask<'g>,
        rope: Option<Rope<'g>>,
    ) -> Tensor<'g> {
        let query = self.query(scope, x, rope);
        let key_value = self.key_value(scope, x, rope);
        self.output(scope, attend(forward, query, key_value, self.scaling, mask), x.width())
    }

    /// Attention to the encoder's output.
    pub fn forward_cross<'g>(
        &self,
        scope: &Scope<'g>,
        forward: &Forward<'g>,
        x: Tensor<'g>,
        encoder: EncoderOutput<'g>,
    ) -> Tensor<'g> {
        let query = self.query(scope, x, None);
        let KeyValue { key, value } = forward.cross_attention_cache(self.key_value(scope, encoder.hidden_states, None));
        let mask = AttentionMask { keys: encoder.attention_mask, ..AttentionMask::default() };
        let (context, _) = query.attend(key, value, self.scaling, mask);
        self.output(scope, context.merge_heads(), x.width())
    }

    /// `[rows, heads, tokens, head_dim]`
    pub fn query<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, rope: Option<Rope<'g>>) -> Tensor<'g> {
        self.project(scope, x, Role::Query, self.query_norm, rope)
    }

    pub fn key_value<'g>(&self, scope: &Scope<'g>, x: Tensor<'g>, rope: Option<Rope<'g>>) -> KeyValue<'g> {
        KeyValue {
            key: self.project(scope, x, Role::Key, self.key_norm, rope),
            value: self.project(scope, x, Role::Value, None, None),
        }
    }

    /// The output projection of the merged heads.
    pub fn output<'g>(&self, scope: &Scope<'g>, context: Tensor<'g>, hidden_size: usize) -> Tensor<'g> {
        self.output_projection.forward(&scope.at(self.module), context, hidden_size)
    }

    fn project<'g>(
        &self,
        scope: &Scope<'g>,
        x: Tensor<'g>,
        role: Role,
        norm: Option<Norm>,
        rope: Option<Rope<'g>>,
    ) -> Tensor<'g> {
        let scope = scope.at(self.module);
        let query_width = self.num_heads * self.head_dim;
        let kv_width = self.num_kv_heads * self.head_dim;
        let (heads, start) = match role {
            Role::Query => (self.num_heads, 0),
            Role::Key => (self.num_kv_heads, query_width),
            Role::Value => (self.num_kv_heads, query_width + kv_width),
        };
        let width = heads * self.head_dim;
        let projected = match (self.projections, role) {
            (Projections::Separate { query, .. }, Role::Query) => query.forward(&scope, x, width),
            (Projections::Separate { key, .. }, Role::Key) => key.forward(&scope, x, width),
            (Projections::Separate { value, .. }, Role::Value) => value.forward(&scope, x, width),
            // The builder records the product once, however often it is asked for.
            (Projections::Fused(all), _) => all.forward(&scope, x, query_width + 2 * kv_width).narrow(2, start, width),
        };
        let mut split = projected.split_heads(heads);
        if let Some(norm) = norm {
            split = norm.forward(&scope, split);
        }
        if let Some(rope) = rope {
            split = rope.apply(split);
        }
        split
    }
}

/// The core of self-attention, through the cache. The heads come back merged.
pub fn attend<'g>(
    forward: &Forward<'g>,
    query: Tensor<'g>,
    new: KeyValue<'g>,
    scaling: f64,
    mask: AttentionMask<'g>,
) -> Tensor<'g> {
    let KeyValue { key, value } = forward.update_cache(new);
    let (context, probabilities) = query.attend(key, value, scaling, mask);
    forward.recorded.borrow_mut().attentions.push(probabilities);
    context.merge_heads()
}
