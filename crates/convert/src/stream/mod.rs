//! Streams weights from the checkpoint into their places in the file.

mod floats;
mod integers;

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use lockstep_checkpoint::Weights;
use lockstep_error::{Error, Result};
use lockstep_onnx::Placement;
use rayon::prelude::*;

use crate::passes::quantize::Choices;
use crate::payload::WeightInitializer;
use crate::unwritable;
use floats::{BAND, FloatJob};
use integers::IntegerJob;

/// With [`BAND`], this bounds memory. More threads would only wait for the disk.
const MAX_THREADS: usize = 8;

enum Job<'a> {
    Floats(FloatJob<'a>),
    Integers(IntegerJob<'a>),
}

pub fn write_weights(
    initializers: &[WeightInitializer],
    weights: &Weights,
    choices: &Choices<'_>,
    placement: &Placement,
) -> Result<()> {
    let (file, mut offsets, mut jobs) = (&*placement.file, placement.offsets.iter().copied(), Vec::new());
    for initializer in initializers {
        let payload = &initializer.payload;
        let next_offset = |_| offsets.next().ok_or_else(|| unwritable("a weight has no place in the file"));
        let offsets = initializer.tensors().try_map(next_offset)?;
        match payload.integers() {
            Some((integers, shape)) => {
                jobs.push(Job::Integers(IntegerJob { payload, integers, shape, weights, choices, file, offsets }));
            }
            None => jobs.extend(
                FloatJob::for_each_source(payload, weights, file, offsets.values)?.into_iter().map(Job::Floats),
            ),
        }
    }
    let (large, small): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| job.elements() > BAND);
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::environment)?;
    // A pickle's tensor is read whole, so large ones take turns.
    let (large, small) = pool.join(|| large.iter().try_for_each(Job::run), || small.par_iter().try_for_each(Job::run));
    large.and(small)
}

impl Job<'_> {
    fn elements(&self) -> usize {
        match self {
            Self::Floats(job) => job.elements(),
            Self::Integers(job) => job.shape.outputs * job.shape.inputs,
        }
    }

    fn run(&self) -> Result<()> {
        match self {
            Self::Floats(job) => job.run(),
            Self::Integers(job) => job.run(),
        }
    }
}

/// A handle of its own lets each thread seek.
fn with_file(path: &Path, action: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let file = File::options().write(true).open(path);
    file.and_then(|mut file| action(&mut file)).map_err(|cause| Error::writing(path, cause))
}

fn write_at(file: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}
