//! Builds, tests and benchmarks Lockstep.
fn main() {}
