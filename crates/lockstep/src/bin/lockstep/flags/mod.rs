//! The flags that several commands share. Each group turns into the library's options, which hold the rules.

mod check;
mod export;
mod model;
mod texts;

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};

pub use check::{CHECK_HEADING, CheckFlags, RUNTIME_HEADING, RuntimeFlags};
pub use export::ExportFlags;
pub use model::{ModelFlags, SourceFlags, describe_model};
pub use texts::TextFlags;

pub fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("it needs an = sign")?;
    Ok((key.into(), value.into()))
}

/// Parses an enum, and lists its `names` in the help and in completions.
pub fn one_of<T>(names: &[&'static str]) -> impl TypedValueParser<Value = T> + use<T>
where
    T: FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(names).try_map(|name| name.parse())
}
