//! Settings as Python's libraries read them.

pub use lockstep_files::is_truthy;
use serde_json::Value;

pub type Json = serde_json::Map<String, Value>;

/// The value of `key`, which is null if it is absent.
pub fn setting<'j>(settings: &'j Json, key: &str) -> &'j Value {
    settings.get(key).unwrap_or(&Value::Null)
}

/// The major and minor number of a version such as `"4.57.6"`.
pub(crate) fn version(value: &Value) -> Option<[u32; 2]> {
    let mut numbers = value.as_str()?.split('.');
    Some([numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?])
}
