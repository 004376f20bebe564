//! Makes cases that fit a model and the axes that its export fixes, from built-in rows and from the user's.

use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Meaning, Side, Task, TokenBatch, TokenRow};
use lockstep_onnx::Value;
use lockstep_text::{Encoded, Text, Tokenizer};

use super::built_in::BuiltIn;
use super::{Case, CaseKind, Declared, GivenTensors, MAX_TOKENS, TokenCase};
use crate::Settings;
use crate::report::Untried;

const MAX_FIXED_ROWS: usize = 4096;
/// Tokens that an encoder-decoder generates for each of the user's texts.
const USERS_GREEDY_STEPS: usize = 2;

#[derive(Clone)]
pub struct Plan<'a> {
    pub(crate) interface: &'a Interface,
    pub(crate) tokenizer: Option<&'a Tokenizer>,
    pub(crate) settings: &'a Settings,
    pub(super) declared: &'a Declared,
    /// The user's tensors, under the ports' names.
    pub(super) given: Vec<GivenTensors>,
    /// Whether the cases are made of text.
    pub(super) has_text: bool,
    pub(super) fixed: FixedAxes,
    /// The most tokens that a row can have.
    pub(crate) limit: usize,
    pub(super) pad_token: u32,
    /// How many of the user's texts were cut.
    pub(crate) truncated: usize,
    /// The first is always the plain one.
    pub(crate) cases: Vec<Case>,
    /// The cases that were taken out because the reference rejects them.
    pub(crate) rejected: Vec<Untried>,
}

/// The lengths that the export allows no other of.
#[derive(Clone, Copy)]
pub(super) struct FixedAxes {
    pub rows: Option<usize>,
    /// One, unless the task is multiple choice.
    pub choices: Option<usize>,
    pub tokens: Option<usize>,
}

impl FixedAxes {
    fn of(task: Task, ids: Option<&Value>) -> Self {
        let fixed = |axis| ids.and_then(|ids| ids.fixed(axis));
        match task {
            Task::MultipleChoice => Self { rows: fixed(0), choices: fixed(1), tokens: fixed(2) },
            _ => Self { rows: fixed(0), choices: Some(1), tokens: fixed(1) },
        }
    }
}

impl<'a> Plan<'a> {
    pub fn new(
        interface: &'a Interface,
        declared: &'a Declared,
        tokenizer: Option<&'a Tokenizer>,
        settings: &'a Settings,
    ) -> Result<Self> {
        let mut plan = Self::without_cases(interface, declared, tokenizer, settings)?;
        plan.make_cases()?;
        Ok(plan)
    }

    /// One that only batches the user's texts.
    pub fn without_cases(
        interface: &'a Interface,
        declared: &'a Declared,
        tokenizer: Option<&'a Tokenizer>,
        settings: &'a Settings,
    ) -> Result<Self> {
        let (facts, fixed) = (&interface.facts, FixedAxes::of(interface.task, declared.ids()));
        let usable = facts.positions.unwrap_or(MAX_TOKENS).min(MAX_TOKENS);
        let fixed_rows = fixed.rows.unwrap_or(1).saturating_mul(fixed.choices.unwrap_or(1));
        if fixed.tokens > Some(usable) || fixed_rows > MAX_FIXED_ROWS {
            return Err(Error::input(format!(
                "the export fixes input_ids at a shape that cannot be checked; the limits are {MAX_FIXED_ROWS} rows and \
                 {usable} tokens"
            )));
        }
        let tokenizers_limit = tokenizer.and_then(Tokenizer::max_length).unwrap_or(usable);
        let limit = fixed.tokens.unwrap_or(tokenizers_limit.min(usable)).max(1);
        let pad_tokens =
            [facts.pad_token, tokenizer.and_then(Tokenizer::pad_id), tokenizer.and_then(Tokenizer::end_id)];
        let pad_token = pad_tokens.into_iter().flatten().find(|&id| (id as usize) < facts.vocabulary).unwrap_or(0);

        let given = settings.tensors.iter().map(|given| given.for_ports(interface, declared)).collect::<Result<_>>()?;

        let mut plan = Self {
            interface,
            tokenizer,
            settings,
            declared,
            given,
            has_text: false,
            fixed,
            limit,
            pad_token,
            truncated: 0,
            cases: Vec::new(),
            rejected: Vec::new(),
        };
        plan.has_text = plan.is_fed_text();
        Ok(plan)
    }

    /// The cases that other `settings` would give.
    pub(crate) fn cases_under(&self, settings: &Settings) -> Result<Vec<Case>> {
        let mut plan = Plan { settings, ..self.clone() };
        plan.make_cases()?;
        Ok(plan.cases)
    }

