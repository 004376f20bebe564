//! Streams weights from the checkpoint into their places in the file, in bounded memory.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use half::f16;
use half::slice::HalfFloatSliceExt;
use lockstep_checkpoint::{Element, Reader, Stored, Weights};
use lockstep_error::{Error, Result};
use lockstep_onnx::Placement;
use rayon::prelude::*;

use crate::payload::{Encoding, Payload, Slice, WeightInitializer};
use crate::unwritable;

/// Elements in a band of a matrix that is transposed. One that fits takes a single write.
const BAND: usize = 1 << 22;
/// Elements that are read at a time: few enough to stay in the cache.
const BLOCK: usize = 1 << 16;
/// With [`BAND`], this bounds memory. More threads would only wait for the disk.
const MAX_THREADS: usize = 8;
/// Floats in a line of the processor's cache.
const CACHE_LINE: usize = 16;

pub fn write_weights(initializers: &[WeightInitializer], weights: &Weights, placement: &Placement) -> Result<()> {
    let mut offsets = placement.offsets.iter().copied();
    let mut next_offset = || offsets.next().ok_or_else(|| unwritable("a weight has no place in the file"));
    let mut jobs = Vec::new();
    for initializer in initializers {
        let values = next_offset()?;
        let scales = if initializer.scales_name().is_some() { Some(next_offset()?) } else { None };
        let target = Target { file: &placement.file, values, scales };
        jobs.extend(WeightJob::for_each_source(&initializer.payload, weights, target)?);
    }
    let (large, small): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| job.rows * job.columns > BAND);
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(Error::environment)?;
    // A pickle's tensor is read whole, so large ones take turns.
    let (large, small) =
        pool.join(|| large.iter().try_for_each(WeightJob::run), || small.par_iter().try_for_each(WeightJob::run));
    large.and(small)
}

/// Where in the file a payload goes, in bytes.
#[derive(Clone, Copy)]
struct Target<'a> {
    file: &'a Path,
    values: u64,
    scales: Option<u64>,
}

/// One of a payload's sources, as a matrix.
struct WeightJob<'a> {
    payload: &'a Payload,
    source: &'a str,
    stored: &'a Stored,
    rows: usize,
    columns: usize,
    /// The rows of the sources before it.
    rows_above: usize,
    /// The rows of all the sources.
    all_rows: usize,
    target: Target<'a>,
}

struct Buffers {
    block: Vec<f32>,
    band: Vec<f32>,
}

thread_local! {
    /// Fresh buffers would cost more in page faults than filling them does.
    static BUFFERS: RefCell<Buffers> = const { RefCell::new(Buffers { block: Vec::new(), band: Vec::new() }) };
}

impl<'a> WeightJob<'a> {
    fn for_each_source(payload: &'a Payload, weights: &'a Weights, target: Target<'a>) -> Result<Vec<Self>> {
        // A scalar is a matrix of one element, and a tensor without elements has no rows.
        let columns = payload.shape.last().map_or(1, |&columns| columns.max(1));
        let all_rows = payload.shape.iter().product::<usize>() / columns;
        let (mut jobs, mut rows_above) = (Vec::new(), 0);
        for source in &payload.sources {
            let stored = weights.require(source)?;
            let rows = if payload.slice.is_some() { all_rows } else { stored.count() / columns };
            jobs.push(Self { payload, source, stored, rows, columns, rows_above, all_rows, target });
            rows_above += rows;
        }
        if rows_above != all_rows {
            return Err(unwritable(format!(
                "{} does not have the shape {:?}",
                payload.preferred_name(),
                payload.shape
            )));
        }
        Ok(jobs)
    }

    fn run(&self) -> Result<()> {
        let Payload { slice, encoding, transposed, .. } = *self.payload;
        let stays_f32 = matches!(self.stored.element, Element::F32) && encoding == Encoding::F32;
        let keeps_its_bytes = stays_f32 && slice.is_none() && !transposed;
        if keeps_its_bytes && let Some((path, offset)) = self.stored.place() {
            return self.copy(path, offset, (size_of::<f32>() * self.stored.count()) as u64);
        }
        let reader = self.stored.reader()?;
        let scales = self.write_scales(&reader)?;
        let band_elements = if transposed { BAND } else { 4 * BLOCK };
        let bands: Vec<_> = self.split(0..self.rows, band_elements).collect();
        bands
            .par_iter()
            .try_for_each(|rows| BUFFERS.with_borrow_mut(|buffers| self.write_band(&reader, rows, &scales, buffers)))
    }

    /// File to file, which the kernel does without passing the bytes through this process.
    fn copy(&self, source: &Path, offset: u64, length: u64) -> Result<()> {
        let mut from = File::open(source).map_err(|cause| Error::reading(source, cause))?;
        from.seek(SeekFrom::Start(offset)).map_err(|cause| Error::reading(source, cause))?;
        let mut copied = 0;
        self.write(|to| {
            to.seek(SeekFrom::Start(self.target.values + (size_of::<f32>() * self.rows_above * self.columns) as u64))?;
            copied = io::copy(&mut from.take(length), to)?;
            Ok(())
        })?;
        if copied == length { Ok(()) } else { Err(Error::reading(source, io::ErrorKind::UnexpectedEof.into())) }
    }

    fn write(&self, action: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let file = File::options().write(true).open(self.target.file);
        file.and_then(|mut file| action(&mut file)).map_err(|cause| Error::writing(self.target.file, cause))
    }

