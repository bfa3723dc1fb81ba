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
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: plan
        env:
          MODE: ${{ inputs.mode }}
          TYPE: ${{ inputs.type }}
        run: ci/flow plan --mode="$MODE" --type="$TYPE"

  leg:
    name: ${{ matrix.name }}
    needs: plan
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
          persist-credentials: false
      - uses: ./
        with:
          type: ${{ matrix.name }}
          mode: ${{ inputs.mode }}
