//! A config's values, checked as they are read.
//!
//! A getter that meets a bad value notes the problem, and gives a value with which the rest of the model can still be
//! walked. So model code needs no `?`, and [`Config::verdict`] keeps such a graph from ever being used.

pub mod keys;
pub mod version;

use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::ops::RangeInclusive;

use lockstep_checkpoint::{Description, Json};
use lockstep_error::{Error, Result};
use serde_json::Value;

use crate::Family;
use crate::activation::Activation;

const MAX_LAYERS: usize = 1024;
/// For widths, positions and the like.
pub const MAX_SIZE: usize = 1 << 24;
/// For the sizes that tables of constants are built from.
const MAX_TABLE_SIZE: usize = 1 << 16;

pub struct Config<'a> {
    description: &'a Description,
    family: &'static Family,
    /// Each key that the family implements, with the stored value or else the default.
    values: Json,
    problem: OnceCell<Error>,
    implied: RefCell<Json>,
}

impl<'a> Config<'a> {
    /// Fails if the config switches on something that the family refuses.
    pub fn new(description: &'a Description, family: &'static Family) -> Result<Self> {
        let mut config =
            Self { description, family, values: Json::new(), problem: OnceCell::new(), implied: RefCell::default() };
        for keys in family.key_lists() {
            for (key, default) in keys.defaults()? {
                let value = config.stored(&key).cloned().unwrap_or(default);
                config.values.insert(key, value);
            }
        }
        for refused in family.key_lists().flat_map(|keys| keys.refused) {
            let Some(value) = config.stored(refused.key) else { continue };
            let is_ignored = refused.ignored_by_5 && config.is_for_5();
            if !is_ignored && !refused.accepted()?.contains(value) {
                config.refuse(refused.key, "is not implemented");
            }
        }
        config.verdict()?;
        Ok(config)
    }

    /// The stored value, or else transformers' default.
    pub fn get(&self, key: &str) -> &Value {
        self.values.get(key).unwrap_or_else(|| {
            let family = self.family.name;
            self.fail(Error::environment(format!("{family} reads {key}, which is not among its implemented keys")));
            &Value::Null
        })
    }

    /// Whether its value is other than null.
    pub fn has(&self, key: &str) -> bool {
        !self.get(key).is_null()
    }

    /// Whether the file has the key, even as null.
    pub fn states(&self, key: &str) -> bool {
        self.stored(key).is_some()
    }

    pub fn size(&self, key: &str) -> usize {
        self.integer(key, 1..=MAX_SIZE)
    }

    pub fn size_or(&self, key: &str, if_null: usize) -> usize {
        if self.has(key) { self.size(key) } else { if_null }
    }

    /// A size that is switched off by null, zero or a negative number.
    pub fn optional_size(&self, key: &str) -> Option<usize> {
        let is_off = !self.has(key) || self.get(key).as_i64().is_some_and(|value| value <= 0);
        (!is_off).then(|| self.size(key))
    }

    /// A size that a table of constants is built from.
    pub fn table_size(&self, key: &str) -> usize {
        self.integer(key, 1..=MAX_TABLE_SIZE)
    }

    pub fn layers(&self, key: &str) -> usize {
        self.integer(key, 1..=MAX_LAYERS)
    }

    /// Fails if a key that counts layers is zero or less.
    pub fn refuse_no_layers(&self) -> Result<()> {
        for (key, value) in &self.values {
            let counts_layers = key.ends_with("_layers") || key.ends_with("_layer");
            if counts_layers && value.as_i64().is_some_and(|count| count <= 0) {
                self.refuse(key, "leaves the model without layers");
            }
        }
        self.verdict()
    }

    /// A number of heads that divides `whole`.
    pub fn heads(&self, key: &str, whole: usize) -> usize {
        let heads = self.size(key);
        if whole.is_multiple_of(heads) {
            return heads;
        }
        self.refuse(key, format!("does not divide {whole}"));
        1
    }

