//! The worker that runs graphs on libtorch.
fn main() {}
