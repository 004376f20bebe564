//! Starts the reference that a model's name and the options call for, and works out its interface.
//!
//! For a checkpoint that Lockstep defines, the definition gives the interface. For any other model, the export does.

mod defined;
mod draft;
mod for_export;
pub mod from_config;
mod kind;
mod transformers;
mod undefined;

use lockstep_error::Result;
use lockstep_interface::{Interface, Reference};
use lockstep_onnx::{Element, Signature};
use lockstep_reference::Libtorch;
use lockstep_reference::python::{Connection, ExportInput, ExportNames};
use lockstep_verify::{Declared, DeclaredInput};

pub use defined::{declared_by_signature, libtorch_for, start_defined};
pub use draft::MAX_SEGMENTS;
pub use for_export::ForExport;
pub use kind::ModelKind;
pub use undefined::Undefined;

use crate::CheckOptions;

/// A reference that is running, and what it can be asked.
pub struct Started {
    pub reference: Box<dyn Reference>,
    pub interface: Interface,
    /// The export's inputs, which the cases must fit.
    pub declared: Declared,
    /// What the reference does without.
    pub left_out: Vec<String>,
    /// The Python whose transformers has a tokenizer to hold ours to.
    pub transformers: Option<Connection>,
    /// The same reference once more, if it can compute with other weights. Its process is not started.
    pub spare: Option<Libtorch>,
}

/// Starts Python when it is first needed, and only once for all the exports of a folder.
#[derive(Default)]
pub struct LazyPython(Option<Connection>);

impl LazyPython {
    /// Where nothing runs but transformers, that may be a Python which an earlier check has used.
    fn connect(&mut self, options: &CheckOptions) -> Result<Connection> {
        let python = options.python.as_deref();
        let connection = match self.0.take() {
            Some(connection) => connection,
            None if options.uses_transformers() && !options.trust_remote_code => Connection::start_or_reuse(python)?,
            None => Connection::start(python)?,
        };
        Ok(self.0.insert(connection).clone())
    }
}

/// The inputs of a file's `signature` that have a port. `names` has each one's conventional name.
pub fn declared_inputs(names: &[Option<String>], signature: &Signature) -> Declared {
    let inputs = names.iter().zip(&signature.inputs);
    Declared::new(inputs.filter_map(|(name, value)| Some(DeclaredInput::new(name.as_ref()?, value.clone()))).collect())
}

/// What Python needs to know of `declared` to call a module.
fn export_inputs(declared: &Declared) -> ExportNames {
    let input = |input: &DeclaredInput| {
        let torch_type = match input.value.element {
            Element::Float32 | Element::Float16 | Element::Float64 | Element::Bfloat16 => Some("float".into()),
            narrow @ (Element::Bool | Element::Uint8 | Element::Int8 | Element::Int16 | Element::Int32) => {
                Some(narrow.to_string())
            }
            _ => None,
        };
        ExportInput { name: input.name.clone(), own_name: input.value.name.clone(), torch_type }
    };
    ExportNames { inputs: declared.inputs.iter().map(input).collect(), ..ExportNames::default() }
}
