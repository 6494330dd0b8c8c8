"""Peak memory against length, beside plain transformers with gradient checkpointing.

Each figure is a process of its own: its peak resident memory over one step, less what it held after its imports.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

import synthetic


def plain(model, _, length):
    model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    model.gradient_checkpointing_enable()
    ids = torch.randint(1, synthetic.WORDS, (1, length))
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


def ours(model, folder, length, **memory):
    data = synthetic.save_text(folder / "text.jsonl", 1, length)
    options = {"max_length": length, "batch_size": 1, "precision": "fp32", "device": "cpu", "memory": memory}
    trainer, loader = synthetic.started(model, data, **options)
    synthetic.take_step(trainer, loader.next_batch())


CONTENDERS = {
    "transformers, checkpointing": (plain, {}),
    "Skylift, nothing recomputed": (ours, {"recompute": "none"}),
    "Skylift, full recompute": (ours, {"recompute": "full"}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 8192, 16384, 32768])
    parser.add_argument("--shape", default="narrow", choices=synthetic.SHAPES)
    parser.add_argument("--only", help="a word of the one contender to run")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.one:
            function, settings = CONTENDERS[options.one[0]]
            before, began = psutil.Process().memory_info().rss, time.perf_counter()
            function(options.one[1], Path(name), int(options.one[2]), **settings)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
            return print(json.dumps([peak >> 20, time.perf_counter() - began]))
        model = synthetic.save_model(name, options.shape)
        for contender, (function, _) in CONTENDERS.items():
            if options.only and options.only not in contender:
                continue
            for length in options.lengths[: 1 if function is plain else None]:
                command = [sys.executable, __file__, "--one", contender, model, str(length)]
                peak, seconds = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                print(f"| {contender} | {length:,} | {peak:,} MiB | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
