//! ONNX files: written as a stream, read without their weights.
