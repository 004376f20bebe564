name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  CARGO_TERM_COLOR: always
  # The workspace's rust-version. A newer clippy's lints then arrive with a commit, not overnight.
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  check:
    name: Lint, test and parity
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Cache Rust dependencies
        uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true
      - name: Cache the runtimes and Python linters
        uses: actions/cache@v4
        with:
          path: ~/.cache/lockstep
          key: lockstep-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('crates/runtimes/src/platform.rs', 'scripts/requirements-lint.txt') }}
      - name: Lint and test
        run: .ci/run
      - name: Parity
        run: cargo xtask parity
