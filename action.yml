name: ep
description: Check expert-parallel dispatch and combine kernels, time them, and gate them against a baseline.

inputs:
  runner:
    description: This machine's runner key, as `ep doctor` prints it. Give this or `type`.
    default: ""
  type:
    description: The name of an entry in the runners file, which can describe several nodes.
    default: ""
  runners:
    description: The runners file, for `type`.
    default: ci/runners.toml
  backend:
    description: A built-in name, package.module:Class or path/to/file.py:Class.
    default: ""
  build:
    description: The command that builds the backend in a checkout. It runs in every mode, and on the base commit too.
    default: ""
  baselines:
    description: The folder of stored baselines.
    default: perf_baselines
  cases:
    description: Patterns of the cases to time, one a line. The default is the whole gated set.
    default: ""
  provisional:
    description: With `runner`, true blocks on correctness only, for a machine that has no baseline yet.
    default: "false"
  mode:
    description: pr, nightly or baseline.
    default: pr
  comment:
    description: true keeps one comment on the pull request up to date, if the job has pull-requests write permission.
    default: "true"
  artifact:
    description: The name of the uploaded reports. The default is ep- and the type or runner key.
    default: ""

outputs:
  status:
    description: 0 passed, 1 wrong result or regression, 2 bad usage, 3 could not judge.
    value: ${{ steps.suite.outputs.status }}

runs:
  using: composite
  steps:
    - name: Read the inputs and fetch the base commit
      id: prepare
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        KEY: ${{ inputs.runner }}
        TYPE: ${{ inputs.type }}
        RUNNERS: ${{ inputs.runners }}
        MODE: ${{ inputs.mode }}
      run: |
        "$GITHUB_ACTION_PATH/ci/flow" prepare --key="$KEY" --type="$TYPE" --runners="$RUNNERS" --mode="$MODE"

    - name: Cache downloaded packages
      # A self-hosted machine keeps the whole environment.
      if: runner.environment == 'github-hosted' && steps.prepare.outputs.pip-key
      uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ~/.cache/pip
        key: ${{ steps.prepare.outputs.pip-key }}

    - name: Cache compiled kernels
      uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
      with:
        path: ${{ runner.temp }}/ep-kernels
        # A saved cache is never updated, and any file may hold a kernel, so each commit saves its own.
        # Triton keys each kernel by its source, so an older cache is safe to start from.
        key: ep-kernels-${{ steps.prepare.outputs.name }}--${{ inputs.mode }}-${{ github.sha }}
        restore-keys: ep-kernels-${{ steps.prepare.outputs.name }}--

    - name: Check, time and gate
      id: suite
      shell: bash
      env:
        TRITON_CACHE_DIR: ${{ runner.temp }}/ep-kernels
        KEY: ${{ inputs.runner }}
        TYPE: ${{ inputs.type }}
        RUNNERS: ${{ inputs.runners }}
        BACKEND: ${{ inputs.backend }}
        BUILD: ${{ inputs.build }}
        BASELINES: ${{ inputs.baselines }}
        CASES: ${{ inputs.cases }}
        PROVISIONAL: ${{ inputs.provisional }}
        MODE: ${{ inputs.mode }}
      # The checkout is cleaned for every job, so the environment is kept outside it.
      # Old kernels are dropped, since each cache would otherwise hold those of every earlier commit.
      run: |
        mkdir -p "$TRITON_CACHE_DIR"
        find "$TRITON_CACHE_DIR" -mindepth 1 -maxdepth 1 -mtime +30 -exec rm -rf {} +
        export EP_VENV="${EP_VENV:-$RUNNER_TOOL_CACHE/ep-venv}"
        exec "$GITHUB_ACTION_PATH/ci/flow" leg --out="$RUNNER_TEMP/ep-out" --key="$KEY" --type="$TYPE" \
          --runners="$RUNNERS" --backend="$BACKEND" --build="$BUILD" --baselines="$BASELINES" --cases="$CASES" \
          --provisional="$PROVISIONAL" --mode="$MODE"

    - name: Update the pull request's comment
      if: ${{ !cancelled() && steps.prepare.outputs.name && inputs.comment == 'true' }}
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
      run: |
        "$GITHUB_ACTION_PATH/ci/flow" comment --legs="$RUNNER_TEMP/ep-out"

    - name: Upload JUnit, results and failing cases
      if: always() && steps.prepare.outputs.name
      uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
      with:
        name: ${{ inputs.artifact || format('ep-{0}', steps.prepare.outputs.name) }}
        path: ${{ runner.temp }}/ep-out
        overwrite: true
        retention-days: 30
