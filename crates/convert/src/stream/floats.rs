//! Writes a tensor in fp32 or fp16, a band at a time, in bounded memory.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use half::f16;
use half::slice::HalfFloatSliceExt;
use lockstep_checkpoint::{Element, Reader, Stored, Weights};
use lockstep_error::{Error, Result};
use rayon::prelude::*;

use super::{with_file, write_at};
use crate::matrix::{CACHE_LINE, READ_AT_A_TIME, transpose};
use crate::payload::{Encoding, Payload, Slice};
use crate::unwritable;

/// Elements in a band of a matrix that is transposed. One that fits takes a single write.
pub const BAND: usize = 1 << 22;

/// One of a payload's sources, as a matrix.
pub struct FloatJob<'a> {
    payload: &'a Payload,
    source: &'a str,
    stored: &'a Stored,
    rows: usize,
    columns: usize,
    /// The rows of the sources before it.
    rows_above: usize,
    /// The rows of all the sources.
    all_rows: usize,
    file: &'a Path,
    /// Where in the file the payload goes, in bytes.
    offset: u64,
}

struct Buffers {
    block: Vec<f32>,
    band: Vec<f32>,
}

thread_local! {
    /// Fresh buffers would cost more in page faults than filling them does.
    static BUFFERS: RefCell<Buffers> = const { RefCell::new(Buffers { block: Vec::new(), band: Vec::new() }) };
}

impl<'a> FloatJob<'a> {
    pub fn for_each_source(
        payload: &'a Payload,
        weights: &'a Weights,
        file: &'a Path,
        offset: u64,
    ) -> Result<Vec<Self>> {
        // A scalar is a matrix of one element, and a tensor without elements has no rows.
        let columns = payload.shape.last().map_or(1, |&columns| columns.max(1));
        let all_rows = payload.shape.iter().product::<usize>() / columns;
        let (mut jobs, mut rows_above) = (Vec::new(), 0);
        for source in &payload.sources {
            let stored = weights.require(source)?;
            let rows = if payload.slice.is_some() { all_rows } else { stored.count() / columns };
            jobs.push(Self { payload, source, stored, rows, columns, rows_above, all_rows, file, offset });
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

    pub fn elements(&self) -> usize {
        self.rows * self.columns
    }

    pub fn run(&self) -> Result<()> {
        let Payload { slice, encoding, transposed, .. } = *self.payload;
        let stays_f32 = matches!(self.stored.element, Element::F32) && encoding == Encoding::F32;
        let keeps_its_bytes = stays_f32 && slice.is_none() && !transposed;
        if keeps_its_bytes && let Some((path, offset)) = self.stored.place() {
            return self.copy(path, offset, (size_of::<f32>() * self.stored.count()) as u64);
        }
        let reader = self.stored.reader()?;
        let band_elements = if transposed { BAND } else { 4 * READ_AT_A_TIME };
        let bands: Vec<_> = self.split(0..self.rows, band_elements).collect();
        bands.par_iter().try_for_each(|rows| BUFFERS.with_borrow_mut(|buffers| self.write_band(&reader, rows, buffers)))
    }

    /// File to file, which the kernel does without passing the bytes through this process.
    fn copy(&self, source: &Path, offset: u64, length: u64) -> Result<()> {
        let mut from = File::open(source).map_err(|cause| Error::reading(source, cause))?;
        from.seek(SeekFrom::Start(offset)).map_err(|cause| Error::reading(source, cause))?;
        let mut copied = 0;
        with_file(self.file, |to| {
            to.seek(SeekFrom::Start(self.offset + (size_of::<f32>() * self.rows_above * self.columns) as u64))?;
            copied = io::copy(&mut from.take(length), to)?;
            Ok(())
        })?;
        if copied == length { Ok(()) } else { Err(Error::reading(source, io::ErrorKind::UnexpectedEof.into())) }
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

    fn write_band(&self, reader: &Reader<'_>, rows: &Range<usize>, buffers: &mut Buffers) -> Result<()> {
        let Buffers { block, band } = buffers;
        let band = if self.payload.transposed {
            let band = sized(band, rows.len() * self.columns);
            for part in self.split(rows.clone(), READ_AT_A_TIME) {
                let block = self.read(reader, &part, block)?;
                transpose(block, self.columns, &mut band[part.start - rows.start..], rows.len());
            }
            band
        } else {
            self.read(reader, rows, band)?
        };

        if self.payload.encoding == Encoding::F32 {
            return self.write_rows(rows, band);
        }
        if overflows_f16(band) {
            return Err(Error::input(format!("{} has values beyond the range of fp16", self.source))
                .with_hint("leave out --dtype"));
        }
        let mut halves = vec![f16::ZERO; band.len()];
        halves.convert_from_f32_slice(band);
        self.write_rows(rows, &halves)
    }

    /// Writes what became of `rows`. Transposed, they are a piece of each of the result's rows.
    fn write_rows<T: bytemuck::Pod>(&self, rows: &Range<usize>, band: &[T]) -> Result<()> {
        let first = self.rows_above + rows.start;
        let at = |element: usize| self.offset + (element * size_of::<T>()) as u64;
        with_file(self.file, |file| {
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
