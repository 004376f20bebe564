//! Derives the cases from the model: few, seeded, and each there to show one kind of fault.

use lockstep_error::{Error, Result};
use lockstep_graph::{Task, names};
use lockstep_onnx::Value;
use lockstep_text::{Encoded, Text, Tokenizer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::CaseKind::{
    self, Batch, Cache, Chunks, Holes, LeftPadding, Longest, OneToken, Pairs, Plain, Positions, RightPadding,
};
use super::{Case, Row};
use crate::{Interface, Settings};

const SENTENCES: [&str; 8] = [
    "The night ferry left the harbour ten minutes late.",
    "Nobody enjoyed the soup.",
    "Zoë paid 4,50 € in Kraków; 東京 was далеко 🙂",
    "A wonderful, patient film about two old friends.",
    "Who repaired the bridge?",
    "Maria Okafor and her crew repaired it in March.",
    "Rain is expected.",
    "Add the flour slowly, then let the dough rest.",
];
/// Tokens that the reference generates, for the export to follow.
const GREEDY_STEPS: usize = 3;
/// The longest that users' rows may be where a model has no limit. Attention's memory grows with its square.
const MOST_TOKENS: usize = 8192;

/// Makes cases that fit a model and the axes that its export fixes.
pub struct Plan<'a> {
    pub(crate) interface: &'a Interface,
    pub(crate) tokenizer: Option<&'a Tokenizer>,
    pub(crate) settings: &'a Settings,
    /// Rows, choices and tokens, where the export fixes them.
    fixed: [Option<usize>; 3],
    /// The most tokens that a row can have.
    pub(crate) limit: usize,
    pad: u32,
    /// How many of the user's texts were cut.
    pub(crate) truncated: usize,
    pub(crate) cases: Vec<Case>,
}

impl<'a> Plan<'a> {
    /// `ids` is how the export declares `input_ids`.
    pub fn new(
        interface: &'a Interface,
        ids: Option<&Value>,
        tokenizer: Option<&'a Tokenizer>,
        settings: &'a Settings,
    ) -> Result<Self> {
        let facts = &interface.facts;
        let fixed = |axis| ids.and_then(|ids| ids.fixed(axis));
        let fixed =
            if interface.task == Task::MultipleChoice { [0, 1, 2].map(fixed) } else { [fixed(0), Some(1), fixed(1)] };
        let usable = facts.positions.unwrap_or(MOST_TOKENS).min(MOST_TOKENS);
        if fixed[2] > Some(usable) || fixed[0].unwrap_or(1).saturating_mul(fixed[1].unwrap_or(1)) > 1 << 12 {
            return Err(Error::input(format!(
                "the export fixes input_ids at a shape that cannot be checked; the limits are 4096 rows and {usable} tokens"
            )));
        }
        let limit = fixed[2].unwrap_or(tokenizer.and_then(Tokenizer::max_length).unwrap_or(usable).min(usable)).max(1);
        let pads = [facts.pad_token, tokenizer.and_then(Tokenizer::pad_id), tokenizer.and_then(Tokenizer::end_id)];
        let pad = pads.into_iter().flatten().find(|&id| (id as usize) < facts.vocabulary).unwrap_or(0);

        let mut plan = Self { interface, tokenizer, settings, fixed, limit, pad, truncated: 0, cases: Vec::new() };
        plan.add_built_in(&mut ChaCha8Rng::seed_from_u64(settings.seed))?;
        plan.add_users()?;
        Ok(plan)
    }

    pub(crate) fn allows(&self, kind: CaseKind) -> bool {
        self.settings.allows(kind)
    }

