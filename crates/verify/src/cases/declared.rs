//! The inputs as an export declares them, and the sizes that those which are not tokens can be given.

use std::collections::BTreeMap;

use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Meaning, names};
use lockstep_onnx::{Axis, Element, Value};

use super::seeded::Values;

/// Lengths to try for axes of which nothing is known, until the model takes one: of images, and of anything else.
const IMAGE_SIDES: [usize; 6] = [64, 224, 32, 256, 384, 512];
const SEQUENCE_LENGTHS: [usize; 3] = [48, 1024, 16_000];

pub const ASK_FOR_TENSORS: &str = "pass inputs that the model takes with --tensors FILE (safetensors or npz)";

/// The inputs of an export's first stage.
#[derive(Clone, Debug, Default)]
pub struct Declared {
    pub inputs: Vec<DeclaredInput>,
    pub(crate) guess: Guess,
}

#[derive(Clone, Debug)]
pub struct DeclaredInput {
    /// Its port's.
    pub name: String,
    pub value: Value,
    /// By axis, the only length that the model takes, though the export leaves it open.
    pub needed: BTreeMap<usize, usize>,
    /// By axis, the length that the model is usually given.
    pub usual: BTreeMap<usize, usize>,
    /// The rows of the table that its values are looked up in.
    pub table_rows: Option<usize>,
}

/// What is assumed where nothing is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guess {
    length: usize,
    pub floats: Values,
}

impl Default for Guess {
    fn default() -> Self {
        Self { length: SEQUENCE_LENGTHS[0], floats: Values::Signed }
    }
}

/// What decides an input's values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Floats,
    /// With its value at padding.
    Mask {
        padding: u8,
    },
    /// Of the rows of another input.
    Lengths,
    /// A single boolean.
    Switch,
    Below(u32),
    /// Only 0 and 1 are sure to mean something to the model.
    UnknownIntegers,
}

/// What decides the length of one axis.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Length {
    Fixed(usize),
    Rows,
    /// That of this axis of the token ids.
    OfIds(usize),
    /// It can be varied, together with all axes of this label.
    Free(String),
}

impl DeclaredInput {
    pub fn new(name: &str, value: Value) -> Self {
        Self { name: name.into(), value, needed: BTreeMap::new(), usual: BTreeMap::new(), table_rows: None }
    }

    pub(super) fn is_float(&self) -> bool {
        matches!(self.value.element, Element::Float32 | Element::Float16 | Element::Float64 | Element::Bfloat16)
    }

    /// What its name, its type and the graph make of it.
    pub(super) fn role(&self) -> Role {
        let name = self.name.to_lowercase();
        let name = name.trim_end_matches('s');
        let rank = self.value.axes.as_ref().map_or(0, Vec::len);
        match self.table_rows {
            // torch's own layers mark the padding, where transformers marks all else.
            _ if name.ends_with("padding_mask") || name.ends_with("pad_mask") => Role::Mask { padding: 1 },
            _ if name.ends_with("mask") => Role::Mask { padding: 0 },
            _ if self.is_float() => Role::Floats,
            Some(rows) => Role::Below(rows.try_into().unwrap_or(u32::MAX)),
            None if self.value.element == Element::Bool && rank == 0 => Role::Switch,
            None if self.value.element == Element::Bool => Role::Below(2),
            None if self.value.element == Element::Uint8 => Role::Below(256),
            None if rank == 1 && (name.ends_with("length") || name.ends_with("len")) => Role::Lengths,
            None => Role::UnknownIntegers,
        }
    }

    pub(super) fn has_free_rows(&self) -> bool {
        self.label(0).is_some()
    }

    /// Nothing unless the axis is dynamic. It may be empty.
    fn label(&self, axis: usize) -> Option<&str> {
        match self.value.axes.as_ref()?.get(axis)? {
            Axis::Dynamic(label) => Some(label),
            Axis::Fixed(_) => None,
        }
    }
}

impl Declared {
    pub fn new(inputs: Vec<DeclaredInput>) -> Self {
        Self { inputs, guess: Guess::default() }
    }

    pub(super) fn input(&self, name: &str) -> Option<&DeclaredInput> {
        self.inputs.iter().find(|input| input.name == name)
    }

    pub(super) fn ids(&self) -> Option<&Value> {
        self.input(names::INPUT_IDS).map(|input| &input.value)
    }

    /// The inputs that no text gives.
    pub(crate) fn others(&self, interface: &Interface) -> Vec<&DeclaredInput> {
        let opaque = interface.inputs().filter(|port| port.meaning == Meaning::Opaque);
        opaque.filter_map(|port| self.input(&port.name)).collect()
    }

    pub(super) fn lengths(&self, input: &DeclaredInput) -> Result<Vec<Length>> {
        let own = &input.value.name;
        let unguessable = |why: String| Error::input(format!("the input {own} {why}")).with_hint(ASK_FOR_TENSORS);
        if input.value.element == Element::Other {
            return Err(Error::input(format!("the input {own} is not a tensor of numbers, and so cannot be checked")));
        }
        let axes = input.value.axes.as_ref().ok_or_else(|| unguessable("has no declared shape".into()))?;
        let ids = self.input(names::INPUT_IDS);
        let mut lengths = Vec::new();
        for (axis, declared) in axes.iter().enumerate() {
            let label = match declared {
                Axis::Fixed(length) => {
                    lengths.push(Length::Fixed(*length));
                    continue;
                }
                Axis::Dynamic(label) => label,
            };
            let has_label = |other: &DeclaredInput, axis: usize| !label.is_empty() && other.label(axis) == Some(label);
            lengths.push(if let Some(&length) = input.needed.get(&axis) {
                Length::Fixed(length)
            } else if let Some(axis) = ids.and_then(|ids| (0..3).find(|&axis| has_label(ids, axis))) {
                Length::OfIds(axis)
            } else if axis == 0 || self.inputs.iter().any(|other| has_label(other, 0)) {
                Length::Rows
            } else if label.contains(['*', '+', '(']) {
                return Err(unguessable(format!("has an axis of the length {label}, which cannot be guessed")));
            } else if label.is_empty() {
                Length::Free(format!("axis {axis} of {own}"))
            } else {
                Length::Free(label.clone())
            });
        }
        Ok(lengths)
    }

    /// Each label that can be varied, with the length that it has unless it is.
    pub(super) fn usual_lengths(&self, interface: &Interface) -> Result<BTreeMap<String, usize>> {
        let mut usual = BTreeMap::new();
        for input in self.others(interface) {
            for (axis, length) in self.lengths(input)?.into_iter().enumerate() {
                if let Length::Free(label) = length {
                    let length = usual.entry(label).or_insert(self.guess.length);
                    *length = input.usual.get(&axis).copied().unwrap_or(*length);
                }
            }
        }
        Ok(usual)
    }

    /// The guesses to try, in order.
    pub(crate) fn guesses(&self, interface: &Interface) -> Vec<Guess> {
        let is_image = |input: &&DeclaredInput| input.value.axes.as_ref().is_some_and(|axes| axes.len() >= 4);
        let lengths: &[usize] =
            if self.others(interface).iter().any(is_image) { &IMAGE_SIDES } else { &SEQUENCE_LENGTHS };
        let with_floats = |floats| lengths.iter().map(move |&length| Guess { length, floats });
        [Values::Signed, Values::Unit].into_iter().flat_map(with_floats).collect()
    }
}
