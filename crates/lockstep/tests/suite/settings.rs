//! Every setting of a config is implemented, refused or harmless, and no trained tensor is dropped.
