//! The index tensors that move tokens between a padded batch and one packed row. All layers share them.

use std::ops::Range;

use lockstep_graph::{Dim, Dtype, Reduce, Symbol, Tensor, shape};

/// Which positions of a `[rows, tokens]` batch are kept.
#[derive(Clone, Copy)]
pub struct TokenIndex<'g> {
    /// `[kept tokens]`: each kept token's position in the flattened batch.
    flat_positions: Tensor<'g>,
    /// `[rows, tokens]`: each position's index in the packed row. A dropped position gets a neighbour's.
    pub packed_positions: Tensor<'g>,
    /// `[kept columns]`: the columns from the first to the last that any row keeps.
    pub kept_columns: Tensor<'g>,
}

impl<'g> TokenIndex<'g> {
    /// From a `[rows, tokens]` mask that is true where a token is kept.
    pub fn new(is_kept: Tensor<'g>) -> Self {
        let (builder, batch) = (is_kept.builder(), is_kept.shape());
        let flat_mask = is_kept.reshape(vec![Dim::product(&batch)]);

        // Runtimes stumble over empty tensors, so a batch of nothing but padding keeps its first position.
        let keeps_any = flat_mask.cast(Dtype::Int).reduce(Reduce::Max, 0);
        let is_first_of_empty_batch = (keeps_any + builder.range(flat_mask.dim(0))).equals(0);
        let flat_mask = flat_mask | is_first_of_empty_batch;
        let flat_ones = flat_mask.cast(Dtype::Int);

        let is_column_used = flat_ones.reshape(batch.clone()).reduce(Reduce::Max, 0).squeeze(0);
        let used_up_to_here = is_column_used.cumsum(0);
        let is_from_first_used = used_up_to_here.greater(0);
        let is_up_to_last_used = (used_up_to_here - is_column_used).less(is_column_used.reduce(Reduce::Sum, 0));
        let is_column_kept = is_from_first_used & is_up_to_last_used;
        Self {
            flat_positions: flat_mask.nonzero(Symbol::KeptTokens),
            packed_positions: (flat_ones.cumsum(0) - 1).max(0).reshape(batch),
            kept_columns: is_column_kept.nonzero(Symbol::KeptColumns),
        }
    }

    /// `[rows or 1, tokens, ...]` to `[1, kept tokens, ...]`.
    pub fn pack(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.kept_tokens(x).unsqueeze(0)
    }

    /// The same as `[kept tokens, ...]`.
    fn kept_tokens(&self, x: Tensor<'g>) -> Tensor<'g> {
        let has_own_rows = x.dim(0) == self.packed_positions.dim(0);
        if has_own_rows {
            let flat_shape = [&[x.dim(0) * x.dim(1)], &x.shape()[2..]].concat();
            return x.reshape(flat_shape).gather(0, self.flat_positions);
        }
        let columns = x.builder().range(x.dim(1)).unsqueeze(0).expand(self.packed_positions.shape());
        x.squeeze(0).gather(0, self.kept_tokens(columns))
    }

    /// The way back. Dropped positions hold other tokens' values.
    pub fn unpack(&self, packed: Tensor<'g>) -> Tensor<'g> {
        packed.squeeze(0).gather(0, self.packed_positions)
    }

    /// [`TokenIndex::packed_positions`] in the kept columns alone.
    pub fn trimmed_positions(&self) -> Tensor<'g> {
        self.packed_positions.gather(1, self.kept_columns)
    }

    /// Some `heads` of `[1, kept tokens, all heads * head size]` as `[rows, heads, columns, head size]`, in the one copy
    /// that splitting heads takes anyway. `positions` are `[rows, columns]`, in the packed row.
    pub fn unpack_heads(
        packed: Tensor<'g>,
        positions: Tensor<'g>,
        heads: Range<usize>,
        head_size: usize,
    ) -> Tensor<'g> {
        let all_heads = packed.width() / head_size;
        let first_head = positions.unsqueeze(1) * all_heads;
        let head_offsets = packed.builder().ints(heads.clone().map(|head| head as i64), &[heads.len(), 1]);
        let vectors = first_head + head_offsets;
        packed.reshape(shape![packed.dim(1) * all_heads, head_size]).gather(0, vectors)
    }

    /// `[rows, heads, tokens or kept columns, head size]` to `[1, kept tokens, heads * head size]`.
    pub fn pack_heads(&self, x: Tensor<'g>) -> Tensor<'g> {
        let (builder, [rows, heads, columns, head_size]) = (x.builder(), [0, 1, 2, 3].map(|axis| x.dim(axis)));
        let tokens = self.packed_positions.dim(1);
        let mut column_in_x = builder.range(tokens);
        if columns != tokens {
            let first_kept_column = self.kept_columns.narrow(0, 0, 1);
            column_in_x = column_in_x - first_kept_column;
        }
        let row_starts = (builder.range(rows) * (heads * columns)).unsqueeze(1);
        let first_head = self.kept_tokens(row_starts + column_in_x);
        let vectors = first_head.unsqueeze(1) + builder.range(heads) * columns;
        let packed = x.reshape(shape![rows * heads * columns, head_size]).gather(0, vectors);
        packed.reshape(shape![1, Symbol::KeptTokens, heads * head_size])
    }
}
