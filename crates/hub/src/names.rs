//! Names from a server or a user, which become paths in the cache and parts of URLs only after these checks.

use std::path::{Component, Path};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED_IN_SEGMENT.remove(b'/');

/// Whether `name` can only mean an entry directly inside a folder.
pub fn is_file_name(name: &str) -> bool {
    let has_odd_character = name.contains(|each: char| each == '/' || each == '\\' || each.is_control());
    !has_odd_character && matches!(Path::new(name).components().next(), Some(Component::Normal(_)))
}

/// Whether `path`, with slashes, can only mean an entry somewhere below a folder.
pub fn is_relative_path(path: &str) -> bool {
    path.split('/').all(is_file_name)
}

/// As one segment of a URL's path, so that a revision such as `refs/pr/1` stays in one piece.
pub fn url_segment(name: &str) -> String {
    utf8_percent_encode(name, ESCAPED_IN_SEGMENT).to_string()
}

pub fn url_path(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED_IN_PATH).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_that_stay_below_a_folder_pass() {
        for path in ["config.json", "1_Pooling/config.json", ".gitattributes", "a b/..c"] {
            assert!(is_relative_path(path), "{path}");
        }
        for path in ["", ".", "..", "../a", "a/../../b", "/a", "a//b", "a/", "..\\a", "a\0", "a\n"] {
            assert!(!is_relative_path(path), "{path}");
        }
    }

    #[test]
    fn a_name_cannot_change_the_rest_of_a_url() {
        assert_eq!(url_segment("refs/pr/1"), "refs%2Fpr%2F1");
        assert_eq!(url_path("a b/c#d?e%.json"), "a%20b/c%23d%3Fe%25.json");
    }
}
