//! Graph passes, and lowering to ONNX.
