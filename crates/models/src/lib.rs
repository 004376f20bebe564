//! Transformer architectures, as graphs.
