//! Reads the rounded weights of one of our exports back as floats, in the layout of the checkpoint's tensors.
//!
//! The export's own list says what each is made of, and need not be trusted: what is read is held to the checkpoint,
//! and the graph to a reference that computes with it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use lockstep_onnx::{dequantize, elements, proto};
use rayon::prelude::*;

use crate::matrix::{OutputRows, magnitude, transposed};
use crate::payload::{MatrixShape, Parts, Payload, WeightInitializer, stored_in_two_ways};
use crate::round::{MAX_ERROR_NEAR_ZERO, max_error};

/// The key in a file's metadata for the list of its weights that are not in fp32.
pub const METADATA_KEY: &str = "lockstep.rounded";

pub struct RoundedWeights(Vec<Arc<Rounded>>);

/// One tensor of the checkpoint, as one file has it.
struct Rounded {
    source: String,
    file: PathBuf,
    payload: Payload,
    tensors: Parts<proto::Tensor>,
    /// Its place among the elements of all the payload's sources.
    place: Range<usize>,
}

impl RoundedWeights {
    /// The inner error says why these files cannot be read back for this checkpoint.
    pub fn of(files: &[(&Path, &proto::Model)], weights: &Weights) -> Result<Result<Self, String>> {
        let mut all = Vec::new();
        for (file, model) in files {
            let Some(list) = model.metadata(METADATA_KEY) else {
                return Ok(Err("it does not list its rounded weights".into()));
            };
            let damaged = |cause: &dyn std::fmt::Display| {
                Error::input(format!("the list of rounded weights in {} is damaged: {cause}", file.display()))
            };
            let in_file: BTreeMap<_, _> = model.tensors().into_iter().map(|tensor| (&tensor.name, tensor)).collect();
            for initializer in serde_json::from_str::<Vec<WeightInitializer>>(list).map_err(|cause| damaged(&cause))? {
                let find = |listed: proto::Tensor| match in_file.get(&listed.name) {
                    Some(&found) if (&found.dims, found.data_type) == (&listed.dims, listed.data_type) => {
                        Ok(found.clone())
                    }
                    _ => Err(damaged(&format!("the graph has no such tensor as {}", listed.name))),
                };
                let payload = &initializer.payload;
                let Some(places) = places(payload, weights) else {
                    return Ok(Err(format!("the model has no such tensor as {}", payload.sources.join("+"))));
                };
                for (source, place) in payload.sources.iter().zip(places) {
                    let (source, file, payload) = (source.clone(), file.to_path_buf(), payload.clone());
                    all.push(Arc::new(Rounded {
                        source,
                        file,
                        payload,
                        tensors: initializer.tensors().try_map(find)?,
                        place,
                    }));
                }
            }
        }
        if let Some(source) = stored_in_two_ways(all.iter().map(|rounded| &rounded.payload)) {
            return Ok(Err(format!("its files round {source} in two ways")));
        }
        Ok(Ok(Self(all)))
    }

    /// How many tensors of the checkpoint they stand for.
    pub fn count(&self) -> usize {
        self.by_source().len()
    }

    /// The names of those that are further from the checkpoint's than rounding takes them.
    pub fn beyond_bounds(&self, weights: &Weights) -> Result<Vec<String>> {
        let verdicts = self.0.par_iter().map(|rounded| rounded.is_within_bound(weights)).collect::<Result<Vec<_>>>()?;
        let mut names = Vec::new();
        for (rounded, is_within) in self.0.iter().zip(verdicts) {
            if !is_within && !names.contains(&rounded.source) {
                names.push(rounded.source.clone());
            }
        }
        Ok(names)
    }

    /// The checkpoint's `weights`, with these in the place of theirs.
    pub fn widened(&self, weights: &Weights) -> Result<Weights> {
        let mut widened = weights.clone();
        for (source, rounded) in self.by_source() {
            let rounded = rounded.clone();
            widened.substitute(source, move || rounded.widened())?;
        }
        Ok(widened)
    }

    /// An encoder's file and its decoder's each have the embeddings.
    fn by_source(&self) -> BTreeMap<&str, &Arc<Rounded>> {
        self.0.iter().map(|rounded| (rounded.source.as_str(), rounded)).collect()
    }
}

