//! Streams weights from the checkpoint into their places in the file, in bounded memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use half::f16;
use half::slice::HalfFloatSliceExt;
use lockstep_checkpoint::{Reader, Stored, Weights};
use lockstep_error::{Error, Result};
use lockstep_onnx::{Element, Placement, proto};
use rayon::prelude::*;

/// Elements in a band of a matrix that is transposed. One that fits takes a single write.
const BAND: usize = 1 << 22;
/// Elements that are read at a time: few enough to stay in the cache.
const BLOCK: usize = 1 << 16;
/// With [`BAND`], this bounds memory. More threads would only wait for the disk.
const MOST_THREADS: usize = 8;

/// An initializer that is made from the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Payload {
    pub name: String,
    /// Several are matrices, one below the other. They are never quantized by column.
    pub sources: Vec<String>,
    /// The axis and the start, where it is only a part of its one source.
    pub part: Option<(usize, usize)>,
    /// As the graph views the stored tensor, or that part.
    pub shape: Vec<usize>,
    pub transposed: bool,
    pub encoding: Encoding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    F32,
    F16,
    /// From `-limit` to `limit`, times a scale for each index of the stored matrix's `axis`.
    Int8 {
        limit: u8,
        axis: usize,
    },
}

impl Payload {
    pub fn scales_name(&self) -> String {
        format!("{}/scales", self.name)
    }

    /// The initializer, and that of its scales if it has any.
    pub fn tensors(&self) -> Vec<proto::Tensor> {
        let tensor = |name, element: Element, dims: &[usize]| {
            let dims = dims.iter().map(|&length| length as i64).collect();
            proto::Tensor { name, data_type: element as i32, dims, ..Default::default() }
        };
        let dims: Vec<_> =
            if self.transposed { self.shape.iter().rev().copied().collect() } else { self.shape.clone() };
        let own = tensor(self.name.clone(), self.element(), &dims);
        match self.encoding {
            Encoding::Int8 { axis, .. } => vec![own, tensor(self.scales_name(), Element::Float32, &[self.shape[axis]])],
            _ => vec![own],
        }
    }

    fn element(&self) -> Element {
        match self.encoding {
            Encoding::F32 => Element::Float32,
            Encoding::F16 => Element::Float16,
            Encoding::Int8 { .. } => Element::Int8,
        }
    }
}

pub fn write_all(payloads: &[Payload], weights: &Weights, placement: &Placement) -> Result<()> {
    let mut offsets = placement.offsets.iter().copied();
    let jobs = payloads.iter().map(|payload| Job::for_each_source(payload, weights, &placement.file, &mut offsets));
    let jobs = jobs.collect::<Result<Vec<_>>>()?.into_iter().flatten();
    let (large, small): (Vec<_>, Vec<_>) = jobs.partition(|job| job.rows * job.columns > BAND);
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::environment)?;
    // A pickle's tensor is read whole, so large ones take turns.
    let (large, small) = pool.join(|| large.iter().try_for_each(Job::run), || small.par_iter().try_for_each(Job::run));
    large.and(small)
}

/// One of a payload's sources as a matrix, with its place.
struct Job<'a> {
    payload: &'a Payload,
    source: &'a str,
    stored: &'a Stored,
    rows: usize,
    columns: usize,
    /// The rows of the sources before it, and of all of them.
    above: usize,
    all_rows: usize,
    file: &'a Path,
    offset: u64,
    scales_offset: u64,
}

thread_local! {
    /// Each thread's buffers for a block and a band. Fresh ones would cost more in page faults than filling them does.
    static BUFFERS: std::cell::RefCell<(Vec<f32>, Vec<f32>)> = const { std::cell::RefCell::new((Vec::new(), Vec::new())) };
}

