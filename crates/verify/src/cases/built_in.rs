//! The built-in cases: few, seeded, and each there to show one kind of fault. `docs/verdict.md` lists them.

use lockstep_error::Result;
use lockstep_interface::{MIN_COLUMNS_FOR_ROWS, Meaning, Side, TokenRow};
use lockstep_text::{Encoded, Text};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Case, CaseKind, Plan, TokenCase};

const FERRY: &str = "The night ferry left the harbour ten minutes late.";
const SOUP: &str = "Nobody enjoyed the soup.";
const BEYOND_ASCII: &str = "Zoë paid 4,50 € in Kraków; 東京 was далеко 🙂";
const FILM: &str = "A wonderful, patient film about two old friends.";
const QUESTION: &str = "Who repaired the bridge?";
const ANSWER: &str = "Maria Okafor and her crew repaired it in March.";
const RAIN: &str = "Rain is expected.";
const DOUGH: &str = "Add the flour slowly, then let the dough rest.";

/// Past 32, the largest batch size that is common. Its rows are as short as they can be and still use a cache.
const LARGE_BATCH: [usize; 2] = [33, 2];
/// The length of each of several pairs.
const PAIR_TOKENS: usize = 6;
/// How long a padded row gets: on the side where the model is usually padded, and on the other.
const LONG_PADDING: usize = 160;
const OTHER_SIDES_PADDING: usize = 80;
/// The length of the short row beside a long one.
const RAGGED_TOKENS: usize = 8;
/// What a decoder after an encoder is fed before it generates: a prompt of three, a step and a chunk.
const GENERATION_TOKENS: usize = 7;
/// Tokens that the reference generates, for the export to follow.
const GREEDY_STEPS: usize = 3;

pub struct BuiltIn<'p> {
    plan: &'p Plan<'p>,
    random: ChaCha8Rng,
    cases: Vec<Case>,
}

/// How a case with a cache is cut into calls, after its prompt.
#[derive(Clone, Copy)]
enum Ending {
    Nothing,
    /// Its last token alone.
    Token,
    /// One token, then a chunk of three.
    TokenAndChunk,
}

/// A case before it is fitted to the export.
struct Draft {
    name: &'static str,
    kind: CaseKind,
    rows: Vec<TokenRow>,
    side: Side,
    /// How many tokens an encoder-decoder's decoder is fed.
    decoder_tokens: usize,
    ending: Ending,
}

impl Draft {
    fn new(name: &'static str, kind: CaseKind, rows: Vec<TokenRow>) -> Self {
        let side = if kind == CaseKind::LeftPadding { Side::Left } else { Side::Right };
        Self { name, kind, rows, side, decoder_tokens: 2, ending: Ending::Nothing }
    }
}

impl<'p> BuiltIn<'p> {
    pub fn cases(plan: &'p Plan<'p>) -> Result<Vec<Case>> {
        let mut all = Self::new(plan);
        all.add_unpadded()?;
        all.add_segments()?;
        all.add_padded()?;
        all.add_long_padding()?;
        all.add_for_each_branch()?;
        all.add_positions()?;
        all.add_generation()?;
        all.add_longest()?;
        Ok(all.cases)
    }

    /// The decoder's tokens for a case of `rows` whose encoder takes no text.
    pub fn decoder(plan: &'p Plan<'p>, kind: CaseKind, rows: usize) -> Result<TokenCase> {
        let mut tokens = TokenCase { has_encoder: true, ..TokenCase::new(None, plan.decoder_start(rows)?) };
        let draft = match kind {
            CaseKind::Longest => Draft {
                decoder_tokens: plan.longest(),
                ending: Ending::TokenAndChunk,
                ..Draft::new("", kind, Vec::new())
            },
            CaseKind::Cache => Draft {
                decoder_tokens: GENERATION_TOKENS,
                ending: Ending::TokenAndChunk,
                ..Draft::new("", kind, Vec::new())
            },
            _ => Draft { ending: Ending::Token, ..Draft::new("", kind, Vec::new()) },
        };
        Self::new(plan).schedule(&draft, &mut tokens)?;
        Ok(tokens)
    }

