//! Which transformers a config was written for, where 4 and 5 read it differently.

use lockstep_error::Error;
use serde_json::Value;

use super::Config;

/// The releases whose code the families were read against.
pub const TRANSFORMERS_4: &str = "4.57.6";
pub const TRANSFORMERS_5: &str = "5.27.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

/// What each major version makes of the same keys.
pub struct Readings<T> {
    pub in_4: T,
    pub in_5: T,
}

impl Config<'_> {
    /// The version of transformers that saved the config, if it says.
    pub fn saved_by(&self) -> Option<Version> {
        let text = match self.get("transformers_version") {
            Value::String(text) => text.clone(),
            Value::Number(number) => number.to_string(),
            _ => return None,
        };
        let mut numbers = text.split('.').map(|part| part.parse().ok());
        Some(Version { major: numbers.next().flatten()?, minor: numbers.next().flatten().unwrap_or(0) })
    }

    /// Whether transformers 5 saved the config. One that names no version shows it by the keys that it has.
    pub fn is_for_5(&self) -> bool {
        match self.saved_by() {
            Some(version) => version.major >= 5,
            None => self.keys_new_in_5().next().is_some(),
        }
    }

    /// The reading of the version that the config was written for. If they differ and that is not known, it is an error
    /// that names `keys`, and says with `describe` what each version does.
    pub fn by_version<T: PartialEq>(&self, keys: &[&str], readings: Readings<T>, describe: impl Fn(&T) -> String) -> T {
        let Readings { in_4, in_5 } = readings;
        if in_4 == in_5 || self.is_for_5() {
            return in_5;
        }
        // Keys of 5 in a config that 4 saved were added by hand, or carried along without being read.
        let is_for_4 = self.saved_by().is_some() && self.keys_new_in_5().next().is_none();
        if !is_for_4 {
            let removals: String = self.keys_new_in_5().map(|key| format!(" --set {key}=null")).collect();
            let problem = format!(
                "with {}, transformers 4 {}, and transformers 5 {}; the config does not show which is meant",
                self.quote(keys),
                describe(&in_4),
                describe(&in_5)
            );
            self.fail_here(Error::input(problem).with_hint(format!(
                "pass --set transformers_version={TRANSFORMERS_4}{removals} for the first, \
                 or --set transformers_version={TRANSFORMERS_5} for the second"
            )));
        }
        in_4
    }

    fn keys_new_in_5(&self) -> impl Iterator<Item = &'static str> {
        self.family.key_lists().flat_map(|keys| keys.new_in_5).copied().filter(|key| self.has(key))
    }
}
