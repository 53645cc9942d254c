name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # The runner has no GPU, so `make` installs the CPU build of torch and skips 3 GB of CUDA libraries.
      TORCH: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make lint types
      - run: make test
      - run: make cuda-codegen
      - run: make reproduce
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: results/quick/report