    fn new(plan: &'p Plan<'p>) -> Self {
        Self { plan, random: ChaCha8Rng::seed_from_u64(plan.settings.seed), cases: Vec::new() }
    }

    fn add_unpadded(&mut self) -> Result<()> {
        let short = self.sentences(&[FERRY])?;
        self.add(Draft::new("a short text", CaseKind::Plain, short))?;

        let mut one = self.sentence(Text::single(SOUP))?;
        // The first is often special, with an id of zero.
        let middle = one.len() / 2;
        one.input_ids.rotate_left(middle);
        self.truncate(&mut one, 1);
        self.add(Draft::new("one token", CaseKind::OneToken, vec![one]))?;

        let several = self.even_sentences(&[RAIN, FILM])?;
        self.add(Draft::new("several rows", CaseKind::Batch, several))?;

        if self.plan.fixed.rows.is_none() {
            // Rows of a fixed length cost far more, so there are only as many as it takes to pass 8.
            let [rows, tokens] = if self.plan.has_fixed_length() { [9, 2] } else { LARGE_BATCH };
            let rows = (0..rows).map(|_| self.random_row(tokens)).collect();
            self.add(Draft { ending: Ending::Token, ..Draft::new("a large batch", CaseKind::Batch, rows) })?;
        }
        Ok(())
    }

    fn add_segments(&mut self) -> Result<()> {
        let segments = self.plan.interface.facts.segments;
        let mut pair = self.sentence(Text::pair(QUESTION, ANSWER))?;
        // A tokenizer may give one segment where the model has two.
        if segments > 1 && !pair.token_type_ids.contains(&1) {
            let half = pair.len() / 2;
            pair.token_type_ids[half..].fill(1);
        }
        self.add(Draft::new("a pair", CaseKind::Pairs, vec![pair]))?;

        if segments > 1 {
            // Each row's second segment starts elsewhere, and four rows are two questions of two choices.
            let mut rows: Vec<_> = (0..4).map(|_| self.random_row(PAIR_TOKENS)).collect();
            for (place, row) in rows.iter_mut().enumerate() {
                row.token_type_ids = (0..row.len()).map(|at| i64::from(at > place)).collect();
            }
            // Pairs are served padded, too.
            for (row, (kind, side)) in
                rows.iter_mut().zip([(CaseKind::RightPadding, Side::Right), (CaseKind::LeftPadding, Side::Left)])
            {
                let length = row.len();
                if self.plan.allows(kind) && !self.plan.has_fixed_length() && length == PAIR_TOKENS {
                    self.truncate(row, length - 1);
                    row.pad(length, self.plan.pad_token, 0, side);
                }
            }
            self.add(Draft::new("several pairs", CaseKind::Pairs, rows))?;
        }
        if segments > 2 {
            let mut row = self.random_row(2 * segments);
            row.token_type_ids = (0..row.len()).map(|at| (at % segments) as i64).collect();
            self.add(Draft::new("every segment", CaseKind::Pairs, vec![row]))?;
        }
        Ok(())
    }

    fn add_padded(&mut self) -> Result<()> {
        let ragged = self.sentences(&[SOUP, BEYOND_ASCII, DOUGH])?;
        self.add(Draft::new("right padding", CaseKind::RightPadding, ragged))?;
        let ragged = self.sentences(&[RAIN, FILM, SOUP, DOUGH])?;
        self.add(Draft::new("left padding", CaseKind::LeftPadding, ragged))?;

        let mut rows = self.even_sentences(&[FERRY, DOUGH, FILM])?;
        let length = rows[0].len();
        rows[0].attention_mask[length / 4..length / 2].fill(0);
        for at in (0..length - 1).step_by(3) {
            rows[1].attention_mask[at] = 0;
        }
        rows[2].attention_mask.fill(0);
        self.add(Draft { ending: Ending::Token, ..Draft::new("gaps in the mask", CaseKind::Holes, rows) })
    }

