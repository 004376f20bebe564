//! What goes through the worker's pipes: a message, then the bytes of its batches of arrays.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::PathBuf;

use lockstep_graph::Graph;
use lockstep_interface::{Arithmetic, Array, Calibration, Loss, Stage};
use ndarray::{ArcArray, IxDyn};
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator, repeat_n};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Both ends must be built from the same sources, since graphs are sent as they are in memory.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("LOCKSTEP_WIRE_SOURCES"));

/// One batch's inputs or outputs.
pub type Named<T = Array> = Vec<(String, T)>;
pub type Reply = Result<Served, String>;

/// How the worker went about a call.
#[derive(Default, Serialize, Deserialize)]
pub struct Served {
    /// Why linear layers could not run on oneDNN, if [`Arithmetic::Fast`] asked for that.
    pub without_onednn: Option<String>,
    /// Empty but for [`Call::Calibrate`].
    pub calibration: Calibration,
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Keeps the arrays as weights.
    Keep,
    /// Forgets the model.
    Reset,
    Load {
        graphs: BTreeMap<Stage, Graph>,
        mapped: Vec<Mapped>,
    },
    /// Replies with each batch's outputs, or with `trace` with each module's.
    Run {
        stage: Stage,
        arithmetic: Arithmetic,
        trace: bool,
    },
    /// Measures the linear layers on unpadded batches, by the loss of each of these outputs.
    Calibrate {
        stage: Stage,
        losses: Vec<(String, Loss)>,
    },
    /// Replies with a placeholder for each parameter of an archive's `forward`.
    Parameters(PathBuf),
    /// Runs an archive's `forward`, and names its results like the outputs of the loaded graph.
    Forward(PathBuf),
}

/// A weight that lies in a file.
#[derive(Serialize, Deserialize)]
pub struct Mapped {
    pub name: String,
    pub path: PathBuf,
    pub offset: u64,
    pub shape: Vec<usize>,
    pub float: Float,
}

#[derive(Serialize, Deserialize)]
pub enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    F32,
    F64,
    I64,
}

/// The input for each of a `forward`'s parameters: by name where all have an input's name, else in order.
pub fn bind(parameters: &[String], inputs: &[String]) -> Vec<String> {
    let by_name = parameters.iter().all(|parameter| inputs.contains(parameter));
    if by_name { parameters.into() } else { inputs.iter().take(parameters.len()).cloned().collect() }
}

/// An array's kind and shape.
pub type Described = (Kind, Vec<usize>);

/// What can be sent. It arrives as an [`Array`].
pub trait Elements {
    fn describe(&self) -> Described;

    /// In row-major order.
    fn write(&self, pipe: &mut impl Write) -> io::Result<()>;
}

impl Elements for Array {
    fn describe(&self) -> Described {
        let kind = match self {
            Self::F32(_) => Kind::F32,
            Self::F64(_) => Kind::F64,
            Self::I64(_) => Kind::I64,
        };
        (kind, self.shape().into())
    }

    fn write(&self, pipe: &mut impl Write) -> io::Result<()> {
        match self {
            Self::F32(array) => write_elements(pipe, array),
            Self::F64(array) => write_elements(pipe, array),
            Self::I64(array) => write_elements(pipe, array),
        }
    }
}

pub fn send(pipe: &mut impl Write, message: &impl Serialize, batches: &[Named<impl Elements>]) -> io::Result<()> {
    let contents: Vec<Named<Described>> = batches
        .iter()
        .map(|batch| batch.iter().map(|(name, array)| (name.clone(), array.describe())).collect())
        .collect();
    let header = postcard::to_stdvec(&(message, contents)).map_err(io::Error::other)?;
    pipe.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
    batches.iter().flatten().try_for_each(|(_, array)| array.write(pipe))?;
    pipe.flush()
}

pub fn receive<T: DeserializeOwned>(pipe: &mut impl Read) -> io::Result<(T, Vec<Named>)> {
    let (mut length, mut header) = ([0; 8], Vec::new());
    pipe.read_exact(&mut length)?;
    pipe.take(u64::from_le_bytes(length)).read_to_end(&mut header)?;
    let (message, contents): (T, Vec<Named<Described>>) = postcard::from_bytes(&header).map_err(io::Error::other)?;
    // The first touch of fresh memory costs more than the pipe does, so all cores share it before anything is read.
    let zeros = |(name, (kind, shape)): (String, Described)| {
        let array = match kind {
            Kind::F32 => Array::F32(touched_zeros(shape)?),
            Kind::F64 => Array::F64(touched_zeros(shape)?),
            Kind::I64 => Array::I64(touched_zeros(shape)?),
        };
        Ok((name, array))
    };
    let batches = contents.into_par_iter().map(|batch| batch.into_par_iter().map(zeros).collect());
    let mut batches: Vec<Named> = batches.collect::<io::Result<_>>()?;
    for (_, array) in batches.iter_mut().flatten() {
        match array {
            Array::F32(array) => read_elements(pipe, array)?,
            Array::F64(array) => read_elements(pipe, array)?,
            Array::I64(array) => read_elements(pipe, array)?,
        }
    }
    Ok((message, batches))
}

fn write_elements<T: bytemuck::Pod>(pipe: &mut impl Write, array: &ArcArray<T, IxDyn>) -> io::Result<()> {
    let array = array.as_standard_layout();
    pipe.write_all(bytemuck::cast_slice(array.as_slice().ok_or(io::ErrorKind::InvalidInput)?))
}

fn touched_zeros<T: bytemuck::Pod + Send>(shape: Vec<usize>) -> io::Result<ArcArray<T, IxDyn>> {
    let elements: Vec<T> = repeat_n(T::zeroed(), shape.iter().product()).with_min_len(1 << 20).collect();
    ArcArray::from_shape_vec(shape, elements).map_err(io::Error::other)
}

fn read_elements<T: bytemuck::Pod>(pipe: &mut impl Read, array: &mut ArcArray<T, IxDyn>) -> io::Result<()> {
    pipe.read_exact(bytemuck::cast_slice_mut(array.as_slice_mut().ok_or(io::ErrorKind::InvalidInput)?))
}
