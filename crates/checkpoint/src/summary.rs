//! Sums up tensors, so that a later check can tell which of them have changed.

use std::collections::BTreeSet;

use lockstep_error::Result;
use lockstep_interface::WeightSummary;
use rayon::prelude::*;

use crate::Weights;

impl Weights {
    /// One for each of `names`, in the order in which they first appear. It reads those tensors whole.
    pub fn summaries<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Result<Vec<WeightSummary>> {
        let mut seen = BTreeSet::new();
        let names: Vec<_> = names.into_iter().filter(|name| seen.insert(*name)).collect();
        names.into_par_iter().map(|name| self.summary(name)).collect()
    }

    fn summary(&self, name: &str) -> Result<WeightSummary> {
        let tensor = self.require(name)?;
        let (reader, mut summary) = (tensor.reader()?, WeightSummary::new(name, tensor.shape.clone()));
        let mut block = vec![0.0; WeightSummary::BLOCK.min(tensor.count())];
        for start in (0..tensor.count()).step_by(WeightSummary::BLOCK) {
            let block = &mut block[..WeightSummary::BLOCK.min(tensor.count() - start)];
            reader.read(start, block)?;
            summary.add(block);
        }
        Ok(summary)
    }
}