    fn add_built_in(&mut self, random: &mut ChaCha8Rng) -> Result<()> {
        let interface = self.interface;
        let mut text = |at: usize, pair: Option<usize>| self.sentence(at, pair, random);
        let [ferry, soup, foreign, film, rain, dough] = [0, 1, 2, 3, 6, 7].map(|at| text(at, None));
        let (ferry, soup, foreign, film, rain, dough, mut pair) =
            (ferry?, soup?, foreign?, film?, rain?, dough?, text(4, Some(5))?);
        // A tokenizer may give one segment where the model has two.
        if interface.facts.segments > 1 && !pair.token_type_ids.contains(&1) {
            let half = pair.len() / 2;
            pair.token_type_ids[half..].fill(1);
        }
        let even = |mut rows: Vec<Row>| {
            let length = rows.iter().map(Row::len).min().unwrap_or(1);
            rows.iter_mut().for_each(|row| row.truncate(length, &interface.facts));
            rows
        };
        let mut one = soup.clone();
        // The first is often special, with an id of zero.
        one.input_ids.rotate_left(soup.len() / 2);
        one.truncate(1, &interface.facts);

        self.add("a short text", Plain, vec![ferry.clone()], random);
        self.add("one token", OneToken, vec![one], random);
        self.add("several rows", Batch, even(vec![rain.clone(), film.clone()]), random);
        self.add("a pair", Pairs, vec![pair], random);
        self.add("right padding", RightPadding, vec![soup.clone(), foreign, dough.clone()], random);
        self.add("left padding", LeftPadding, vec![rain.clone(), film.clone(), soup.clone(), dough.clone()], random);

        let mut holed = even(vec![ferry, dough.clone(), film.clone()]);
        let length = holed[0].len();
        holed[0].attention_mask[length / 4..length / 2].fill(0);
        holed[1].attention_mask.iter_mut().take(length - 1).step_by(3).for_each(|real| *real = 0);
        holed[2].attention_mask.fill(0);
        self.add("masks with holes", Holes, holed, random);

        if interface.takes(names::POSITION_IDS) {
            let mut moved = even(vec![rain.clone(), soup.clone()]);
            for (row, stride) in moved.iter_mut().zip([1, 3]) {
                let start = random.random_range(1..=self.longest().div_ceil(2)) as i64;
                row.position_ids.iter_mut().for_each(|at| *at = (start + *at * stride) % self.longest() as i64);
            }
            self.add("explicit positions", Positions, moved, random);
        }
        if interface.task.generates() && self.fixed[2].is_none() {
            let prompts =
                if interface.task.has_cache() && self.allows(LeftPadding) { vec![film, soup] } else { vec![rain] };
            self.add("generation", Cache, prompts, random);
        }
        let longest = self.longest_row(dough, random);
        self.add("the longest", Longest, vec![longest], random);
        Ok(())
    }

    fn longest(&self) -> usize {
        self.fixed[2].unwrap_or(self.limit.min(self.settings.longest).max(1))
    }

    /// A built-in text. Without a tokenizer, random tokens stand in for it.
    fn sentence(&self, at: usize, pair: Option<usize>, random: &mut ChaCha8Rng) -> Result<Row> {
        let (facts, text) =
            (&self.interface.facts, Text { first: SENTENCES[at].into(), second: pair.map(|at| SENTENCES[at].into()) });
        let mut encoded = match self.tokenizer {
            Some(tokenizer) => tokenizer.encode(&text, None)?,
            None => Encoded::default(),
        };
        if encoded.ids.len() < 3 {
            encoded.ids = (0..2 + text.first.len() / 4).map(|_| self.any_token(random)).collect();
        }
        // A tokenizer may be larger than the table, and a sentence must not fail for that.
        encoded
            .ids
            .iter_mut()
            .filter(|id| **id as usize >= facts.vocabulary)
            .for_each(|id| *id = self.any_token(random));
        let mut row = Row::new(&encoded.ids, &encoded.type_ids, facts);
        row.truncate(self.longest(), facts);
        Ok(row)
    }

    /// Never one that a model treats specially.
    fn any_token(&self, random: &mut ChaCha8Rng) -> u32 {
        let draws = (0..8).map(|_| random.random_range(0..self.interface.facts.vocabulary.max(1) as u32));
        draws
            .reduce(
                |kept, next| {
                    if kept == self.pad || Some(kept) == self.interface.facts.required_token { next } else { kept }
                },
            )
            .unwrap_or(0)
    }

    /// A sentence, stretched with tokens from all over the vocabulary.
    fn longest_row(&self, mut row: Row, random: &mut ChaCha8Rng) -> Row {
        let (facts, length) = (&self.interface.facts, self.longest());
        self.stretch(&mut row, length, random);
        let last_id = facts.vocabulary as u32 - 1;
        if length > 8 && last_id != self.pad && Some(last_id) != facts.required_token {
            row.input_ids[length / 2] = last_id.into();
        }
        if facts.segments > 1 && self.allows(Pairs) {
            row.token_type_ids[length - length / 3..].fill(1);
        }
        if length > 8 && self.allows(Holes) {
            row.attention_mask[length - 5..length - 3].fill(0);
        }
        row
    }

    /// Puts random tokens before a row's last.
    fn stretch(&self, row: &mut Row, length: usize, random: &mut ChaCha8Rng) {
        let last = row.len() - 1;
        (row.len()..length).for_each(|_| row.push(self.any_token(random).into()));
        let end = row.len() - 1;
        row.input_ids.swap(last, end);
        row.position_ids.iter_mut().for_each(|at| *at %= self.limit.max(length) as i64);
    }

    fn add(&mut self, name: &str, kind: CaseKind, mut rows: Vec<Row>, random: &mut ChaCha8Rng) {
        if !self.allows(kind) {
            return;
        }
        let left = matches!(kind, LeftPadding | Cache);
        if let Some(length) = self.fixed[2].filter(|_| !matches!(kind, RightPadding | LeftPadding)) {
            rows.iter_mut().for_each(|row| self.stretch(row, length, random));
        }
        let choices = match self.fixed[1] {
            Some(choices) => choices,
            None if rows.len() == 4 => 2,
            None => rows.len(),
        };
        let cases = self.batches(name, kind, rows, choices, left);
        for mut case in cases {
            self.schedule(&mut case, random);
            self.cases.push(case);
        }
    }

