# Fuzzes stable and nightly torch every night. docs/nightly.md says how to use it in another repository.
#
# Repository variables, both optional:
#   TORCH_NIGHTLY_INDEX  the pip index of torch's nightly wheels
#   GPU_RUNNER           the label of a runner with a GPU
name: Nightly fuzzing

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make this run the baseline even if it is red
        type: boolean
        default: false

permissions:
  contents: read

concurrency: nightly-fuzzing

defaults:
  run:
    shell: bash

env:
  FUSEFUZZ: ".[test]" # what pip installs
  CORPUS: corpus
  RUN_OPTIONS: --time 30m
  SCALE_OPTIONS: ""
  PYTEST_OPTIONS: -n auto --fusefuzz-growth

jobs:
  fuzz:
    strategy:
      fail-fast: false
      matrix:
        torch: ${{ fromJSON(vars.TORCH_NIGHTLY_INDEX && '["stable", "nightly"]' || '["stable"]') }}
        part: ${{ fromJSON(vars.GPU_RUNNER && '["1", "2", "3", "4", "corpus", "scale", "gpu"]' || '["1", "2", "3", "4", "corpus", "scale"]') }}
    runs-on: ${{ matrix.part == 'gpu' && vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 90
    env:
      PART: ${{ matrix.part }}
      SHARDS: 4
      SEED: ${{ github.run_number }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        env:
          INDEX: ${{ matrix.torch == 'nightly' && vars.TORCH_NIGHTLY_INDEX || '' }}
        # A self-hosted runner keeps its Python between jobs, and with it the other job's torch.
        run: |
          python -m venv --clear "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          if [ -n "$INDEX" ]; then "$RUNNER_TEMP/venv/bin/pip" install --pre torch --index-url "$INDEX"; fi
          "$RUNNER_TEMP/venv/bin/pip" install "$FUSEFUZZ"

      - name: Restore last night's guidance
        if: matrix.part != 'corpus' && matrix.part != 'scale'
        uses: actions/cache@v5
        with:
          path: guidance.json
          key: guidance-${{ matrix.torch }}-${{ matrix.part }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: guidance-${{ matrix.torch }}-${{ matrix.part }}-

      - uses: actions/cache/restore@v5
        if: matrix.part != 'corpus' && matrix.part != 'scale'
        with:
          path: baseline
          key: baseline-${{ matrix.torch }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: baseline-${{ matrix.torch }}-

      # The last green night's torch is tonight's base. With no such night yet, nothing can be a regression.
      - name: Install the base
        if: matrix.part != 'corpus' && matrix.part != 'scale'
        continue-on-error: true # an old nightly may be gone from the index
        env:
          INDEX: ${{ matrix.torch == 'nightly' && vars.TORCH_NIGHTLY_INDEX || '' }}
        run: |
          base=$(command -v python)
          tonight=$(python -c 'import torch; print(torch.__version__)')
          version=$tonight
          if [ -f baseline/summary.json ]; then version=$(jq -r '.torch | split(", ")[0]' baseline/summary.json); fi
          if [ "$version" != "$tonight" ]; then
            if [ -z "$INDEX" ]; then version=${version%+*}; fi
            python -m venv --clear "$RUNNER_TEMP/before"
            "$RUNNER_TEMP/before/bin/pip" install --no-cache-dir "torch==$version" ${INDEX:+--index-url "$INDEX"}
            "$RUNNER_TEMP/before/bin/pip" install numpy setuptools
            base=$RUNNER_TEMP/before/bin/python
          fi
          echo "BEFORE=$base" >> "$GITHUB_ENV"

      - name: Campaign
        if: matrix.part != 'corpus' && matrix.part != 'scale'
        run: |
          read -ra options <<< "$RUN_OPTIONS"
          if [ "$PART" = gpu ]; then options+=(--device cuda); else options+=(--shard "$PART/$SHARDS"); fi
          if [ -d "$CORPUS" ]; then options+=(--corpus "$CORPUS"); fi
          if [ -f guidance.json ]; then options+=(--guidance guidance.json); fi
          # A pass of your own would run on the base too, and none of its faults would ever be a regression.
          if [ -n "$BEFORE" ] && [[ $RUN_OPTIONS != *--custom-pass* ]]; then options+=(--base "$BEFORE"); fi
          fusefuzz run "${options[@]}" --seed "$SEED" --exit-zero --out "runs/$PART"
          if [ -f "runs/$PART/guidance.json" ]; then cp "runs/$PART/guidance.json" guidance.json; fi

      - name: Scale
        if: matrix.part == 'scale'
        run: |
          read -ra options <<< "$SCALE_OPTIONS"
          if [ -d "$CORPUS" ]; then options+=(--corpus "$CORPUS"); fi
          fusefuzz scale "${options[@]}" --seed "$SEED" --exit-zero --out runs/scale

      - name: Corpus
        if: (matrix.part == 'corpus' || matrix.part == 'gpu') && hashFiles(format('{0}/*.json', env.CORPUS)) != ''
        run: |
          read -ra options <<< "$PYTEST_OPTIONS"
          if [ "$PART" = gpu ]; then options+=(--fusefuzz-device cuda); fi
          pytest "$CORPUS" "${options[@]}" --junitxml "runs/corpus-$PART.xml"

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: run-${{ matrix.torch }}-${{ matrix.part }}
          # Weights and source files are in each run's private folder, and can be in its database.
          path: |
            runs
            !runs/**/private/**
            !runs/**/run.sqlite*
          if-no-files-found: ignore
          overwrite: true
          retention-days: 7

  # One report for each torch, or a pass that only nightly torch has lost would still count as reached.
  report:
    needs: fuzz
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        torch: ${{ fromJSON(vars.TORCH_NIGHTLY_INDEX && '["stable", "nightly"]' || '["stable"]') }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$FUSEFUZZ"
      - uses: actions/download-artifact@v8
        with:
          pattern: run-${{ matrix.torch }}-*
          path: runs
          merge-multiple: true
      - uses: actions/cache/restore@v5
        with:
          path: baseline
          key: baseline-${{ matrix.torch }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: baseline-${{ matrix.torch }}-

      - name: Report
        env:
          ACCEPT: ${{ inputs.accept }}
        run: |
          options=(--out report)
          if [ -d baseline ]; then options+=(--baseline baseline); fi
          if [ "$ACCEPT" = true ]; then options+=(--exit-zero); fi
          status=0
          fusefuzz report runs "${options[@]}" || status=$?
          if [ -f report/report.md ]; then cat report/report.md >> "$GITHUB_STEP_SUMMARY"; fi
          exit "$status"

      # Only a green and complete night becomes the baseline, so what is new stays red until someone deals with it.
      - name: Keep as the baseline
        if: needs.fuzz.result == 'success' || inputs.accept
        id: keep
        run: mkdir -p baseline && cp report/summary.json baseline/
      - uses: actions/cache/save@v5
        if: steps.keep.outcome == 'success'
        with:
          path: baseline
          key: baseline-${{ matrix.torch }}-${{ github.run_id }}-${{ github.run_attempt }}

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ matrix.torch }}
          path: report
          overwrite: true
