//! Small statistics.

/// The place of the greatest value; of equal ones, the first.
pub fn top(values: impl IntoIterator<Item = f32>) -> usize {
    let (mut best_index, mut best) = (0, f32::NEG_INFINITY);
    for (index, value) in values.into_iter().enumerate() {
        if value > best {
            (best_index, best) = (index, value);
        }
    }
    best_index
}

/// A vector of zeros is like itself, and unlike any other.
pub fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let wide = |values: &[f32]| values.iter().map(|&value| f64::from(value)).collect::<Vec<_>>();
    cosine_f64(&wide(a), &wide(b)).unwrap_or(f64::from(a == b))
}

/// Nothing if either side does not vary.
pub fn pearson(a: &[f64], b: &[f64]) -> Option<f64> {
    // Rounding can leave equal values a little off their mean.
    let varies = |values: &[f64]| values.windows(2).any(|pair| pair[0] != pair[1]);
    if !varies(a) || !varies(b) {
        return None;
    }
    let centred = |values: &[f64]| {
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        values.iter().map(|value| value - mean).collect::<Vec<_>>()
    };
    cosine_f64(&centred(a), &centred(b))
}

pub fn spearman(a: &[f64], b: &[f64]) -> Option<f64> {
    pearson(&ranks(a), &ranks(b))
}

fn cosine_f64(a: &[f64], b: &[f64]) -> Option<f64> {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    Some(dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()).filter(|cosine| cosine.is_finite())
}

/// Equal values share the mean of their ranks.
fn ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| sorted.partition_point(|each| each < value) + sorted.partition_point(|each| each <= value);
    values.iter().map(|value| rank(value) as f64 / 2.0).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn ties_share_their_rank() {
        let found = spearman(&[1.0, 2.0, 2.0, 5.0], &[1.0, 3.0, 2.0, 4.0]).unwrap();
        assert!((found - 0.9_f64.sqrt()).abs() < 1e-12, "{found}");
        assert_eq!(pearson(&[1.0, 1.0], &[1.0, 2.0]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn rank_correlation_sees_only_the_order(values in prop::collection::vec(-5.0..5.0_f64, 2..30)) {
            let falling: Vec<_> = values.iter().map(|value| (-value).exp()).collect();
            prop_assert!((spearman(&values, &falling).unwrap() + 1.0).abs() < 1e-9);
        }
    }
}