    /// As when a service pads every text to one length. Where the length is fixed, the ragged rows already show this.
    fn add_long_padding(&mut self) -> Result<()> {
        if self.plan.has_fixed_length() {
            return Ok(());
        }
        let interface = self.plan.interface;
        let usual_side = if interface.task.generates() && !interface.has_encoder() { Side::Left } else { Side::Right };
        let sides = [
            ("long right padding", CaseKind::RightPadding, Side::Right),
            ("long left padding", CaseKind::LeftPadding, Side::Left),
        ];
        for (name, kind, side) in sides {
            // The shorter case has two rows, so that something is both long and batched.
            let (texts, mut length): (&[_], _) =
                if side == usual_side { (&[SOUP], LONG_PADDING) } else { (&[SOUP, FILM], OTHER_SIDES_PADDING) };
            let mut rows = self.sentences(texts)?;
            // Some padding is then too far from any real token to see one.
            for past_window in interface.facts.windows.iter().map(|window| window + rows[0].len() + 2) {
                if past_window <= self.plan.longest() {
                    length = length.max(past_window);
                }
            }
            for row in &mut rows {
                row.pad(length.min(self.plan.longest()), self.plan.pad_token, 0, side);
            }
            self.add(Draft::new(name, kind, rows))?;
        }
        Ok(())
    }

    /// An optimized export attends row by row in a long, ragged batch, and without a mask in an unpadded one. Each way
    /// is tried at the greatest length, and the first also at its least.
    fn add_for_each_branch(&mut self) -> Result<()> {
        let (plan, longest) = (self.plan, self.plan.longest());
        if !plan.settings.has_cases_for_each_branch {
            return Ok(());
        }
        let is_bidirectional = !plan.interface.task.generates() || plan.interface.has_encoder();
        if is_bidirectional && plan.allows(CaseKind::Holes) {
            let mut rows = self.sentences(&[FERRY])?;
            self.stretch(&mut rows[0], longest);
            self.add(Draft::new("the longest text without a gap", CaseKind::Longest, rows))?;
        }
        let never_loops = longest < MIN_COLUMNS_FOR_ROWS || (plan.interface.has_cache() && !is_bidirectional);
        if never_loops {
            return Ok(());
        }
        let long = if plan.allows(CaseKind::Longest) { longest } else { MIN_COLUMNS_FOR_ROWS };
        let sides = [
            ("a long row beside a short one", CaseKind::RightPadding, long),
            ("a long row beside a short one that is padded on the left", CaseKind::LeftPadding, MIN_COLUMNS_FOR_ROWS),
        ];
        for (name, kind, length) in sides {
            let mut rows = self.sentences(&[FILM, SOUP])?;
            self.stretch(&mut rows[0], length);
            if self.plan.allows(CaseKind::Holes) {
                rows[0].attention_mask[RAGGED_TOKENS..2 * RAGGED_TOKENS].fill(0);
            }
            self.truncate(&mut rows[1], RAGGED_TOKENS);
            self.add(Draft::new(name, kind, rows))?;
        }
        Ok(())
    }

    fn add_positions(&mut self) -> Result<()> {
        if !self.plan.interface.takes(&Meaning::PositionIds) {
            return Ok(());
        }
        let (mut rows, longest) = (self.even_sentences(&[RAIN, SOUP])?, self.plan.longest());
        for (row, stride) in rows.iter_mut().zip([1, 3]) {
            let start = self.random.random_range(1..=longest.div_ceil(2)) as i64;
            for position in &mut row.position_ids {
                *position = (start + *position * stride) % longest as i64;
            }
        }
        self.add(Draft::new("explicit positions", CaseKind::Positions, rows))?;

        let facts = &self.plan.interface.facts;
        let Some(first_long) = facts.long_positions_from.filter(|&first| Some(first) < facts.positions) else {
            return Ok(());
        };
        for (name, last) in [("the last short position", first_long - 1), ("the first long position", first_long)] {
            let mut row = self.sentence(Text::single(FERRY))?;
            for (back, position) in row.position_ids.iter_mut().rev().enumerate() {
                *position = last.saturating_sub(back) as i64;
            }
            self.add(Draft::new(name, CaseKind::Positions, vec![row]))?;
        }
        Ok(())
    }

