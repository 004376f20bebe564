//! What an export says about itself in its ONNX metadata, so that `verify` needs no flags.
//!
//! Users keep their exports, so every released version must keep opening. `docs/formats.md` describes it.

use lockstep_convert::Options;
use lockstep_error::{Error, Result};
use lockstep_models::Request;
use lockstep_session::Part;
use serde::{Deserialize, Serialize};

const KEY: &str = "lockstep";
const VERSION: u64 = 2;

#[derive(Serialize, Deserialize)]
pub struct Metadata {
    version: u64,
    pub request: Request,
    pub options: Options,
    /// Only in version 1. The folder's manifest has taken its place.
    #[serde(default, skip_serializing)]
    files: Vec<String>,
}

impl Metadata {
    pub fn new(request: Request, options: Options) -> Self {
        Self { version: VERSION, request, options, files: Vec::new() }
    }

    pub fn entries(&self) -> Result<[(&'static str, String); 1]> {
        Ok([(KEY, serde_json::to_string(self).map_err(Error::environment)?)])
    }

    /// Nothing for another tool's export.
    pub fn of(part: &Part) -> Result<Option<Self>> {
        let Some(text) = part.model.metadata(KEY) else { return Ok(None) };
        let path = part.path.display();
        let damaged = |cause| Error::input(format!("the metadata of {path} is damaged: {cause}"));
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        let version = &value["version"];
        if !version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version)) {
            let problem = format!("{path} has metadata of version {version}, and this Lockstep reads up to {VERSION}");
            return Err(Error::input(problem).with_hint("upgrade Lockstep"));
        }
        serde_json::from_value(value).map(Some).map_err(damaged)
    }

    /// For a version 1 export, the other files that may belong to it.
    pub fn into_version1_files(self) -> Option<Vec<String>> {
        (self.version == 1).then_some(self.files)
    }
}
