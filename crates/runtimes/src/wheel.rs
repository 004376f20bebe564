//! Checks a downloaded wheel against its pin, and takes a runtime's files out of it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use lockstep_error::{Error, Result};
use lockstep_progress::{Progress, ProgressUnit};
use sha2::{Digest, Sha256};
use zip::ZipArchive;
use zip::result::ZipResult;

use crate::platform::Package;

/// Unpacks the members of `package` from the file `wheel` into `folder`, if the file is the pinned one.
pub fn unpack(wheel: &Path, package: &Package, folder: &Path, progress: bool) -> Result<()> {
    let name = package.wheel;
    let not_pinned = |problem: String| {
        Error::environment(problem).with_hint("check that pip's index serves the wheel as it was published")
    };
    let actual = sha256(wheel).map_err(|cause| not_pinned(format!("cannot read {name} from pip: {cause}")))?;
    if actual != package.sha256 {
        return Err(not_pinned(format!("{name} has the SHA-256 {actual}, not the pinned {}", package.sha256)));
    }

    let bar = Progress::start(progress, name, ProgressUnit::Files);
    extract(wheel, package, folder, &bar)
        .map_err(|cause| Error::environment(format!("cannot unpack {name}: {cause}")))?;
    match package.members.iter().find(|member| !folder.join(member).exists()) {
        Some(member) => Err(not_pinned(format!("{name} has no {member}"))),
        None => Ok(()),
    }
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hasher = Sha256::new();
    while let chunk @ [_, ..] = file.fill_buf()? {
        hasher.update(chunk);
        let length = chunk.len();
        file.consume(length);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

fn extract(wheel: &Path, package: &Package, folder: &Path, bar: &Progress) -> ZipResult<()> {
    let mut archive = ZipArchive::new(BufReader::new(File::open(wheel)?))?;
    for index in 0..archive.len() {
        bar.update(index as u64, Some(archive.len() as u64));
        let mut entry = archive.by_index(index)?;
        let Some(name) = entry.enclosed_name() else { continue };
        let Ok(relative) = name.strip_prefix(package.root) else { continue };
        if entry.is_file() && package.members.iter().any(|member| relative.starts_with(member)) {
            let path = folder.join(relative);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            io::copy(&mut entry, &mut File::create(path)?)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tempfile::TempDir;
    use zip::ZipWriter;
    use zip::write::SimpleFileOptions;

    use super::*;

    /// Unpacks a tiny wheel into `out`, after `edit` has changed its pin.
    fn unpack_tiny(edit: impl FnOnce(&mut Package)) -> (TempDir, Result<()>) {
        let home = tempfile::tempdir().unwrap();
        let wheel = home.path().join("tiny.whl");
        let mut zip = ZipWriter::new(File::create(&wheel).unwrap());
        for name in ["tiny/include/a/b.h", "tiny/lib/cpu.so", "tiny/lib/cpu.so.debug", "other/lib/cpu.so"] {
            zip.start_file(name, SimpleFileOptions::default()).unwrap();
            zip.write_all(name.as_bytes()).unwrap();
        }
        zip.finish().unwrap();

        let sha256 = sha256(&wheel).unwrap().leak();
        let mut package = Package { wheel: "tiny.whl", sha256, root: "tiny", members: &["include", "lib/cpu.so"] };
        edit(&mut package);
        let result = unpack(&wheel, &package, &home.path().join("out"), false);
        (home, result)
    }

    #[test]
    fn only_the_members_are_unpacked() {
        let (home, result) = unpack_tiny(|_| {});
        result.unwrap();
        let read = |name| fs::read_to_string(home.path().join("out").join(name)).ok();
        assert_eq!(read("include/a/b.h").unwrap(), "tiny/include/a/b.h");
        assert_eq!(read("lib/cpu.so").unwrap(), "tiny/lib/cpu.so");
        assert_eq!(read("lib/cpu.so.debug"), None);
    }

    #[test]
    fn a_wheel_with_another_hash_is_not_unpacked() {
        let (home, result) = unpack_tiny(|package| package.sha256 = "00");
        assert!(result.unwrap_err().to_string().ends_with("not the pinned 00"));
        assert!(!home.path().join("out").exists());
    }

    #[test]
    fn a_missing_member_is_named() {
        let (_, result) = unpack_tiny(|package| package.members = &["lib/cpu.so", "lib/gone.so"]);
        assert_eq!(result.unwrap_err().to_string(), "tiny.whl has no lib/gone.so");
    }

    #[test]
    fn the_hash_is_sha256_in_hex() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "abc").unwrap();
        assert_eq!(sha256(file.path()).unwrap(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }
}
