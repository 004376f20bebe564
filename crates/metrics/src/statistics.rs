//! Small statistics.

use ndarray::{ArrayView1, ArrayViewD, aview1};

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

pub fn sigmoid(logit: f32) -> f64 {
    1.0 / (1.0 + f64::from(-logit).exp())
}

pub fn softmax(logits: &[f32]) -> Vec<f64> {
    let total = log_sum_exp(aview1(logits));
    logits.iter().map(|&logit| (f64::from(logit) - total).exp()).collect()
}

pub fn log_sum_exp(logits: ArrayView1<'_, f32>) -> f64 {
    let greatest = f64::from(logits.fold(f32::MIN, |greatest, &logit| greatest.max(logit)));
    greatest + logits.fold(0.0, |sum, &logit| sum + (f64::from(logit) - greatest).exp()).ln()
}

/// For each token, the divergence of the export's distribution from the reference's, in nats.
pub fn kl_divergence(reference: &ArrayViewD<'_, f32>, export: &ArrayViewD<'_, f32>) -> Vec<f64> {
    let of_token = |(reference, export): (ArrayView1<'_, f32>, ArrayView1<'_, f32>)| {
        let (reference_total, export_total) = (log_sum_exp(reference), log_sum_exp(export));
        let term = |(&reference, &export): (&f32, &f32)| {
            let log_probability = f64::from(reference) - reference_total;
            log_probability.exp() * (log_probability - (f64::from(export) - export_total))
        };
        let possible = reference.iter().zip(&export).filter(|(reference, _)| reference.is_finite());
        possible.map(term).sum::<f64>().clamp(0.0, f32::MAX.into())
    };
    reference.rows().into_iter().zip(export.rows()).map(of_token).collect()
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

    #[test]
    fn divergence_runs_from_the_reference_and_ignores_what_that_rules_out() {
        let logits = |probabilities: [f32; 3]| ndarray::arr2(&[probabilities.map(f32::ln)]).into_dyn();
        let found = kl_divergence(&logits([0.5, 0.5, 0.0]).view(), &logits([0.25, 0.25, 0.5]).view());
        assert!((found[0] - 2.0_f64.ln()).abs() < 1e-7, "{found:?}");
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
