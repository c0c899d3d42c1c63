name: test

on:
  push:
    branches: [main]
  pull_request:
  # Nothing is pinned, so this run tests the latest release of every library.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-python3.15, test-install, test-spark, test-tools, test-cluster, docs, demo]
    steps:
      - uses: actions/checkout@v4
        with:
          # test-install clones the checkout, which a shallow one does not allow.
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          # The last one becomes python3.
          python-version: |
            3.15
            3.14
      # Ubuntu forbids the network namespace of test-cluster by default.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }}