    fn add_generation(&mut self) -> Result<()> {
        let interface = self.plan.interface;
        // What accompanies a text is made for one length.
        let is_accompanied = interface.inputs().any(|port| port.meaning.accompanies_text());
        if !interface.task.generates() || self.plan.has_fixed_length() || is_accompanied {
            return Ok(());
        }
        let is_batched = interface.has_cache() && self.plan.allows(CaseKind::LeftPadding);
        let prompts = self.sentences(if is_batched { &[FILM, SOUP] } else { &[RAIN] })?;
        let draft = Draft::new("generation", CaseKind::Cache, prompts);
        self.add(Draft { side: Side::Left, decoder_tokens: GENERATION_TOKENS, ending: Ending::TokenAndChunk, ..draft })
    }

    /// A sentence, stretched with tokens from all over the vocabulary.
    fn add_longest(&mut self) -> Result<()> {
        let (facts, length) = (&self.plan.interface.facts, self.plan.longest());
        let mut row = self.sentence(Text::single(DOUGH))?;
        let sentence = row.len();
        self.stretch(&mut row, length);

        // Special and added tokens, and the table's last row, take some of the random tokens' places.
        let mut rare = self.plan.tokenizer.map(|tokenizer| tokenizer.added_ids()).unwrap_or_default();
        rare.shuffle(&mut self.random);
        rare.insert(0, facts.vocabulary.saturating_sub(1) as u32);
        rare.retain(|&id| self.is_ordinary(id));
        // A decoder is often padded with its end token, which prompts hold too.
        if self.plan.interface.task.generates() && !self.plan.interface.has_encoder() {
            rare.insert(0, self.plan.pad_token);
        }
        for (place, id) in (sentence..length.saturating_sub(6)).step_by(2).zip(rare) {
            row.input_ids[place] = id.into();
        }
        if facts.segments > 1 && self.plan.allows(CaseKind::Pairs) {
            row.token_type_ids[length - length / 3..].fill(1);
        }
        if length > 8 && self.plan.allows(CaseKind::Holes) {
            row.attention_mask[length - 6..length - 4].fill(0);
        }
        let draft = Draft::new("the longest text", CaseKind::Longest, vec![row]);
        self.add(Draft { decoder_tokens: length, ending: Ending::TokenAndChunk, ..draft })
    }

    fn add(&mut self, mut draft: Draft) -> Result<()> {
        let plan = self.plan;
        if !plan.allows(draft.kind) {
            return Ok(());
        }
        let is_padded = matches!(draft.kind, CaseKind::RightPadding | CaseKind::LeftPadding);
        if let Some(length) = plan.fixed.tokens.filter(|_| !is_padded) {
            for row in &mut draft.rows {
                self.stretch(row, length);
            }
        }
        let min_tokens = plan.interface.facts.min_tokens.unwrap_or(0);
        if draft.rows.iter().all(|row| row.len() < min_tokens) {
            for row in &mut draft.rows {
                self.stretch(row, min_tokens);
            }
        }
        let choices = match (plan.fixed.choices, draft.rows.len()) {
            (Some(choices), _) => choices,
            // Several questions where the rows allow it.
            (None, 4) => 2,
            (None, rows) if rows > 4 && rows.is_multiple_of(3) => 3,
            (None, rows) => rows,
        };
        for mut tokens in plan.batches(std::mem::take(&mut draft.rows), choices, draft.side)? {
            self.schedule(&draft, &mut tokens)?;
            self.cases.push(Case::of_tokens(draft.name, draft.kind, tokens));
        }
        Ok(())
    }

