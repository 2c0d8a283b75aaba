name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: .ci/run

  install:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { source: sdist, python: "3.12", torch: "2.11", compiler: clang++, modules: cpu }
          - { source: git, python: "3.12", torch: "2.13", compiler: absent, modules: none }
          - { source: wheel, python: "3.12", torch: "2.14", compiler: g++, modules: cpu }
          - { source: wheel, python: "3.15", torch: "2.16", compiler: g++, modules: cpu }
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install 'torch==${{ matrix.torch }}.*'
      - run: .ci/try-install ${{ matrix.source }} python ${{ matrix.modules }}
        env:
          CXX: ${{ matrix.compiler }}

  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install build 'cibuildwheel==4.4.*'
      - run: python -m build --sdist
      # From the sdist, which shows that it is complete.
      - run: python -m cibuildwheel --output-dir dist dist/*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.runner }}
          path: dist
