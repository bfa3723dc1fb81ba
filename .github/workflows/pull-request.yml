name: Pull request

on:
  pull_request:
  merge_group:

permissions: {}

concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

jobs:
  cpu:
    name: CPU checks
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: .ci/run
      - uses: ./
        with:
          runner: cpu
          provisional: true

  approval:
    name: Approval of a fork's code
    needs: cpu
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    environment: ${{ github.event.pull_request && github.event.pull_request.head.repo.id != github.event.repository.id && 'gpu-forks' || '' }}
    permissions:
      contents: read
      actions: read # to see who approved this run
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - env:
          GH_TOKEN: ${{ github.token }}
        run: ci/flow approved

  legs:
    name: Legs
    needs: approval
    uses: ./.github/workflows/legs.yml
    with:
      mode: pr
    permissions:
      contents: read

  # The one check to require. It must always run: GitHub counts a skipped job as a success.
  required:
    name: ep required
    needs: [cpu, approval, legs]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - env:
          NEEDS: ${{ toJSON(needs) }}
        run: ci/flow required "$NEEDS"