    /// Makes them anew, as after a change of the limit.
    pub(crate) fn make_cases(&mut self) -> Result<()> {
        if self.has_text {
            let mut cases = BuiltIn::cases(self)?;
            for (number, case) in cases.iter_mut().enumerate() {
                self.add_other_inputs(case, number)?;
                self.accompany(case, number)?;
            }
            if let Some(first) = cases.first() {
                cases.extend(self.variations_beside_text(first)?);
            }
            (self.cases, self.truncated) = (cases, 0);
            self.add_users_texts()?;
            self.add_users_tokens()?;
        } else if !self.settings.texts.is_empty() || self.settings.samples.is_some() {
            return Err(Error::input(
                "--text and --samples are for a model that is fed text, and this one is fed tensors",
            )
            .with_hint("if one of its inputs holds token ids, name it, as in --rename input_ids=NAME"));
        } else {
            self.cases = self.tensor_cases()?;
        }
        self.add_kept_case()
    }

    pub(crate) fn allows(&self, kind: CaseKind) -> bool {
        self.settings.allows(kind)
    }

    /// The most tokens in a built-in case.
    pub(super) fn longest(&self) -> usize {
        self.fixed.tokens.unwrap_or(self.limit.min(self.settings.longest).max(1))
    }

    /// What the model can do and the cases do not reach, for the report.
    pub(crate) fn notes(&self) -> Vec<String> {
        let has_tokens = self.has_text || self.interface.has_encoder();
        let mut notes = if has_tokens { self.notes_on_length() } else { Vec::new() };
        notes.extend(self.notes_on_other_inputs());
        notes
    }

    fn notes_on_length(&self) -> Vec<String> {
        let (facts, longest) = (&self.interface.facts, self.longest());
        if self.has_fixed_length() {
            return Vec::new();
        }
        let mut notes = Vec::new();
        if let Some(positions) = facts.positions.filter(|&positions| positions > longest) {
            let advice = if self.limit > longest { "; --longest raises that" } else { "" };
            notes.push(format!("the model takes {positions} tokens, and none past {longest} was tried{advice}"));
        }
        for width in facts.windows.iter().map(|distance| distance + 1).filter(|&width| width >= longest) {
            notes.push(format!("the sliding window of {width} tokens was not reached; --longest must be above that"));
        }
        notes
    }

    pub(crate) fn has_fixed_length(&self) -> bool {
        self.fixed.tokens.is_some()
    }

    /// The only one that the export takes, if there is such.
    pub(crate) fn batch_size(&self) -> Option<usize> {
        self.fixed.rows.or((!self.allows(CaseKind::Batch)).then_some(1))
    }

    pub(crate) fn fixed_choices(&self) -> Option<usize> {
        self.fixed.choices
    }

    /// Whether a text can be fed in several calls.
    pub(super) fn can_split(&self) -> bool {
        self.interface.has_cache() && (self.interface.has_encoder() || !self.has_fixed_length())
    }

    /// How many more tokens the model has positions for.
    pub(super) fn room_after(&self, tokens: usize) -> usize {
        self.interface.facts.positions.unwrap_or(MAX_TOKENS).saturating_sub(tokens)
    }

    /// Pads the rows to one length, and splits or repeats them to fill the batches that the export takes. An
    /// encoder-decoder's decoder gets its first token.
    pub(super) fn batches(&self, rows: Vec<TokenRow>, choices: usize, side: Side) -> Result<Vec<TokenCase>> {
        let all = TokenBatch::padded(rows, self.fixed.tokens, self.pad_token, side)?;
        let size = self.batch_size().unwrap_or(all.rows().len().div_ceil(choices)) * choices;
        let mut batches = Vec::new();
        for part in all.rows().chunks(size) {
            let mut batch = TokenBatch::new(part.iter().cycle().take(size).cloned().collect())?;
            // Of two exports, one may take positions and the other not.
            if !self.interface.takes(&Meaning::PositionIds) {
                batch.use_default_positions();
            }
            if self.interface.task == Task::MultipleChoice {
                batch = batch.with_choices(choices)?;
            }
            batches.push(if self.interface.has_encoder() {
                TokenCase::new(Some(batch), self.decoder_start(size)?)
            } else {
                TokenCase::new(None, batch)
            });
        }
        Ok(batches)
    }

    /// The first token of a decoder after an encoder, for each of `rows`.
    pub(super) fn decoder_start(&self, rows: usize) -> Result<TokenBatch> {
        TokenBatch::new(vec![TokenRow::new(&[self.interface.facts.first_decoder_token()], &[]); rows])
    }

    /// Segments that the model does not have become its last.
    pub(super) fn row(&self, encoded: &Encoded) -> TokenRow {
        let mut row = TokenRow::new(&encoded.ids, &encoded.type_ids);
        let last_segment = self.interface.facts.segments.saturating_sub(1) as i64;
        for segment in &mut row.token_type_ids {
            *segment = last_segment.min(*segment);
        }
        row
    }

