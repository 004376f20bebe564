//! Lists the parameters and buffers of a TorchScript archive, or of tch's `.ot` file, which is one too.
//!
//! An archive is a zip file. `data.pkl` holds the tree of modules, and `data/KEY` the bytes of each storage. libtorch
//! does not compress those, so nearly every tensor is read from where it lies, like one in a safetensors file.

mod unpickle;

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use lockstep_error::{Error, Result};
use ndarray::{ArrayView, IxDyn, ShapeBuilder};
use zip::{CompressionMethod, ZipArchive};

use crate::format::{damaged, open_zip};
use crate::pickle;
use crate::weights::{Data, Element, Stored};
use unpickle::{Id, Object, Pickle, unpickle};

const MAX_PICKLE_BYTES: u64 = 100_000_000;
/// For a tensor that has to be gathered in memory.
const MAX_TENSOR_BYTES: u64 = 10 << 30;
/// These two end the walk through a pickle whose objects contain themselves, or each other many times over.
const MAX_ATTRIBUTES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;

/// A tensor as a view of a storage. All is counted in elements.
pub struct View {
    archive: Arc<Path>,
    /// The storage's name in the zip file.
    entry: String,
    element: Element,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

struct Archive {
    path: Arc<Path>,
    zip: ZipArchive<BufReader<File>>,
    /// The one folder that holds everything, with its slash.
    root: String,
}

/// Tensors are named by the attributes that lead to them, joined with dots.
pub fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let mut archive = Archive::open(path)?;
    let bytes = read_entry(&mut archive.zip, path, &format!("{}data.pkl", archive.root), MAX_PICKLE_BYTES)?;
    let pickle = unpickle(&bytes).map_err(|problem| damaged(path, problem))?;

    let mut tensors = Vec::new();
    for (name, arguments) in find_tensors(&pickle).map_err(|problem| pickle::explain(path, &problem))? {
        let view = archive.view(&pickle, arguments).ok_or_else(|| damaged(path, format!("{name} is no tensor")))?;
        // tch writes `|` for the dots in a name, since libtorch allows none.
        tensors.push((name.replace('|', "."), archive.locate(view)?));
    }
    Ok(tensors)
}

/// Each tensor's name, and the arguments that it would be rebuilt from.
fn find_tensors(pickle: &Pickle<'_>) -> Result<Vec<(String, Id)>, String> {
    let mut tensors = Vec::new();
    let mut pending = vec![(String::new(), pickle.root)];
    let mut visited = 0;
    while let Some((name, id)) = pending.pop() {
        visited += 1;
        if visited + pending.len() > MAX_ATTRIBUTES || name.len() > MAX_NAME_BYTES {
            return Err(format!("it has over {MAX_ATTRIBUTES} attributes, or a name of over {MAX_NAME_BYTES} bytes"));
        }
        let inner = |key: &str| if name.is_empty() { key.to_owned() } else { format!("{name}.{key}") };
        match &pickle.objects[id] {
            Object::Instance { state } => pending.push((name, *state)),
            Object::Sequence(items) => {
                for (index, item) in items.iter().enumerate().filter(|(_, item)| may_hold_tensors(pickle, **item)) {
                    pending.push((inner(&index.to_string()), *item));
                }
            }
            Object::Dict(entries) => {
                for &[key, value] in entries.as_chunks().0.iter().filter(|[_, value]| may_hold_tensors(pickle, *value))
                {
                    match pickle.objects[key] {
                        Object::Text(key) if key.len() <= MAX_NAME_BYTES => pending.push((inner(key), value)),
                        Object::Int(key) => pending.push((inner(&key.to_string()), value)),
                        _ => pending.push((inner("?"), value)),
                    }
                }
            }
            Object::Call { function, arguments } => match pickle.objects[*function] {
                Object::Text("_rebuild_tensor_v2") => tensors.push((name, *arguments)),
                Object::Text(function) if function.starts_with("_rebuild") => {
                    return Err(format!("{name} is made by {function}"));
                }
                // Lists and dicts come wrapped in a call that gives them their type.
                _ => pending.extend(sequence(pickle, *arguments).and_then(<[Id]>::first).map(|first| (name, *first))),
            },
            Object::Int(_) | Object::Text(_) | Object::Other => {}
        }
    }
    Ok(tensors)
}

fn may_hold_tensors(pickle: &Pickle<'_>, id: Id) -> bool {
    !matches!(pickle.objects[id], Object::Int(_) | Object::Text(_) | Object::Other)
}

fn sequence<'p>(pickle: &'p Pickle<'_>, id: Id) -> Option<&'p [Id]> {
    match &pickle.objects[id] {
        Object::Sequence(items) => Some(items),
        _ => None,
    }
}

impl Archive {
    fn open(path: &Path) -> Result<Self> {
        let mut zip = open_zip(path)?;
        let root = zip.file_names().flatten().find_map(|name| name.strip_suffix("constants.pkl").map(String::from));
        let root = root.ok_or_else(|| damaged(path, "it has no constants.pkl"))?;
        let byte_order = format!("{root}byteorder");
        if zip.index_for_name(&byte_order).is_some() && read_entry(&mut zip, path, &byte_order, 16)? != b"little" {
            return Err(Error::input(format!("{} was saved on a big-endian machine", path.display()))
                .with_hint("load it with PyTorch, and save its state dict with safetensors"));
        }
        Ok(Self { path: path.into(), zip, root })
    }

