name: Conformance

# It installs torch and transformers and converts many models, which is too slow for every commit.
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

env:
  CARGO_TERM_COLOR: always
  ORT_DISABLE_TELEMETRY: "1"
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  conformance:
    name: Hold every setting to transformers
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Cache Rust dependencies
        uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true
      - name: Sweep the settings
        run: cargo xtask conformance
