//! Tells what a weights file is from its content, whatever its extension.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_files::{LFS_POINTER, lfs_pointer};
use zip::ZipArchive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    /// What `torch.save` writes, zipped or not.
    Pickle,
    /// What libtorch writes: `torch.jit.save`, or tch's `.ot`.
    TorchScript,
    /// An adapter, merged into its base.
    Lora,
}

const RESAVE: &str = "load it with transformers and write it again with save_pretrained";

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "safetensors",
            Self::Pickle => "torch.save",
            Self::TorchScript => "TorchScript",
            Self::Lora => "LoRA adapter",
        }
    }

    pub(crate) fn of(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(32).read_to_end(&mut start));
        read.map_err(|cause| Error::reading(path, cause))?;
        match &start[..] {
            start if start.starts_with(LFS_POINTER.as_bytes()) => Err(lfs_pointer(path)),
            // An index stands for its shards, which are looked at in turn.
            _ if name.ends_with(".index.json") => Ok(Self::Safetensors),
            _ if name == "vocab.pt" || name.starts_with("zero_pp_rank") => {
                refusal_by_name(&name).map_or(Ok(Self::Pickle), Err)
            }
            [b'G', b'G', b'U', b'F', ..] => Err(gguf(&name)),
            [0x89, b'H', b'D', b'F', ..] => Err(foreign(&name, "a TensorFlow or Keras")),
            [b'P', b'K', 3, 4, ..] => Self::of_zip(path, &name),
            // The length of a header under 4 GiB, and then its JSON.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            // A pickle starts with its protocol's number.
            [0x80, 2..=5, ..] => Ok(Self::Pickle),
            _ => Err(refusal_by_name(&name).unwrap_or_else(|| {
                Error::input(format!("{} is not a safetensors, torch.save or TorchScript file", path.display()))
                    .with_hint("if it should be one, it is damaged: copy or download it again")
            })),
        }
    }

    fn of_zip(path: &Path, name: &str) -> Result<Self> {
        let archive = open_zip(path)?;
        let has = |entry: &str| archive.file_names().flatten().any(|name| name.ends_with(entry));
        match (has("data.pkl"), has("/constants.pkl")) {
            (true, true) => Ok(Self::TorchScript),
            (true, false) => Ok(Self::Pickle),
            _ if has(".h5") => Err(foreign(name, "a Keras")),
            _ => Err(Error::input(format!("{} is a zip file, but not one that PyTorch wrote", path.display()))
                .with_hint("unpack it, and pass the folder")),
        }
    }
}

pub fn open_zip(path: &Path) -> Result<ZipArchive<BufReader<File>>> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    ZipArchive::new(BufReader::new(file)).map_err(|cause| damaged(path, cause))
}

pub fn damaged(path: &Path, problem: impl std::fmt::Display) -> Error {
    Error::input(format!("{} is cut short or damaged: {problem}", path.display()))
        .with_hint("copy or download it again")
}

/// Why a file of this name cannot be read, if the name tells.
pub fn refusal_by_name(name: &str) -> Option<Error> {
    let ends = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    Some(if ends(&[".h5", ".keras", ".pb", ".tflite", ".ckpt.index", ".ckpt.meta"]) || name.contains(".data-0") {
        foreign(name, "a TensorFlow or Keras")
    } else if ends(&[".msgpack"]) {
        foreign(name, "a Flax")
    } else if ends(&[".gguf"]) {
        gguf(name)
    } else if ends(&[".onnx"]) {
        Error::input(format!("{name} is an ONNX file, where a PyTorch checkpoint is needed"))
            .with_hint("the model comes first on the command line, and the export second")
    } else if name.starts_with("zero_pp_rank") {
        Error::input(format!("{name} is one partition of a DeepSpeed ZeRO checkpoint"))
            .with_hint("join the partitions with the zero_to_fp32.py that DeepSpeed saved beside them")
    } else if name == "vocab.pt" {
        Error::input("vocab.pt is a torchtext vocabulary, which is neither weights nor a tokenizer that can be read")
            .with_hint("pass the weights file as MODEL, and a tokenizer.json with --tokenizer")
    } else {
        return None;
    })
}

fn foreign(name: &str, kind: &str) -> Error {
    Error::input(format!("{name} is {kind} file, and only PyTorch checkpoints are read")).with_hint(RESAVE)
}

fn gguf(name: &str) -> Error {
    Error::input(format!("{name} is a GGUF file, and only PyTorch checkpoints are read"))
        .with_hint("convert the checkpoint that it was made from")
}
