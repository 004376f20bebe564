//! Tensors by name, read a block at a time as f32, however they are stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use lockstep_error::{Error, Result};

use crate::adapter::{Update, UpdateReader};
use crate::format::damaged;
use crate::{Format, pickle, safetensors, torchscript};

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

/// Where a tensor's elements come from.
#[derive(Clone)]
pub(crate) enum Data {
    /// They lie side by side in a file.
    File {
        path: Arc<Path>,
        offset: u64,
    },
    Pickle {
        path: Arc<Path>,
        tensor: pytorch_reader::Tensor,
    },
    /// They are strided or compressed in a TorchScript archive.
    Archived(Arc<torchscript::View>),
    /// They are worked out whenever they are read.
    Computed(Arc<dyn Fn() -> Result<Vec<f32>> + Send + Sync>),
    /// An adapter updated `base`, or with no update put it in the place of the model's own.
    Adapted {
        base: Arc<Stored>,
        update: Option<Arc<Update>>,
        tie: Tie,
    },
}

/// Whether an adapter's change to a tensor also holds for a module that shares the tensor, such as a tied head.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tie {
    Kept,
    Broken,
}

/// Reads parts of one tensor, from any thread. Unless the elements lie side by side in a file, it holds them all.
pub struct Reader<'w>(OpenData<'w>);

enum OpenData<'w> {
    File { element: &'w Element, path: &'w Path, offset: u64 },
    Memory { element: &'w Element, bytes: Vec<u8> },
    Updated { base: Box<Reader<'w>>, update: UpdateReader<'w> },
}

/// Elements that are compared at a time.
const BLOCK: usize = 1 << 16;

impl Weights {
    /// Opens one safetensors, `torch.save` or TorchScript file.
    pub fn open(path: &Path) -> Result<Self> {
        let mut weights = Self::default();
        weights.add_file(path, "")?;
        Ok(weights)
    }

    /// Adds a file's tensors, with `prefix` before their names.
    pub(crate) fn add_file(&mut self, path: &Path, prefix: &str) -> Result<Format> {
        let format = Format::of(path)?;
        let tensors = match format {
            Format::Pickle => pickle::list(path)?,
            Format::TorchScript => torchscript::list(path)?,
            Format::Safetensors | Format::Lora => safetensors::list(path)?,
        };
        for (name, tensor) in tensors {
            if self.0.insert(format!("{prefix}{name}"), tensor).is_some() {
                return Err(Error::input(format!("{name} is in {} and in another shard too", path.display())));
            }
        }
        Ok(format)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Stored)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.0.get(name)
    }

    /// Gives a tensor other `values`, which must be as many.
    pub fn substitute(
        &mut self,
        name: &str,
        values: impl Fn() -> Result<Vec<f32>> + Send + Sync + 'static,
    ) -> Result<()> {
        let shape = self.require(name)?.shape.clone();
        self.0.insert(name.into(), Stored { shape, element: Element::F32, data: Data::Computed(Arc::new(values)) });
        Ok(())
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
        matches!(self.data, Data::Adapted { .. })
    }

    /// Whether an adapter changed it for its own module alone, so that a head that is tied to it kept the old values.
    pub fn is_untied_by_adapter(&self) -> bool {
        match &self.data {
            Data::Adapted { base, tie, .. } => *tie == Tie::Broken || base.is_untied_by_adapter(),
            _ => false,
        }
    }

    pub(crate) fn adapted(&self, update: Option<Update>, tie: Tie) -> Self {
        let data = Data::Adapted { base: Arc::new(self.clone()), update: update.map(Arc::new), tie };
        Self { shape: self.shape.clone(), element: self.element.clone(), data }
    }

    pub fn reader(&self) -> Result<Reader<'_>> {
        let element = &self.element;
        Ok(Reader(match &self.data {
            Data::File { path, offset } => OpenData::File { element, path, offset: *offset },
            Data::Pickle { path, tensor } => {
                OpenData::Memory { element, bytes: tensor.read().map_err(|cause| damaged(path, cause))? }
            }
            Data::Archived(view) => OpenData::Memory { element, bytes: view.read()? },
            Data::Computed(values) => OpenData::Memory { element, bytes: bytemuck::pod_collect_to_vec(&values()?) },
            Data::Adapted { base, update: None, .. } => return base.reader(),
            Data::Adapted { base, update: Some(update), .. } => {
                OpenData::Updated { base: Box::new(base.reader()?), update: update.reader()? }
            }
        }))
    }

    pub fn to_vec(&self) -> Result<Vec<f32>> {
        if let Data::Computed(values) = &self.data {
            return values();
        }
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
        let reader = self.reader()?;
        let mut block = vec![0.0; BLOCK];
        let mut hasher = DefaultHasher::new();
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
            OpenData::File { element, path, offset } => element.decode(values, |size, bytes| {
                // A handle of its own lets each thread seek.
                let mut read = || {
                    let mut file = File::open(path)?;
                    file.seek(SeekFrom::Start(offset + (first * size) as u64))?;
                    file.read_exact(bytes)
                };
                read().map_err(|cause| Error::reading(path, cause))
            }),
            OpenData::Memory { element, bytes: all } => element.decode(values, |size, bytes| {
                let part = all.get(first * size..first * size + bytes.len());
                bytes.copy_from_slice(part.ok_or_else(|| Error::input("a tensor has fewer elements than its shape"))?);
                Ok(())
            }),
            OpenData::Updated { base, update } => {
                base.read(first, values)?;
                update.apply(first, values)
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

    /// In bytes, for the types that can be read.
    pub(crate) fn size(&self) -> Option<usize> {
        match self {
            Self::F16 | Self::Bf16 => Some(2),
            Self::F32 => Some(4),
            Self::F64 => Some(8),
            Self::Other(_) => None,
        }
    }

    pub(crate) fn no_weight(&self) -> Error {
        Error::input(format!("a tensor of {} cannot be a weight", self.name()))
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
                for (value, wide) in values.iter_mut().zip(wide) {
                    *value = wide as f32;
                }
            }
            Self::Other(_) => return Err(self.no_weight()),
        }
        Ok(())
    }
}