    /// Gives a decoder its tokens, and cuts the case into the calls that a cache is tried with.
    fn schedule(&mut self, draft: &Draft, tokens: &mut TokenCase) -> Result<()> {
        let plan = self.plan;
        if plan.interface.has_encoder() {
            for _ in 1..draft.decoder_tokens.min(plan.room_after(0)) {
                let ids: Vec<i64> = tokens.batch.rows().iter().map(|_| self.any_token().into()).collect();
                tokens.batch.push(&ids)?;
            }
        }
        let length = tokens.batch.columns();
        let from_end: &[usize] = match draft.ending {
            _ if !plan.can_split() => &[],
            Ending::Nothing => &[],
            Ending::TokenAndChunk if plan.allows(CaseKind::Chunks) => &[4, 3],
            Ending::Token | Ending::TokenAndChunk => &[1],
        };
        tokens.split_at(&from_end.iter().map(|&tail| length.saturating_sub(tail)).collect::<Vec<_>>());
        if draft.kind == CaseKind::Cache {
            tokens.greedy_steps = GREEDY_STEPS.min(plan.room_after(length));
        }
        Ok(())
    }

    /// Without a tokenizer, random tokens stand in for the text.
    fn sentence(&mut self, text: Text) -> Result<TokenRow> {
        let mut encoded = match self.plan.tokenizer {
            Some(tokenizer) => tokenizer.encode(&text, None)?,
            None => Encoded::default(),
        };
        if encoded.ids.len() < 3 {
            encoded.ids = (0..2 + text.first.len() / 4).map(|_| self.any_token()).collect();
        }
        // A tokenizer may be larger than the table, and a sentence must not fail for that.
        for id in &mut encoded.ids {
            if *id as usize >= self.plan.interface.facts.vocabulary {
                *id = self.any_token();
            }
        }
        let mut row = self.plan.row(&encoded);
        self.truncate(&mut row, self.plan.longest());
        Ok(row)
    }

    fn sentences(&mut self, texts: &[&str]) -> Result<Vec<TokenRow>> {
        texts.iter().map(|&text| self.sentence(Text::single(text))).collect()
    }

    /// Cut to the length of the shortest.
    fn even_sentences(&mut self, texts: &[&str]) -> Result<Vec<TokenRow>> {
        let mut rows = self.sentences(texts)?;
        let length = rows.iter().map(TokenRow::len).fold(usize::MAX, usize::min);
        for row in &mut rows {
            self.truncate(row, length);
        }
        Ok(rows)
    }

    fn random_row(&mut self, length: usize) -> TokenRow {
        let ids: Vec<_> = (0..length).map(|_| self.any_token()).collect();
        let mut row = TokenRow::new(&ids, &[]);
        self.truncate(&mut row, self.plan.longest());
        row
    }

    /// A token that the model requires stays, as the last.
    fn truncate(&self, row: &mut TokenRow, length: usize) {
        row.truncate(length, self.plan.interface.facts.required_token);
    }

    /// Puts random tokens before a row's last.
    fn stretch(&mut self, row: &mut TokenRow, length: usize) {
        let last = row.len() - 1;
        while row.len() < length {
            row.push(self.any_token().into());
        }
        let end = row.len() - 1;
        row.input_ids.swap(last, end);
        for position in &mut row.position_ids {
            *position %= self.plan.limit.max(length) as i64;
        }
    }

    /// An ordinary one, unless the vocabulary has hardly any.
    fn any_token(&mut self) -> u32 {
        let vocabulary = self.plan.interface.facts.vocabulary.max(1) as u32;
        let mut id = self.random.random_range(0..vocabulary);
        for _ in 0..8 {
            if !self.is_ordinary(id) {
                id = self.random.random_range(0..vocabulary);
            }
        }
        id
    }

    /// Whether the model has it, and does not take it for padding or for the end of the text.
    fn is_ordinary(&self, id: u32) -> bool {
        let facts = &self.plan.interface.facts;
        (id as usize) < facts.vocabulary && id != self.plan.pad_token && Some(id) != facts.required_token
    }
}
