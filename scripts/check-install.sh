#!/usr/bin/env bash
# Installs the committed tree as a wheel and from git, into a new environment, and runs the demo's job with each.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv env
cp "$checkout"/examples/demo.py "$checkout"/examples/demo.jsonl .
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$checkout"

for source in wheels/skylift-*.whl "git+file://$checkout"; do
    echo "== $source"
    env/bin/pip install --quiet -c "$checkout/constraints.txt" "$source"
    env/bin/skylift --version
    env/bin/python demo.py | tee answers.txt
    grep -q '^After: .*Python package' answers.txt
    env/bin/pip uninstall --quiet --yes skylift
    rm -rf out-demo
done
