//! Tells an export of other weights from a broken graph.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_error::{ErrorKind, Result};
use lockstep_interface::WeightSummary;
use lockstep_session::{Export, ExportWeight};

use crate::report::Weights;

/// How far the sum and the norm of the same weight may be off, as shares of its norm.
const FP32_SLACK: [f64; 2] = [1e-5, 1e-6];
const FP16_SLACK: [f64; 2] = [2e-3, 5e-4];

/// After a failure. Another tool may rename, join, fold or quantize weights, and those that are not found are left out.
pub fn compare(expected: &[WeightSummary], export: &Export) -> Result<Weights> {
    Ok(compare_summaries(expected, &weights_of(export)?))
}

/// Only those that the export has exactly, and under the same name. In our own exports, any difference there is sure.
pub fn compare_exact(expected: &[WeightSummary], export: &Export) -> Result<Weights> {
    let mut actual = weights_of(export)?;
    let is_expected = |name: &String| expected.iter().any(|weight| weight.name == *name);
    actual.retain(|weight| !weight.is_fp16 && weight.sources.iter().all(is_expected));
    Ok(compare_summaries(expected, &actual))
}

fn weights_of(export: &Export) -> Result<Vec<ExportWeight>> {
    let mut all = Vec::new();
    for part in &export.parts {
        match part.weights() {
            Ok(weights) => all.extend(weights),
            // ONNX Runtime has the last word on a damaged tensor.
            Err(error) if error.kind() == ErrorKind::Input => tracing::info!("{error}"),
            Err(error) => return Err(error),
        }
    }
    Ok(all)
}

fn compare_summaries(expected: &[WeightSummary], actual: &[ExportWeight]) -> Weights {
    let is_in_export = |weight: &&WeightSummary| actual.iter().any(|found| is_same(weight, found));
    let mut same: BTreeSet<&str> = expected.iter().filter(is_in_export).map(|weight| &*weight.name).collect();
    let (mut differing, mut unnamed) = (BTreeSet::new(), Vec::new());
    for found in actual.iter().filter(|found| !expected.iter().any(|weight| is_same(weight, found))) {
        let sources: Option<Vec<_>> = found.sources.iter().map(|name| by_name(expected, name)).collect();
        let joined = sources.iter().flatten().fold(WeightSummary::default(), |joined, source| joined.with(source));
        let names = sources.iter().flatten().map(|source| &*source.name);
        match sources {
            Some(_) if is_same(&joined, found) => same.extend(names),
            Some(_) if joined.count == found.summary.count => {
                differing.extend(names.filter(|name| !same.contains(name)))
            }
            _ => unnamed.push(&found.summary),
        }
    }

    // Exporters give matrices new names. Where as many of one shape are left over on each side, they are each other's.
    let is_left = |weight: &&WeightSummary| !same.contains(&*weight.name) && !differing.contains(&*weight.name);
    let theirs = matrices_by_shape(unnamed.into_iter());
    for (shape, ours) in matrices_by_shape(expected.iter().filter(is_left)) {
        if theirs.get(&shape).is_some_and(|theirs| theirs.len() == ours.len()) {
            differing.extend(ours);
        }
    }
    let in_order = expected.iter().map(|weight| &weight.name).filter(|name| differing.contains(name.as_str()));
    Weights { total: expected.len(), compared: same.union(&differing).count(), differing: in_order.cloned().collect() }
}

fn is_same(expected: &WeightSummary, actual: &ExportWeight) -> bool {
    let [sum_slack, norm_slack] = if actual.is_fp16 { FP16_SLACK } else { FP32_SLACK };
    let (found, norm) = (&actual.summary, expected.squares.sqrt());
    expected.count == found.count
        && (expected.sum - found.sum).abs() <= sum_slack * norm
        && (norm - found.squares.sqrt()).abs() <= norm_slack * norm
}

/// The only one that has this name, but for the modules that either side is wrapped in.
fn by_name<'w>(weights: &'w [WeightSummary], name: &str) -> Option<&'w WeightSummary> {
    let is_inside = |long: &str, short: &str| long.strip_suffix(short).is_some_and(|outer| outer.ends_with('.'));
    let mut wrapped = weights.iter().filter(|weight| is_inside(&weight.name, name) || is_inside(name, &weight.name));
    weights.iter().find(|weight| weight.name == name).or_else(|| wrapped.next().filter(|_| wrapped.next().is_none()))
}

/// Their names, whichever way round they are stored.
fn matrices_by_shape<'w>(weights: impl Iterator<Item = &'w WeightSummary>) -> BTreeMap<[usize; 2], Vec<&'w str>> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for weight in weights {
        if let [rows, columns] = weight.shape[..]
            && rows.min(columns) > 1
        {
            names.entry([rows.min(columns), rows.max(columns)]).or_default().push(weight.name.as_str());
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(name: &str, values: &[f32]) -> WeightSummary {
        let mut summary = WeightSummary::new(name, vec![values.len() / 2, 2]);
        summary.add(values);
        summary
    }

    fn found(actual: &[(&str, &[f32])]) -> (usize, Vec<String>) {
        let expected = [matrix("net.q", &[1.0, 2.0, 3.0, 4.0]), matrix("net.k", &[5.0, 6.0, 7.0, 8.0])];
        let weight = |(name, values): &(&str, &[f32])| ExportWeight {
            summary: matrix(name, values),
            sources: name.split('+').map(String::from).collect(),
            is_fp16: false,
        };
        let weights = compare_summaries(&expected, &actual.iter().map(weight).collect::<Vec<_>>());
        (weights.compared, weights.differing)
    }

    #[test]
    fn a_renamed_transposed_or_joined_weight_is_the_same() {
        assert_eq!(found(&[("m1", &[1.0, 3.0, 2.0, 4.0]), ("k", &[5.0, 6.0, 7.0, 8.0])]), (2, vec![]));
        assert_eq!(found(&[("q+k", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0])]), (2, vec![]));
    }

    #[test]
    fn a_changed_weight_is_named_only_where_it_is_sure_which_it_is() {
        let changed: &[f32] = &[1.0, 2.0, 3.0, 4.01];
        assert_eq!(found(&[("model.net.q", changed)]), (1, vec!["net.q".into()]));
        assert_eq!(found(&[("m1", changed), ("m2", &[5.0, 6.0, 7.0, 8.0])]), (2, vec!["net.q".into()]));
        assert_eq!(found(&[("m1", changed)]), (0, vec![]));
    }
}
