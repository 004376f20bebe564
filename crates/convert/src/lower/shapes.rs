//! Dimensions as values at run time, and the ops that take them.

use std::ops::Range;

use lockstep_error::Result;
use lockstep_graph::{Dim, Factor, Id, Op};
use lockstep_onnx::proto::Attribute;

use super::{AxisOfValue, Lowering, Name};
use crate::unwritable;

/// In the shape that `Reshape` takes: the length of the same axis of its input.
const COPY_AXIS: i64 = 0;
/// The length that the other axes leave.
const INFER_AXIS: i64 = -1;

impl Lowering<'_> {
    /// A vector of one element.
    fn length(&mut self, dim: Dim) -> Result<Name> {
        let mut sum = None;
        for term in dim.terms().ok_or_else(|| unwritable("a length is undefined"))? {
            let (mut product, factors) = match (term.coefficient, &term.factors[..]) {
                (1, [first, others @ ..]) => (self.factor(*first)?, others),
                (coefficient, all) => (self.onnx.ints(&[coefficient]), all),
            };
            for &factor in factors {
                let factor = self.factor(factor)?;
                product = self.onnx.op("Mul", &[&product, &factor]);
            }
            sum = Some(self.onnx.accumulate("Add", sum, product));
        }
        Ok(sum.unwrap_or_else(|| self.onnx.ints(&[0])))
    }

    fn factor(&mut self, factor: Factor) -> Result<Name> {
        match factor {
            Factor::Symbol(symbol) => {
                let AxisOfValue { value, axis } =
                    self.symbols.get(&symbol).ok_or_else(|| unwritable(format!("no input gives {symbol}")))?;
                let (shape, axis) = (self.onnx.op("Shape", &[value]), self.onnx.ints(&[*axis as i64]));
                Ok(self.onnx.op("Gather", &[&shape, &axis]))
            }
            // `Div` rounds towards zero, which is down, since a quotient's dividend is never negative.
            Factor::Quotient { dividend, divisor } => {
                let (dividend, divisor) = (self.length(dividend)?, self.onnx.ints(&[divisor]));
                Ok(self.onnx.op("Div", &[&dividend, &divisor]))
            }
        }
    }

    pub(super) fn scalar(&mut self, dim: Dim) -> Result<Name> {
        if let Some(value) = dim.constant() {
            return Ok(self.onnx.int(value));
        }
        let length = self.length(dim)?;
        Ok(self.onnx.squeeze(&length, &[0]))
    }

    fn vector(&mut self, dims: &[Dim]) -> Result<Name> {
        if let Some(values) = dims.iter().map(|dim| dim.constant()).collect::<Option<Vec<_>>>() {
            return Ok(self.onnx.ints(&values));
        }
        let lengths = dims.iter().map(|&dim| self.length(dim)).collect::<Result<Vec<_>>>()?;
        Ok(self.onnx.op_with("Concat", &Vec::from_iter(&lengths), [Attribute::int("axis", 0)]))
    }

    pub(super) fn range(&mut self, length: Dim) -> Result<Name> {
        let (zero, length, one) = (self.onnx.int(0), self.scalar(length)?, self.onnx.int(1));
        Ok(self.onnx.op("Range", &[&zero, &length, &one]))
    }

    pub(super) fn expand(&mut self, x: &Name, shape: &[Dim]) -> Result<Name> {
        let shape = self.vector(shape)?;
        Ok(self.onnx.op("Expand", &[x, &shape]))
    }

    pub(super) fn reshape(&mut self, x: &Name, from: &[Dim], to: &[Dim]) -> Result<Name> {
        if from == to {
            return Ok(x.clone());
        }
        if let Some(axis) = added_axis(from, to) {
            return Ok(self.onnx.unsqueeze(x, &[axis]));
        }
        if let Some(axis) = added_axis(to, from) {
            return Ok(self.onnx.squeeze(x, &[axis]));
        }
        // Copying and inferring axes spares most shapes any work at run time.
        let (mut dims, mut computed_axes) = (to.to_vec(), Vec::new());
        for axis in (0..to.len()).filter(|&axis| to[axis].constant().is_none()) {
            if from.get(axis) == Some(&to[axis]) {
                dims[axis] = COPY_AXIS.into();
            } else {
                computed_axes.push(axis);
            }
        }
        if let [only] = computed_axes[..] {
            dims[only] = INFER_AXIS.into();
        }
        let shape = self.vector(&dims)?;
        Ok(self.onnx.op("Reshape", &[x, &shape]))
    }

    pub(super) fn narrow(&mut self, whole: Id, axis: usize, start: Dim, length: Dim) -> Result<Name> {
        let x = self.value(whole)?;
        if let Some(own) = fixed_range(start, length)
            && let Some(slices) = self.slices_that_tile(whole, axis)
            && let Some(index) = slices.iter().position(|slice| *slice == own)
        {
            let lengths: Vec<_> = slices.iter().map(|slice| slice.end - slice.start).collect();
            return Ok(self.onnx.split(&x, axis, &lengths).swap_remove(index));
        }
        let (start, end, axes) = (self.length(start)?, self.length(start + length)?, self.onnx.ints(&[axis as i64]));
        Ok(self.onnx.op("Slice", &[&x, &start, &end, &axes]))
    }

    /// The slices that are taken of `whole`, if they cover its axis once, so that one `Split` gives them all.
    fn slices_that_tile(&self, whole: Id, along: usize) -> Option<Vec<Range<i64>>> {
        let mut slices = Vec::new();
        for &user in &self.users[whole] {
            if let Op::Narrow { axis, start, length } = self.graph.nodes[user].op
                && axis == along
            {
                slices.extend(fixed_range(start, length));
            }
        }
        slices.sort_unstable_by_key(|slice| (slice.start, slice.end));
        let mut covered = 0;
        for slice in &slices {
            if slice.start != covered {
                return None;
            }
            covered = slice.end;
        }
        (self.ty(whole).shape[along] == covered.into()).then_some(slices)
    }
}

fn fixed_range(start: Dim, length: Dim) -> Option<Range<i64>> {
    Some(start.constant()?..(start + length).constant()?)
}

/// The axis of length one that `longer` has beyond `shorter`.
fn added_axis(shorter: &[Dim], longer: &[Dim]) -> Option<i64> {
    let is_added =
        |&axis: &usize| longer[axis] == 1.into() && [&longer[..axis], &longer[axis + 1..]].concat() == shorter;
    (0..longer.len()).find(is_added).map(|axis| axis as i64)
}
