//! The model's weights: mapped from the checkpoint where they can be.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use lockstep_graph::{Array, Graph, Layout, Op};
use lockstep_worker::wire::Mapped;
use memmap2::Mmap;
use tch::{Device, Kind, Tensor};

use crate::{Result, arrays};

#[derive(Default)]
pub struct Weights {
    tensors: HashMap<String, Tensor>,
    doubles: HashMap<String, Tensor>,
    /// Declared last, so that they outlive the tensors that point into them.
    files: HashMap<PathBuf, Mmap>,
}

impl Weights {
    pub fn keep(&mut self, name: &str, array: &Array) -> Result<()> {
        self.tensors.insert(name.into(), arrays::to_tensor(array)?);
        Ok(())
    }

    pub fn load<'g>(&mut self, mapped: &[Mapped], graphs: impl Iterator<Item = &'g Graph>) -> Result<()> {
        let by_column: HashMap<_, _> = graphs.flat_map(stored_inputs_first).collect();
        for weight in mapped {
            // Early safetensors files have no padding after their header.
            if by_column.contains_key(weight.name.as_str()) || !weight.offset.is_multiple_of(align_of::<f32>() as u64) {
                self.tensors.insert(weight.name.clone(), read(weight)?);
            } else {
                self.map(weight)?;
            }
            self.lay_out(&weight.name, &by_column)?;
        }
        by_column.keys().try_for_each(|name| self.lay_out(name, &by_column))
    }

    /// oneDNN copies a matrix on every product unless each output's weights lie together. The tensor stays as stored.
    fn lay_out(&mut self, name: &str, by_column: &HashMap<&str, [i64; 2]>) -> Result<()> {
        if let Some((tensor, shape)) = self.tensors.get_mut(name).zip(by_column.get(name)) {
            *tensor = tensor.f_reshape(shape)?.f_tr()?.f_contiguous()?.f_tr()?;
        }
        Ok(())
    }

    #[expect(unsafe_code, reason = "memmap2 and tch have no safe way to use a file's bytes in place")]
    fn map(&mut self, weight: &Mapped) -> Result<()> {
        let file = match self.files.entry(weight.path.clone()) {
            Entry::Occupied(file) => file.into_mut(),
            // SAFETY: The map is only read. Should the file shrink, this process dies, and `lockstep` says so.
            Entry::Vacant(slot) => slot.insert(unsafe { Mmap::map(&File::open(&weight.path)?) }?),
        };
        let bytes =
            file.get(usize::try_from(weight.offset)?..).and_then(|rest| rest.get(..weight.count * size_of::<f32>()));
        let bytes = bytes.ok_or("the checkpoint changed while it was read")?;
        // SAFETY: The bytes are aligned and in bounds, they stay mapped while `self` lives, and no op works in place.
        let tensor =
            unsafe { Tensor::f_from_blob(bytes.as_ptr(), &[weight.count as i64], &[1], Kind::Float, Device::Cpu) }?;
        self.tensors.insert(weight.name.clone(), tensor);
        Ok(())
    }

    pub fn get(&mut self, name: &str, float: Kind) -> Result<&Tensor> {
        let single = self.tensors.get(name).ok_or_else(|| format!("the weight {name} was not loaded"))?;
        if float == Kind::Float {
            return Ok(single);
        }
        Ok(match self.doubles.entry(name.into()) {
            Entry::Occupied(double) => double.into_mut(),
            Entry::Vacant(slot) => slot.insert(single.f_to_kind(float)?),
        })
    }
}

fn read(weight: &Mapped) -> Result<Tensor> {
    let (mut file, mut bytes) = (File::open(&weight.path)?, vec![0; weight.count * size_of::<f32>()]);
    file.seek(SeekFrom::Start(weight.offset))?;
    file.read_exact(&mut bytes)?;
    Ok(Tensor::f_from_data_size(&bytes, &[weight.count as i64], Kind::Float)?)
}

/// The name and shape of each matrix that a linear layer takes as `[inputs, outputs]`.
fn stored_inputs_first(graph: &Graph) -> impl Iterator<Item = (&str, [i64; 2])> {
    let layers = graph.nodes.iter().filter(|node| node.op == Op::Linear(Layout::InputsFirst));
    layers.filter_map(|node| match &graph.nodes[node.operands[1]].op {
        Op::Weight { name, shape } => Some((name.as_str(), [0, 1].map(|axis| shape[axis] as i64))),
        _ => None,
    })
}
