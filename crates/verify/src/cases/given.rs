//! The user's own inputs, from a safetensors or npz file.

use std::fs;
use std::io::{self, Cursor, Read};
use std::path::Path;

use half::f16;
use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Arrays, Interface, Meaning, names};
use ndarray::{ArcArray, IxDyn, ShapeBuilder};
use npyz::{DType, NpyFile, Order, TypeChar};

use super::declared::{Declared, DeclaredInput};
use super::seeded::MAX_ELEMENTS;

/// Of a file, and of all that an npz file unpacks to.
const MAX_BYTES: u64 = 4 * MAX_ELEMENTS as u64;
const FORMS: &str = "save a tensor for each input with safetensors' save_file, or with numpy.savez";

/// The inputs of one call.
#[derive(Clone, Debug)]
pub struct GivenTensors {
    /// The file's.
    pub name: String,
    pub arrays: Arrays,
}

impl GivenTensors {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = fs::File::open(path).and_then(|file| {
            if file.metadata()?.len() > MAX_BYTES {
                Err(too_large())
            } else {
                file.take(MAX_BYTES).read_to_end(&mut bytes)
            }
        });
        read.map_err(|cause| Error::reading(path, cause))?;
        let arrays = if bytes.starts_with(b"PK\x03\x04") {
            read_npz(&bytes).map_err(Error::input)
        } else {
            let file = safetensors::SafeTensors::deserialize(&bytes);
            let file = file
                .map_err(|cause| Error::input(format!("it is neither an npz nor a whole safetensors file: {cause}")));
            file.and_then(|file| lockstep_interface::safetensors::arrays(&file))
        };
        let arrays = arrays.map_err(|error| error.within(path.display()).with_hint(FORMS))?;
        Ok(Self { name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(), arrays })
    }

    /// Under the ports' names. The tokens may be left out where there are other inputs, and text then gives them.
    pub(super) fn for_ports(&self, interface: &Interface, declared: &Declared) -> Result<Self> {
        let inputs: Vec<&DeclaredInput> = interface.inputs().filter_map(|port| declared.input(&port.name)).collect();
        let all_names = inputs.iter().map(|input| input.value.name.as_str()).collect::<Vec<_>>().join(", ");
        let misfit = |problem: String| {
            Error::input(problem).within(&self.name).with_hint(format!("the export takes {all_names}"))
        };

        let (others, mut arrays) = (declared.others(interface), Arrays::new());
        for (key, array) in &self.arrays {
            let named =
                inputs.iter().find(|input| input.value.name == *key).or(inputs.iter().find(|input| input.name == *key));
            // numpy.savez numbers the arrays that it is given without names.
            let numbered = key.strip_prefix("arr_").and_then(|place| inputs.get(place.parse::<usize>().ok()?));
            let only = inputs.first().filter(|_| inputs.len() == 1 && self.arrays.len() == 1);
            // A tokenizer gives these whether or not the model takes them.
            if named.is_none()
                && [names::ATTENTION_MASK, names::TOKEN_TYPE_IDS].contains(&key.as_str())
                && only.is_none()
            {
                continue;
            }
            let input = named.or(numbered).or(only).ok_or_else(|| misfit(format!("there is no input {key}")))?;
            let is_of_text = others.iter().all(|other| other.name != input.name);
            if arrays.insert(input.name.clone(), fitted(array, input, is_of_text).map_err(misfit)?).is_some() {
                return Err(misfit(format!("{} is given twice", input.value.name)));
            }
        }

        let has_only_others =
            !others.is_empty() && arrays.keys().all(|name| others.iter().any(|other| other.name == *name));
        if let Some(missing) =
            (if has_only_others { &others } else { &inputs }).iter().find(|input| !arrays.contains_key(&input.name))
        {
            return Err(misfit(format!("it has no {}", missing.value.name)));
        }
        if let Some(ids) = arrays.get(names::INPUT_IDS).filter(|_| interface.takes(&Meaning::TokenIds)) {
            // It says which positions count, whether or not the model takes it.
            let all_real = Array::I64(ArcArray::ones(ids.shape()));
            arrays.entry(names::ATTENTION_MASK.into()).or_insert(all_real);
        }
        Ok(Self { name: self.name.clone(), arrays })
    }
}

