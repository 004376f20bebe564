//! Values for the inputs that accompany a text: XLNet's masks and memory, and the length of a prompt.

use lockstep_error::{Error, Result};
use lockstep_interface::{Array, Meaning, names};

use super::seeded::{Input, Values};
use super::{Case, CaseKind, Plan};

/// All cases but the longest take these in turn. The first has all in use, so that no kind of case can switch one off.
const TARGETS: [usize; 3] = [3, 1, 2];
const MEMORIES: [usize; 4] = [5, 0, 1, 2];

impl Plan<'_> {
    /// For the built-in case of that `number`.
    pub(super) fn accompany(&self, case: &mut Case, number: usize) -> Result<()> {
        let Some(Array::I64(mask)) = case.calls.first().and_then(|inputs| inputs.get(names::ATTENTION_MASK)) else {
            return Ok(());
        };
        let [rows, tokens] = case.shape;
        let real_tokens = mask.rows().into_iter().map(|row| row.iter().filter(|&&real| real != 0).count());
        let shortest = real_tokens.filter(|&count| count > 0).min().unwrap_or(1);
        let (targets, memory) = match case.kind {
            CaseKind::Longest => (tokens, tokens + 1),
            _ => (TARGETS[number % TARGETS.len()], MEMORIES[number % MEMORIES.len()]),
        };
        // It differs from row to row, and some of each text is left to be pooled.
        let prompt = if number % 4 == 3 { 0 } else { u32::try_from(shortest * 2 / 3).map_err(Error::input)? };
        for (place, port) in self.interface.inputs().enumerate() {
            let (shape, values) = match port.meaning {
                Meaning::PermutationMask => (vec![rows, tokens, tokens], Values::Scattered),
                Meaning::TargetMapping => (vec![rows, targets, tokens], Values::OneHot),
                Meaning::Memory => (vec![memory, rows, port.width_of_memory()?], Values::Signed),
                Meaning::PromptLength => (vec![rows], Values::Lengths(prompt)),
                _ => continue,
            };
            case.others.insert(port.name.clone(), Input::Seeded { shape, seed: self.seed_for(number, place), values });
        }
        Ok(())
    }

    /// For a case whose rows each start with the chosen prompt.
    pub(crate) fn state_prompt_length(&self, case: &mut Case) -> Result<()> {
        if let (true, Some(prompt)) = (self.interface.takes(&Meaning::PromptLength), self.prompt()?) {
            let length = self.require_tokenizer()?.prompt_length(prompt)?;
            let lengths = ndarray::ArcArray::from_elem(vec![case.shape[0]], length as i64);
            case.others.insert(names::PROMPT_LENGTH.into(), Input::Given(Array::I64(lengths)));
        }
        Ok(())
    }

    /// What goes before each sample.
    pub(crate) fn prompt(&self) -> Result<Option<&str>> {
        self.require_tokenizer()?.prompt(self.settings.prompt.as_deref())
    }
}
