//! Numbers and lists as a reader would write them.

use std::fmt::Display;

/// To two significant digits, and in powers of ten only where it has many zeros.
pub fn number(value: f64) -> String {
    with_digits(value, 2)
}

/// With at least `least` significant digits, and as many more as tell it from `bound`.
pub fn number_beside(value: f64, bound: f64, least: usize) -> String {
    let tells_apart = |&digits: &usize| value == bound || with_digits(value, digits) != with_digits(bound, digits);
    with_digits(value, (least..f64::DIGITS as usize).find(tells_apart).unwrap_or(least))
}

pub fn with_digits(value: f64, digits: usize) -> String {
    let rounded: f64 = format!("{value:.*e}", digits.saturating_sub(1)).parse().unwrap_or(value);
    if rounded == 0.0 || (1e-4..1e7).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}

/// Such as "1 sample" or "3 samples".
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as "a, b and c".
pub fn list(items: &[impl Display], conjunction: &str) -> String {
    let items: Vec<_> = items.iter().map(ToString::to_string).collect();
    match items.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} {conjunction} {last}", others.join(", ")),
        _ => items.concat(),
    }
}

/// The same of the first few, such as "a, b and 7 more".
pub fn short_list(items: &[String], most: usize) -> String {
    let (shown, more) = items.split_at(items.len().min(most));
    let more = (!more.is_empty()).then(|| format!("{} more", more.len()));
    list(&shown.iter().chain(&more).collect::<Vec<_>>(), "and")
}

/// Text with its control characters spelled out, so that it cannot steer a terminal or break a line.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|each| if each.is_control() { each.escape_default().collect() } else { vec![each] }).collect()
}

/// The same of its start.
pub fn excerpt(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => printable(&text[..end]) + "...",
        None => printable(text),
    }
}

/// Such as "67.6 MB".
pub fn file_size(bytes: u64) -> String {
    match bytes {
        ..1000 => format!("{bytes} B"),
        1000..1_000_000 => format!("{} kB", with_digits(bytes as f64 / 1e3, 3)),
        _ => format!("{} MB", with_digits(bytes as f64 / 1e6, 3)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_plain_unless_they_are_tiny() {
        assert_eq!(
            [0.8631, 17_345.0, 1e-4, 2.14e-7, 0.0, -0.5].map(number),
            ["0.86", "17000", "0.0001", "2.1e-7", "0", "-0.5"]
        );
    }

    #[test]
    fn a_value_never_looks_equal_to_a_bound_that_it_misses() {
        assert_eq!([0.849_996, 0.85, 0.905].map(|value| number_beside(value, 0.85, 4)), ["0.849996", "0.85", "0.905"]);
    }

    #[test]
    fn lists_and_counts_read_as_sentences() {
        assert_eq!([count(1, "sample"), count(0, "case")], ["1 sample", "0 cases"]);
        let names = ["a", "b", "c"].map(String::from);
        assert_eq!(
            [list(&names[..1], "or"), list(&names, "or"), short_list(&names, 1)],
            ["a", "a, b or c", "a and 2 more"]
        );
    }
}
