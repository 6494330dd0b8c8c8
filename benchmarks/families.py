"""Narrow models with recurrent layers or a sparse indexer: SFT beside TRL, and GRPO's rollouts.

python benchmarks/families.py [sft] [rollouts]
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import median

import contender
import synthetic
from train import PEERS
from turns import take_turns
from workloads import turn

SYSTEM, QUESTION, ANSWER, SAMPLES, STEPS = 1024, 32, 64, 16, 4


def words(generator, count):
    return " ".join(str(generator.randrange(1, synthetic.WORDS)) for _ in range(count))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def in_turn(jobs, folder):
    """For each job, its reports on the steps after the first."""
    shared = {"steps": STEPS, "precision": "fp32", "trainer": "skylift", "options": {}}
    commands = [contender.command(shared | job | {"output": str(folder / str(n))}) for n, job in enumerate(jobs)]
    return [reports[1:] for reports in take_turns(commands, STEPS)]


def sft(folder, options):
    generator = random.Random(0)
    system = turn("system", words(generator, SYSTEM))
    rows = [
        {
            "prompt": [system, turn("user", words(generator, QUESTION))],
            "completion": [turn("assistant", words(generator, ANSWER))],
        }
        for _ in range(SAMPLES * STEPS)
    ]
    job = {"method": "sft", "data": write_rows(folder / "chats.jsonl", rows), "batch_size": SAMPLES}
    print("| model | Skylift, tokens/s | TRL | Skylift is | last losses |", flush=True)
    for shape in options.shapes:
        job["model"] = synthetic.save_model(folder / shape / "model", shape)
        runs = in_turn([job, job | PEERS["1"]], folder / shape)
        ours, theirs = (runs[0][-1]["tokens"] / median(step["seconds"] for step in run) for run in runs)
        losses = " and ".join(f"{run[-1]['loss']:.4f}" for run in runs)
        print(f"| {shape} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f}x | {losses} |", flush=True)


def rollouts(folder, _):
    generator, shapes = random.Random(0), ("narrow Qwen3", "narrow Qwen3.5")
    data = write_rows(folder / "prompts.jsonl", [{"prompt": words(generator, 256)} for _ in range(4 * STEPS)])
    job = {"data": data, "method": "grpo", "batch_size": 4, "new": 128}
    runs = in_turn([job | {"model": synthetic.save_model(folder / shape, shape)} for shape in shapes], folder)
    seconds = [median(step["rollout_seconds"] for step in run) for run in runs]
    print("| model | rollout | of the dense model's |")
    for shape, own in zip(shapes, seconds, strict=True):
        print(f"| {shape} | {own:.2f} s | {own / seconds[0]:.2f}x |")


def main():
    tasks = {task.__name__: task for task in (sft, rollouts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    parser.add_argument("--shapes", nargs="+", choices=synthetic.SHAPES, default=["narrow Qwen3.5", "narrow GLM-5"])
    options = parser.parse_args()
    for name in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            tasks[name](Path(folder), options)


if __name__ == "__main__":
    main()
