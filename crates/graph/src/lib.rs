//! The ops, shapes and builder that define a model once for both back ends.
