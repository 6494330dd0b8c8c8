"""Narrow models with recurrent layers or a sparse indexer: SFT beside an earlier commit and TRL, and GRPO's rollouts.

python benchmarks/families.py [sft] [rollouts]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import release
import synthetic
from workloads import turn

SYSTEM, QUESTION, ANSWER, SAMPLES, STEPS = 1024, 32, 64, 16, 3


def words(generator, count):
    return " ".join(str(generator.randrange(1, synthetic.WORDS)) for _ in range(count))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def trl(model, data, folder):
    """One sample a pass, which is its fastest here, without gradient checkpointing and with Skylift's allocator."""
    job = {"trainer": "trl", "method": "sft", "model": model, "data": data, "steps": STEPS, "batch_size": SAMPLES}
    job |= {"lr": 1e-6, "precision": "fp32", "allocator": True}
    job["options"] = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}
    command = [sys.executable, Path(__file__).with_name("contender.py"), json.dumps(job), folder / "result"]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr[-3000:])
    result = json.loads((folder / "result").read_text())
    return [{"seconds": x, "loss": loss} for x, loss in zip(result["seconds"], result["losses"], strict=True)]


def sft(folder, options):
    commit = options.commit
    generator, old = random.Random(0), release.unpack(commit, folder)
    system = turn("system", words(generator, SYSTEM))
    rows = [
        {
            "prompt": [system, turn("user", words(generator, QUESTION))],
            "completion": [turn("assistant", words(generator, ANSWER))],
        }
        for _ in range(SAMPLES * STEPS)
    ]
    data = write_rows(folder / "chats.jsonl", rows)
    print("| model | trainer | tokens/s | this tree is | last loss |", flush=True)
    for shape in options.shapes:
        model = synthetic.save_model(folder / shape, shape)
        flags = {"model": model, "data": data, "steps": STEPS, "batch_size": SAMPLES, "shuffle": False, "lr": 1e-6}
        flags |= {"precision": "fp32", "optim.schedule": "constant"}
        runs = {"this tree": release.train(release.ROOT / "src", flags), commit: release.train(old, flags)}
        runs["TRL"] = trl(model, data, folder)
        seconds = {name: min(line["seconds"] for line in lines[1:]) for name, lines in runs.items()}
        for name, lines in runs.items():
            speed, ratio = runs["this tree"][-1]["tokens"] / seconds[name], seconds[name] / seconds["this tree"]
            print(f"| {shape} | {name} | {speed:,.0f} | {ratio:.1f}x | {lines[-1]['loss']:.4f} |", flush=True)


def rollouts(folder, _):
    generator = random.Random(0)
    data = write_rows(folder / "prompts.jsonl", [{"prompt": words(generator, 256)} for _ in range(4 * STEPS)])
    flags = {"data": data, "method": "grpo", "steps": STEPS, "batch_size": 4, "precision": "fp32"}
    flags |= {f"rl.{name}": x for name, x in (release.ROLLOUTS | {"max_new_tokens": 128}).items()}
    print("| model | rollout | of the dense model's | tokens |", flush=True)
    dense = None
    for shape in ("narrow Qwen3", "narrow Qwen3.5"):
        lines = release.train(release.ROOT / "src", flags | {"model": synthetic.save_model(folder / shape, shape)})
        best = min(lines, key=lambda line: line["rollout_seconds"])
        seconds = best["rollout_seconds"]
        dense = dense or seconds
        print(f"| {shape} | {seconds:.2f} s | {seconds / dense:.2f}x | {best['tokens']:,} |")


def main():
    tasks = {task.__name__: task for task in (sft, rollouts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    parser.add_argument("--commit", default="a053660")
    parser.add_argument("--shapes", nargs="+", choices=synthetic.SHAPES, default=["narrow Qwen3.5", "narrow GLM-5"])
    options = parser.parse_args()
    for name in options.tasks:
        with tempfile.TemporaryDirectory() as folder:
            tasks[name](Path(folder), options)


if __name__ == "__main__":
    main()
