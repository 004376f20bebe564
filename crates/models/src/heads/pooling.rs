//! Ways to make one vector of a row's tokens. They read tokens only through `pick` and `keep`, which is how
//! `--optimize` knows the padding that it may skip.

use lockstep_graph::{Dtype, Reduce, Tensor};

/// For each row, the last position at which `marked` is true, or zero.
pub fn last(marked: Tensor<'_>) -> Tensor<'_> {
    (marked.builder().range(marked.dim(1)) * marked.cast(Dtype::Int)).reduce(Reduce::Max, 1).squeeze(1)
}

/// For each row, the first position at which `marked` is true, or the last of all.
pub fn first(marked: Tensor<'_>) -> Tensor<'_> {
    let is_before = marked.cast(Dtype::Int).cumsum(1).equals(0).cast(Dtype::Int);
    is_before.reduce(Reduce::Sum, 1).squeeze(1).min(marked.dim(1) - 1)
}

/// The sum of each row's real tokens under `[rows, tokens]` weights, and the sum of those weights, which is never zero.
pub fn weighted_sum<'g>(x: Tensor<'g>, real: Tensor<'g>, weights: Option<Tensor<'g>>) -> (Tensor<'g>, Tensor<'g>) {
    let x = weights.map_or(x, |weights| x * weights.unsqueeze(2)).keep(real, 0.0);
    let weights = weights.map_or(real.cast(Dtype::Float), |weights| weights * real.cast(Dtype::Float));
    (x.reduce(Reduce::Sum, 1).squeeze(1), weights.reduce(Reduce::Sum, 1).max(1e-9))
}

/// The mean of each row's real tokens.
pub fn mean<'g>(x: Tensor<'g>, real: Tensor<'g>) -> Tensor<'g> {
    let (sum, count) = weighted_sum(x, real, None);
    sum / count
}
