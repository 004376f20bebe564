//! Finds a model and reads its config and tensors lazily.
