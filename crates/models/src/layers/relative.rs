//! Position biases that depend on the distance between a query and a key.

use lockstep_graph::Tensor;

use crate::forward::Forward;
use crate::scope::Scope;

/// `[queries, keys]`: `value` at each distance of a key after its query. It must not change beyond `reach`.
///
/// The values come from a table, since a logarithm that runtimes round differently would move a bucket's edge.
pub fn by_distance<'g>(forward: &Forward<'g>, reach: usize, value: impl Fn(i64) -> i64) -> Tensor<'g> {
    let rows = 2 * reach + 1;
    let reach = reach as i64;
    let table = forward.input_ids.builder().ints((-reach..=reach).map(value), &[rows]);
    table.gather(0, forward.relative_positions().clamp(-reach, reach) + reach)
}

/// T5's scheme, which MPNet shares: a bucket for each near distance, and ever wider ones further off.
pub struct Buckets {
    pub num_buckets: usize,
    pub max_distance: usize,
    /// Whether keys after the query have buckets of their own.
    pub bidirectional: bool,
}

impl Buckets {
    /// `[1, heads, queries, keys]`, from the module `relative_attention_bias`, whose table has `rows` rows.
    pub fn bias<'g>(&self, scope: &Scope<'g>, forward: &Forward<'g>, rows: usize, num_heads: usize) -> Tensor<'g> {
        let buckets = by_distance(forward, self.max_distance.max(self.num_buckets), |distance| self.bucket(distance));
        scope.embedding("relative_attention_bias", buckets, rows, num_heads).permute(&[2, 0, 1]).unsqueeze(0)
    }

    /// Whether there are exact buckets, and distances beyond them. Otherwise transformers divides by zero.
    pub fn is_valid(&self) -> bool {
        (1..self.max_distance as i64).contains(&self.max_exact())
    }

    fn buckets_per_direction(&self) -> i64 {
        (if self.bidirectional { self.num_buckets / 2 } else { self.num_buckets }) as i64
    }

    /// The distances below this have a bucket each.
    fn max_exact(&self) -> i64 {
        self.buckets_per_direction() / 2
    }

    fn bucket(&self, relative_position: i64) -> i64 {
        let (count, max_exact) = (self.buckets_per_direction(), self.max_exact());
        let first = if self.bidirectional && relative_position > 0 { count } else { 0 };
        let distance = if self.bidirectional { relative_position.abs() } else { (-relative_position).max(0) };
        if distance < max_exact {
            return first + distance;
        }
        // In f32, as in transformers, so that edges fall alike.
        let whole_range = (self.max_distance as f64 / max_exact as f64).ln() as f32;
        let share = (distance as f32 / max_exact as f32).ln() / whole_range;
        let bucket = max_exact.saturating_add((share * (count - max_exact) as f32) as i64);
        first + bucket.min(count - 1).max(0)
    }
}