/// Where each source is among the payload's elements. Nothing unless they are whole rows, and fill it.
fn places(payload: &Payload, weights: &Weights) -> Option<Vec<Range<usize>>> {
    let &[rows, columns] = &payload.shape[..] else { return None };
    let (mut places, mut end) = (Vec::new(), 0_usize);
    for source in &payload.sources {
        let count = Some(weights.get(source)?.count()).filter(|count| *count > 0 && count.is_multiple_of(columns))?;
        places.push(end..end.checked_add(count)?);
        end += count;
    }
    let has_inputs_first = payload.integers().is_some_and(|(integers, _)| integers.source_has_inputs_first);
    (Some(end) == rows.checked_mul(columns) && (places.len() == 1 || !has_inputs_first)).then_some(places)
}

impl Rounded {
    fn widened(&self) -> Result<Vec<f32>> {
        let values = self.outputs_first()?;
        Ok(match self.payload.integers() {
            Some((integers, shape)) if integers.source_has_inputs_first => transposed(&values, shape.inputs),
            _ => values,
        })
    }

    /// Floats are a matrix in which each weight is a group of its own.
    fn shape(&self) -> MatrixShape {
        let Payload { shape, transposed, .. } = &self.payload;
        let of_floats =
            MatrixShape { outputs: shape[0], inputs: shape[1], group: 1, file_has_inputs_first: *transposed };
        self.payload.integers().map_or(of_floats, |(_, shape)| shape)
    }

    fn outputs_first(&self) -> Result<Vec<f32>> {
        let shape = self.shape();
        let own_outputs = self.place.start / shape.inputs..self.place.end / shape.inputs;
        // The part for this source of a tensor that has `width` elements for each output.
        let read = |tensor: &proto::Tensor, width: usize| -> Result<Vec<f32>> {
            let own = own_outputs.start * width..own_outputs.end * width;
            if !shape.file_has_inputs_first {
                return elements(&self.file, tensor, own);
            }
            let mut all = transposed(&elements(&self.file, tensor, 0..shape.outputs * width)?, shape.outputs);
            all.truncate(own.end);
            all.drain(..own.start);
            Ok(all)
        };
        let mut values = read(&self.tensors.values, shape.inputs)?;
        let Some(scales) = &self.tensors.scales else { return Ok(values) };

        let zero_points = self.tensors.zero_points.as_ref().map(|tensor| read(tensor, shape.groups())).transpose()?;
        dequantize(&mut values, shape.inputs, shape.group, &read(scales, shape.groups())?, zero_points.as_deref());
        if let Some(input_scales) = self.input_scales()? {
            for row in values.chunks_exact_mut(shape.inputs) {
                for (value, scale) in row.iter_mut().zip(&input_scales) {
                    *value *= scale;
                }
            }
        }
        Ok(values)
    }

    fn input_scales(&self) -> Result<Option<Vec<f32>>> {
        let read = |scales| elements(&self.file, scales, 0..self.shape().inputs);
        self.tensors.input_scales.as_ref().map(read).transpose()
    }

    /// Both sides are divided by the input scales first, as they were for rounding.
    fn is_within_bound(&self, weights: &Weights) -> Result<bool> {
        let (MatrixShape { inputs, group, .. }, share) = (self.shape(), max_error(self.payload.encoding));
        let (widened, input_scales) =
            (self.outputs_first()?, self.input_scales()?.unwrap_or_else(|| vec![1.0; inputs]));
        let has_inputs_first = self.payload.integers().is_some_and(|(integers, _)| integers.source_has_inputs_first);
        let mut is_within = true;
        OutputRows::open(weights.require(&self.source)?, inputs, has_inputs_first)?.for_each(|output, original| {
            let widened = &widened[output * inputs..][..inputs];
            if group == 1 {
                let is_near =
                    |(ours, theirs): (&f32, &f32)| (ours - theirs).abs() <= share * theirs.abs() + MAX_ERROR_NEAR_ZERO;
                is_within &= widened.iter().zip(original).fold(true, |all, pair| all & is_near(pair));
                return;
            }
            for ((ours, theirs), scales) in
                widened.chunks(group).zip(original.chunks(group)).zip(input_scales.chunks(group))
            {
                let size = magnitude(theirs.iter().zip(scales).map(|(theirs, scale)| theirs / scale));
                let error = magnitude(
                    ours.iter().zip(theirs).zip(scales).map(|((ours, theirs), scale)| (ours - theirs) / scale),
                );
                // An input scale of zero would make any error fit.
                is_within &= size.is_finite() && error <= share * size + MAX_ERROR_NEAR_ZERO;
            }
        })?;
        Ok(is_within)
    }
}
