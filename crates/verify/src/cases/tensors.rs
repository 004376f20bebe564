//! Cases for inputs that are not tokens: seeded values at several sizes, or the user's own.
//! `docs/references.md` lists them.

use std::collections::BTreeMap;

use lockstep_error::{Error, Result};
use lockstep_interface::{Arrays, Meaning, names};

use super::built_in::BuiltIn;
use super::declared::{Length, Role};
use super::seeded::{Input, Values};
use super::{Case, CaseKind, DeclaredInput, Plan};

/// A batch past 32, or past 8 where a row has over [`SMALL_ROW`] elements.
const LARGE_BATCH: usize = 33;
const LARGE_BATCH_OF_LARGE_ROWS: usize = 9;
const SMALL_ROW: usize = 1 << 12;

/// The sizes and values of one seeded case.
#[derive(Clone)]
struct Recipe {
    rows: usize,
    /// By an axis's label.
    lengths: BTreeMap<String, usize>,
    floats: Values,
}

/// One of the built-in cases.
struct Variation {
    name: String,
    kind: CaseKind,
    recipe: Recipe,
}

impl Plan<'_> {
    /// For a model that takes no text.
    pub(super) fn tensor_cases(&self) -> Result<Vec<Case>> {
        let mut cases = if self.given.is_empty() { self.seeded_cases()? } else { self.given_cases() };
        if !self.interface.has_encoder() {
            return Ok(cases);
        }
        // The decoder's own cases take the first case's inputs.
        if let Some(first) = cases.first().cloned() {
            for (name, kind) in [("generation", CaseKind::Cache), ("the longest text", CaseKind::Longest)] {
                cases.extend(self.allows(kind).then(|| Case { name: name.into(), kind, ..first.clone() }));
            }
        }
        let with_decoder = |case: Case| {
            let tokens = BuiltIn::decoder(self, case.kind, case.shape[0])?;
            Ok(Case { others: case.others, ..Case::of_tokens(&case.name, case.kind, tokens) })
        };
        cases.into_iter().map(with_decoder).collect()
    }

    /// Gives a case of tokens the model's other inputs. `number` makes those differ from case to case.
    pub(super) fn add_other_inputs(&self, case: &mut Case, number: usize) -> Result<()> {
        let others = self.declared.others(self.interface);
        if others.is_empty() {
            return Ok(());
        }
        let ids = ids_shape(case)?;
        let Some(given) = self.given.get(number % self.given.len().max(1)) else {
            case.others = self.seeded_inputs(&Recipe { rows: ids[0], ..self.usual_recipe()? }, &ids, number)?;
            return Ok(());
        };
        case.others = self.with_rows(&given.arrays, ids[0]);
        Ok(())
    }

    /// The `first` case of tokens again, with other sizes and values of the other inputs.
    pub(super) fn variations_beside_text(&self, first: &Case) -> Result<Vec<Case>> {
        if !self.given.is_empty() || self.declared.others(self.interface).is_empty() {
            return Ok(Vec::new());
        }
        let (ids, mut cases) = (ids_shape(first)?, Vec::new());
        for (number, Variation { name, kind, recipe }) in self.variations(ids[0])?.into_iter().enumerate() {
            cases.push(Case { name, kind, others: self.seeded_inputs(&recipe, &ids, number + 1)?, ..first.clone() });
        }
        Ok(cases)
    }

    /// Each of the user's files. For a model without text, also the first with fewer and with more rows.
    pub(super) fn given_cases(&self) -> Vec<Case> {
        let whole =
            |arrays: &Arrays| arrays.iter().map(|(name, array)| (name.clone(), Input::Given(array.clone()))).collect();
        let mut cases: Vec<_> = self
            .given
            .iter()
            .map(|given| Case::of_tensors(&given.name, CaseKind::Text, whole(&given.arrays)))
            .collect();
        let (Some(first), Some(given), false) = (cases.first_mut(), self.given.first(), self.has_text) else {
            return cases;
        };
        first.kind = CaseKind::Plain;

        let rows = first.shape[0];
        let is_batched = |(name, array): (&String, &lockstep_interface::Array)| {
            self.declared.input(name).is_none_or(|input| input.has_free_rows()) && array.shape().first() == Some(&rows)
        };
        if self.allows(CaseKind::Batch) && given.arrays.iter().all(is_batched) {
            for other in [1, LARGE_BATCH_OF_LARGE_ROWS].into_iter().filter(|&other| other != rows) {
                let name = format!("a batch of {other} from {}", given.name);
                cases.push(Case::of_tensors(&name, CaseKind::Batch, self.with_rows(&given.arrays, other)));
            }
        }
        cases
    }

    /// What the cases leave open about the inputs that are not tokens.
    pub(super) fn notes_on_other_inputs(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for input in self.declared.others(self.interface) {
            let own = &input.value.name;
            let is_free = |length: &Length| matches!(length, Length::Free(_));
            if self.given.is_empty() && input.role() == Role::UnknownIntegers {
                notes.push(format!(
                    "{own} was given only 0 and 1, since its range is not known; --tensors gives it others"
                ));
            } else if !self.given.is_empty() && self.declared.lengths(input).is_ok_and(|all| all.iter().any(is_free)) {
                notes.push(format!("{own} was tried only at the sizes of --tensors, which can be repeated"));
            }
        }
        notes
    }

    fn seeded_cases(&self) -> Result<Vec<Case>> {
        let usual = self.usual_recipe()?;
        let first = Case::of_tensors("", CaseKind::Plain, self.seeded_inputs(&usual, &[], 0)?);
        let has_free_rows = self.declared.others(self.interface).iter().any(|input| input.has_free_rows());
        let is_batched = has_free_rows && self.allows(CaseKind::Batch);

        let mut variations =
            vec![Variation { name: "seeded values".into(), kind: CaseKind::Plain, recipe: usual.clone() }];
        let large = if first.shape[1] <= SMALL_ROW { LARGE_BATCH } else { LARGE_BATCH_OF_LARGE_ROWS };
        for (name, rows) in [("several rows", 3), ("a large batch", large)].into_iter().filter(|_| is_batched) {
            variations.push(Variation {
                name: name.into(),
                kind: CaseKind::Batch,
                recipe: Recipe { rows, ..usual.clone() },
            });
        }
        variations.extend(self.variations(if is_batched { 2 } else { 1 })?);

        let mut cases = Vec::new();
        for (number, Variation { name, kind, recipe }) in variations.into_iter().enumerate() {
            let inputs = self.seeded_inputs(&recipe, &[], number)?;
            cases.push(Case::of_tensors(&format!("{name} ({})", shapes_in_words(&inputs)), kind, inputs));
        }
        Ok(cases)
    }

    fn variations(&self, rows: usize) -> Result<Vec<Variation>> {
        let usual = Recipe { rows, ..self.usual_recipe()? };
        let mut variations = Vec::new();
        let mut add = |name: String, kind, recipe| {
            variations.extend(self.allows(kind).then_some(Variation { name, kind, recipe }))
        };
        let has_floats = self.declared.others(self.interface).iter().any(|input| input.role() == Role::Floats);
        let name = if has_floats { "values from 0 to 1" } else { "other values" };
        add(name.into(), CaseKind::Values, Recipe { floats: Values::Unit, ..usual.clone() });
        for (label, length) in &usual.lengths {
            let mut recipe = usual.clone();
            recipe.lengths.insert(label.clone(), length + length.div_ceil(2));
            add(format!("a larger {label}"), CaseKind::Sizes, recipe);
        }
        if !usual.lengths.is_empty() {
            let all = |change: fn(usize) -> usize| Recipe {
                lengths: usual.lengths.iter().map(|(label, &length)| (label.clone(), change(length))).collect(),
                ..usual.clone()
            };
            add("half the sizes".into(), CaseKind::Sizes, all(|length| length.div_ceil(2)));
            add("odd sizes".into(), CaseKind::Sizes, all(|length| (length + length / 8) | 1));
        }
        Ok(variations)
    }

    fn usual_recipe(&self) -> Result<Recipe> {
        Ok(Recipe {
            rows: 1,
            lengths: self.declared.usual_lengths(self.interface)?,
            floats: self.declared.guess.floats,
        })
    }

    /// `ids` is the shape of the token ids that go with them, if any do.
    fn seeded_inputs(&self, recipe: &Recipe, ids: &[usize], number: usize) -> Result<BTreeMap<String, Input>> {
        let others = self.declared.others(self.interface);
        let shapes = others.iter().map(|input| self.shape_of(input, recipe, ids)).collect::<Result<Vec<_>>>()?;
        // Lengths are those of the tokens, or else along the second axis of the first input that has one.
        let longest = ids.last().or(shapes.iter().find_map(|shape| shape.get(1))).copied().unwrap_or(1);
        let is_padded = number > 0 && self.allows(CaseKind::RightPadding);
        let mut inputs = BTreeMap::new();
        for (place, (input, shape)) in others.into_iter().zip(shapes).enumerate() {
            let values = match input.role() {
                Role::Floats => recipe.floats,
                Role::Mask { padding } if is_padded => Values::Ragged { padding },
                Role::Mask { padding } => Values::All(1 - padding),
                Role::Lengths => Values::Lengths(longest.try_into().unwrap_or(u32::MAX)),
                Role::Switch => Values::All(u8::from(number.is_multiple_of(2))),
                Role::Below(end) => Values::Below(end),
                Role::UnknownIntegers => Values::Below(2),
            };
            inputs.insert(input.name.clone(), Input::Seeded { shape, seed: self.seed_for(number, place), values });
        }
        Ok(inputs)
    }

    /// For the input at that `place`, in the case of that `number`.
    pub(super) fn seed_for(&self, number: usize, place: usize) -> u64 {
        self.settings.seed.wrapping_add((number as u64) << 32).wrapping_add((place as u64) << 48)
    }

    fn shape_of(&self, input: &DeclaredInput, recipe: &Recipe, ids: &[usize]) -> Result<Vec<usize>> {
        let length = |length: Length| match length {
            Length::Fixed(length) => Some(length),
            Length::Rows => Some(recipe.rows),
            Length::OfIds(axis) => ids.get(axis).copied(),
            Length::Free(label) => recipe.lengths.get(&label).copied(),
        };
        let shape: Option<_> = self.declared.lengths(input)?.into_iter().map(length).collect();
        shape.ok_or_else(|| Error::input(format!("the sizes of {} are not known", input.value.name)))
    }

    /// Each array whose first axis is dynamic gets `rows` of them, cut or repeated.
    fn with_rows(&self, arrays: &Arrays, rows: usize) -> BTreeMap<String, Input> {
        let mut inputs = BTreeMap::new();
        for (name, array) in arrays {
            let has_free_rows = self.declared.input(name).is_none_or(|input| input.has_free_rows());
            let array = match array.shape().first().filter(|&&own| has_free_rows && own > 0) {
                Some(&own) => array.select_rows(&(0..own).cycle().take(rows).collect::<Vec<_>>()),
                None => array.clone(),
            };
            inputs.insert(name.clone(), Input::Given(array));
        }
        inputs
    }

    /// Whether the cases are made of text. A user who gives the tokens beside other inputs has tied the two together.
    pub(super) fn is_fed_text(&self) -> bool {
        let gives_tokens = self.given.iter().any(|given| given.arrays.contains_key(names::INPUT_IDS));
        self.interface.takes(&Meaning::TokenIds) && (!gives_tokens || self.declared.others(self.interface).is_empty())
    }
}

fn ids_shape(case: &Case) -> Result<Vec<usize>> {
    let ids = case.calls.first().and_then(|inputs| inputs.get(names::INPUT_IDS)).filter(|ids| !ids.shape().is_empty());
    Ok(ids.ok_or_else(|| Error::environment(format!("{} has no tokens", case.name)))?.shape().into())
}

fn shapes_in_words(inputs: &BTreeMap<String, Input>) -> String {
    let in_words = |input: &Input| input.shape().iter().map(usize::to_string).collect::<Vec<_>>().join("×");
    inputs.values().map(in_words).filter(|shape| !shape.is_empty()).collect::<Vec<_>>().join(", ")
}
