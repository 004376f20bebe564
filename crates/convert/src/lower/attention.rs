//! Attention, and the mask that all layers share.

use lockstep_graph::{Attention, Dim, Id, shape};
use lockstep_onnx::proto::Attribute;

use super::{Lowering, Name};

/// Added to the score of a hidden key. It is finite, so that a row of them gives no NaN.
const HIDDEN: f64 = -1e30;

impl Lowering<'_> {
    pub(super) fn attention(&mut self, settings: &Attention, operands: &[Id]) -> Name {
        let mixed = if self.e.opset >= 23 {
            self.native_attention(settings, operands)
        } else {
            let (probabilities, values) = (self.probabilities(settings, operands), self.value(operands[2]));
            let (queries, keys) = (&self.ty(operands[0]).shape, &self.ty(operands[2]).shape);
            self.grouped_product(
                &probabilities,
                &[queries[0], queries[1], queries[2], keys[2]],
                &values,
                keys[1],
                keys[3],
            )
        };
        self.blank_blind(&mixed, settings, operands)
    }

    pub(super) fn attention_weights(&mut self, settings: &Attention, operands: &[Id]) -> Name {
        let probabilities = self.probabilities(settings, operands);
        self.blank_blind(&probabilities, settings, operands)
    }

    fn native_attention(&mut self, settings: &Attention, operands: &[Id]) -> Name {
        let mut inputs: Vec<_> = operands[..3].iter().map(|&operand| self.value(operand)).collect();
        // Runtimes disagree on `is_causal` with a cache, and do not broadcast a mask over the queries.
        inputs.extend(self.addend(settings, operands).map(|addend| self.expand(&addend, &self.square(operands))));
        self.e.with("Attention", &inputs.iter().collect::<Vec<_>>(), [Attribute::float("scale", settings.scale.0)])
    }

    fn probabilities(&mut self, settings: &Attention, operands: &[Id]) -> Name {
        let (query, key, keys) = (self.value(operands[0]), self.value(operands[1]), &self.ty(operands[1]).shape);
        let key = self.e.transpose(&key, &[0, 1, 3, 2]);
        let queries = &self.ty(operands[0]).shape;
        let grouped = self.group(&query, queries, keys[1]);
        let mut scores = self.e.op("MatMul", &[&grouped, &key]);
        if settings.scale != 1.0 {
            scores = self.e.by("Mul", &scores, settings.scale.0);
        }
        scores = self.ungroup(&scores, &[queries[0], queries[1], queries[2], keys[2]], keys[1]);
        if let Some(addend) = self.addend(settings, operands) {
            scores = self.e.op("Add", &[&scores, &addend]);
        }
        self.e.with("Softmax", &[&scores], [Attribute::int("axis", 3)])
    }

    fn grouped_product(&mut self, a: &Name, shape: &[Dim], b: &Name, groups: Dim, columns: Dim) -> Name {
        let a = self.group(a, shape, groups);
        let product = self.e.op("MatMul", &[&a, b]);
        self.ungroup(&product, &[shape[0], shape[1], shape[2], columns], groups)
    }

    /// Heads that share their keys are stacked as further queries, so that keys and values are never repeated.
    fn group(&mut self, x: &Name, shape: &[Dim], groups: Dim) -> Name {
        self.reshape(x, shape, &stacked(shape, groups))
    }

    fn ungroup(&mut self, x: &Name, shape: &[Dim], groups: Dim) -> Name {
        self.reshape(x, &stacked(shape, groups), shape)
    }

    /// `[1, 1, queries, keys]`
    fn square(&self, operands: &[Id]) -> Vec<Dim> {
        shape![1, 1, self.ty(operands[0]).shape[2], self.ty(operands[1]).shape[2]]
    }

    /// The bias and the mask, as one term for the scores.
    fn addend(&mut self, settings: &Attention, operands: &[Id]) -> Option<Name> {
        let mask = self.visible(settings, operands).map(|visible| {
            let (seen, hidden) = (self.e.float(0.0), self.e.float(HIDDEN));
            let mask = self.e.op("Where", &[&visible, &seen, &hidden]);
            // Spread over the queries once, it is added to each layer's scores in long runs.
            self.expand(&mask, &self.square(operands))
        });
        let bias = settings.extras(operands).1.map(|&bias| self.value(bias));
        bias.into_iter().chain(mask).reduce(|bias, mask| self.e.op("Add", &[&bias, &mask]))
    }

    /// `[rows or 1, 1, queries or 1, keys]`, unless every query sees every key.
    fn visible(&mut self, settings: &Attention, operands: &[Id]) -> Option<Name> {
        let (queries, keys) = (self.ty(operands[0]).shape[2], self.ty(operands[1]).shape[2]);
        let mut conditions = Vec::new();
        if let Some(&mask) = settings.extras(operands).0 {
            let mask = self.value(mask);
            let mut real = self.e.unsqueeze(&mask, &[1, 2]);
            if settings.sees_self {
                let itself = self.within(queries, keys, 0);
                real = self.e.op("Or", &[&real, &itself]);
            }
            conditions.push(real);
        }
        if settings.causal {
            let (ahead, one) = (self.ahead(queries, keys), self.e.int(1));
            conditions.push(self.e.op("Less", &[&ahead, &one]));
        }
        conditions.extend(settings.window.map(|window| self.within(queries, keys, window)));
        conditions.into_iter().reduce(|a, b| self.e.op("And", &[&a, &b]))
    }

    /// `[1, 1, queries, keys]`: how far each key stands after each query.
    fn ahead(&mut self, queries: Dim, keys: Dim) -> Name {
        let (first, end, one) = (self.scalar(keys - queries), self.scalar(keys), self.e.int(1));
        let (of_queries, of_keys) = (self.e.op("Range", &[&first, &end, &one]), self.range(keys));
        let of_queries = self.e.unsqueeze(&of_queries, &[0, 1, 3]);
        self.e.op("Sub", &[&of_keys, &of_queries])
    }

    fn within(&mut self, queries: Dim, keys: Dim, distance: usize) -> Name {
        let (ahead, beyond) = (self.ahead(queries, keys), self.e.int(distance as i64 + 1));
        let gap = self.e.op("Abs", &[&ahead]);
        self.e.op("Less", &[&gap, &beyond])
    }

    /// Zeros for the queries that have no key to see.
    fn blank_blind(&mut self, x: &Name, settings: &Attention, operands: &[Id]) -> Name {
        let may_be_blind = settings.masked && !settings.sees_self;
        let Some(visible) = self.visible(settings, operands).filter(|_| may_be_blind) else { return x.clone() };
        let sighted = self.any(&visible);
        self.e.op("Mul", &[x, &sighted])
    }
}

fn stacked(shape: &[Dim], groups: Dim) -> Vec<Dim> {
    let per_group = shape[1].constant().zip(groups.constant()).map_or(1, |(heads, groups)| heads / groups.max(1));
    shape![shape[0], groups, shape[2] * per_group, shape[3]]
}
