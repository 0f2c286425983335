name: fusefuzz
description: Says what a pull request to PyTorch, or to your own Inductor passes, breaks and what it fixes.

inputs:
  custom-pass:
    description: Your passes, one FILE.py:NAME[@STAGE] or package.module:NAME[@STAGE] to a line. Without any, the pull request is a patch to torch.
    default: ""
  patch:
    description: A file with the patch to torch. The default is the pull request's diff.
    default: ""
  time:
    description: How long to search.
    default: 5m
  options:
    description: More options for the command, split at spaces. With --no-strict, a run without a verdict is not red.
    default: ""
  python:
    description: The interpreter whose torch is tested. fusefuzz is installed there.
    default: python
  artifact:
    description: The name under which the report is uploaded. It holds no weights and no source files.
    default: fusefuzz-report
  token:
    description: For reading the pull request's diff. No step that runs the patch is given it.
    default: ${{ github.token }}

runs:
  using: composite
  steps:
    - name: Install
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: '"$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"'

    - name: Fetch the diff
      if: inputs.custom-pass == '' && inputs.patch == ''
      shell: bash
      env:
        GH_TOKEN: ${{ inputs.token }}
        NUMBER: ${{ github.event.pull_request.number }}
        BASE: ${{ github.event.pull_request.base.sha }}
        HEAD: ${{ github.event.pull_request.head.sha }}
      # GitHub serves no diff of more than 300 files or 20,000 lines. Then git makes it, from the two commits.
      run: |
        gh pr diff "${NUMBER:?this is no pull request, so give the input patch or custom-pass}" \
          --repo "$GITHUB_REPOSITORY" > "$RUNNER_TEMP/fusefuzz.diff" && exit
        fork=$(gh api "repos/$GITHUB_REPOSITORY/compare/$BASE...$HEAD?per_page=1" --jq .merge_base_commit.sha)
        cd "$(mktemp -d)"
        git init --quiet --bare
        git -c 'credential.helper=!gh auth git-credential' fetch --quiet --depth=1 \
          "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$fork" "$HEAD"
        git diff "$fork" "$HEAD" > "$RUNNER_TEMP/fusefuzz.diff"

    - name: Review
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        PASSES: ${{ inputs.custom-pass }}
        PATCH: ${{ inputs.patch }}
        TIME: ${{ inputs.time }}
        OPTIONS: ${{ inputs.options }}
      # -P keeps a checkout of PyTorch, whose torch folder is not built, from hiding the installed one.
      run: |
        read -ra options <<< "$OPTIONS"
        while read -r pass; do
          if [ -n "$pass" ]; then options+=("--custom-pass=$pass"); fi
        done <<< "$PASSES"
        command=(diff "--patch=${PATCH:-$RUNNER_TEMP/fusefuzz.diff}")
        if [ -n "$PASSES" ] && [ -z "$PATCH" ]; then command=(run); fi
        run="$RUNNER_TEMP/fusefuzz-run" report="$RUNNER_TEMP/fusefuzz-report" status=0
        rm -rf "$run" "$report"
        "$PYTHON" -P -m fuzzer "${command[@]}" "${options[@]}" "--time=$TIME" "--out=$run" || status=$?
        if [ -f "$run/summary.json" ]; then
          "$PYTHON" -P -m fuzzer report "$run" --exit-zero "--out=$report"
          cat "$report/report.md" >> "$GITHUB_STEP_SUMMARY"
          cat "$report/annotations.txt"
        fi
        exit "$status"

    - uses: actions/upload-artifact@v7
      if: always()
      with:
        name: ${{ inputs.artifact }}
        path: ${{ runner.temp }}/fusefuzz-report
        if-no-files-found: ignore
        overwrite: true
