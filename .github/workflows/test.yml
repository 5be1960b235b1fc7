name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      # PyPI's torch for Linux brings gigabytes of CUDA libraries, which no runner can use.
      - run: make .venv/.torch
        env:
          PIP_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: make test
