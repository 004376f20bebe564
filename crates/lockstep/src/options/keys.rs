//! Deserialises the option structs from a flat table of keys: a check in `lockstep.toml`, or a call from Python.
//!
//! A key stands for a flag, so a value may be written in any way that would read the same on the command line: `17` or
//! `"17"`, one item or a list of them, and a table or a list of `NAME=VALUE`.

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use toml::{Table, Value};

use crate::{CheckOptions, ExportOptions, Model};

/// Fields that hold another struct of options. Its keys are in the same flat table, and are taken on their own.
const NESTED: [&str; 2] = ["source", "runtime"];
/// Keys whose items may also be joined by commas.
const COMMA_SEPARATED: [&str; 4] = ["outputs", "inputs", "skip", "dtypes"];

/// The options of a conversion and its check.
pub struct Options {
    pub model: Model,
    pub convert: ExportOptions,
    pub check: CheckOptions,
}

impl Options {
    /// Any key that is left over is an error.
    pub fn take_all(keys: &mut Table, has_export: bool) -> lockstep_error::Result<Self> {
        let model = Model { source: take(keys)?, ..take(keys)? };
        // Both structs have a `dtype`. It is the type to write or, for an existing export, the type that it is held to.
        let held_to = if has_export { keys.remove_entry("dtype") } else { None };
        if let Some(several) = keys.get("dtype").filter(|dtype| text(dtype).contains(',')).cloned() {
            keys.remove("dtype");
            keys.insert("dtypes".into(), several);
        }
        let convert = take(keys)?;
        keys.extend(held_to);
        let check = CheckOptions { runtime: take(keys)?, samples: take(keys)?, ..take(keys)? };
        if let Some(key) = keys.keys().next() {
            let problem = format!("{key} is not a known key; the keys are named like the flags of `lockstep convert`");
            return Err(lockstep_error::Error::input(problem));
        }
        Ok(Self { model, convert, check })
    }
}

/// Removes the keys that are fields of the struct `T`, and makes one of them.
pub fn take<T: DeserializeOwned>(keys: &mut Table) -> lockstep_error::Result<T> {
    T::deserialize(Fields { keys, remaining: &[], current: None }).map_err(lockstep_error::Error::input)
}

/// A value as it would be typed after its flag.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        other => serde_json::json!(other).to_string(),
    }
}

/// What would be typed after each repeat of its flag.
pub fn items_as_text(value: Value) -> Vec<String> {
    FlagValue::of(value).items().iter().map(FlagValue::text).collect()
}

struct Fields<'a> {
    keys: &'a mut Table,
    remaining: &'static [&'static str],
    current: Option<(&'static str, Value)>,
}

impl<'de> Deserializer<'de> for Fields<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(Fields { remaining: fields, ..self })
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Error> {
        Err(Error::custom("only a struct can be made from a check's keys"))
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de> MapAccess<'de> for Fields<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        while let Some(&key) = self.remaining.split_off_first() {
            if !NESTED.contains(&key)
                && let Some(value) = self.keys.remove(key)
                && !value.as_array().is_some_and(Vec::is_empty)
            {
                self.current = Some((key, value));
                return seed.deserialize(key.into_deserializer()).map(Some);
            }
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let (key, mut value) = self.current.take().ok_or_else(|| Error::custom("a value was read before its key"))?;
        if COMMA_SEPARATED.contains(&key) {
            value = items_as_text(value).join(",").split(',').collect::<Vec<_>>().into();
        }
        seed.deserialize(FlagValue::of(value)).map_err(|cause| Error::custom(format!("{key}: {cause}")))
    }
}

/// A value that is read as whatever type its field has.
struct FlagValue {
    /// Its key, if it is an entry of a table.
    name: Option<String>,
    value: Value,
}

impl FlagValue {
    fn of(value: Value) -> Self {
        Self { name: None, value }
    }

    fn text(&self) -> String {
        match &self.name {
            Some(name) => format!("{name}={}", text(&self.value)),
            None => text(&self.value),
        }
    }

    /// What the flag would be repeated for.
    fn items(self) -> Vec<Self> {
        match self.value {
            Value::Array(items) => items.into_iter().map(Self::of).collect(),
            Value::Table(entries) => {
                entries.into_iter().map(|(name, value)| Self { name: Some(name), value }).collect()
            }
            value => vec![Self::of(value)],
        }
    }

    /// For a flag that cannot be repeated.
    fn only_item(self) -> Result<Self, Error> {
        let [only] = <[Self; 1]>::try_from(self.items()).map_err(|_| Error::custom("it takes one value"))?;
        Ok(only)
    }

    fn parse<T: std::str::FromStr>(self, expected: &str) -> Result<T, Error> {
        let text = self.only_item()?.text();
        text.parse().map_err(|_| Error::custom(format!("{text:?} is not {expected}")))
    }
}

impl IntoDeserializer<'_> for FlagValue {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for FlagValue {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.text())
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.parse("true or false")?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(self.parse("a whole number")?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_u64(self.parse("a whole number from 0 up")?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_f64(self.parse("a number")?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self.only_item()?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        _variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.only_item()?.text().into_deserializer())
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        SeqDeserializer::new(self.items().into_iter()).deserialize_any(visitor)
    }

    /// A name and its value.
    fn deserialize_tuple<V: Visitor<'de>>(self, _length: usize, visitor: V) -> Result<V::Value, Error> {
        let pair: [Value; 2] = match self.name {
            Some(name) => [name.into(), self.value],
            None => match self.text().split_once('=') {
                Some((name, value)) => [name.into(), value.into()],
                None => return Err(Error::custom(format!("{:?} needs an = sign", self.text()))),
            },
        };
        SeqDeserializer::new(pair.into_iter().map(Self::of)).deserialize_any(visitor)
    }

    /// A table, or the fields in their order between commas, where any may be empty.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let table: Table = match self.value {
            Value::Table(table) => table,
            Value::String(text) if text.split(',').count() == fields.len() => {
                let given = fields.iter().zip(text.split(',')).filter(|(_, value)| !value.is_empty());
                given.map(|(field, value)| (field.to_string(), value.into())).collect()
            }
            other => return Err(Error::custom(format!("{other} is not a table of {}", fields.join(" and ")))),
        };
        visitor.visit_map(MapDeserializer::new(table.into_iter().map(|(field, value)| (field, Self::of(value)))))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u32 f32 char str string bytes byte_buf unit unit_struct newtype_struct tuple_struct map
        identifier ignored_any
    }
}
