# A new release of JAX can break lastbit without any commit here.
name: Newest JAX

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x" # JAX drops old Pythons, and pip would then settle for an old JAX
      # Upgraded last, as a library that the tests use may hold JAX back.
      - run: make .venv/group-test && .venv/bin/python -m pip install --upgrade jax jaxlib
      - run: make test-all sweep
