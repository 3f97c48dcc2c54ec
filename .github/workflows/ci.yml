name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - python: "3.11"
            targets: lint dist test test-lowest
          # The claude extra installs from Python 3.12 on, so these two run its tests.
          - python: "3.12"
            targets: dist test
          - python: "3.13"
            targets: dist test
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The migration tests run an earlier release from the history.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.targets }}
