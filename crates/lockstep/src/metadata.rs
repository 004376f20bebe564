//! What an export says about itself in its ONNX metadata, so that `verify` needs no flags.
//!
//! Users keep their exports, so every released version must keep opening. `docs/formats.md` describes it.

use lockstep_convert::Options;
use lockstep_error::{Error, Result};
use lockstep_models::Request;
use lockstep_session::Part;
use serde::{Deserialize, Serialize};

const KEY: &str = "lockstep";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Metadata {
    version: u32,
    pub request: Request,
    pub options: Options,
    /// The files beside the ONNX ones that belong to the export.
    pub files: Vec<String>,
}

impl Metadata {
    pub fn new(request: Request, options: Options, files: Vec<String>) -> Self {
        Self { version: VERSION, request, options, files }
    }

    pub fn entries(&self) -> Result<[(&'static str, String); 1]> {
        Ok([(KEY, serde_json::to_string(self).map_err(Error::environment)?)])
    }

    /// Nothing for another tool's export.
    pub fn of(part: &Part) -> Result<Option<Self>> {
        let Some(text) = part.model.metadata(KEY) else { return Ok(None) };
        let damaged = |cause| Error::input(format!("the metadata of {} is damaged: {cause}", part.path.display()));
        let value: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        if value["version"] != VERSION {
            let problem = format!(
                "{} has metadata of version {}, and this Lockstep reads {VERSION}",
                part.path.display(),
                value["version"]
            );
            return Err(Error::input(problem).with_hint("upgrade Lockstep"));
        }
        serde_json::from_value(value).map(Some).map_err(damaged)
    }
}
