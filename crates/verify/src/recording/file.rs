//! Writes a recording in the current format, and reads one in any.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Arrays, Axis, Meaning};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, View};
use serde_json::Value;

use super::{Header, RecordedOutput, Recording, Summary, v1};
use crate::cases::Input;

const VERSION: u64 = 2;
const METADATA_KEY: &str = "lockstep.recording";
/// For the heads of a cache and their size, from which an empty cache is made.
const MAX_CACHE_AXIS: usize = 1 << 16;

impl Recording {
    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        let given = self.take_given_inputs();
        let given: Vec<_> = given.iter().collect();
        let given_bytes: Vec<_> = given.iter().map(|(_, array)| View::data(array)).collect();
        let summaries: Vec<_> = self.summaries.iter().map(|summary| summary.to_array()).collect();
        let tables: Vec<_> = self.header.tables.iter().flat_map(|table| table.rows.iter().copied()).collect();
        let view = |dtype, shape, bytes| TensorView::new(dtype, shape, bytes).map_err(Error::environment);
        let mut tensors = vec![
            ("index", view(Dtype::U32, vec![self.indices.len()], bytemuck::cast_slice(&self.indices))?),
            ("value", view(Dtype::F32, vec![self.values.len()], bytemuck::cast_slice(&self.values))?),
            ("summary", view(Dtype::F32, vec![summaries.len(), 5], bytemuck::cast_slice(&summaries))?),
            ("table", view(Dtype::F32, vec![tables.len(), 2], bytemuck::cast_slice(&tables))?),
            ("samples", view(Dtype::U8, vec![self.chunks.len()], &self.chunks)?),
            ("decision", view(Dtype::F32, vec![self.decisions.len()], bytemuck::cast_slice(&self.decisions))?),
        ];
        for ((name, array), bytes) in given.iter().zip(&given_bytes) {
            tensors.push((name, view(View::dtype(array), Array::shape(array).into(), bytes)?));
        }
        let mut header = serde_json::to_value(&self.header).map_err(Error::environment)?;
        header["version"] = VERSION.into();
        let metadata = HashMap::from([(METADATA_KEY.into(), header.to_string())]);
        safetensors::serialize(tensors, Some(metadata)).map_err(Error::environment)
    }

    /// The user's own tensors, which are too large for the header, by their names in the file.
    fn take_given_inputs(&mut self) -> Arrays {
        let mut given = Arrays::new();
        for (number, recorded) in self.header.cases.iter_mut().enumerate() {
            recorded.case.others.retain(|name, input| {
                let Input::Given(array) = input else { return true };
                given.insert(format!("{}{name}", input_prefix(number)), array.clone());
                false
            });
        }
        given
    }

    /// Whether a file starts as a recording does.
    pub fn is_at(path: &Path) -> bool {
        let mut start = Vec::new();
        File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
            && String::from_utf8_lossy(&start).contains(METADATA_KEY)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|cause| Error::reading(path, cause))?;
        Self::parse(&bytes)
            .map_err(|error| error.within(path.display()).with_hint("make it again with `lockstep record`"))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
        let header = metadata.metadata().as_ref().and_then(|all| all.get(METADATA_KEY));
        let header: Value =
            serde_json::from_str(header.ok_or_else(|| damaged("it has no header"))?).map_err(damaged)?;
        let tensors = SafeTensors::deserialize(bytes).map_err(damaged)?;
        let recording = match header["version"].as_u64() {
            Some(1) => v1::migrate(header, &tensors)?,
            Some(VERSION) => Self::of_current_version(header, &tensors)?,
            _ => {
                return Err(Error::input(format!(
                    "the recording has format version {}, and this Lockstep reads up to {VERSION}; upgrade Lockstep",
                    header["version"]
                )));
            }
        };
        if recording.is_consistent() { Ok(recording) } else { Err(damaged("its header does not fit its tensors")) }
    }

    fn of_current_version(header: Value, tensors: &SafeTensors<'_>) -> Result<Self> {
        let mut header: Header = serde_json::from_value(header).map_err(damaged)?;
        let mut table_rows = elements::<[f32; 2]>(tensors, "table")?.into_iter();
        for table in &mut header.tables {
            table.rows = table_rows.by_ref().take(table.shape[0]).collect();
        }
        for (number, recorded) in header.cases.iter_mut().enumerate() {
            let prefix = input_prefix(number);
            for (name, view) in tensors.iter().filter_map(|(name, view)| Some((name.strip_prefix(&prefix)?, view))) {
                let array = lockstep_interface::safetensors::array(&view).map_err(damaged)?;
                recorded.case.others.insert(name.into(), Input::Given(array));
            }
        }
        let values: Vec<f32> = elements(tensors, "value")?;
        Ok(Self {
            header,
            indices: elements(tensors, "index")?,
            exact: values.iter().map(|&value| value.into()).collect(),
            values,
            summaries: elements(tensors, "summary")?.into_iter().map(Summary::from_array).collect(),
            chunks: elements_if_any(tensors, "samples")?,
            decisions: elements_if_any(tensors, "decision")?,
        })
    }

    /// Whether it is safe to replay, which one from a file may not be.
    fn is_consistent(&self) -> bool {
        let Header { interface, cases, tables, .. } = &self.header;
        let inputs = interface.stages.values().flat_map(|ports| &ports.inputs);
        let mut cache_axes = inputs.filter(|port| matches!(port.meaning, Meaning::Past(_))).flat_map(|port| &port.axes);
        self.values.len() == self.indices.len()
            && self.exact.len() == self.indices.len()
            && self.values.iter().all(|value| value.is_finite())
            && interface.outputs().next().is_some()
            && cache_axes.all(|axis| !matches!(axis, Axis::Fixed(length) if *length >= MAX_CACHE_AXIS))
            && tables.iter().all(|table| table.rows.len() == table.shape[0] && table.shape[1] > 0)
            && cases
                .iter()
                .all(|each| each.case.fits(interface) && each.outputs.iter().all(|output| self.holds(output)))
    }

    pub(super) fn holds(&self, output: &RecordedOutput) -> bool {
        let count = output.shape.iter().try_fold(1_usize, |count, &length| count.checked_mul(length));
        let is_inside = |&index: &u32| Some(index as usize) < count;
        self.indices.get(output.kept.clone()).is_some_and(|kept| kept.iter().all(is_inside))
            && self.summaries.get(output.summaries.clone()).is_some()
    }
}

fn input_prefix(case: usize) -> String {
    format!("input.{case}.")
}

pub fn elements<T: bytemuck::Pod>(tensors: &SafeTensors<'_>, name: &str) -> Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(tensors.tensor(name).map_err(damaged)?.data()))
}

fn elements_if_any<T: bytemuck::Pod>(tensors: &SafeTensors<'_>, name: &str) -> Result<Vec<T>> {
    if tensors.names().contains(&name) { elements(tensors, name) } else { Ok(Vec::new()) }
}

pub fn damaged(cause: impl Display) -> Error {
    Error::input(format!("the recording is cut short or damaged: {cause}"))
}
