name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: nightly

jobs:
  legs:
    name: Legs
    # Another branch's times must not enter the history.
    if: github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch
    uses: ./.github/workflows/legs.yml
    with:
      mode: nightly
    permissions:
      contents: read
      actions: read # to see which runner types have taken a job

  selftest:
    name: Seeded faults are still caught
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: ci/python -m ep selftest --seeds=3

  mutants:
    name: Weakened synchronisation is still caught
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: ci/python ci/mutate.py --seeds=3

  compile:
    name: Every kernel variant compiles
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: ci/python ci/compile_kernels.py --all

  lowest:
    name: The lowest declared versions work
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: ci/lowest --torch

  libraries:
    name: The adapters fit other libraries
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: The pinned releases
        run: ci/python --with test ci/libraries.py
      - name: The newest releases
        if: ${{ !cancelled() }}
        run: ci/python --with test ci/libraries.py --newest

  record:
    name: History and issue
    needs: legs
    if: ${{ !cancelled() && needs.legs.result != 'skipped' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write # to push the perf-history branch
      issues: write # to keep the one issue
      pages: read # to see whether there is a site to publish to
    outputs:
      page-artifact: ${{ steps.record.outputs.page-artifact }}
      publish: ${{ steps.record.outputs.publish }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - name: Install, while no token is in the environment
        run: ci/python -c pass
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ep-*
          path: ${{ runner.temp }}/legs
      - id: record
        env:
          GH_TOKEN: ${{ github.token }}
        run: ci/flow record --legs="$RUNNER_TEMP/legs" --site="$RUNNER_TEMP/site"
      - if: ${{ !cancelled() && steps.record.outputs.page }}
        uses: actions/upload-pages-artifact@fc324d3547104276b827a68afc52ff2a11cc49c9 # v5.0.0
        with:
          name: ${{ steps.record.outputs.page-artifact }}
          path: ${{ runner.temp }}/site
          retention-days: 30

  publish:
    name: Publish the page
    needs: record
    if: ${{ !cancelled() && needs.record.outputs.publish == 'true' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    permissions:
      pages: write # to deploy
      id-token: write # Pages checks where a deployment comes from
    steps:
      - id: pages
        uses: actions/deploy-pages@cd2ce8fcbc39b97be8ca5fce6e763baed58fa128 # v5.0.0
        with:
          artifact_name: ${{ needs.record.outputs.page-artifact }}
