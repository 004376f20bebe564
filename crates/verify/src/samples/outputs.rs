//! What one side gave for a batch of samples, row by row and without the padding.

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Axis, Interface, Meaning, Port, Stage, Task, names};
use lockstep_metrics::{Goal, Item};
use ndarray::{ArcArray, ArrayViewD, Ix2, IxDyn, Slice};
use rayon::prelude::*;

use super::{Batch, goal};
use crate::cases::Step;

/// The outputs that decide the task.
pub struct Outputs(Vec<Output>);

struct Output {
    values: ArcArray<f32, IxDyn>,
    /// `[rows, tokens]`, if its second axis runs over tokens that may be padding.
    mask: Option<ArcArray<i64, IxDyn>>,
}

/// Those that decide the task, among the outputs of the last of `steps`.
pub fn deciding_ports<'a>(interface: &'a Interface, steps: &[Step]) -> Result<Vec<&'a Port>> {
    let Some(last) = steps.last() else { return Ok(Vec::new()) };
    let ports = interface.ports(last.call.stage)?.outputs.iter();
    let mut ports: Vec<_> = ports.filter(|port| last.outputs.contains_key(&port.name)).collect();
    if interface.task == Task::SentenceEmbedding {
        ports.sort_by_key(|port| port.meaning != Meaning::Embedding);
    }
    ports.truncate(if goal(interface) == Goal::Answer { 2 } else { 1 });
    Ok(ports)
}

impl Outputs {
    pub fn of(interface: &Interface, ports: &[&Port], steps: &[Step]) -> Result<Self> {
        let steps: Vec<_> = steps.iter().filter(|step| step.call.stage != Stage::Encoder).collect();
        let Some(last) = steps.last() else { return Ok(Self(Vec::new())) };
        if last.outputs.contains_key(names::START_TOP_INDEX) {
            return Self::of_beams(last);
        }
        let mut outputs = Vec::new();
        for port in ports {
            let mut values = last.output(&port.name)?.to_f32();
            if goal(interface) == Goal::Choice {
                // Each choice is scored on its own, so choices were batched like any rows.
                let rows = values.len();
                values = values.into_shape_with_order(vec![rows, 1]).map_err(Error::input)?;
            } else if port.axes.get(1) == Some(&Axis::Tokens) && interface.has_cache() {
                values = join_tokens(port, &steps)?;
            }
            let mask = port.mask.as_ref().filter(|mask| mask.axes == [1]);
            let mask = match mask.and_then(|mask| last.call.inputs.get(&mask.input)) {
                Some(Array::I64(mask)) if values.shape().get(..2) == Some(mask.shape()) => Some(mask.clone()),
                _ => None,
            };
            outputs.push(Output { values, mask });
        }
        Ok(Self(outputs))
    }

    /// For XLNet's beam head: each span's first and last token, counted from the row's first real one, with its
    /// probability; and the logit for there being no answer.
    fn of_beams(step: &Step) -> Result<Self> {
        let matrix = |array: &Array| array.to_f32().into_dimensionality::<Ix2>().map_err(Error::input);
        let output = |name| matrix(step.output(name)?);
        let (start_scores, starts) = (output(names::START_TOP_LOG_PROBS)?, output(names::START_TOP_INDEX)?);
        let (end_scores, ends) = (output(names::END_TOP_LOG_PROBS)?, output(names::END_TOP_INDEX)?);
        let mask = step.call.inputs.get(names::ATTENTION_MASK).map(matrix).transpose()?;
        let is_consistent = starts.dim() == start_scores.dim() && ends.dim() == end_scores.dim();
        let has_rows = starts.nrows() == ends.nrows() && mask.as_ref().is_none_or(|mask| mask.nrows() == ends.nrows());
        if !is_consistent || !has_rows || starts.is_empty() {
            return Err(Error::input("the shapes of the beam head's outputs do not go together"));
        }
        let padding =
            |row| mask.as_ref().map_or(0, |mask| mask.row(row).iter().take_while(|&&real| real == 0.0).count());
        let beams = ArcArray::from_shape_fn(vec![ends.nrows(), ends.ncols(), 3], |at| {
            // The ends go through all starts for each rank.
            let (start, end) = ([at[0], at[1] % starts.ncols()], [at[0], at[1]]);
            match at[2] {
                0 => starts[start] - padding(at[0]) as f32,
                1 => ends[end] - padding(at[0]) as f32,
                _ => start_scores[start] * end_scores[end],
            }
        });
        let no_answer = step.output(names::CLS_LOGITS)?.to_f32();
        Ok(Self([beams, no_answer].map(|values| Output { values, mask: None }).into()))
    }

    /// Each output's values at the real tokens of a row, which is one of `item`'s.
    pub fn row(&self, row: usize, item: &Item) -> Result<Vec<ArrayViewD<'_, f32>>> {
        let mut views = Vec::new();
        for Output { values, mask } in &self.0 {
            if values.shape().first() <= Some(&row) {
                return Err(Error::input("the model's output does not have a row for each text"));
            }
            let mut view = values.index_axis(ndarray::Axis(0), row);
            if let Some(mask) = mask {
                let mask = mask.index_axis(ndarray::Axis(0), row);
                let first = mask.iter().position(|&real| real != 0).unwrap_or(0);
                let count = mask.iter().filter(|&&real| real != 0).count();
                view.slice_axis_inplace(ndarray::Axis(0), Slice::from(first..first + count));
            } else if !item.target.is_empty() && view.shape().first() > Some(&item.target.len()) {
                view.slice_axis_inplace(ndarray::Axis(0), Slice::from(..item.target.len()));
            }
            views.push(view);
        }
        Ok(views)
    }

    /// What `read` makes of each row, given its item and its place among that item's rows.
    pub fn read<T: Send>(
        &self,
        batch: &Batch,
        items: &[Item],
        read: impl Fn(&Item, usize, &[ArrayViewD<'_, f32>]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let rows = batch.rows.par_iter().enumerate();
        rows.map(|(row, place)| Ok(read(&items[place.item], place.part, &self.row(row, &items[place.item])?))).collect()
    }
}

/// A port's values for the tokens of all calls.
fn join_tokens(port: &Port, steps: &[&Step]) -> Result<ArcArray<f32, IxDyn>> {
    let pieces = steps.iter().map(|step| Ok(step.output(&port.name)?.to_f32())).collect::<Result<Vec<_>>>()?;
    let views: Vec<_> = pieces.iter().map(|piece| piece.view()).collect();
    ndarray::concatenate(ndarray::Axis(1), &views).map(Into::into).map_err(Error::input)
}
