//! Entities from tags, as seqeval's default mode finds them. That mode follows the CoNLL evaluation script.

use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entity<'a> {
    pub first_word: usize,
    pub last_word: usize,
    pub kind: &'a str,
}

pub fn find<'a>(tags: &[&'a str]) -> BTreeSet<Entity<'a>> {
    let mut entities = BTreeSet::new();
    let (mut previous, mut first_word) = (Tag::parse("O"), 0);
    // A last "O" closes an entity that reaches the end.
    for (word, tag) in tags.iter().copied().chain(["O"]).map(Tag::parse).enumerate() {
        if previous.ends_before(tag) {
            entities.insert(Entity { first_word, last_word: word - 1, kind: previous.kind });
        }
        if tag.starts_after(previous) {
            first_word = word;
        }
        previous = tag;
    }
    entities
}

#[derive(Clone, Copy)]
struct Tag<'a> {
    /// B begins an entity, I is inside one, E ends one, S is one of a single word, and O is outside.
    prefix: char,
    kind: &'a str,
}

impl<'a> Tag<'a> {
    /// The first letter is the prefix whatever follows it, so `B`, `B_PER` and `B-PER` all begin an entity.
    fn parse(tag: &'a str) -> Self {
        let mut letters = tag.chars();
        let prefix = letters.next().unwrap_or('O');
        let rest = letters.as_str();
        let kind = rest.split_once('-').map_or(rest, |(_, kind)| kind);
        Self { prefix, kind: if kind.is_empty() { "_" } else { kind } }
    }

    fn is_outside(self) -> bool {
        matches!(self.prefix, 'O' | '.')
    }

    fn ends_before(self, next: Self) -> bool {
        let by_prefixes = matches!((self.prefix, next.prefix), ('E' | 'S', _) | ('B' | 'I', 'B' | 'S' | 'O'));
        by_prefixes || (!self.is_outside() && self.kind != next.kind)
    }

    fn starts_after(self, previous: Self) -> bool {
        let by_prefixes = matches!((previous.prefix, self.prefix), (_, 'B' | 'S') | ('E' | 'S' | 'O', 'E' | 'I'));
        by_prefixes || (!self.is_outside() && self.kind != previous.kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(tags: &str) -> Vec<(usize, usize, &str)> {
        let tags: Vec<_> = tags.split(' ').collect();
        find(&tags).into_iter().map(|entity| (entity.first_word, entity.last_word, entity.kind)).collect()
    }

    #[test]
    fn an_entity_ends_at_a_gap_a_new_start_or_another_kind() {
        assert_eq!(
            spans("B-PER I-PER B-PER I-LOC O I-LOC E-LOC I-LOC"),
            [(0, 1, "PER"), (2, 2, "PER"), (3, 3, "LOC"), (5, 6, "LOC"), (7, 7, "LOC")]
        );
    }

    /// The values are those of seqeval 1.2.2's `get_entities`.
    #[test]
    fn the_first_letter_is_the_prefix() {
        assert_eq!(spans("B I I O I B"), [(0, 2, "_"), (4, 4, "_"), (5, 5, "_")]);
        assert_eq!(spans("B_X I_X I_Y"), [(0, 1, "_X"), (2, 2, "_Y")]);
        assert_eq!(spans("S-A S-A B-A-B E-A-B"), [(0, 0, "A"), (1, 1, "A"), (2, 3, "A-B")]);
        assert_eq!(spans("PER PER O LOC"), [(0, 1, "ER"), (3, 3, "OC")]);
        assert_eq!(spans("B-A L-A U-A"), [(0, 2, "A")]);
    }
}
