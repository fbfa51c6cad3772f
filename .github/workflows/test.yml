name: Test

on:
  push:
    branches: [main]
  pull_request:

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
      - run: make lint

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        backend: [none, torch, paddle, mindspore, all, flax]
        python: ["3.11"]
        include:
          - { backend: none, python: "3.10" }
          - { backend: none, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test BACKEND=${{ matrix.backend }}
        env:
          PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA build is large, and the runner's disk is not.
