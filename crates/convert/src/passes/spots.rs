//! The index tensors that move tokens between a padded batch and one packed row. All layers share them.

use std::ops::Range;

use lockstep_graph::{Dim, Dtype, Reduce, Symbol, Tensor, shape};

/// Which places of a `[rows, tokens]` batch are kept.
#[derive(Clone, Copy)]
pub struct Spots<'g> {
    /// `[kept]`: each kept token's place in the flattened batch.
    places: Tensor<'g>,
    /// `[rows, tokens]`: each place's index among the kept tokens. A dropped place gets a neighbour's.
    pub slots: Tensor<'g>,
    /// The columns from the first to the last that any row keeps.
    pub columns: Tensor<'g>,
}

impl<'g> Spots<'g> {
    pub fn new(kept: Tensor<'g>) -> Self {
        let (g, batch) = (kept.builder(), kept.shape());
        let flat = kept.reshape(vec![Dim::product(&batch)]);
        // Runtimes stumble over empty tensors, so a batch of nothing but padding keeps its first place.
        let flat = flat | (flat.cast(Dtype::Int).reduce(Reduce::Max, 0) + g.range(flat.dim(0))).equals(0);
        let ones = flat.cast(Dtype::Int);
        let used = ones.reshape(batch.clone()).reduce(Reduce::Max, 0).squeeze(0);
        let so_far = used.cumsum(0);
        let spanned = so_far.greater(0) & (so_far - used).less(used.reduce(Reduce::Sum, 0));
        Self {
            places: flat.nonzero(Symbol::KeptTokens),
            slots: (ones.cumsum(0) - 1).max(0).reshape(batch),
            columns: spanned.nonzero(Symbol::KeptColumns),
        }
    }

    /// `[rows or 1, tokens, ...]` to `[1, kept, ...]`.
    pub fn pack(&self, x: Tensor<'g>) -> Tensor<'g> {
        let packed = if x.dim(0) == self.slots.dim(0) {
            x.reshape([&[x.dim(0) * x.dim(1)], &x.shape()[2..]].concat()).gather(0, self.places)
        } else {
            let columns = x.builder().range(x.dim(1)).unsqueeze(0).expand(self.slots.shape());
            x.squeeze(0).gather(0, self.pack(columns).squeeze(0))
        };
        packed.unsqueeze(0)
    }

    /// The way back. Dropped places hold other tokens' values.
    pub fn spread(&self, packed: Tensor<'g>) -> Tensor<'g> {
        packed.squeeze(0).gather(0, self.slots)
    }

    /// Some `heads` of `[1, kept, all heads * size]` as `[rows, heads, tokens or kept columns, size]`, in the one copy
    /// that splitting heads takes anyway.
    pub fn spread_heads(&self, packed: Tensor<'g>, heads: Range<usize>, size: usize, trimmed: bool) -> Tensor<'g> {
        let all = packed.width() / size;
        let slots = if trimmed { self.slots.gather(1, self.columns) } else { self.slots };
        let vectors =
            slots.unsqueeze(1) * all + packed.builder().ints(heads.clone().map(|head| head as i64), &[heads.len(), 1]);
        packed.reshape(shape![packed.dim(1) * all, size]).gather(0, vectors)
    }

    /// The way back.
    pub fn pack_heads(&self, x: Tensor<'g>) -> Tensor<'g> {
        let (g, [rows, heads, columns, size]) = (x.builder(), [0, 1, 2, 3].map(|axis| x.dim(axis)));
        let mut column = g.range(self.slots.dim(1));
        if columns != self.slots.dim(1) {
            column = column - self.columns.narrow(0, 0, 1);
        }
        let of_first_head = self.pack((g.range(rows) * (heads * columns)).unsqueeze(1) + column).squeeze(0);
        let vectors = of_first_head.unsqueeze(1) + g.range(heads) * columns;
        let packed = x.reshape(shape![rows * heads * columns, size]).gather(0, vectors);
        packed.reshape(shape![1, Symbol::KeptTokens, heads * size])
    }
}
