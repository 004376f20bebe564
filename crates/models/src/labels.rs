//! The names of a model's classes, in every form that configs have them.

use std::collections::BTreeMap;

use lockstep_checkpoint::Json;
use serde_json::Value;

/// For `num_labels`, which no list in the config bounds.
const MAX_LABELS: u64 = 1 << 22;

/// The names by id, if the config says anything of its classes: from `id2label`, else `label2id`, else `num_labels`.
pub fn from_config(config: &Json) -> Option<Vec<String>> {
    let listed = |key: &str| config.get(key).and_then(|value| names_by_id(value, key == "id2label"));
    if let Some(names) = listed("id2label").or_else(|| listed("label2id")) {
        return Some(in_order(names));
    }
    // transformers 2 saved it with an underscore.
    let count = ["num_labels", "_num_labels"].iter().find_map(|key| config.get(*key)?.as_u64())?;
    (1..=MAX_LABELS).contains(&count).then(|| numbered(count as usize))
}

/// The names of `count` classes: the config's if it has that many, and otherwise transformers' default.
pub fn for_classes(config: &Json, count: usize) -> Vec<String> {
    from_config(config).filter(|names| names.len() == count).unwrap_or_else(|| numbered(count))
}

fn numbered(count: usize) -> Vec<String> {
    (0..count).map(default_name).collect()
}

fn default_name(id: usize) -> String {
    format!("LABEL_{id}")
}

/// From a list of names, or from a map. That is tried the way round that its key promises, then the other way.
fn names_by_id(value: &Value, ids_are_keys: bool) -> Option<BTreeMap<usize, String>> {
    let names: BTreeMap<usize, String> = match value {
        Value::Array(names) => names.iter().map(text).enumerate().collect(),
        Value::Object(map) => {
            let from_keys = || map.iter().map(|(key, name)| Some((id(key)?, text(name)))).collect::<Option<_>>();
            let from_values =
                || map.iter().map(|(name, key)| Some((id(&text(key))?, name.clone()))).collect::<Option<_>>();
            if ids_are_keys { from_keys().or_else(from_values)? } else { from_values().or_else(from_keys)? }
        }
        _ => return None,
    };
    (!names.is_empty()).then_some(names)
}

/// Ids that run from 1 were counted that way, and name the classes in turn. Otherwise each names its own class.
fn in_order(mut names: BTreeMap<usize, String>) -> Vec<String> {
    let count = names.len();
    if names.keys().copied().eq(1..=count) {
        return names.into_values().collect();
    }
    (0..count).map(|id| names.remove(&id).unwrap_or_else(|| default_name(id))).collect()
}

fn id(text: &str) -> Option<usize> {
    text.trim().parse().ok()
}

/// A name, which may be a number or the like.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn labels(config: Value) -> Option<Vec<String>> {
        from_config(config.as_object().unwrap())
    }

    #[test]
    fn every_form_gives_the_names_in_order() {
        for config in [
            json!({"id2label": {"1": "b", "0": "a"}, "label2id": {"x": 0, "y": 1}, "num_labels": 5}),
            json!({"id2label": {"1": "a", "2": "b"}}),
            json!({"id2label": ["a", "b"]}),
            json!({"id2label": {"b": 1, "a": 0}}),
            json!({"id2label": null, "label2id": {"b": 1, "a": 0}}),
            json!({"id2label": {}, "label2id": {"b": "2", "a": "1"}}),
            json!({"label2id": ["a", "b"]}),
        ] {
            assert_eq!(labels(config.clone()).unwrap(), ["a", "b"], "{config}");
        }
    }

    #[test]
    fn names_may_be_numbers() {
        assert_eq!(labels(json!({"id2label": {"0": 5, "1": 0.5}})).unwrap(), ["5", "0.5"]);
        assert_eq!(labels(json!({"label2id": {"0": 1, "1": 0}})).unwrap(), ["1", "0"]);
    }

    #[test]
    fn ids_sort_as_numbers() {
        let id2label: Json = (1..=12).map(|id| (id.to_string(), json!(format!("class {id}")))).collect();
        assert_eq!(labels(json!({"id2label": id2label})).unwrap()[9], "class 10");
    }

    #[test]
    fn a_class_without_a_name_gets_the_default() {
        assert_eq!(labels(json!({"num_labels": 2})).unwrap(), ["LABEL_0", "LABEL_1"]);
        assert_eq!(labels(json!({"id2label": {"0": "a", "2": "c", "7": "h"}})).unwrap(), ["a", "LABEL_1", "c"]);
        assert_eq!(for_classes(json!({"id2label": ["a", "b"]}).as_object().unwrap(), 1), ["LABEL_0"]);
        for config in [json!({}), json!({"id2label": "a"}), json!({"num_labels": 0}), json!({"num_labels": u64::MAX})] {
            assert_eq!(labels(config), None);
        }
    }
}
