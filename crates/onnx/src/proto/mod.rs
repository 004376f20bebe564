//! The messages of ONNX's schema, with every field, and the few methods that Lockstep adds to them.

mod generated;

pub use generated::*;

/// `Tensor::data_location` where the data is in another file.
const EXTERNAL: i32 = 1;

impl Model {
    /// The version of the standard operators.
    pub fn opset(&self) -> Option<i64> {
        let is_standard = |set: &&OperatorSet| matches!(set.domain.as_deref(), None | Some("" | "ai.onnx"));
        self.opset_import.iter().find(is_standard).map(|set| set.version)
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata_props.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
    }

    /// The tensors of its graph and of its functions.
    pub fn tensors(&self) -> Vec<&Tensor> {
        let mut tensors: Vec<_> = self.graph.iter().flat_map(Graph::tensors).collect();
        for function in &self.functions {
            let of_nodes = function.node.iter().flat_map(|node| &node.attribute);
            for attribute in of_nodes.chain(&function.attribute_proto) {
                tensors.extend(attribute.own_tensors());
                tensors.extend(attribute.subgraphs().flat_map(Graph::tensors));
            }
        }
        tensors
    }
}

impl Graph {
    /// This graph, then those in its nodes' attributes, at any depth.
    pub fn with_subgraphs(&self) -> Vec<&Self> {
        let inner = self.attributes().flat_map(Attribute::subgraphs);
        [self].into_iter().chain(inner.flat_map(Self::with_subgraphs)).collect()
    }

    /// Calls `edit` with this graph, and then with those in its nodes' attributes, at any depth.
    pub fn edit_with_subgraphs(&mut self, edit: &mut impl FnMut(&mut Self)) {
        edit(self);
        for attribute in self.node.iter_mut().flat_map(|node| &mut node.attribute) {
            for graph in attribute.g.iter_mut().chain(&mut attribute.graphs) {
                graph.edit_with_subgraphs(edit);
            }
        }
    }

    /// Initializers and constants, at any depth.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.with_subgraphs().into_iter().flat_map(|graph| {
            let sparse = graph.sparse_initializer.iter().flat_map(SparseTensor::parts);
            graph.initializer.iter().chain(sparse).chain(graph.attributes().flat_map(Attribute::own_tensors))
        })
    }

    fn attributes(&self) -> impl Iterator<Item = &Attribute> {
        self.node.iter().flat_map(|node| &node.attribute)
    }
}

impl SparseTensor {
    fn parts(&self) -> impl Iterator<Item = &Tensor> {
        self.values.iter().chain(&self.indices)
    }
}

impl Tensor {
    /// Makes its data external: `length` bytes at `offset` in the file `location`.
    pub fn refer_to(&mut self, location: &str, offset: u64, length: u64) {
        self.external_data =
            vec![Entry::new("location", location), Entry::new("offset", offset), Entry::new("length", length)];
        self.data_location = EXTERNAL;
    }
}

impl Entry {
    pub fn new(key: &str, value: impl ToString) -> Self {
        Self { key: key.into(), value: value.to_string() }
    }
}

/// Each constructor sets the schema's number for that kind of value.
impl Attribute {
    pub fn float(name: &str, value: f64) -> Self {
        Self { name: name.into(), r#type: 1, f: Some(value as f32), ..Self::default() }
    }

    pub fn int(name: &str, value: i64) -> Self {
        Self { name: name.into(), r#type: 2, i: Some(value), ..Self::default() }
    }

    pub fn string(name: &str, value: &'static str) -> Self {
        Self { name: name.into(), r#type: 3, s: Some(value.into()), ..Self::default() }
    }

    pub fn graph(name: &str, value: Graph) -> Self {
        Self { name: name.into(), r#type: 5, g: Some(value), ..Self::default() }
    }

    pub fn ints(name: &str, values: &[i64]) -> Self {
        Self { name: name.into(), r#type: 7, ints: values.into(), ..Self::default() }
    }
}

impl Attribute {
    fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.g.iter().chain(&self.graphs)
    }

    /// Without those of its subgraphs.
    fn own_tensors(&self) -> impl Iterator<Item = &Tensor> {
        let sparse = self.sparse_tensor.as_deref().into_iter().chain(&self.sparse_tensors);
        self.t.as_deref().into_iter().chain(&self.tensors).chain(sparse.flat_map(SparseTensor::parts))
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost::bytes::Bytes;

    use super::*;

    /// Written by Python's protobuf from the schema as published, with a value in every field.
    const EVERY_FIELD: Bytes = Bytes::from_static(include_bytes!("every_field.onnx"));

    #[test]
    fn a_model_with_every_field_survives_a_read_and_a_write() {
        assert_eq!(Model::decode(EVERY_FIELD).unwrap().encode_to_vec(), EVERY_FIELD);
    }

    #[test]
    fn tensors_are_found_wherever_the_schema_has_them() {
        let tensor = |name: &str| Tensor { name: name.into(), ..Tensor::default() };
        let sparse = |name| SparseTensor { values: Some(tensor(name)), ..SparseTensor::default() };
        let holding = |attribute| vec![Node { attribute: vec![attribute], ..Node::default() }];
        let attribute = Attribute {
            t: Some(tensor("c").into()),
            tensors: vec![tensor("d")],
            sparse_tensor: Some(sparse("e").into()),
            graphs: vec![Graph { initializer: vec![tensor("f")], ..Graph::default() }],
            ..Attribute::default()
        };
        let graph = Graph {
            initializer: vec![tensor("a")],
            sparse_initializer: vec![sparse("b")],
            node: holding(attribute),
            ..Graph::default()
        };
        let constant = Attribute { t: Some(tensor("g").into()), ..Attribute::default() };
        let functions = vec![Function { node: holding(constant), ..Function::default() }];
        let model = Model { graph: Some(graph), functions, ..Model::default() };
        assert_eq!(model.tensors().iter().map(|tensor| tensor.name.as_str()).collect::<String>(), "abcdefg");
    }
}