/// In the kind of numbers that `input` takes. One that `is_of_text` is kept as integers, whatever the export declares.
fn fitted(array: &Array, input: &DeclaredInput, is_of_text: bool) -> Result<Array, String> {
    let (value, shape) = (&input.value, array.shape());
    let has_rank = value.axes.as_ref().is_none_or(|axes| axes.len() == shape.len());
    let has_lengths =
        shape.iter().enumerate().all(|(axis, &length)| value.fixed(axis).is_none_or(|fixed| fixed == length));
    if !has_rank || !has_lengths {
        return Err(format!("a tensor of the shape {shape:?} does not fit {value}"));
    }
    match array {
        _ if shape.contains(&0) => Err(format!("{} is empty", value.name)),
        _ if input.is_float() && array.to_f32().iter().any(|value| !value.is_finite()) => {
            Err(format!("{} holds NaN or infinity", value.name))
        }
        _ if input.is_float() && !is_of_text => Ok(Array::F32(array.to_f32())),
        Array::F32(_) | Array::F64(_)
            if input.is_float() && array.to_f64().iter().all(|value| value.fract() == 0.0) =>
        {
            Ok(Array::I64(array.to_f64().mapv(|value| value as i64).into_shared()))
        }
        Array::I64(_) => Ok(array.clone()),
        _ => Err(format!("floats do not fit {value}")),
    }
}

fn read_npz(bytes: &[u8]) -> io::Result<Arrays> {
    let (mut archive, mut arrays) = (zip::ZipArchive::new(Cursor::new(bytes))?, Arrays::new());
    let mut room = MAX_ELEMENTS as u64;
    for index in 0..archive.len() {
        let member = archive.by_index(index)?;
        let name = member.name()?.strip_suffix(".npy").map(String::from);
        let name = name.ok_or_else(|| io::Error::other("it is an archive, but not one of NumPy's"))?;
        let file = NpyFile::new(member)?;
        let count = file.shape().iter().try_fold(1_u64, |count, &length| count.checked_mul(length));
        room = count.and_then(|count| room.checked_sub(count)).ok_or_else(too_large)?;
        let array = read_npy(file).map_err(|cause| io::Error::other(format!("{name}: {cause}")))?;
        arrays.insert(name, array);
    }
    Ok(arrays)
}

fn read_npy(file: NpyFile<impl Read>) -> io::Result<Array> {
    fn read<S: npyz::Deserialize, T: Clone>(
        file: NpyFile<impl Read>,
        widen: impl Fn(S) -> T,
    ) -> io::Result<ArcArray<T, IxDyn>> {
        let shape: Vec<_> = file.shape().iter().map(|&length| length as usize).collect();
        let shape = IxDyn(&shape).set_f(file.order() == Order::Fortran);
        let array = ndarray::Array::from_shape_vec(shape, file.into_vec()?.into_iter().map(widen).collect());
        Ok(array.map_err(io::Error::other)?.as_standard_layout().to_shared())
    }
    let unreadable = || io::Error::other("it does not hold plain numbers");
    let DType::Plain(element) = file.dtype() else { return Err(unreadable()) };
    Ok(match (element.type_char(), element.size_field()) {
        (TypeChar::Float, 2) => Array::F32(read(file, f16::to_f32)?),
        (TypeChar::Float, 4) => Array::F32(read(file, |value: f32| value)?),
        (TypeChar::Float, 8) => Array::F64(read(file, |value: f64| value)?),
        (TypeChar::Int, 1) => Array::I64(read::<i8, _>(file, i64::from)?),
        (TypeChar::Int, 2) => Array::I64(read::<i16, _>(file, i64::from)?),
        (TypeChar::Int, 4) => Array::I64(read::<i32, _>(file, i64::from)?),
        (TypeChar::Int, 8) => Array::I64(read(file, |value: i64| value)?),
        (TypeChar::Uint, 1) => Array::I64(read::<u8, _>(file, i64::from)?),
        (TypeChar::Uint, 2) => Array::I64(read::<u16, _>(file, i64::from)?),
        (TypeChar::Uint, 4) => Array::I64(read::<u32, _>(file, i64::from)?),
        (TypeChar::Bool, _) => Array::I64(read::<bool, _>(file, i64::from)?),
        _ => return Err(unreadable()),
    })
}

fn too_large() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is over the limit of {} GiB", MAX_BYTES >> 30))
}
