//! Matches an export's inputs to the parameters of a module's `forward`, and what that returns to its outputs.

use lockstep_interface::{Meaning, Port, names};

use super::ExportInput;
use super::messages::{Arguments, Parameter};

/// Names that a mask of real tokens goes by among a module's parameters.
const MASK_PARAMETERS: [&str; 4] = [names::ATTENTION_MASK, "mask", "attn_mask", "input_mask"];

/// How `forward` gets the export's inputs.
pub struct Binding {
    pub arguments: Arguments,
    /// Each input that went by its place, in words, with the parameter that it fills if that has a name.
    pub by_place: Vec<String>,
}

impl Binding {
    /// An input goes to the parameter of its own or its conventional name. The others fill those that are left, in
    /// order.
    pub fn new(inputs: &[ExportInput], parameters: &[Parameter]) -> Self {
        let takes_any = parameters.iter().any(|parameter| parameter.name.is_none());
        let mut free: Vec<(&String, bool)> =
            parameters.iter().filter_map(|each| Some((each.name.as_ref()?, each.required))).collect();
        let has_one_parameter = free.len() == 1 && !takes_any;
        let (mut arguments, mut by_place, mut unnamed) = (Arguments::default(), Vec::new(), Vec::new());
        for input in inputs {
            match free
                .iter()
                .position(|(name, _)| **name == input.own_name)
                .or(free.iter().position(|(name, _)| **name == input.name))
            {
                Some(place) => drop(arguments.keywords.insert(free.remove(place).0.clone(), input.name.clone())),
                None => unnamed.push(input),
            }
        }
        // An exporter flattens a dict into its values.
        if has_one_parameter && inputs.len() > 1 && arguments.keywords.is_empty() {
            let entries = inputs.iter().map(|input| (input.own_name.clone(), input.name.clone()));
            return Self { arguments: Arguments { in_one_dict: entries.collect(), ..arguments }, by_place };
        }

        let is_all_positional = arguments.keywords.is_empty();
        for input in unnamed {
            // `**kwargs` would also swallow a name that means nothing to the module, such as `input.1`.
            let is_identifier = input.own_name.chars().all(|each| each.is_alphanumeric() || each == '_');
            let is_needed_by_place = free.first().is_some_and(|(_, required)| *required || !is_text_input(&input.name));
            if takes_any && is_identifier && !is_needed_by_place {
                let keyword = if is_text_input(&input.name) { &input.name } else { &input.own_name };
                arguments.keywords.insert(keyword.clone(), input.name.clone());
                continue;
            }
            let parameter = (!free.is_empty()).then(|| free.remove(0).0);
            by_place.push(parameter.map_or(input.own_name.clone(), |name| format!("{} as {name}", input.own_name)));
            match parameter.filter(|_| !is_all_positional) {
                Some(name) => drop(arguments.keywords.insert(name.clone(), input.name.clone())),
                None => arguments.positional.push(input.name.clone()),
            }
        }
        Self { arguments, by_place }
    }

    /// The parameters that get no input.
    pub fn unfilled<'p>(&self, parameters: &'p [Parameter]) -> Vec<&'p str> {
        let by_position = self.arguments.positional.len() + usize::from(!self.arguments.in_one_dict.is_empty());
        let names = parameters.iter().filter_map(|parameter| parameter.name.as_deref()).skip(by_position);
        names.filter(|name| !self.arguments.keywords.contains_key(*name)).collect()
    }

    /// Gives the cases' mask to a parameter for it that gets no input. Returns whether there is one.
    pub fn add_mask(&mut self, parameters: &[Parameter]) -> bool {
        let parameter = self.unfilled(parameters).into_iter().find(|name| MASK_PARAMETERS.contains(name));
        self.arguments.keywords.extend(parameter.map(|name| (name.into(), names::ATTENTION_MASK.into())));
        parameter.is_some()
    }
}

fn is_text_input(name: &str) -> bool {
    [names::INPUT_IDS, names::ATTENTION_MASK, names::TOKEN_TYPE_IDS, names::POSITION_IDS].contains(&name)
}

/// One of the tensors that a model returned.
pub struct Returned<'a> {
    pub name: &'a str,
    pub rank: usize,
}

/// An output under the name that the check knows it by, and under the model's.
#[derive(Clone, Debug, PartialEq)]
pub struct Matched {
    pub port: String,
    pub returned: String,
}

