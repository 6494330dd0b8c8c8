"""Preprocessing beside `datasets.map`, and its memory as the input grows.

python benchmarks/data.py speed memory
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import datasets
import psutil
import transformers

import workloads
from skylift import Config
from skylift.data import preprocess
from skylift.engine.resolve import open_model


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def web_text(data, megabytes, target):
    text = (data / "llama-factory" / "c4_demo.jsonl").read_bytes().rstrip(b"\n") + b"\n"
    with target.open("wb") as file:
        for _ in range(round(megabytes * 1e6 / len(text))):
            file.write(text)
    return target


def speed(options, folder):
    tokenizer, cores = transformers.AutoTokenizer.from_pretrained(options.model), len(os.sched_getaffinity(0))
    chats = folder / "chats.jsonl"
    rows = [*workloads.alpaca(options.data, tokenizer), *workloads.solved_problems(options.data)]
    chats.write_text("".join(json.dumps({"messages": row["prompt"] + row["completion"]}) + "\n" for row in rows))
    table = datasets.Dataset.from_list([json.loads(line) for line in chats.read_bytes().splitlines()])
    datasets.disable_progress_bars()

    def ours(file):
        _, reading = open_model(Config(model=options.model), "supervised")
        return lambda: preprocess.write_store([file], reading, folder / "store")

    def mapped(processes):
        def render(row):
            return {"input_ids": tokenizer.apply_chat_template(row["messages"], return_dict=False)}

        return lambda: table.map(render, num_proc=processes, remove_columns="messages")

    ways = {"Skylift": ours(chats), "datasets.map": mapped(None), f"datasets.map, {cores} processes": mapped(cores)}
    runs = [[seconds(way) for way in ways.values()] for _ in range(3)]
    print(f"{len(rows):,} chats. None is repeated, since a word that recurs is faster.\n")
    print("| way | seconds | Skylift is | in each run |")
    for index, title in enumerate(ways):
        taken, ratios = median(run[index] for run in runs), [run[index] / run[0] for run in runs]
        print(f"| {title} | {taken:.1f} | {median(ratios):.2f}x | {', '.join(f'{x:.2f}' for x in ratios)} |")


def watched(command):
    """(seconds, the peak of the proportional memory of a command and its workers, what it said)."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([sys.executable, "-m", "skylift", *map(str, command)], stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children()]))
            time.sleep(0.5)
        log.seek(0)
        said = log.read()
    if process.returncode:
        sys.exit(said)
    return time.perf_counter() - start, peak, said


def memory(options, folder):
    print("\n| command | input | seconds | peak MiB | tokenised |\n|---|--:|--:|--:|---|")
    for megabytes in (100, 1000):
        data = web_text(options.data, megabytes, folder / "large.jsonl")
        common = ["--model", options.model, "--data", data, "--data.cache", folder / "cache"]
        one_step = ["--steps", 1, "--batch-size", 1, "--max-length", 64, "--output", folder / "out"]
        commands = [["preprocess", *common], *([["train", *common, *one_step]] if megabytes == 1000 else [])]
        for command in commands:
            taken, peak, said = watched(command)
            again = "yes" if "Tokenising" in said else "no"
            print(f"| {command[0]} | {megabytes:,} MB | {taken:.0f} | {peak / 2**20:,.0f} | {again} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=("speed", "memory"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds llama-factory/ and gsm8k/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            {"speed": speed, "memory": memory}[name](options, Path(folder))


if __name__ == "__main__":
    main()
