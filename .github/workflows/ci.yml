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
  ORT_DISABLE_TELEMETRY: "1"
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
        os: [ubuntu-24.04, macos-15, windows-2025]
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
      - name: Cache the runtimes and Python environments
        uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/lockstep
          key: lockstep-${{ matrix.os }}-${{ hashFiles('crates/runtimes/src/platform.rs', 'scripts/requirements-lint.txt', 'python/tests/requirements.txt') }}
      - name: Lint and test
        run: .ci/run
      - name: Parity
        run: cargo xtask parity
      - name: Pack
        if: runner.os != 'Linux'
        run: cargo xtask dist
      - if: runner.os != 'Linux'
        uses: actions/upload-artifact@v4
        with:
          name: packages-${{ matrix.os }}
          path: target/dist/*

  pack-linux:
    name: Pack for Linux
    runs-on: ubuntu-24.04
    # The packages need the C library that they were built on. This is Ubuntu 22.04, with the glibc 2.35 that
    # docs/install.md states, and the wheel takes its tag from it.
    container: buildpack-deps:jammy
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install pip
        run: apt-get update && apt-get install --yes --no-install-recommends python3-pip
      - name: Install Rust
        uses: dtolnay/rust-toolchain@v1
        with:
          toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
      - name: Cache Rust dependencies
        uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true
      - name: Parity
        run: cargo xtask parity
      - name: Pack
        run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-linux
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
    needs: [build, pack-linux, licences]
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
