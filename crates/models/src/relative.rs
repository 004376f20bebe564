//! Position biases that depend on the distance between a query and a key.

use lockstep_graph::Tensor;

use crate::pass::Pass;
use crate::scope::Scope;

/// `[queries, keys]`: `value` at each distance of a key after its query. It must not change beyond `reach`.
///
/// The values come from a table, since a logarithm that runtimes round differently would move a bucket's edge.
pub fn by_distance<'g>(pass: &Pass<'g>, reach: usize, value: impl Fn(i64) -> i64) -> Tensor<'g> {
    let (rows, reach) = (2 * reach + 1, reach as i64);
    let table = pass.ids.builder().ints((-reach..=reach).map(value), &[rows]);
    table.gather(0, pass.distances().clamp(-reach, reach) + reach)
}

/// T5's scheme, which MPNet shares: a bucket for each near distance, and ever wider ones further off.
pub struct Buckets {
    pub count: usize,
    pub max_distance: usize,
    /// Whether keys after the query have buckets of their own.
    pub both_ways: bool,
}

impl Buckets {
    /// `[1, heads, queries, keys]`, from the module `relative_attention_bias`.
    pub fn bias<'g>(&self, w: &Scope<'g>, pass: &Pass<'g>, rows: usize, heads: usize) -> Tensor<'g> {
        let buckets = by_distance(pass, self.max_distance.max(self.count), |distance| self.bucket(distance));
        w.embedding("relative_attention_bias", buckets, [rows, heads]).permute(&[2, 0, 1]).unsqueeze(0)
    }

    fn bucket(&self, distance: i64) -> i64 {
        let count = (if self.both_ways { self.count / 2 } else { self.count }) as i64;
        let (start, gap) = match self.both_ways {
            true => (if distance > 0 { count } else { 0 }, distance.abs()),
            false => (0, (-distance).max(0)),
        };
        let exact = count / 2;
        if gap < exact {
            return start + gap;
        }
        // In f32, as in transformers, so that edges fall alike.
        let share = (gap as f32 / exact as f32).ln() / (self.max_distance as f64 / exact as f64).ln() as f32;
        start + exact.saturating_add((share * (count - exact) as f32) as i64).min(count - 1).max(0)
    }
}