impl<'a> Job<'a> {
    fn for_each_source(
        payload: &'a Payload,
        weights: &'a Weights,
        file: &'a Path,
        offsets: &mut impl Iterator<Item = u64>,
    ) -> Result<Vec<Self>> {
        let columns = payload.shape.last().copied().unwrap_or(1).max(1);
        let own: Vec<_> = offsets.take(payload.tensors().len()).collect();
        let [offset, scales_offset] = [0, 1].map(|at| own.get(at).copied().unwrap_or(0));
        let (all_rows, mut below) = (payload.shape.iter().product::<usize>() / columns, 0);
        let job = |source: &'a String| {
            let stored = weights.require(source)?;
            let (rows, above) = (if payload.part.is_some() { all_rows } else { stored.count() / columns }, below);
            below += rows;
            Ok(Self { payload, source, stored, rows, columns, above, all_rows, file, offset, scales_offset })
        };
        payload.sources.iter().map(job).collect()
    }

    fn run(&self) -> Result<()> {
        let stored = self.stored;
        if let (Some((path, offset)), lockstep_checkpoint::Element::F32, Encoding::F32, false) = (
            stored.place().filter(|_| self.payload.part.is_none()),
            &stored.element,
            self.payload.encoding,
            self.payload.transposed,
        ) {
            return self.copy(path, offset, 4 * stored.count() as u64);
        }
        let reader = stored.reader()?;
        let scales = self.scales(&reader)?;
        let band = if self.payload.transposed { BAND } else { 4 * BLOCK };
        let bands: Vec<_> = self.split(0..self.rows, band).collect();
        let write = |rows: &Range<usize>| {
            BUFFERS.with_borrow_mut(|(block, band)| self.band(&reader, rows, &scales, block, band))
        };
        bands.par_iter().try_for_each(write)
    }

    /// File to file, which the kernel does without passing the bytes through this process.
    fn copy(&self, source: &Path, offset: u64, length: u64) -> Result<()> {
        let mut from = File::open(source).map_err(|cause| Error::reading(source, cause))?;
        from.seek(SeekFrom::Start(offset)).map_err(|cause| Error::reading(source, cause))?;
        let mut copied = 0;
        self.write(|to| {
            to.seek(SeekFrom::Start(self.offset + (4 * self.above * self.columns) as u64))?;
            io::copy(&mut from.take(length), to).map(|count| copied = count)
        })?;
        if copied == length { Ok(()) } else { Err(Error::reading(source, io::ErrorKind::UnexpectedEof.into())) }
    }

    fn write(&self, action: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let file = File::options().write(true).open(self.file);
        file.and_then(|mut file| action(&mut file)).map_err(|cause| Error::writing(self.file, cause))
    }

    /// Runs of whole rows with about `elements` each. Where there is room, their lengths fill cache lines.
    fn split(&self, rows: Range<usize>, elements: usize) -> impl Iterator<Item = Range<usize>> {
        let step = (elements / self.columns).max(1).next_multiple_of(if self.payload.transposed { 16 } else { 1 });
        rows.clone().step_by(step).map(move |first| first..rows.end.min(first + step))
    }

    fn read<'b>(&self, reader: &Reader<'_>, rows: &Range<usize>, buffer: &'b mut Vec<f32>) -> Result<&'b mut [f32]> {
        let (first_row, first_column, stride) = match self.payload.part {
            None => (0, 0, self.columns),
            Some((0, start)) => (start, 0, self.columns),
            Some((_, start)) => (0, start, self.stored.count() / self.rows),
        };
        let block = sized(buffer, rows.len() * stride);
        reader.read((first_row + rows.start) * stride, block)?;
        for row in (0..rows.len()).filter(|_| stride > self.columns) {
            let from = row * stride + first_column;
            block.copy_within(from..from + self.columns, row * self.columns);
        }
        Ok(&mut block[..rows.len() * self.columns])
    }

    /// Finds and writes each channel's scale.
    fn scales(&self, reader: &Reader<'_>) -> Result<Vec<f32>> {
        let Encoding::Int8 { limit, axis } = self.payload.encoding else { return Ok(Vec::new()) };
        let (mut scales, mut buffer) = (vec![f32::MIN_POSITIVE; [self.rows, self.columns][axis]], Vec::new());
        for rows in self.split(0..self.rows, BLOCK) {
            for (row, values) in rows.clone().zip(self.read(reader, &rows, &mut buffer)?.chunks_exact(self.columns)) {
                let sizes = values.iter().map(|value| value.abs() / f32::from(limit));
                match axis {
                    0 => scales[row] = sizes.fold(scales[row], f32::max),
                    _ => scales.iter_mut().zip(sizes).for_each(|(scale, size)| *scale = scale.max(size)),
                }
            }
        }
        self.write(|file| write_at(file, self.scales_offset + 4 * self.above as u64, bytemuck::cast_slice(&scales)))?;
        Ok(scales)
    }

    fn band(
        &self,
        reader: &Reader<'_>,
        rows: &Range<usize>,
        scales: &[f32],
        block: &mut Vec<f32>,
        band: &mut Vec<f32>,
    ) -> Result<()> {
        let band = if self.payload.transposed {
            let band = sized(band, rows.len() * self.columns);
            for part in self.split(rows.clone(), BLOCK) {
                let block = self.read(reader, &part, block)?;
                self.divide(block, &part, scales);
                transpose(block, self.columns, &mut band[part.start - rows.start..], rows.len());
            }
            band
        } else {
            let band = self.read(reader, rows, band)?;
            self.divide(band, rows, scales);
            band
        };

        match self.payload.encoding {
            Encoding::F32 => self.place(rows, band),
            Encoding::Int8 { .. } => {
                self.place(rows, &band.iter().map(|value| value.round_ties_even() as i8).collect::<Vec<_>>())
            }
            Encoding::F16 if band.iter().fold(false, |over, value| over | (value.abs() > f16::MAX.to_f32())) => {
                Err(Error::input(format!("{} has values beyond the range of fp16", self.source))
                    .with_hint("leave out --dtype"))
            }
            Encoding::F16 => {
                let mut halves = vec![f16::ZERO; band.len()];
                halves.convert_from_f32_slice(band);
                self.place(rows, &halves)
            }
        }
    }

    fn divide(&self, values: &mut [f32], rows: &Range<usize>, scales: &[f32]) {
        let Encoding::Int8 { axis, .. } = self.payload.encoding else { return };
        for (row, values) in rows.clone().zip(values.chunks_exact_mut(self.columns)) {
            match axis {
                0 => values.iter_mut().for_each(|value| *value /= scales[row]),
                _ => values.iter_mut().zip(scales).for_each(|(value, scale)| *value /= scale),
            }
        }
    }

    /// Writes what became of `rows`. Transposed, they are a piece of each of the result's rows.
    fn place<T: bytemuck::Pod>(&self, rows: &Range<usize>, band: &[T]) -> Result<()> {
        let first = self.above + rows.start;
        let at = |element: usize| self.offset + (element * size_of::<T>()) as u64;
        self.write(|file| {
            if !self.payload.transposed || rows.len() == self.all_rows {
                return write_at(file, at(first * self.columns), bytemuck::cast_slice(band));
            }
            let mut pieces = band.chunks_exact(rows.len()).enumerate();
            pieces.try_for_each(|(column, piece)| {
                write_at(file, at(column * self.all_rows + first), bytemuck::cast_slice(piece))
            })
        })
    }
}

fn sized(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(length), 0.0);
    &mut buffer[..length]
}

fn write_at(file: &mut File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

/// Writes each of the block's `columns` to `target`, `stride` apart. Sixteen rows at a time fill a cache line there.
fn transpose(block: &[f32], columns: usize, target: &mut [f32], stride: usize) {
    for (group, rows) in block.chunks(16 * columns).enumerate() {
        let count = rows.len() / columns;
        for column in 0..columns {
            let line = &mut target[column * stride + 16 * group..][..count];
            line.iter_mut().zip(rows.chunks_exact(columns)).for_each(|(value, row)| *value = row[column]);
        }
    }
}
