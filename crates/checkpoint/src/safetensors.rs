//! Lists the tensors of a safetensors file from its header.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use lockstep_error::{Error, Result};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::format::damaged;
use crate::weights::{Data, Element, Stored};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let unreadable = |cause| Error::reading(path, cause);
    let mut file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(unreadable)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES.min(size) {
        return Err(damaged(path, format!("its header claims {length} bytes, of at most {MAX_HEADER_BYTES}")));
    }
    let mut header = Vec::new();
    file.take(length).read_to_end(&mut header).map_err(unreadable)?;
    let header: Metadata = serde_json::from_slice(&header).map_err(|cause| damaged(path, cause))?;
    let start = 8 + length;
    let expected = start.saturating_add(header.data_len() as u64);
    if size != expected {
        return Err(damaged(path, format!("it has {size} bytes, and its header describes {expected}")));
    }

    let path: Arc<Path> = path.into();
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let element = match info.dtype {
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::F32 => Element::F32,
            Dtype::F64 => Element::F64,
            other => Element::Other(other.to_string().to_lowercase()),
        };
        let data = Data::File { path: path.clone(), offset: start + info.data_offsets.0 as u64 };
        (name, Stored { shape: info.shape.clone(), element, data })
    });
    Ok(tensors.collect())
}
