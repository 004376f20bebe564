//! Hashes the sources that decide what goes through the pipes and what the worker does with it. Two builds with the
//! same version number may still differ in those.

use std::hash::Hasher;
use std::{fs, io};

const FOLDERS: [&str; 4] = ["../graph/src", "../interface/src", "../torch/src", "src"];

fn main() -> io::Result<()> {
    let mut hasher = std::hash::DefaultHasher::new();
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
        hash_sources(folder.as_ref(), &mut hasher)?;
    }
    println!("cargo::rustc-env=LOCKSTEP_WIRE_SOURCES={:016x}", hasher.finish());
    Ok(())
}

fn hash_sources(folder: &std::path::Path, hasher: &mut impl Hasher) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_sources(&path, hasher)?;
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            hasher.write(&fs::read(path)?);
        }
    }
    Ok(())
}
