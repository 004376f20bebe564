//! What goes through the worker's pipes: a message, then the bytes of its arrays.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use lockstep_graph::{Arithmetic, Array, Graph, Stage};
use ndarray::{ArcArray, IxDyn};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Both ends must be of one release, since graphs are sent as they are in memory.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub type Named = Vec<(String, Array)>;
pub type Reply = Result<(), String>;

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Keeps the arrays as weights.
    Keep,
    /// Forgets the model.
    Reset,
    Load {
        graphs: Vec<(Stage, Graph)>,
        mapped: Vec<Mapped>,
    },
    /// Replies with the outputs, or with `trace` with each module's.
    Run {
        stage: Stage,
        arithmetic: Arithmetic,
        trace: bool,
    },
    Unpack {
        archive: PathBuf,
        to: PathBuf,
    },
    /// Replies with an empty array for each parameter of an archive's `forward`.
    Parameters(PathBuf),
    /// Runs an archive's `forward`, and names its results like the outputs of the loaded graph.
    Forward(PathBuf),
}

/// A weight that lies in a file as f32.
#[derive(Serialize, Deserialize)]
pub struct Mapped {
    pub name: String,
    pub path: PathBuf,
    pub offset: u64,
    pub count: usize,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    F32,
    F64,
    I64,
}

/// The input for each of a `forward`'s parameters: by name where all have an input's name, else in order.
pub fn bind(parameters: &[String], inputs: &[String]) -> Vec<String> {
    let by_name = parameters.iter().all(|parameter| inputs.contains(parameter));
    if by_name { parameters.into() } else { inputs.iter().take(parameters.len()).cloned().collect() }
}

pub fn send(pipe: &mut impl Write, message: &impl Serialize, arrays: &[(String, Array)]) -> io::Result<()> {
    let kind = |array: &Array| match array {
        Array::F32(_) => Kind::F32,
        Array::F64(_) => Kind::F64,
        Array::I64(_) => Kind::I64,
    };
    let contents: Vec<_> = arrays.iter().map(|(name, array)| (name, kind(array), array.shape())).collect();
    let header = postcard::to_stdvec(&(message, contents)).map_err(io::Error::other)?;
    pipe.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
    for (_, array) in arrays {
        match array {
            Array::F32(array) => write_elements(pipe, array)?,
            Array::F64(array) => write_elements(pipe, array)?,
            Array::I64(array) => write_elements(pipe, array)?,
        }
    }
    pipe.flush()
}

pub fn receive<T: DeserializeOwned>(pipe: &mut impl Read) -> io::Result<(T, Named)> {
    let (mut length, mut header) = ([0; 8], Vec::new());
    pipe.read_exact(&mut length)?;
    pipe.take(u64::from_le_bytes(length)).read_to_end(&mut header)?;
    let (message, contents): (T, Vec<(String, Kind, Vec<usize>)>) =
        postcard::from_bytes(&header).map_err(io::Error::other)?;
    let array = |(name, kind, shape): (String, Kind, Vec<usize>)| {
        let array = match kind {
            Kind::F32 => Array::F32(read_elements(pipe, shape)?),
            Kind::F64 => Array::F64(read_elements(pipe, shape)?),
            Kind::I64 => Array::I64(read_elements(pipe, shape)?),
        };
        Ok((name, array))
    };
    Ok((message, contents.into_iter().map(array).collect::<io::Result<_>>()?))
}

fn write_elements<T: bytemuck::Pod>(pipe: &mut impl Write, array: &ArcArray<T, IxDyn>) -> io::Result<()> {
    pipe.write_all(bytemuck::cast_slice(array.as_standard_layout().as_slice().unwrap_or_default()))
}

fn read_elements<T: bytemuck::Pod>(pipe: &mut impl Read, shape: Vec<usize>) -> io::Result<ArcArray<T, IxDyn>> {
    let mut elements = bytemuck::zeroed_vec(shape.iter().product());
    pipe.read_exact(bytemuck::cast_slice_mut(&mut elements))?;
    ArcArray::from_shape_vec(shape, elements).map_err(io::Error::other)
}
