name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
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

defaults:
  run:
    shell: bash

jobs:
  build:
    name: Lint, test and pack
    strategy:
      fail-fast: false
      matrix:
        # The oldest Ubuntu, since the Linux packages need the C library that they were built on.
        os: [ubuntu-22.04, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Cache Rust dependencies
        uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true
      - name: Place the runtimes' cache
        run: echo "LOCKSTEP_CACHE=$RUNNER_TEMP/lockstep" >> "$GITHUB_ENV"
      - name: Cache the runtimes and Python linters
        uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/lockstep
          key: lockstep-${{ matrix.os }}-${{ hashFiles('crates/runtimes/src/platform.rs', 'scripts/requirements-lint.txt') }}
      - name: Lint and test
        run: .ci/run
      - name: Parity
        run: cargo xtask parity
      - name: Pack
        run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.os }}
          path: target/dist/*

  licences:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check licenses
          arguments: --workspace

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [build, licences]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: packages-*
          merge-multiple: true
          path: dist
      - name: Attach the archives and wheels to a release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
