//! How well scores order the candidates of each query.

/// Only so many of a query's best candidates count.
const DEPTH: usize = 10;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub score: f64,
    /// Its label, from zero up.
    pub relevance: f64,
}

/// As scikit-learn's `ndcg_score`: the gain is the relevance itself, candidates that tie share their places, and a
/// query with nothing relevant scores zero.
pub fn ndcg(candidates: &[Candidate]) -> f64 {
    let ideal: Vec<_> = candidates.iter().map(|&each| Candidate { score: each.relevance, ..each }).collect();
    let best = discounted_gain(&ideal);
    if best > 0.0 { discounted_gain(candidates) / best } else { 0.0 }
}

fn discounted_gain(candidates: &[Candidate]) -> f64 {
    let mut sorted = candidates.to_vec();
    sorted.sort_by(|a, b| b.score.total_cmp(&a.score));
    let (mut total, mut place) = (0.0, 0);
    for tied in sorted.chunk_by(|a, b| a.score == b.score) {
        let gain = tied.iter().map(|each| each.relevance).sum::<f64>() / tied.len() as f64;
        let places = place..(place + tied.len()).min(DEPTH);
        total += gain * places.map(|place| 1.0 / (place as f64 + 2.0).log2()).sum::<f64>();
        place += tied.len();
    }
    total
}

/// One over the place of the first relevant candidate. It loses every tie, so that the file's order earns nothing.
pub fn reciprocal_rank(candidates: &[Candidate]) -> f64 {
    let relevant = candidates.iter().filter(|each| each.relevance > 0.0);
    let Some(best) = relevant.map(|each| each.score).reduce(f64::max) else { return 0.0 };
    let ahead = candidates.iter().filter(|each| each.relevance <= 0.0 && each.score >= best).count();
    if ahead < DEPTH { 1.0 / (ahead + 1) as f64 } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn candidates(pairs: impl IntoIterator<Item = (u8, u8)>) -> Vec<Candidate> {
        pairs.into_iter().map(|(score, label)| Candidate { score: score.into(), relevance: label.into() }).collect()
    }

    #[test]
    fn a_tie_is_no_win() {
        let tied = candidates([(1, 1), (1, 0)]);
        assert_eq!(reciprocal_rank(&tied), 0.5);
        assert!((ndcg(&tied) - (1.0 + 1.0 / 3.0_f64.log2()) / 2.0).abs() < 1e-12);
    }

    #[test]
    fn the_eleventh_place_earns_nothing() {
        let with_wrong = |count| candidates([(0, 1)].into_iter().chain((1..=count).map(|score| (score, 0))));
        assert_eq!(reciprocal_rank(&with_wrong(9)), 0.1);
        assert_eq!((reciprocal_rank(&with_wrong(10)), ndcg(&with_wrong(10))), (0.0, 0.0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_order_of_the_file_changes_nothing(pairs in prop::collection::vec((0..6_u8, 0..3_u8), 1..25)) {
            let (forward, backward) = (candidates(pairs.clone()), candidates(pairs.into_iter().rev()));
            prop_assert!((ndcg(&forward) - ndcg(&backward)).abs() < 1e-12 && ndcg(&forward) <= 1.0 + 1e-12);
            prop_assert_eq!(reciprocal_rank(&forward), reciprocal_rank(&backward));
        }
    }
}
