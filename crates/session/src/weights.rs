//! The float weights in an ONNX graph, summed up.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_error::{Error, Result};
use lockstep_interface::WeightSummary;
use lockstep_onnx::proto::Tensor;
use lockstep_onnx::{Element, elements};
use rayon::prelude::*;

use crate::Part;

pub struct ExportWeight {
    pub summary: WeightSummary,
    /// The checkpoint's tensors that its name says it is made of.
    pub sources: Vec<String>,
    pub is_fp16: bool,
}

impl Part {
    /// Those that it was made from, if it states them, and otherwise those that it has in fp32 and fp16.
    pub fn weights(&self) -> Result<Vec<ExportWeight>> {
        let Some(stated) = self.model.metadata(WeightSummary::METADATA_KEY).filter(|_| self.is_by_lockstep()) else {
            return self.stored_weights();
        };
        let stated: Vec<WeightSummary> = serde_json::from_str(stated).map_err(|cause| {
            Error::input(format!("the list of weights in {} is damaged: {cause}", self.file_name()))
        })?;
        let weight =
            |summary: WeightSummary| ExportWeight { sources: vec![summary.name.clone()], summary, is_fp16: false };
        Ok(stated.into_iter().map(weight).collect())
    }

    /// The slices that Lockstep has cut a tensor into count as one.
    fn stored_weights(&self) -> Result<Vec<ExportWeight>> {
        let is_float = |tensor: &&Tensor| matches!(Element::of(tensor.data_type), Element::Float32 | Element::Float16);
        let tensors: Vec<_> = self.model.tensors().into_iter().filter(is_float).collect();
        let weights = tensors.par_iter().map(|tensor| self.weight(tensor)).collect::<Result<Vec<_>>>()?;

        let (mut whole, mut sliced, mut seen) = (Vec::new(), BTreeMap::<String, ExportWeight>::new(), BTreeSet::new());
        for weight in weights {
            let name = without_layout(&weight.summary.name).to_owned();
            let Some((source, _)) = name.rsplit_once(".from_").filter(|_| self.is_by_lockstep()) else {
                whole.push(weight);
                continue;
            };
            if seen.insert(name.clone()) {
                let earlier = sliced.remove(source).map(|earlier| earlier.summary).unwrap_or_default();
                let joined =
                    ExportWeight { summary: weight.summary.with(&earlier), sources: vec![source.into()], ..weight };
                sliced.insert(source.into(), joined);
            }
        }
        Ok(whole.into_iter().chain(sliced.into_values()).collect())
    }

    fn weight(&self, tensor: &Tensor) -> Result<ExportWeight> {
        let shape: Vec<usize> = tensor.dims.iter().map(|&length| usize::try_from(length).unwrap_or(0)).collect();
        let count = shape.iter().fold(1_usize, |count, &length| count.saturating_mul(length));
        let mut summary = WeightSummary::new(&tensor.name, shape);
        for start in (0..count).step_by(WeightSummary::BLOCK) {
            summary.add(&elements(&self.path, tensor, start..count.min(start + WeightSummary::BLOCK))?);
        }
        let sources = without_layout(&tensor.name).split('+').map(String::from).collect();
        Ok(ExportWeight { summary, sources, is_fp16: Element::of(tensor.data_type) == Element::Float16 })
    }
}

/// Lockstep marks a transposed tensor with `.T`, and a second form of one with an underscore.
fn without_layout(name: &str) -> &str {
    name.trim_end_matches('_').trim_end_matches(".T")
}
