//! Settings as Python's libraries read them.

use serde_json::Value;

pub type Json = serde_json::Map<String, Value>;

/// Python's `bool(value)`, which is how the libraries test their switches.
pub fn is_truthy(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

/// The value of `key`, which is null if it is absent.
pub fn setting<'j>(settings: &'j Json, key: &str) -> &'j Value {
    settings.get(key).unwrap_or(&Value::Null)
}

/// The major and minor number of a version such as `"4.57.6"`.
pub(crate) fn version(value: &Value) -> Option<[u32; 2]> {
    let mut numbers = value.as_str()?.split('.');
    Some([numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?])
}
