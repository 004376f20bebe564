//! Tensors by name, read a block at a time as f32, however they are stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use lockstep_error::{Error, Result};

use crate::format::damaged;
use crate::lora::{Update, UpdateReader};
use crate::{Format, pickle, safetensors};

#[derive(Clone, Default)]
pub struct Weights(pub(crate) BTreeMap<String, Stored>);

/// A tensor in a checkpoint, in row-major order.
#[derive(Clone)]
pub struct Stored {
    pub shape: Vec<usize>,
    pub element: Element,
    pub(crate) data: Data,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Element {
    F16,
    Bf16,
    F32,
    F64,
    /// Anything that is not a weight of an unquantized model, by its name.
    Other(String),
}

#[derive(Clone)]
pub(crate) enum Data {
    File {
        path: Arc<Path>,
        offset: u64,
    },
    Pickle(Arc<Path>, pytorch_reader::Tensor),
    /// What an adapter made of a tensor, or put in its place.
    Adapted(Arc<(Stored, Option<Update>)>),
}

/// Reads parts of one tensor, from any thread. For a pickle it holds the whole tensor.
pub struct Reader<'w>(Open<'w>);

enum Open<'w> {
    File(&'w Element, &'w Path, u64),
    Memory(&'w Element, Vec<u8>),
    Adapted(Box<Reader<'w>>, Option<UpdateReader>),
}

/// Elements that are compared at a time.
const BLOCK: usize = 1 << 16;

impl Weights {
    /// Opens one safetensors or `torch.save` file.
    pub fn open(path: &Path) -> Result<Self> {
        let list = if Format::of(path)? == Format::Safetensors { safetensors::list } else { pickle::list };
        Ok(Self(list(path)?.into_iter().collect()))
    }

    pub(crate) fn extend(&mut self, prefix: &str, more: Self, file: &Path) -> Result<()> {
        for (name, tensor) in more.0 {
            if self.0.insert(format!("{prefix}{name}"), tensor).is_some() {
                return Err(Error::input(format!("{name} is in {} and in another shard too", file.display())));
            }
        }
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Stored)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.0.get(name)
    }

    pub fn require(&self, name: &str) -> Result<&Stored> {
        self.get(name).ok_or_else(|| Error::input(format!("the checkpoint has no tensor {name}")))
    }
}

impl Stored {
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The file and offset at which the elements lie, if they do.
    pub fn place(&self) -> Option<(&Path, u64)> {
        match &self.data {
            Data::File { path, offset } => Some((path, *offset)),
            _ => None,
        }
    }

    /// Whether a LoRA adapter changed or replaced it.
    pub fn is_adapted(&self) -> bool {
        matches!(self.data, Data::Adapted(_))
    }

    pub fn reader(&self) -> Result<Reader<'_>> {
        Ok(Reader(match &self.data {
            Data::File { path, offset } => Open::File(&self.element, path, *offset),
            Data::Pickle(path, tensor) => {
                Open::Memory(&self.element, tensor.read().map_err(|cause| damaged(path, cause))?)
            }
            Data::Adapted(parts) => {
                Open::Adapted(Box::new(parts.0.reader()?), parts.1.as_ref().map(Update::reader).transpose()?)
            }
        }))
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.count()];
        self.reader()?.read(0, &mut values)?;
        Ok(values)
    }

    /// Whether both hold the same values.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        Ok(self.shape == other.shape && self.digest()? == other.digest()?)
    }

    /// Hashing one tensor after the other keeps only one of a pickle's in memory.
    fn digest(&self) -> Result<u64> {
        use std::hash::{DefaultHasher, Hasher};
        let (reader, mut block, mut hasher) = (self.reader()?, vec![0.0; BLOCK], DefaultHasher::new());
        for first in (0..self.count()).step_by(BLOCK) {
            let block = &mut block[..BLOCK.min(self.count() - first)];
            reader.read(first, block)?;
            hasher.write(bytemuck::cast_slice(block));
        }
        Ok(hasher.finish())
    }
}

impl Reader<'_> {
    /// Fills `values` with the elements from `first` on.
    pub fn read(&self, first: usize, values: &mut [f32]) -> Result<()> {
        match &self.0 {
            Open::File(element, path, offset) => element.decode(values, |size, bytes| {
                // A handle of its own lets each thread seek.
                let mut read = || {
                    let mut file = File::open(path)?;
                    file.seek(SeekFrom::Start(offset + (first * size) as u64))?;
                    file.read_exact(bytes)
                };
                read().map_err(|cause| Error::reading(path, cause))
            }),
            Open::Memory(element, all) => element.decode(values, |size, bytes| {
                let mut rest = all.get(first * size..).unwrap_or_default();
                rest.read_exact(bytes).map_err(|_| Error::input("a tensor has fewer elements than its shape needs"))
            }),
            Open::Adapted(base, update) => {
                base.read(first, values)?;
                update.iter().for_each(|update| update.add(first, values));
                Ok(())
            }
        }
    }
}

impl Element {
    pub fn name(&self) -> &str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Other(name) => name,
        }
    }

    /// `fill` gets the size of an element, and a buffer for the stored bytes.
    fn decode(&self, values: &mut [f32], fill: impl FnOnce(usize, &mut [u8]) -> Result<()>) -> Result<()> {
        fn stored<T: bytemuck::Pod>(count: usize, fill: impl FnOnce(usize, &mut [u8]) -> Result<()>) -> Result<Vec<T>> {
            let mut stored = bytemuck::zeroed_vec(count);
            fill(size_of::<T>(), bytemuck::cast_slice_mut(&mut stored))?;
            Ok(stored)
        }
        match self {
            Self::F32 => fill(size_of::<f32>(), bytemuck::cast_slice_mut(values))?,
            Self::F16 => stored::<f16>(values.len(), fill)?.convert_to_f32_slice(values),
            Self::Bf16 => stored::<bf16>(values.len(), fill)?.convert_to_f32_slice(values),
            Self::F64 => {
                let wide = stored::<f64>(values.len(), fill)?;
                values.iter_mut().zip(wide).for_each(|(value, wide)| *value = wide as f32);
            }
            Self::Other(name) => return Err(Error::input(format!("a tensor of {name} cannot be a weight"))),
        }
        Ok(())
    }
}
