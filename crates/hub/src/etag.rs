//! The tag by which the Hub names a file's content. It is the name of the file's blob in the cache, and usually its hash.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::names;

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// Safe to use as a file's name.
pub struct Etag(String);

impl Etag {
    /// From a header's value or a blob's name.
    pub fn parse(text: &str) -> Option<Self> {
        let tag = text.trim_start_matches("W/").trim_matches('"');
        names::is_file_name(tag).then(|| Self(tag.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A mirror may make up tags of its own.
    pub fn is_hash(&self) -> bool {
        [SHA1_DIGITS, SHA256_DIGITS].contains(&self.0.len()) && self.0.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// Whether the file has this hash. Any file matches a tag that is no hash.
    pub fn matches(&self, path: &Path) -> io::Result<bool> {
        if !self.is_hash() {
            return Ok(true);
        }
        // The Hub gives the plain SHA-256 of a large file, and Git's id of any other, which hashes a header first. Git
        // repositories come with either hash, and some mirrors give a plain SHA-1. The likelier form goes first.
        let git_header = format!("blob {}\0", path.metadata()?.len());
        if self.0.len() == SHA256_DIGITS {
            Ok(self.is_hash_of::<Sha256>("", path)? || self.is_hash_of::<Sha256>(&git_header, path)?)
        } else {
            Ok(self.is_hash_of::<Sha1>(&git_header, path)? || self.is_hash_of::<Sha1>("", path)?)
        }
    }

    fn is_hash_of<Hasher: Digest>(&self, header: &str, path: &Path) -> io::Result<bool> {
        let mut hasher = Hasher::new_with_prefix(header);
        let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
        while !file.fill_buf()?.is_empty() {
            hasher.update(file.buffer());
            file.consume(file.buffer().len());
        }
        let digits: String = hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digits.eq_ignore_ascii_case(&self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_hash_matches_only_its_own_content() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for tag in [
            "\"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad\"",
            "W/\"f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f\"",
            "c1cf6e465077930e88dc5136641d402f72a229ddd996f627d60e9639eaba35a6",
            "a9993e364706816aba3e25717850c26c9cd0d89d",
        ] {
            for (content, is_right) in [("abc", true), ("abd", false)] {
                std::fs::write(&file, content).unwrap();
                assert_eq!(Etag::parse(tag).unwrap().matches(file.path()).unwrap(), is_right, "{tag}");
            }
        }
    }
}