    /// Pads the rows to one length, and splits or repeats them to fill the batches that the export takes.
    pub(crate) fn batches(
        &self,
        name: &str,
        kind: CaseKind,
        mut rows: Vec<Row>,
        choices: usize,
        left: bool,
    ) -> Vec<Case> {
        let length = self.fixed[2].or(rows.iter().map(Row::len).max()).unwrap_or(1);
        rows.iter_mut().for_each(|row| row.pad(length, self.pad, left));
        let size = self.batch_size().unwrap_or(rows.len().div_ceil(choices)).max(1) * choices;
        let start =
            self.interface.facts.decoder_start_token.filter(|&id| (id as usize) < self.interface.facts.vocabulary);
        let case = |part: &[Row]| {
            let rows: Vec<_> = part.iter().cycle().take(size).cloned().collect();
            let mut case = Case {
                name: name.into(),
                kind,
                text: None,
                rows,
                choices,
                targets: Vec::new(),
                steps: Vec::from_iter(Some(0..length)),
                greedy: 0,
            };
            if self.interface.has_encoder() {
                case.targets = vec![Row::new(&[start.unwrap_or(0)], &[], &self.interface.facts); size];
                case.steps[0] = 0..1;
            }
            case
        };
        rows.chunks(size).map(case).collect()
    }

    /// The only one that the export takes, if there is such.
    pub(crate) fn batch_size(&self) -> Option<usize> {
        self.fixed[0].or((!self.allows(Batch)).then_some(1))
    }

    pub(crate) fn fixed_choices(&self) -> Option<usize> {
        self.fixed[1]
    }

    /// Cuts a case into the steps that a cache is tried with.
    fn schedule(&self, case: &mut Case, random: &mut ChaCha8Rng) {
        let (interface, room) = (self.interface, self.interface.facts.positions.unwrap_or(MOST_TOKENS));
        if interface.has_encoder() {
            // Past the distances that have a position bucket each.
            let length = if case.kind == Longest {
                40
            } else if case.kind == Cache {
                7
            } else {
                2
            }
            .min(room);
            case.targets.iter_mut().for_each(|row| (1..length).for_each(|_| row.push(self.any_token(random).into())));
        }
        let length = case.targets.first().unwrap_or(&case.rows[0]).len();
        let tails: &[usize] = match case.kind {
            _ if !interface.task.has_cache() || (self.fixed[2].is_some() && !interface.has_encoder()) => &[],
            Cache if self.allows(Chunks) => &[4, 3],
            Cache | Longest | Holes => &[1],
            _ => &[],
        };
        let cuts: Vec<_> = [0]
            .into_iter()
            .chain(tails.iter().filter(|&&tail| tail < length).map(|tail| length - tail))
            .chain([length])
            .collect();
        case.steps = cuts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        case.greedy = if case.kind == Cache { GREEDY_STEPS.min(room.saturating_sub(length)) } else { 0 };
    }

    fn add_users(&mut self) -> Result<()> {
        for (at, text) in self.settings.texts.iter().enumerate() {
            let encoded = self.require_tokenizer()?.encode(&Text::single(text), Some(self.limit))?;
            self.truncated += usize::from(encoded.truncated);
            let row = self.row(&encoded).map_err(|error| error.within(format!("--text {text:?}")))?;
            let mut cases = self.batches(
                &format!("text {}", at + 1),
                CaseKind::Text,
                vec![row],
                self.fixed[1].unwrap_or(1),
                self.pads_left(),
            );
            cases.iter_mut().for_each(|case| case.text = Some(text.clone()));
            self.cases.extend(cases);
        }
        if let Some(case) = &self.settings.kept_case {
            if !case.is_sound(self.interface) {
                return Err(Error::input("the case that was passed does not fit this model"));
            }
            self.cases.push(Case { name: format!("kept: {}", case.name), kind: CaseKind::Text, ..case.clone() });
        }
        Ok(())
    }

    pub(crate) fn require_tokenizer(&self) -> Result<&'a Tokenizer> {
        self.tokenizer
            .ok_or_else(|| Error::input("texts need a tokenizer, and the model has none").with_hint("pass --tokenizer"))
    }

    /// A user's text.
    pub(crate) fn row(&self, encoded: &Encoded) -> Result<Row> {
        self.require_tokenizer()?.check_ids(&encoded.ids, self.interface.facts.vocabulary)?;
        if encoded.ids.is_empty() {
            return Err(Error::input("the text has no tokens"));
        }
        Ok(Row::new(&encoded.ids, &encoded.type_ids, &self.interface.facts))
    }

    /// The side on which users' rows are padded: the tokenizer's, unless that is switched off.
    pub(crate) fn pads_left(&self) -> bool {
        if self.tokenizer.is_some_and(Tokenizer::pads_left) {
            self.allows(LeftPadding)
        } else {
            !self.allows(RightPadding) && self.allows(LeftPadding)
        }
    }
}
