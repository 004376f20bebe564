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
    description: A token for gated or private models. Unless given, the job's HF_TOKEN applies
  artifact:
    description: The name that the reports are kept under, which must differ between jobs
    default: lockstep-reports

runs:
  using: composite
  steps:
    - id: before
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        INPUT_HF_TOKEN: ${{ inputs.hf-token }}
      run: '"$GITHUB_ACTION_PATH/action/keys.sh" before >> "$GITHUB_OUTPUT"'

    # Caches are restored and saved in steps of their own, since actions/cache saves only in a job that passes.
    - id: package
      name: Restore Lockstep
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/lockstep-package
        key: lockstep-package-${{ steps.before.outputs.system }}-${{ steps.before.outputs.package }}
    # A saved cache never changes, and a run may fetch only a part of what the next needs. So these two are saved with
    # a hash of their contents after the key, and the newest is restored.
    - id: runtimes
      name: Restore the runtimes
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/lockstep-runtimes
        key: lockstep-runtimes-${{ steps.before.outputs.system }}-${{ steps.before.outputs.package }}-${{ inputs.artifact }}+
        restore-keys: lockstep-runtimes-${{ steps.before.outputs.system }}-${{ steps.before.outputs.package }}-${{ inputs.artifact }}+
    # Pull requests from forks can read caches, so models that may have needed a token stay out of them.
    - id: models
      name: Restore the models
      if: steps.before.outputs.has-token == 'false'
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/lockstep-models
        key: lockstep-models-${{ runner.os }}-${{ hashFiles(inputs.config) }}-${{ inputs.artifact }}+
        restore-keys: lockstep-models-${{ runner.os }}-${{ hashFiles(inputs.config) }}-${{ inputs.artifact }}+

    - name: Install Lockstep
      if: steps.package.outputs.cache-hit != 'true'
      shell: bash
      env:
        INPUT_PACKAGE: ${{ inputs.package }}
        PACKAGE_FOLDER: ${{ runner.temp }}/lockstep-package
        LOCKSTEP_CACHE: ${{ runner.temp }}/lockstep-runtimes
      run: '"$GITHUB_ACTION_PATH/action/install.sh"'
    - name: Save Lockstep
      if: steps.package.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/lockstep-package
        key: ${{ steps.package.outputs.cache-primary-key }}

    - name: Check
      shell: bash
      env:
        INPUT_CONFIG: ${{ inputs.config }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_ONLY: ${{ inputs.only }}
        INPUT_TAGS: ${{ inputs.tags }}
        INPUT_HF_TOKEN: ${{ inputs.hf-token }}
        # A job may use the Action twice, once with a token, and only the folder of the other use is saved.
        HF_HUB_CACHE: ${{ runner.temp }}/lockstep-${{ steps.before.outputs.has-token == 'true' && 'private-' || '' }}models
        LOCKSTEP: ${{ runner.temp }}/lockstep-package/bin/lockstep
        LOCKSTEP_CACHE: ${{ runner.temp }}/lockstep-runtimes
        REPORTS: ${{ runner.temp }}/lockstep-reports
      run: '"$GITHUB_ACTION_PATH/action/check.sh"'
    - name: Keep the reports
      if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/lockstep-reports

    - id: after
      if: ${{ !cancelled() }}
      shell: bash
      env:
        HF_HUB_CACHE: ${{ runner.temp }}/lockstep-models
        LOCKSTEP_CACHE: ${{ runner.temp }}/lockstep-runtimes
      run: '"$GITHUB_ACTION_PATH/action/keys.sh" after >> "$GITHUB_OUTPUT"'
    - name: Save the runtimes
      if: >-
        !cancelled() && steps.runtimes.outcome == 'success' && steps.after.outputs.runtimes != '' &&
        !endsWith(steps.runtimes.outputs.cache-matched-key, steps.after.outputs.runtimes)
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/lockstep-runtimes
        key: ${{ steps.runtimes.outputs.cache-primary-key }}${{ steps.after.outputs.runtimes }}
    - name: Save the models
      if: >-
        !cancelled() && steps.models.outcome == 'success' && steps.after.outputs.models != '' &&
        !endsWith(steps.models.outputs.cache-matched-key, steps.after.outputs.models)
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/lockstep-models
        key: ${{ steps.models.outputs.cache-primary-key }}${{ steps.after.outputs.models }}
