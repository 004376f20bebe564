//! Converts PyTorch transformer checkpoints to ONNX and proves the result.
