//! The worker serves only the build of `lockstep` that it came with.

use std::process::{Command, Stdio};

#[test]
fn a_caller_of_the_same_version_but_another_build_is_refused() {
    let run = |build: &str| {
        Command::new(env!("CARGO_BIN_EXE_lockstep-torch")).arg(build).stdin(Stdio::null()).output().unwrap()
    };
    assert!(run(lockstep_wire::BUILD).status.success());
    let refused = run(env!("CARGO_PKG_VERSION"));
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("only that build"));
}
