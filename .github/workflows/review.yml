# Fuzzes the pass that ships with fusefuzz whenever a pull request touches it. docs/diff.md describes the action.
name: Review

on:
  pull_request:
    paths: [fuzzer/torch_internals/addmm_activation.py, action.yml]

permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: ./
        with:
          custom-pass: fuzzer/torch_internals/addmm_activation.py:AddmmActivation@post_grad_pre
