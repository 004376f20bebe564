//! Dimensions as values at run time, and the ops that take them.

use lockstep_graph::{Dim, Id, Op};
use lockstep_onnx::proto::Attribute;

use super::{Lowering, Name};

impl Lowering<'_> {
    /// A vector of one element.
    fn length(&mut self, dim: Dim) -> Name {
        let mut sum: Option<Name> = None;
        for (factor, symbols) in dim.terms() {
            let mut product = (factor != 1 || symbols.is_empty()).then(|| self.e.ints(&[factor]));
            for symbol in symbols {
                // A symbol that nothing defines gives a name that no runtime accepts.
                let (value, axis) =
                    self.symbols.get(&symbol).cloned().unwrap_or_else(|| (symbol.to_string().into(), 0));
                let (shape, axis) = (self.e.op("Shape", &[&value]), self.e.ints(&[axis as i64]));
                let length = self.e.op("Gather", &[&shape, &axis]);
                product = Some(product.map_or(length.clone(), |product| self.e.op("Mul", &[&product, &length])));
            }
            sum = sum.into_iter().chain(product).reduce(|sum, product| self.e.op("Add", &[&sum, &product]));
        }
        sum.unwrap_or_else(|| self.e.ints(&[0]))
    }

    pub(super) fn scalar(&mut self, dim: Dim) -> Name {
        if let Some(value) = dim.constant() {
            return self.e.int(value);
        }
        let length = self.length(dim);
        self.e.squeeze(&length, &[0])
    }

    fn vector(&mut self, dims: &[Dim]) -> Name {
        if let Some(values) = dims.iter().map(|dim| dim.constant()).collect::<Option<Vec<_>>>() {
            return self.e.ints(&values);
        }
        let lengths: Vec<_> = dims.iter().map(|&dim| self.length(dim)).collect();
        self.e.with("Concat", &lengths.iter().collect::<Vec<_>>(), [Attribute::int("axis", 0)])
    }

    pub(super) fn range(&mut self, length: Dim) -> Name {
        let (zero, length, one) = (self.e.int(0), self.scalar(length), self.e.int(1));
        self.e.op("Range", &[&zero, &length, &one])
    }

    pub(super) fn expand(&mut self, x: &Name, shape: &[Dim]) -> Name {
        let shape = self.vector(shape);
        self.e.op("Expand", &[x, &shape])
    }

    pub(super) fn reshape(&mut self, x: &Name, from: &[Dim], to: &[Dim]) -> Name {
        if from == to {
            return x.clone();
        }
        if let Some(axis) = added_axis(from, to) {
            return self.e.unsqueeze(x, &[axis]);
        }
        if let Some(axis) = added_axis(to, from) {
            return self.e.squeeze(x, &[axis]);
        }
        // 0 copies an axis and -1 infers one, which spares most shapes any work at run time.
        let is_copied = |axis: usize| to[axis].constant().is_none() && from.get(axis) == Some(&to[axis]);
        let mut dims: Vec<Dim> = (0..to.len()).map(|axis| if is_copied(axis) { 0.into() } else { to[axis] }).collect();
        if let [only] = (0..to.len()).filter(|&axis| dims[axis].constant().is_none()).collect::<Vec<_>>()[..] {
            dims[only] = (-1).into();
        }
        let shape = self.vector(&dims);
        self.e.op("Reshape", &[x, &shape])
    }

    pub(super) fn narrow(&mut self, id: Id, axis: usize, start: Dim, length: Dim) -> Name {
        let whole = self.graph.nodes[id].operands[0];
        let x = self.value(whole);
        if let Some(parts) = self.parts(whole, axis)
            && let Some(at) =
                parts.iter().position(|part| (Some(part.0), Some(part.1)) == (start.constant(), length.constant()))
        {
            return self.e.split(&x, axis, &parts.iter().map(|part| part.1).collect::<Vec<_>>()).swap_remove(at);
        }
        let (from, to, axes) = (self.length(start), self.length(start + length), self.e.ints(&[axis as i64]));
        self.e.op("Slice", &[&x, &from, &to, &axes])
    }

    /// The start and length of each piece that is taken of `whole`, if they tile its axis, so that one node gives all.
    fn parts(&self, whole: Id, along: usize) -> Option<Vec<(i64, i64)>> {
        let part = |&user: &Id| match self.graph.nodes[user].op {
            Op::Narrow { axis, start, length } if axis == along => Some((start.constant()?, length.constant()?)),
            _ => None,
        };
        let mut parts: Vec<_> = self.users[whole].iter().filter_map(part).collect();
        parts.sort_unstable();
        let end = parts.iter().try_fold(0, |end, &(start, length)| (start == end).then_some(end + length));
        (end? == self.ty(whole).shape[along].constant()?).then_some(parts)
    }
}

/// The axis of length one that `longer` has beyond `shorter`.
fn added_axis(shorter: &[Dim], longer: &[Dim]) -> Option<i64> {
    let is_added =
        |&axis: &usize| longer[axis] == 1.into() && [&longer[..axis], &longer[axis + 1..]].concat() == shorter;
    (0..longer.len()).find(is_added).map(|axis| axis as i64)
}
