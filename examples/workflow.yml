# For a training repository's .github/workflows: check each parallel layout on every pull request.
# It expects shardcheck as a submodule in third_party/. With a small model, gloo on the runner's CPUs is enough.
name: parallel layouts
on: pull_request
permissions:
  contents: read

jobs:
  shardcheck:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt ./third_party/shardcheck

      # The key must cover all that the reference depends on.
      - uses: actions/cache@v4
        with:
          path: stored
          key: reference-${{ hashFiles('train.py', 'model/**', 'data/**', 'requirements.txt') }}
      - name: Record the reference, unless it is stored
        run: |
          if [ ! -d stored ]; then
            shardcheck record -o stored/ref --steer -- python train.py
            shardcheck record -o stored/twin1 --steer --ref stored/ref --twin 1 -- python train.py
          fi

      - name: Check the layouts
        run: |
          shardcheck check --ref stored --timeout 600 \
            --test "torchrun --nproc-per-node 2 train.py --tp 2" \
            --test "torchrun --nproc-per-node 4 train.py --tp 2 --dp 2" \
            --html report.html --junit junit.xml --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shardcheck
          path: |
            report.html
            junit.xml
            shardcheck-out/*.log