    /// Runs of whole rows with about `elements` each. Where there is room, their lengths fill cache lines.
    fn split(&self, rows: Range<usize>, elements: usize) -> impl Iterator<Item = Range<usize>> {
        let step =
            (elements / self.columns).max(1).next_multiple_of(if self.payload.transposed { CACHE_LINE } else { 1 });
        rows.clone().step_by(step).map(move |first| first..rows.end.min(first + step))
    }

    fn read<'b>(&self, reader: &Reader<'_>, rows: &Range<usize>, buffer: &'b mut Vec<f32>) -> Result<&'b mut [f32]> {
        let (first_row, first_column, stride) = match self.payload.slice {
            None => (0, 0, self.columns),
            Some(Slice { axis: 0, start }) => (start, 0, self.columns),
            Some(Slice { start, .. }) => (0, start, self.stored.count() / self.rows),
        };
        let block = sized(buffer, rows.len() * stride);
        reader.read((first_row + rows.start) * stride, block)?;
        if stride > self.columns {
            for row in 0..rows.len() {
                let from = row * stride + first_column;
                block.copy_within(from..from + self.columns, row * self.columns);
            }
        }
        Ok(&mut block[..rows.len() * self.columns])
    }

    /// Finds and writes each channel's scale. Floats have none.
    fn write_scales(&self, reader: &Reader<'_>) -> Result<Vec<f32>> {
        let Encoding::Int8 { limit, axis } = self.payload.encoding else { return Ok(Vec::new()) };
        let offset = self.target.scales.ok_or_else(|| unwritable("a weight's scales have no place in the file"))?;
        let channels = if axis == 0 { self.rows } else { self.columns };
        let (mut scales, mut buffer) = (vec![f32::MIN_POSITIVE; channels], Vec::new());
        for rows in self.split(0..self.rows, BLOCK) {
            let block = self.read(reader, &rows, &mut buffer)?;
            for (row, values) in rows.zip(block.chunks_exact(self.columns)) {
                let needed_scales = values.iter().map(|value| value.abs() / f32::from(limit));
                if axis == 0 {
                    scales[row] = needed_scales.fold(scales[row], f32::max);
                } else {
                    for (scale, needed) in scales.iter_mut().zip(needed_scales) {
                        *scale = scale.max(needed);
                    }
                }
            }
        }
        let offset = offset + (size_of::<f32>() * self.rows_above) as u64;
        self.write(|file| write_at(file, offset, bytemuck::cast_slice(&scales)))?;
        Ok(scales)
    }

    fn write_band(
        &self,
        reader: &Reader<'_>,
        rows: &Range<usize>,
        scales: &[f32],
        buffers: &mut Buffers,
    ) -> Result<()> {
        let Buffers { block, band } = buffers;
        let band = if self.payload.transposed {
            let band = sized(band, rows.len() * self.columns);
            for part in self.split(rows.clone(), BLOCK) {
                let block = self.read(reader, &part, block)?;
                self.divide_by_scales(block, &part, scales);
                transpose(block, self.columns, &mut band[part.start - rows.start..], rows.len());
            }
            band
        } else {
            let band = self.read(reader, rows, band)?;
            self.divide_by_scales(band, rows, scales);
            band
        };

        match self.payload.encoding {
            Encoding::F32 => self.write_rows(rows, band),
            Encoding::Int8 { .. } => {
                self.write_rows(rows, &band.iter().map(|value| value.round_ties_even() as i8).collect::<Vec<_>>())
            }
            Encoding::F16 if overflows_f16(band) => {
                Err(Error::input(format!("{} has values beyond the range of fp16", self.source))
                    .with_hint("leave out --dtype"))
            }
            Encoding::F16 => {
                let mut halves = vec![f16::ZERO; band.len()];
                halves.convert_from_f32_slice(band);
                self.write_rows(rows, &halves)
            }
        }
    }

    fn divide_by_scales(&self, values: &mut [f32], rows: &Range<usize>, scales: &[f32]) {
        let Encoding::Int8 { axis, .. } = self.payload.encoding else { return };
        for (row, values) in rows.clone().zip(values.chunks_exact_mut(self.columns)) {
            if axis == 0 {
                let scale = scales[row];
                for value in values {
                    *value /= scale;
                }
            } else {
                for (value, scale) in values.iter_mut().zip(scales) {
                    *value /= scale;
                }
            }
        }
    }

    /// Writes what became of `rows`. Transposed, they are a piece of each of the result's rows.
    fn write_rows<T: bytemuck::Pod>(&self, rows: &Range<usize>, band: &[T]) -> Result<()> {
        let first = self.rows_above + rows.start;
        let at = |element: usize| self.target.values + (element * size_of::<T>()) as u64;
        self.write(|file| {
            if !self.payload.transposed || rows.len() == self.all_rows {
                return write_at(file, at(first * self.columns), bytemuck::cast_slice(band));
            }
            for (column, piece) in band.chunks_exact(rows.len()).enumerate() {
                write_at(file, at(column * self.all_rows + first), bytemuck::cast_slice(piece))?;
            }
            Ok(())
        })
    }
}

/// It has no early exit, so that the compiler can vectorise it.
fn overflows_f16(values: &[f32]) -> bool {
    values.iter().fold(false, |overflows, value| overflows | (value.abs() > f16::MAX.to_f32()))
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
    for (group, rows) in block.chunks(CACHE_LINE * columns).enumerate() {
        let count = rows.len() / columns;
        for column in 0..columns {
            let line = &mut target[column * stride + CACHE_LINE * group..][..count];
            for (value, row) in line.iter_mut().zip(rows.chunks_exact(columns)) {
                *value = row[column];
            }
        }
    }
}
