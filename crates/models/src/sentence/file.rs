//! One of sentence-transformers' files of settings, and how its keys are refused.

use lockstep_checkpoint::{Description, Json, Module, setting};
use lockstep_error::{Error, Result};
use lockstep_files::file_names::MODULES;
use serde_json::Value;

pub const EXPORT_THE_TRUNK: &str = "pass --task feature-extraction to export the trunk alone";

/// One file of settings, whose name goes into each refusal.
pub struct SettingsFile<'d> {
    pub values: &'d Json,
    pub path: String,
}

impl<'d> SettingsFile<'d> {
    pub fn of(description: &Description, module: &'d Module) -> Self {
        Self { values: &module.config, path: description.path_of(&format!("{}/config.json", module.path)) }
    }

    pub fn get(&self, key: &str) -> &'d Value {
        setting(self.values, key)
    }

    pub fn require_file(&self) -> Result<()> {
        if self.values.is_empty() {
            return Err(Error::input(format!("{} is missing or empty", self.path)).with_hint(EXPORT_THE_TRUNK));
        }
        Ok(())
    }

    pub fn allow_only(&self, is_known: impl Fn(&str) -> bool) -> Result<()> {
        match self.values.keys().find(|key| !is_known(key)) {
            Some(key) => Err(self.refuse(key, "is not a setting that is known")),
            None => Ok(()),
        }
    }

    pub fn refuse(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::input(format!("{key} = {} {problem}", self.get(key))).within(&self.path).with_hint(EXPORT_THE_TRUNK)
    }
}

pub fn unknown_module(module: &Module) -> Error {
    Error::input(format!("the module {} is not implemented in this place", module.kind))
        .within(MODULES)
        .with_hint(EXPORT_THE_TRUNK)
}
