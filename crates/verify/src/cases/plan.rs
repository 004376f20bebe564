//! Makes cases that fit a model and the axes that its export fixes, from built-in rows and from the user's.

use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Side, Task, TokenBatch, TokenRow};
use lockstep_onnx::Value;
use lockstep_text::{Encoded, Text, Tokenizer};

use super::built_in::BuiltIn;
use super::{Case, CaseKind, MAX_TOKENS, TokenCase};
use crate::Settings;

const MAX_FIXED_ROWS: usize = 4096;
/// Tokens that an encoder-decoder generates for each of the user's texts.
const USERS_GREEDY_STEPS: usize = 2;

pub struct Plan<'a> {
    pub(crate) interface: &'a Interface,
    pub(crate) tokenizer: Option<&'a Tokenizer>,
    pub(crate) settings: &'a Settings,
    pub(super) fixed: FixedAxes,
    /// The most tokens that a row can have.
    pub(crate) limit: usize,
    pub(super) pad_token: u32,
    /// How many of the user's texts were cut.
    pub(crate) truncated: usize,
    /// The first is always the short text.
    pub(crate) cases: Vec<Case>,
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
    /// `ids` is how the export declares `input_ids`.
    pub fn new(
        interface: &'a Interface,
        ids: Option<&Value>,
        tokenizer: Option<&'a Tokenizer>,
        settings: &'a Settings,
    ) -> Result<Self> {
        let (facts, fixed) = (&interface.facts, FixedAxes::of(interface.task, ids));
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

        let mut plan =
            Self { interface, tokenizer, settings, fixed, limit, pad_token, truncated: 0, cases: Vec::new() };
        plan.cases = BuiltIn::cases(&plan)?;
        plan.add_users_texts()?;
        plan.add_kept_case()?;
        Ok(plan)
    }

    pub(crate) fn allows(&self, kind: CaseKind) -> bool {
        self.settings.allows(kind)
    }

    /// The most tokens in a built-in case.
    pub(super) fn longest(&self) -> usize {
        self.fixed.tokens.unwrap_or(self.limit.min(self.settings.longest).max(1))
    }

    /// What the model can do and the longest case does not reach, for the report.
    pub(crate) fn untried(&self) -> Vec<String> {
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
            if self.interface.task == Task::MultipleChoice {
                batch = batch.with_choices(choices)?;
            }
            batches.push(if self.interface.has_encoder() {
                let facts = &self.interface.facts;
                let start = facts.decoder_start_token.filter(|&id| (id as usize) < facts.vocabulary).unwrap_or(0);
                TokenCase::new(Some(batch), TokenBatch::new(vec![TokenRow::new(&[start], &[]); size])?)
            } else {
                TokenCase::new(None, batch)
            });
        }
        Ok(batches)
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

    pub(crate) fn users_row(&self, encoded: &Encoded) -> Result<TokenRow> {
        self.require_tokenizer()?.check_ids(&encoded.ids, self.interface.facts.vocabulary)?;
        if encoded.ids.is_empty() {
            return Err(Error::input("the text has no tokens"));
        }
        Ok(self.row(encoded))
    }

    /// The user's rows as a service would feed them: padded on the tokenizer's side, and through the cache.
    pub(crate) fn users_cases(&self, name: &str, rows: Vec<TokenRow>) -> Result<Vec<Case>> {
        let side = self.users_padding_side();
        let shortest = rows.iter().map(TokenRow::len).min().unwrap_or(0);
        let mut cases = Vec::new();
        for mut tokens in self.batches(rows, self.fixed.choices.unwrap_or(1), side)? {
            if self.interface.has_encoder() {
                tokens.greedy_steps = USERS_GREEDY_STEPS.min(self.room_after(1));
            } else if self.can_split() {
                // One call takes a single token that is real in every row. Any after it are a chunk.
                let may_end_in_chunk = side == Side::Right && self.allows(CaseKind::Chunks);
                let end = if may_end_in_chunk { shortest } else { tokens.batch.columns() };
                tokens.split_at(&[end.saturating_sub(1), end]);
            }
            cases.push(Case::of_tokens(name, CaseKind::Text, tokens));
        }
        Ok(cases)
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
            for mut case in self.users_cases(&format!("text {}", at + 1), vec![row])? {
                case.text = Some(text.clone());
                self.cases.push(case);
            }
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
