//! Entities from tags in the IOB and IOBES schemes.

use std::collections::BTreeSet;

/// Each entity's first word, last word and kind.
pub fn of<'a>(tags: &[&'a str]) -> BTreeSet<(usize, usize, &'a str)> {
    let mut entities: Vec<(usize, usize, &str)> = Vec::new();
    let mut is_open = false;
    for (at, tag) in tags.iter().enumerate() {
        let (mark, kind) = tag.split_once('-').filter(|(mark, _)| mark.len() == 1).unwrap_or(("I", tag));
        match entities.last_mut() {
            _ if *tag == "O" => {}
            Some(last) if is_open && last.2 == kind && ["I", "E", "L"].contains(&mark) => last.1 = at,
            _ => entities.push((at, at, kind)),
        }
        is_open = *tag != "O" && ["B", "I"].contains(&mark);
    }
    entities.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entity_ends_at_a_gap_a_new_start_or_another_kind() {
        let found = of(&["B-PER", "I-PER", "B-PER", "I-LOC", "O", "I-LOC", "E-LOC", "I-LOC"]);
        assert_eq!(Vec::from_iter(found), [(0, 1, "PER"), (2, 2, "PER"), (3, 3, "LOC"), (5, 6, "LOC"), (7, 7, "LOC")]);
    }
}