    /// From the arguments of `_rebuild_tensor_v2`.
    fn view(&self, pickle: &Pickle<'_>, arguments: Id) -> Option<View> {
        let text = |id: Id| if let Object::Text(text) = pickle.objects[id] { Some(text) } else { None };
        let size = |id: Id| if let Object::Int(size) = pickle.objects[id] { size.try_into().ok() } else { None };
        let sizes = |id: Id| sequence(pickle, id)?.iter().map(|id| size(*id)).collect::<Option<Vec<usize>>>();

        let &[storage, offset, shape, strides, ..] = sequence(pickle, arguments)? else { return None };
        let &[_tag, class, key, ..] = sequence(pickle, storage)? else { return None };
        let element = match text(class)?.strip_suffix("Storage")? {
            "Half" => Element::F16,
            "BFloat16" => Element::Bf16,
            "Float" => Element::F32,
            "Double" => Element::F64,
            other => Element::Other(other.to_lowercase()),
        };
        let entry = format!("{}data/{}", self.root, text(key)?);
        let (offset, shape, strides) = (size(offset)?, sizes(shape)?, sizes(strides)?);
        (shape.len() == strides.len()).then(|| View {
            archive: self.path.clone(),
            entry,
            element,
            offset,
            shape,
            strides,
        })
    }

    /// Finds a view's storage, and checks that the view stays inside it.
    fn locate(&mut self, view: View) -> Result<Stored> {
        let broken = |problem: &dyn std::fmt::Display| damaged(&self.path, format!("{}: {problem}", view.entry));
        let storage = self.zip.by_name(&view.entry).map_err(|cause| broken(&cause))?;
        let Some(extent) = view.extent() else { return Err(broken(&"a tensor's size overflows")) };
        let mut start = None;
        if let Some(size) = view.element.size() {
            if extent as u64 > storage.size() / size as u64 {
                return Err(broken(&"a tensor has more elements than its storage"));
            }
            if view.is_contiguous() && storage.compression() == CompressionMethod::Stored {
                start = storage.data_start().map(|start| start + (view.offset * size) as u64);
            }
        }
        let (shape, element) = (view.shape.clone(), view.element.clone());
        let data = match start {
            Some(offset) => Data::File { path: self.path.clone(), offset },
            None => Data::Archived(Arc::new(view)),
        };
        Ok(Stored { shape, element, data })
    }
}

impl View {
    /// How many elements the storage must have. Nothing if that, or the tensor's own count, overflows.
    fn extent(&self) -> Option<usize> {
        let mut count = 1_usize;
        let mut last = self.offset;
        for (&length, &stride) in self.shape.iter().zip(&self.strides) {
            count = count.checked_mul(length)?;
            last = last.checked_add(length.saturating_sub(1).checked_mul(stride)?)?;
        }
        if count == 0 { Some(self.offset) } else { last.checked_add(1) }
    }

    fn is_contiguous(&self) -> bool {
        let mut expected = 1_usize;
        for (&length, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if length > 1 && stride != expected {
                return false;
            }
            expected = expected.saturating_mul(length);
        }
        true
    }

    /// The elements' bytes in row-major order.
    pub fn read(&self) -> Result<Vec<u8>> {
        let size = self.element.size().ok_or_else(|| self.element.no_weight())?;
        let count: usize = self.shape.iter().product();
        if count as u64 > MAX_TENSOR_BYTES / size as u64 {
            return Err(over_limit(&self.archive, &self.entry, MAX_TENSOR_BYTES));
        }
        let storage = read_entry(&mut open_zip(&self.archive)?, &self.archive, &self.entry, MAX_TENSOR_BYTES)?;
        let elements = storage.get(self.offset * size..).ok_or_else(|| damaged(&self.archive, &self.entry))?;

        // The bytes of an element are one more axis.
        let shape = [&self.shape[..], &[size]].concat();
        let strides: Vec<_> = self.strides.iter().map(|stride| stride.saturating_mul(size)).chain([1]).collect();
        let view = ArrayView::from_shape(IxDyn(&shape).strides(IxDyn(&strides)), elements);
        Ok(view.map_err(|cause| damaged(&self.archive, cause))?.iter().copied().collect())
    }
}

fn read_entry(zip: &mut ZipArchive<BufReader<File>>, path: &Path, name: &str, limit: u64) -> Result<Vec<u8>> {
    let entry = zip.by_name(name).map_err(|cause| damaged(path, format!("{name}: {cause}")))?;
    if entry.size() > limit {
        return Err(over_limit(path, name, limit));
    }
    let mut bytes = Vec::new();
    entry.take(limit).read_to_end(&mut bytes).map_err(|cause| damaged(path, format!("{name}: {cause}")))?;
    Ok(bytes)
}

fn over_limit(path: &Path, name: &str, limit: u64) -> Error {
    Error::input(format!("{name} in {} is over the limit of {limit} bytes", path.display()))
}
