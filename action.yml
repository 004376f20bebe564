name: Lockstep
description: Checks that ONNX exports are in parity with their PyTorch checkpoints

inputs:
  config:
    description: The matrix of checks
    default: lockstep.toml
  shard:
    description: This job's part of the matrix, as I/N
    default: 1/1
  only:
    description: Runs only the rows whose name contains one of these lines
  tags:
    description: Also runs the rows that have one of these tags, one a line
  package:
    description: What pip installs, such as a release's wheel. Unless given, the Action's own source is built
  hf-token:
    description: A token for gated or private models
  artifact:
    description: The name that the reports are kept under, which must differ between jobs
    default: lockstep-reports

runs:
  using: composite
  steps:
    - id: key
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
      run: '"$GITHUB_ACTION_PATH/action/install.sh" key >> "$GITHUB_OUTPUT"'
    - name: Cache Lockstep and its runtimes
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/lockstep-cache
        key: lockstep-${{ runner.os }}-${{ runner.arch }}-${{ steps.key.outputs.key }}
    # Pull requests from forks can read caches, so models that need a token stay out of them.
    - name: Cache the models
      if: inputs.hf-token == ''
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/lockstep-models
        key: lockstep-models-${{ hashFiles(inputs.config) }}-${{ inputs.artifact }}
    - name: Install Lockstep
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        LOCKSTEP_CACHE: ${{ runner.temp }}/lockstep-cache
      run: '"$GITHUB_ACTION_PATH/action/install.sh" install'
    - name: Check
      shell: bash
      env:
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_ONLY: ${{ inputs.only }}
        INPUT_TAGS: ${{ inputs.tags }}
        HF_TOKEN: ${{ inputs.hf-token }}
        HF_HUB_CACHE: ${{ runner.temp }}/lockstep-models
        LOCKSTEP: ${{ runner.temp }}/lockstep-cache/package/bin/lockstep
        LOCKSTEP_CACHE: ${{ runner.temp }}/lockstep-cache
        REPORTS: ${{ runner.temp }}/lockstep-reports
      run: '"$GITHUB_ACTION_PATH/action/check.sh"'
    - name: Keep the reports
      if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/lockstep-reports
