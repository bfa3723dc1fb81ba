# The suite on each runner type in ci/runners.toml. Only this file starts jobs on self-hosted machines.
name: Legs

on:
  workflow_call:
    inputs:
      mode:
        description: pr, nightly or baseline
        type: string
        required: true
      type:
        description: One runner type. The default is all that are enabled.
        type: string
        default: ""

permissions: {}

jobs:
  plan:
    name: Plan
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
      actions: read # to see which runner types have taken a job
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      probes: ${{ steps.plan.outputs.probes }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: plan
        env:
          GH_TOKEN: ${{ github.token }}
          MODE: ${{ inputs.mode }}
          TYPE: ${{ inputs.type }}
        run: ci/flow plan --mode="$MODE" --type="$TYPE"

  # An empty job for each type that has taken none lately. If no runner comes, the watcher fails, which cancels it.
  probe:
    name: Is there a runner (${{ matrix.name }})
    needs: plan
    strategy:
      fail-fast: true
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.probes) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: ${{ matrix.minutes }}
    permissions:
      contents: read
      actions: read # to see whether the probes have started
    steps:
      - if: matrix.watch
        uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - if: matrix.watch
        env:
          GH_TOKEN: ${{ github.token }}
          TYPES: ${{ matrix.watch }}
        run: ci/flow watch "$TYPES"

  leg:
    name: ${{ matrix.name }}
    needs: [plan, probe]
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: ${{ matrix.minutes }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - uses: ./
        with:
          type: ${{ matrix.name }}
          mode: ${{ inputs.mode }}
          comment: false # the required job writes it, so that no job that runs the kernels needs to write