    pub(crate) fn require_tokenizer(&self) -> Result<&'a Tokenizer> {
        let missing = || Error::input("texts need a tokenizer, and the model has none").with_hint("pass --tokenizer");
        self.tokenizer.ok_or_else(missing)
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        self.require_tokenizer()?.check_ids(ids, self.interface.facts.vocabulary)
    }

    pub(crate) fn users_row(&self, encoded: &Encoded) -> Result<TokenRow> {
        self.check_ids(&encoded.ids)?;
        if encoded.ids.is_empty() {
            return Err(Error::input("the text has no tokens"));
        }
        Ok(self.row(encoded))
    }

    /// The user's rows as a service would feed them: padded on the tokenizer's side, and through the cache.
    ///
    /// An encoder-decoder's decoder is fed the rows' `targets`. If all are empty, it generates a few tokens.
    pub(crate) fn users_cases(&self, name: &str, rows: Vec<TokenRow>, targets: &[&[u32]]) -> Result<Vec<Case>> {
        let side = self.users_padding_side();
        let shortest = rows.iter().map(TokenRow::len).min().unwrap_or(0);
        let (mut cases, mut targets) = (Vec::new(), targets.iter().copied());
        for mut tokens in self.batches(rows, self.fixed.choices.unwrap_or(1), side)? {
            let targets: Vec<_> = targets.by_ref().take(tokens.shape()[0]).collect();
            if targets.iter().any(|target| !target.is_empty()) {
                self.feed_targets(&mut tokens, &targets)?;
            } else if self.interface.has_encoder() {
                tokens.greedy_steps = USERS_GREEDY_STEPS.min(self.room_after(1));
            } else if self.can_split() {
                // One call takes a single token that is real in every row. Any after it are a chunk.
                let may_end_in_chunk = side == Side::Right && self.allows(CaseKind::Chunks);
                let end = if may_end_in_chunk { shortest } else { tokens.batch.columns() };
                tokens.split_at(&[end.saturating_sub(1), end]);
            }
            let mut case = Case::of_tokens(name, CaseKind::Text, tokens);
            self.add_other_inputs(&mut case, 0)?;
            cases.push(case);
        }
        Ok(cases)
    }

    /// Has the decoder predict each token of its row's target. What follows a shorter one is never read.
    fn feed_targets(&self, tokens: &mut TokenCase, targets: &[&[u32]]) -> Result<()> {
        let longest = targets.iter().map(|target| target.len()).max().unwrap_or(0);
        for column in 1..longest {
            let token = |row: usize| targets.get(row).and_then(|target| target.get(column - 1)).copied();
            let rows = 0..tokens.batch.rows().len();
            tokens.batch.push(&rows.map(|row| token(row).unwrap_or(self.pad_token).into()).collect::<Vec<_>>())?;
        }
        tokens.split_at(&Vec::from_iter(self.can_split().then_some(longest - 1)));
        Ok(())
    }

    /// The tokenizer's, unless that is switched off.
    fn users_padding_side(&self) -> Side {
        let prefers_left = self.tokenizer.is_some_and(Tokenizer::pads_left) || !self.allows(CaseKind::RightPadding);
        if prefers_left && self.allows(CaseKind::LeftPadding) { Side::Left } else { Side::Right }
    }

    fn add_users_texts(&mut self) -> Result<()> {
        for (at, text) in self.settings.texts.iter().enumerate() {
            let encoded = self.require_tokenizer()?.encode(&Text::single(text), Some(self.limit))?;
            self.truncated += usize::from(encoded.truncated);
            let row = self.users_row(&encoded).map_err(|error| error.within(format!("--text {text:?}")))?;
            for mut case in self.users_cases(&format!("text {}", at + 1), vec![row], &[])? {
                case.text = Some(text.clone());
                self.cases.push(case);
            }
        }
        Ok(())
    }

    /// The user's tensors, where the model takes nothing but tokens.
    fn add_users_tokens(&mut self) -> Result<()> {
        if !self.declared.others(self.interface).is_empty() {
            return Ok(());
        }
        for case in self.given_cases() {
            if !case.fits(self.interface) {
                return Err(Error::input(
                    "it has more tokens than the model takes, or ids, segments or positions that it lacks",
                )
                .within(&case.name));
            }
            self.cases.push(case);
        }
        Ok(())
    }

    fn add_kept_case(&mut self) -> Result<()> {
        let Some(case) = &self.settings.kept_case else { return Ok(()) };
        if !case.fits(self.interface) {
            return Err(Error::input("the case that was passed does not fit this model"));
        }
        self.cases.push(Case { name: format!("kept: {}", case.name), kind: CaseKind::Text, ..case.clone() });
        Ok(())
    }
}
