//! Finds and fetches libtorch and ONNX Runtime.
