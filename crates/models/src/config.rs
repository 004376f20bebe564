//! A config's values, checked as they are read.
//!
//! A getter that meets a bad value notes the problem and gives a harmless one, so model code needs no `?`.

use std::cell::{OnceCell, RefCell};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::Path;

use lockstep_checkpoint::Json;
use lockstep_error::{Error, Result};
use serde_json::Value;

use crate::activation::Activation;

const MOST_LAYERS: usize = 1024;
/// For widths, positions and the like.
const MOST_SIZE: usize = 1 << 24;
/// For the sizes that tables of constants are built from.
const MOST_TABLE: usize = 1 << 16;

pub struct Config<'a> {
    values: Json,
    path: &'a Path,
    problem: OnceCell<Error>,
    implied: RefCell<Json>,
}

impl<'a> Config<'a> {
    /// `defaults` is a JSON object. Each of `aliases` is another spelling and the key that it stands for.
    pub fn new(stored: &Json, path: &'a Path, defaults: &str, aliases: &[(&str, &str)]) -> Self {
        let mut values: Json = serde_json::from_str(defaults).unwrap_or_default();
        values.extend(stored.clone());
        values.extend(aliases.iter().filter_map(|(alias, key)| Some((key.to_string(), stored.get(*alias)?.clone()))));
        Self { values, path, problem: OnceCell::new(), implied: RefCell::default() }
    }

    /// Null if the key is absent. Dots lead into nested objects.
    pub fn get(&self, key: &str) -> &Value {
        let mut parts = key.split('.');
        let first = parts.next().and_then(|first| self.values.get(first)).unwrap_or(&Value::Null);
        parts.fold(first, |value, part| &value[part])
    }

    pub fn has(&self, key: &str) -> bool {
        !self.get(key).is_null()
    }

    pub fn size(&self, key: &str) -> usize {
        self.integer(key, 1..=MOST_SIZE)
    }

    pub fn size_or(&self, key: &str, default: usize) -> usize {
        if self.has(key) { self.size(key) } else { default }
    }

    /// A size that is switched off by null, zero or a negative number.
    pub fn optional_size(&self, key: &str) -> Option<usize> {
        (self.has(key) && self.get(key).as_i64().is_none_or(|value| value > 0)).then(|| self.size(key))
    }

    pub fn table_size(&self, key: &str) -> usize {
        self.integer(key, 1..=MOST_TABLE)
    }

    pub fn layers(&self, key: &str) -> usize {
        self.integer(key, 1..=MOST_LAYERS)
    }

    /// If `key` is absent, the count under `other`. Not every consumer knows that, so an export's config states it.
    pub fn layers_or_like(&self, key: &str, other: &str) -> usize {
        if self.has(key) {
            return self.layers(key);
        }
        let layers = self.layers(other);
        self.implied.borrow_mut().insert(key.into(), layers.into());
        layers
    }

    pub fn take_implied(&self) -> Json {
        self.implied.take()
    }

    /// A number of heads that divides `width`.
    pub fn heads(&self, key: &str, width: usize) -> usize {
        let heads = self.size(key);
        if width.is_multiple_of(heads) { heads } else { self.refuse(key, format!("does not divide {width}"), 1) }
    }

    /// A token's id. Of a list, the first.
    pub fn token(&self, key: &str) -> Option<u32> {
        let value = self.get(key);
        value.as_u64().or(value[0].as_u64())?.try_into().ok()
    }

    pub fn number(&self, key: &str) -> f64 {
        let number = self.get(key).as_f64().filter(|number| *number >= 0.0);
        number.unwrap_or_else(|| self.refuse(key, "is not a number from zero up", 1.0))
    }

    pub fn number_or(&self, key: &str, default: f64) -> f64 {
        if self.has(key) { self.number(key) } else { default }
    }

    /// False if absent.
    pub fn flag(&self, key: &str) -> bool {
        self.has(key) && self.get(key).as_bool().unwrap_or_else(|| self.refuse(key, "is not true or false", false))
    }

    /// One of `choices`, of which the first is the default.
    pub fn choice(&self, key: &str, choices: &[&'static str]) -> &'static str {
        let chosen = choices.iter().find(|choice| !self.has(key) || self.get(key) == **choice);
        chosen.unwrap_or_else(|| {
            self.refuse(key, format!("is not implemented (only {})", choices.join(", ")), &choices[0])
        })
    }

    pub fn activation(&self, key: &str) -> Activation {
        self.activation_named(key, self.get(key).as_str().unwrap_or_default())
    }

    /// The activation `name`, which was taken from `key`.
    pub fn activation_named(&self, key: &str, name: &str) -> Activation {
        name.parse()
            .unwrap_or_else(|_| self.refuse(key, "is not an activation that is implemented", Activation::Linear))
    }

    /// Refuses any of these switches that is on.
    pub fn forbid(&self, keys: &[&str]) {
        keys.iter().filter(|key| self.flag(key)).for_each(|key| self.refuse(key, "is not implemented", ()));
    }

    /// Notes what is wrong with a key, and gives `stand_in` to carry on with.
    pub fn refuse<T>(&self, key: &str, problem: impl Display, stand_in: T) -> T {
        let error = Error::input(format!("{key} = {} {problem}", self.get(key))).within(self.path.display());
        self.fail(error.with_hint(format!("if the config is wrong, correct it or pass --set {key}=VALUE")));
        stand_in
    }

    /// Only the first problem is kept, since the others may follow from it.
    pub fn fail(&self, error: Error) {
        self.problem.get_or_init(|| error);
    }

    pub fn verdict(&self) -> Result<()> {
        self.problem.get().cloned().map_or(Ok(()), Err)
    }

    fn integer(&self, key: &str, range: RangeInclusive<usize>) -> usize {
        let value = self.get(key).as_u64().and_then(|value| value.try_into().ok());
        let problem = || format!("is not a whole number from {} to {}", range.start(), range.end());
        value.filter(|value| range.contains(value)).unwrap_or_else(|| self.refuse(key, problem(), *range.start()))
    }
}
