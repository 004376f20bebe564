//! The tests that need both runtimes or the command. They are one program, since each would take long to link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a test's helpers fail by panicking")]

mod audit;
mod bad_input;
mod checkpoints;
mod commands;
mod companions;
mod compare;
mod coverage;
mod faults;
mod gates;
mod generation;
mod goldens;
mod hints;
mod hub;
mod manual;
mod matrix;
mod mock_hub;
mod ops;
mod outputs;
mod patch;
mod precision;
mod predictions;
mod publishing;
mod quantized;
mod remedies;
mod retrieval;
mod samples;
mod sentence;
mod settings;
mod shortcuts;
mod spoil;
mod stored;
mod support;
mod tokenizers;
mod verdict;
mod xlnet;
