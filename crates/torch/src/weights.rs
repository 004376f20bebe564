//! The model's weights as flat tensors: mapped from the checkpoint where they can be.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use lockstep_graph::Array;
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

    #[expect(unsafe_code, reason = "memmap2 and tch have no safe way to use a file's bytes in place")]
    pub fn map(&mut self, weight: &Mapped) -> Result<()> {
        let (start, length, shape) =
            (usize::try_from(weight.offset)?, weight.count * size_of::<f32>(), [weight.count as i64]);
        let tensor = if start.is_multiple_of(align_of::<f32>()) {
            let file = match self.files.entry(weight.path.clone()) {
                Entry::Occupied(file) => file.into_mut(),
                // SAFETY: The map is only read. Should the file shrink, this process dies, and `lockstep` says so.
                Entry::Vacant(slot) => slot.insert(unsafe { Mmap::map(&File::open(&weight.path)?) }?),
            };
            let bytes = file.get(start..start + length).ok_or("the checkpoint changed while it was read")?;
            // SAFETY: The bytes are aligned and in bounds, they stay mapped while `self` lives, and no op works in place.
            unsafe { Tensor::f_from_blob(bytes.as_ptr(), &shape, &[1], Kind::Float, Device::Cpu) }?
        } else {
            // Early safetensors files have no padding after their header.
            let (mut file, mut bytes) = (File::open(&weight.path)?, vec![0; length]);
            file.seek(SeekFrom::Start(weight.offset))?;
            file.read_exact(&mut bytes)?;
            Tensor::f_from_data_size(&bytes, &shape, Kind::Float)?
        };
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
