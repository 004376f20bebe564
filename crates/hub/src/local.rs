//! Tells a Hub id from a path, and a mistyped path from a model that the Hub keeps to itself.

use std::path::Path;

use lockstep_files::{folder_of, names_in};

/// Endings that show a name to be meant as a file, so that a typo in it is not sent to the Hub.
const FILE_ENDINGS: [&str; 9] = ["bin", "ckpt", "json", "onnx", "ot", "pt", "pth", "pytorch", "safetensors"];
/// How many edits a typo is from what was meant.
const MAX_TYPO: usize = 2;

/// Whether it has the form of one.
pub fn is_id(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    let is_file = name.rsplit_once('.').is_some_and(|(_, ending)| FILE_ENDINGS.contains(&ending));
    name.split('/').count() <= 2 && name.split('/').all(is_word) && !is_file
}

/// For a name that is not on this disk, where it looks meant as a path.
pub fn typo_hint(name: &str) -> Option<String> {
    let path = Path::new(name);
    let (folder, own) = (folder_of(path), path.file_name()?.to_string_lossy().to_lowercase());
    let distance = |other: &String| strsim::damerau_levenshtein(&own, &other.to_lowercase());
    let nearest = names_in(folder).into_iter().min_by_key(distance);
    match nearest.filter(|other| distance(other) <= MAX_TYPO.min(own.len() / 3)) {
        Some(other) => Some(format!("did you mean {}?", path.with_file_name(other).display())),
        None if folder != Path::new(".") && folder.is_dir() => {
            Some(format!("check the path: the folder {} is there, and has nothing of that name", folder.display()))
        }
        None => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_not_taken_for_hub_ids() {
        assert!(["gpt2", "Qwen/Qwen2.5-0.5B"].into_iter().all(is_id));
        assert!(!["", "./a", "/a", "a/", "a/b/c", "run/best.pt", "a b"].into_iter().any(is_id));
    }
}