/// By name, and the others in their order. `own_name` gives the export's name for a port.
///
/// What a module of the user's returns beyond the ports is kept too, so that an export which lacks it fails.
pub fn outputs(
    ports: &[Port],
    own_name: impl Fn(&str) -> Option<String>,
    returned: &[Returned<'_>],
    is_users_module: bool,
) -> Vec<Matched> {
    let mut matched = Vec::new();
    let mut free: Vec<&Returned<'_>> = returned.iter().collect();
    let mut unmatched = Vec::new();
    for port in ports {
        let own = own_name(&port.name);
        let is_named = |each: &&Returned<'_>| each.name == port.name || Some(each.name) == own.as_deref();
        // Two conventions have a name for the trunk's output.
        let is_hidden = |each: &&Returned<'_>| {
            port.meaning == Meaning::Hidden && [names::LAST_HIDDEN_STATE, names::TOKEN_EMBEDDINGS].contains(&each.name)
        };
        match free.iter().position(is_named).or(free.iter().position(is_hidden)) {
            Some(place) => matched.push(Matched { port: port.name.clone(), returned: free.remove(place).name.into() }),
            // transformers has no other name for what a convention names.
            None if is_users_module || port.meaning == Meaning::Opaque => unmatched.push(port),
            None => {}
        }
    }

    let is_one_to_one = unmatched.len() == free.len();
    for port in unmatched {
        let has_rank = |each: &&Returned<'_>| is_one_to_one || port.axes.is_empty() || each.rank == port.axes.len();
        if let Some(place) = free.iter().position(has_rank) {
            matched.push(Matched { port: port.name.clone(), returned: free.remove(place).name.into() });
        }
    }
    for each in free.into_iter().filter(|each| is_users_module && !is_by_product(each.name)) {
        matched.push(Matched { port: format!("result[{}]", each.name), returned: each.name.into() });
    }
    matched
}

/// What a module passes on from transformers, and exports often leave out.
pub fn is_by_product(name: &str) -> bool {
    [names::PRESENT, names::HIDDEN_STATES, names::ATTENTIONS, names::POOLER_OUTPUT, "past_key_values.", "mems."]
        .iter()
        .any(|start| name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use lockstep_interface::{Axis, Dtype};

    use super::*;

    /// A parameter that ends in `=` has a default.
    fn call(inputs: &[(&str, &str)], parameters: &[&str]) -> String {
        let input =
            |&(name, own): &(&str, &str)| ExportInput { name: name.into(), own_name: own.into(), torch_type: None };
        let parameter = |text: &&str| Parameter {
            name: (*text != "**").then(|| text.trim_end_matches('=').into()),
            required: !text.ends_with(['=', '*']),
        };
        let (inputs, parameters): (Vec<_>, Vec<_>) =
            (inputs.iter().map(input).collect(), parameters.iter().map(parameter).collect());
        let Arguments { mut positional, keywords, in_one_dict } = Binding::new(&inputs, &parameters).arguments;
        positional.extend(keywords.iter().map(|(parameter, input)| format!("{parameter}={input}")));
        positional.extend(in_one_dict.iter().map(|(key, input)| format!("{key}:{input}")));
        positional.join(" ")
    }

    #[test]
    fn an_input_goes_by_its_name_or_else_by_its_place() {
        let text = [("input_ids", "ids"), ("attention_mask", "mask")];
        assert_eq!(call(&text, &["mask", "input_ids", "labels="]), "input_ids=input_ids mask=attention_mask");
        assert_eq!(call(&text, &["input_ids", "labels=", "**"]), "attention_mask=attention_mask input_ids=input_ids");
        assert_eq!(call(&text, &["x", "unused=", "mask="]), "mask=attention_mask x=input_ids");
        assert_eq!(call(&text, &["x", "y"]), "input_ids attention_mask");
        assert_eq!(call(&text, &["batch"]), "ids:input_ids mask:attention_mask");
        assert_eq!(call(&[("input.1", "input.1")], &["pixel_values=", "**"]), "input.1");
        assert_eq!(call(&[("x", "x"), ("gain", "gain")], &["x", "**"]), "gain=gain x=x");
    }

    fn pairs(ports: &[(&str, usize)], returned: &[(&str, usize)]) -> Vec<String> {
        let port = |&(name, rank): &(&str, usize)| Port {
            name: name.into(),
            dtype: Dtype::Float,
            axes: vec![Axis::Dynamic; rank],
            meaning: Meaning::Opaque,
            mask: None,
            required: true,
        };
        let ports: Vec<_> = ports.iter().map(port).collect();
        let returned: Vec<_> = returned.iter().map(|&(name, rank)| Returned { name, rank }).collect();
        outputs(&ports, |_| None, &returned, true)
            .iter()
            .map(|each| format!("{}={}", each.port, each.returned))
            .collect()
    }

    #[test]
    fn a_name_wins_over_a_place_and_nothing_that_a_module_returns_is_lost() {
        assert_eq!(pairs(&[("b", 2), ("a", 2)], &[("a", 2), ("b", 2)]), ["b=b", "a=a"]);
        assert_eq!(pairs(&[("x", 2), ("y", 2)], &[("0", 3), ("1", 2)]), ["x=0", "y=1"]);
        assert_eq!(pairs(&[("x", 2)], &[("0", 3), ("1", 2), ("hidden_states.0", 3)]), ["x=1", "result[0]=0"]);
    }
}
