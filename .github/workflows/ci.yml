name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - uses: actions/setup-node@v6
        with:
          node-version-file: package.json
      - run: .ci/run
        env:
          # The runner has no GPU, and two copies of PyTorch's CUDA build would fill its disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
