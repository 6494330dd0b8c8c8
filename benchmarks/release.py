"""This tree beside an earlier commit on SFT, DPO and GRPO, to show that a change has cost no speed.

python benchmarks/release.py a053660
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import transformers

import workloads

ROOT = Path(__file__).resolve().parents[1]


def questions(data, _):
    lines = (data / "gsm8k" / "train.jsonl").read_text().splitlines()
    return ({"prompt": json.loads(line)["question"]} for line in lines)


ROLLOUTS = {"group_size": 8, "max_new_tokens": 32, "reward": f"{ROOT}/benchmarks/grpo.py:varied"}
# method: (rows, samples or prompts in a step, other options)
METHODS = {
    "sft": (workloads.alpaca, 4, {}),
    "dpo": (workloads.pairs, 1, {}),
    "grpo": (questions, 1, {f"rl.{name}": value for name, value in ROLLOUTS.items()}),
}


def unpack(commit, folder):
    """The `src` of that commit."""
    subprocess.run(["git", "-C", ROOT, "archive", "-o", folder / "old.tar", commit, "src"], check=True)
    shutil.unpack_archive(folder / "old.tar", folder)
    return folder / "src"


def train(source, options):
    """Run the `skylift train` of the tree at `source`, and return its metrics."""
    flags = [x for name, value in options.items() for x in (f"--{name.replace('_', '-')}", str(value))]
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "skylift", "train", *flags, "--output", output]
        done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def tokens_per_second(runs):
    """Each step but the first counts at its best over the runs, as other work on the machine only ever slows one."""
    steps = list(zip(*runs, strict=True))[1:]
    seconds = sum(min(line["seconds"] for line in step) for step in steps)
    seconds += min(run[0].get("reference_seconds", 0) for run in runs)
    return sum(step[0]["tokens"] for step in steps) / seconds


def compare(method, sources, options, folder):
    source, size, extra = METHODS[method]
    rows = islice(source(options.data, transformers.AutoTokenizer.from_pretrained(options.model)), size * options.steps)
    (data := folder / f"{method}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"model": options.model, "data": data, "method": method, "steps": options.steps, "batch_size": size}
    runs = [], []
    for side in [0, 1, 1, 0] * options.rounds:  # in this order, a steady drift of the machine favours neither
        runs[side].append(train(sources[side], flags | {"shuffle": False} | extra))
    old, new = map(tokens_per_second, runs)
    losses = " | ".join(f"{side[0][-1]['loss']:.6f}" for side in runs)
    print(f"| {method} | {old:,.1f} | {new:,.1f} | {new / old:.2f}x | {losses} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds llama-factory/ and gsm8k/")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1, help="a round runs each side twice")
    options = parser.parse_args()
    print(f"| method | {options.commit}, tokens/s | this tree | speed-up | its last loss | this tree's |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        old = unpack(options.commit, Path(name))
        for method in options.methods:
            compare(method, (old, ROOT / "src"), options, Path(name))


if __name__ == "__main__":
    main()
