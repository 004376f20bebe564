//! The embedding tables among a model's weights.

use std::collections::BTreeMap;

use lockstep_checkpoint::{Stored, Weights};
use lockstep_error::Result;
use lockstep_graph::{Graph, Op};
use lockstep_interface::{Stage, Table};

/// About this many elements are read at a time.
const BLOCK: usize = 1 << 18;

pub struct CheckpointTable {
    name: String,
    shape: [usize; 2],
    stages: Vec<Stage>,
    tensor: Stored,
}

/// Each matrix of the checkpoint whose rows the graphs look up.
pub fn of(graphs: &BTreeMap<Stage, Graph>, weights: &Weights) -> Vec<CheckpointTable> {
    let mut tables = BTreeMap::new();
    for (&stage, graph) in graphs {
        for node in graph.nodes.iter().filter(|node| node.op == Op::Gather { axis: 0 }) {
            if let Op::Weight { name, shape } = &graph.nodes[node.operands[0]].op
                && let [rows, columns] = shape[..]
                && let Some(tensor) = weights.get(name)
            {
                let new = || CheckpointTable {
                    name: name.clone(),
                    shape: [rows, columns],
                    stages: Vec::new(),
                    tensor: tensor.clone(),
                };
                let table = tables.entry(name).or_insert_with(new);
                if !table.stages.contains(&stage) {
                    table.stages.push(stage);
                }
            }
        }
    }
    tables.into_values().collect()
}

impl Table for CheckpointTable {
    fn name(&self) -> &str {
        &self.name
    }

    fn shape(&self) -> [usize; 2] {
        self.shape
    }

    fn stages(&self) -> &[Stage] {
        &self.stages
    }

    fn read(&self, visit: &mut dyn FnMut(usize, &[f32]) -> Result<()>) -> Result<()> {
        let [rows, columns] = self.shape;
        let rows_at_a_time = BLOCK.div_ceil(columns.max(1));
        let (reader, mut block) = (self.tensor.reader()?, vec![0.0; rows_at_a_time.min(rows) * columns]);
        for first in (0..rows).step_by(rows_at_a_time) {
            let block = &mut block[..rows_at_a_time.min(rows - first) * columns];
            reader.read(first * columns, block)?;
            visit(first, block)?;
        }
        Ok(())
    }
}