    /// A token's id. Of a list, the first.
    pub fn token(&self, key: &str) -> Option<u32> {
        let value = self.get(key);
        value.as_u64().or(value[0].as_u64())?.try_into().ok()
    }

    /// The id of a token that the model cannot do without.
    pub fn required_token(&self, key: &str) -> u32 {
        self.token(key).unwrap_or_else(|| {
            self.refuse(key, "is not a token's id");
            0
        })
    }

    pub fn number(&self, key: &str) -> f64 {
        self.get(key).as_f64().filter(|number| *number >= 0.0).unwrap_or_else(|| {
            self.refuse(key, "is not a number from zero up");
            1.0
        })
    }

    /// Null is false, as in Python.
    pub fn flag(&self, key: &str) -> bool {
        let value = self.get(key);
        if !value.is_boolean() && !value.is_null() {
            self.refuse(key, "is not true or false");
        }
        value == true
    }

    /// The value, which must be one of `choices`.
    pub fn choice(&self, key: &str, choices: &[&str]) -> &str {
        let chosen = self.get(key).as_str().unwrap_or_default();
        if !choices.contains(&chosen) {
            self.refuse(key, format!("is not implemented (only {})", choices.join(", ")));
        }
        chosen
    }

    pub fn activation(&self, key: &str) -> Activation {
        self.activation_named(key, self.get(key).as_str().unwrap_or_default())
    }

    /// The activation `name`, which was taken from `key`.
    pub fn activation_named(&self, key: &str, name: &str) -> Activation {
        name.parse().unwrap_or_else(|_| {
            self.refuse(key, "is not an activation that is implemented");
            Activation::Linear
        })
    }

    /// Notes a value that the config leaves to be worked out, for the export's config to state.
    pub fn imply(&self, key: &str, value: impl Into<Value>) {
        self.implied.borrow_mut().insert(key.into(), value.into());
    }

    pub fn take_implied(&self) -> Json {
        self.implied.take()
    }

    /// Notes what is wrong with a key's value.
    pub fn refuse(&self, key: &str, problem: impl Display) {
        let hint = format!("if the config is wrong, correct it or pass --set {}=VALUE", self.spelling(key));
        self.fail_here(Error::input(format!("{} {problem}", self.quote(&[key]))).with_hint(hint));
    }

    /// Notes a problem, with the config's path.
    pub fn fail_here(&self, error: Error) {
        self.fail(error.within(self.description.config_path.display()));
    }

    /// Notes a problem. Only the first is kept, since the others may follow from it.
    pub fn fail(&self, error: Error) {
        self.problem.get_or_init(|| error);
    }

    pub fn verdict(&self) -> Result<()> {
        self.problem.get().cloned().map_or(Ok(()), Err)
    }

    /// `key = value` for a message: for each of `keys` that the file has, or for the first if it has none.
    pub fn quote(&self, keys: &[&str]) -> String {
        let mut shown: Vec<&str> = keys.iter().copied().filter(|key| self.states(key)).collect();
        if shown.is_empty() {
            shown.extend(keys.first());
        }
        let pair = |key| format!("{} = {}", self.spelling(key), self.stored(key).unwrap_or_else(|| self.get(key)));
        shown.into_iter().map(pair).collect::<Vec<_>>().join(" and ")
    }

    fn stored(&self, key: &str) -> Option<&'a Value> {
        self.description.config.get(self.spelling(key))
    }

    /// The alias under which the file has `key`, or else the key itself.
    fn spelling<'k>(&self, key: &'k str) -> &'k str {
        let mut aliases = self.family.key_lists().flat_map(|keys| keys.aliases);
        let used = aliases.find(|entry| entry.key == key && self.description.config.contains_key(entry.alias));
        used.map_or(key, |entry| entry.alias)
    }

    fn integer(&self, key: &str, range: RangeInclusive<usize>) -> usize {
        let value = self.get(key).as_u64().and_then(|value| value.try_into().ok());
        value.filter(|value| range.contains(value)).unwrap_or_else(|| {
            self.refuse(key, format!("is not a whole number from {} to {}", range.start(), range.end()));
            *range.start()
        })
    }
}
