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
    env:
      EP_VENV: ${{ github.workspace }}/.venv # one environment for .ci/run and the action
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 0
          submodules: recursive
          persist-credentials: false
      - name: Cache downloaded packages
        uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ~/.cache/pip
          key: ep-pip-checks-${{ hashFiles('ci/python', 'ci/requirements*.txt', 'pyproject.toml') }}
      - run: .ci/run
      - uses: ./
        with:
          runner: cpu
          provisional: true
          comment: false

  approval:
    name: Approval of a fork's code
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
      actions: read # to see which runner types have taken a job

  # The one check to require. It must always run: GitHub counts a skipped job as a success.
  required:
    name: ep required
    needs: [cpu, approval, legs]
    if: always()
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: read
      pull-requests: write # to keep the one comment
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ep-*
          path: ${{ runner.temp }}/legs
      - env:
          GH_TOKEN: ${{ github.token }}
          NEEDS: ${{ toJSON(needs) }}
        run: ci/flow required --legs="$RUNNER_TEMP/legs" "$NEEDS"
