//! Holds an ONNX export to a reference.
