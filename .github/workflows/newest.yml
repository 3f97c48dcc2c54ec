# No lock file holds the dependencies back, so each run installs their newest releases. This finds
# a break in LangChain or a client even when nothing has changed here.
name: Newest releases

on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The migration tests run an earlier release from the history.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: .ci/run test
      - name: List the versions that were tested
        if: always()
        run: .venv/bin/python -m pip list
