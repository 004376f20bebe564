//! Matches an export's outputs to those of a model's interface.

use lockstep_error::{Error, Result};
use lockstep_interface::{Interface, Meaning, Port, Ports, names};
use lockstep_onnx::Value;

use crate::{Export, Part};

/// What a user should know about how the outputs were matched.
#[derive(Default)]
pub struct Binding {
    pub notes: Vec<String>,
    /// The required outputs that the export lacks.
    pub missing: Vec<String>,
}

impl Export {
    /// Gives each output the name of the port that it stands for, or none if there is no such port.
    pub fn bind_outputs(&mut self, interface: &Interface) -> Result<Binding> {
        let mut binding = Binding::default();
        let mut bound_parts = Vec::new();
        for (&stage, ports) in &interface.stages {
            // A merged decoder serves two stages, of which the first has all its outputs.
            let place = self.place(stage);
            if bound_parts.contains(&place) {
                continue;
            }
            bound_parts.push(place);

            let part = &mut self.parts[place];
            let matched = part.match_outputs(ports);
            if matched.iter().all(Option::is_none) {
                return Err(no_match(part, interface, ports));
            }
            for ((port, known), value) in matched.iter().zip(&part.outputs).zip(&part.signature.outputs) {
                let own = &value.name;
                binding.notes.extend(match port {
                    None => Some(format!("the output {own:?} is not compared, since the model has nothing like it")),
                    Some(port) if known.is_none() && port != own => {
                        Some(format!("the output {own:?} is taken to be {port}, by its shape and its place"))
                    }
                    Some(_) => None,
                });
            }
            part.outputs = matched;
            for port in ports.outputs.iter().filter(|port| part.output(&port.name).is_none()) {
                if port.required {
                    binding.missing.push(port.name.clone());
                } else {
                    binding.notes.push(format!("the export has no output {}", port.name));
                }
            }
        }
        Ok(binding)
    }
}

impl Part {
    /// Whether it has every required output, with a shape that fits.
    pub fn gives(&self, ports: &Ports) -> bool {
        let matched = self.match_outputs(ports);
        ports.outputs.iter().filter(|port| port.required).all(|port| {
            let place = matched.iter().position(|name| name.as_ref() == Some(&port.name));
            place.is_some_and(|place| has_shape_of(&self.signature.outputs[place], port))
        })
    }

    /// For each output of the signature, the name of its port: by name, or else the first free one of its shape.
    fn match_outputs(&self, ports: &Ports) -> Vec<Option<String>> {
        let mut matched: Vec<Option<String>> = Vec::new();
        for (known, value) in self.outputs.iter().zip(&self.signature.outputs) {
            let port = match known.as_deref() {
                // Two conventions have a name for the trunk's output.
                Some(name @ (names::LAST_HIDDEN_STATE | names::TOKEN_EMBEDDINGS)) => {
                    ports.output(name).or(ports.outputs.iter().find(|port| port.meaning == Meaning::Hidden))
                }
                Some(name) => ports.output(name),
                None => None,
            };
            let name = port.or(ports.output(&value.name)).map(|port| port.name.clone());
            matched.push(name.filter(|name| !matched.iter().flatten().any(|taken| taken == name)));
        }
        for (place, value) in self.signature.outputs.iter().enumerate() {
            if self.outputs[place].is_some() || matched[place].is_some() {
                continue;
            }
            let is_free = |port: &&Port| !matched.iter().flatten().any(|taken| *taken == port.name);
            let port = ports.outputs.iter().filter(is_free).find(|port| has_shape_of(value, port));
            matched[place] = port.map(|port| port.name.clone());
        }
        matched
    }
}

/// Whether the rank and the fixed lengths agree, as far as the export declares them.
fn has_shape_of(value: &Value, port: &Port) -> bool {
    let Some(axes) = &value.axes else { return true };
    let agrees = |axis| value.fixed(axis).zip(port.fixed(axis)).is_none_or(|(declared, own)| declared == own);
    axes.len() == port.axes.len() && (0..axes.len()).all(agrees)
}

fn no_match(part: &Part, interface: &Interface, ports: &Ports) -> Error {
    let wanted = ports.outputs.first().map(|port| format!(" ({})", port.name)).unwrap_or_default();
    Error::input(format!("no output of {} matches one of {}{wanted}", part.file_name(), interface.task))
        .with_hint("pass --task, or --rename with the conventional name and the export's, as in --rename logits=scores")
}
