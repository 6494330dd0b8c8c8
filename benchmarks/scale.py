"""What scaling out costs and saves: the stall of a save, memory for each rank, and the balance between ranks.

python benchmarks/scale.py [saves] [memory] [balance]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import skylift
import synthetic
from skylift.data.batching.microbatches import MicrobatchSchedule, assign_microbatches


def rank_main(task, options):
    """In each rank: a trainer after its first step, measured. Rank 0 prints what all found."""
    config = skylift.Config(**options)
    data = skylift.load_data(config, view="supervised")
    trainer, before = skylift.Trainer(config, data), psutil.Process().memory_full_info().uss
    with skylift.Run(config.output, trainer) as run:
        loaded, samples = psutil.Process().memory_full_info().uss - before, data.next_batch()
        synthetic.take_step(trainer, samples)
        stored = sum(shard.tensor.nbytes for shard in run._state.collect()[0])
        found = run._world.all_gather_object(stalls(run, samples) if task == "saves" else [stored, loaded])
    if trainer.rank == 0:
        print(json.dumps(found))


def stalls(run, samples):
    """Seconds until `save` returns; and those of a step, alone and while the save is being written."""
    found = {"blocking": [], "background": [], "step": [], "step beside a save": []}

    def timed(name, function, *arguments):
        run._world.all_gather_object()
        began = time.perf_counter()
        function(*arguments)
        found[name].append(time.perf_counter() - began)

    for run.step in range(8):
        background = run.step % 2 == 1
        timed("background" if background else "blocking", run._save, background)
        timed("step beside a save" if background else "step", synthetic.take_step, run.trainer, samples)
        run._writer.wait()
    return found


def launch(task, ranks, options):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--rank-of", task, json.dumps(options | {"output": folder})]
        shared = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        shared |= {"OMP_NUM_THREADS": str(max(1, os.cpu_count() // ranks)), "TRANSFORMERS_VERBOSITY": "error"}
        variables = [os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        workers = [subprocess.Popen(command, env=each, stdout=subprocess.PIPE) for each in variables]
        return json.loads([worker.communicate()[0] for worker in workers][0])  # noqa: RUF015


def saves(options):
    print("| ranks | blocking save | background save (the first) | share | step alone | step beside a save |")
    for ranks in (1, 2):
        found = launch("saves", ranks, options)
        times = {name: [max(each) for each in zip(*(x[name] for x in found), strict=True)] for name in found[0]}
        blocking, background, alone, beside = map(statistics.median, times.values())
        print(
            f"| {ranks} | {blocking:.2f} s | {background:.2f} s ({times['background'][0]:.2f} s) "
            f"| {background / blocking:.0%} | {alone:.2f} s | {beside:.2f} s |"
        )


def memory(options):
    print("| ranks | layout | weights and optimizer, largest rank | times 1/N | resident after loading |")
    whole = None
    for ranks, layout in [(1, {}), (2, {}), (4, {}), (8, {}), (3, {"tp": 3}), (4, {"pp": 2})]:
        stored, loaded = map(max, zip(*launch("memory", ranks, options | {"parallel": layout}), strict=True))
        whole = whole or stored
        name = ", ".join(f"{axis} {size}" for axis, size in layout.items()) or "FSDP"
        print(f"| {ranks} | {name} | {stored >> 20} MiB | {stored * ranks / whole:.2f} | {loaded >> 20} MiB |")


def balance(options):
    """Over an epoch, (most - fewest) / mean of the tokens that the ranks compute in a step."""
    config = skylift.Config(**options | {"max_length": 2048})
    data = skylift.load_data(config, view="supervised")
    budget = skylift.Trainer(config, data)._engine.budget
    print("| ranks | samples a step | mean spread | worst step | equal sample counts: mean spread |")
    for ranks, size in [(2, 16), (4, 16), (4, 32), (8, 64), (32, 256)]:
        ours, naive = [], []
        for start in range(0, len(data) - size + 1, size):
            samples = data.samples(start, size)
            assigned = [
                assign_microbatches(samples, budget, MicrobatchSchedule(index, ranks)) for index in range(ranks)
            ]
            ours.append(spread([sum(batch.forest.tokens for batch in batches) for batches in assigned]))
            naive.append(spread([sum(len(x) for (x,) in samples[index::ranks]) for index in range(ranks)]))
        print(f"| {ranks} | {size} | {statistics.mean(ours):.1%} | {max(ours):.1%} | {statistics.mean(naive):.0%} |")


def spread(counts):
    return (max(counts) - min(counts)) / statistics.mean(counts)


def main():
    tasks = {task.__name__: task for task in (saves, memory, balance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(tasks))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.rank_of:
        return rank_main(given.rank_of[0], json.loads(given.rank_of[1]))
    data = str(given.data / "llama-factory" / "alpaca_en_demo.json")
    for name in given.tasks:
        tasks[name]({"model": given.model, "data": data, "precision": "fp32", "batch_size": 4, "max_length": 128})


if __name__ == "__main__":
    main()
