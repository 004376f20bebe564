//! Lists the tensors of a `torch.save` file. The reader builds no Python object, so no code in the file runs.

use std::path::Path;

use lockstep_error::{Error, Result};
use pytorch_reader::{DType, PytorchReader};

use crate::format::damaged;
use crate::weights::{Data, Element, Stored};

/// Tensors in nested dicts and lists are named by the keys that lead to them, joined with dots.
pub fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let tensors = PytorchReader::new(path).map_err(|cause| explain(path, &cause.to_string()))?.into_tensors();
    let tensors = tensors.into_iter().map(|(name, tensor)| {
        let element = match tensor.dtype() {
            DType::F16 => Element::F16,
            DType::BF16 => Element::Bf16,
            DType::F32 => Element::F32,
            DType::F64 => Element::F64,
            other => Element::Other(format!("{other:?}").to_lowercase()),
        };
        (name, Stored { shape: tensor.shape().into(), element, data: Data::Pickle { path: path.into(), tensor } })
    });
    Ok(tensors.collect())
}

/// Turns a reader's complaint into what the user can do about it.
pub fn explain(path: &Path, cause: &str) -> Error {
    let mentions = |words: &[&str]| words.iter().any(|word| cause.to_lowercase().contains(word));
    let refusal = |what| Error::input(format!("{} holds {what}, which cannot be read", path.display()));
    if mentions(&["qtensor", "quantized", "qint"]) {
        refusal("quantized tensors").with_hint("convert the original weights, with --dtype int8 for a small export")
    } else if mentions(&["sparse"]) {
        refusal("sparse tensors").with_hint("save them again after to_dense()")
    } else if mentions(&["dictionary"]) {
        refusal("something other than a dict or a module").with_hint("save model.state_dict() with torch.save")
    } else {
        damaged(path, cause)
    }
}
