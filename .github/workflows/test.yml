name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint docs

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        backend: [none, torch, paddle, mindspore, all, flax, devices, extras]
        python: ["3.11"]
        include:
          - { backend: none, python: "3.10" }
          - { backend: none, python: "3.14" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test runs the plugin of an earlier release.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test BACKEND=${{ matrix.backend }}
        env:
          PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA build is large, and the runner's disk is not.

  rows:
    runs-on: ubuntu-latest
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - id: list # Once a week, the newest releases instead.
        run: echo "names=$(python3 .ci/matrix.py --list ${{ github.event_name == 'schedule' && '--newest' || '' }})" >> "$GITHUB_OUTPUT"

  versions:
    needs: rows
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.rows.outputs.names) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make matrix ARGS=${{ matrix.row }}
        env:
          PIP_NO_CACHE_DIR: "1"
