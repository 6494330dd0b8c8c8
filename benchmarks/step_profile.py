"""Where a step of one of train.py's benchmarks spends its time.

python benchmarks/step_profile.py sft lora dpo dpo-long
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import torch
import transformers

import grpo
import skylift
from train import BENCHMARKS, WARM_UP

_MATMULS = ("aten::mm", "aten::addmm", "aten::_grouped_mm", "mkldnn::_linear_pointwise")


def part_of(event):
    names = []
    while event:
        names.append(event.name)
        event = event.cpu_parent
    if any("_Attention" in name or name == "aten::bmm" for name in names):
        return "attention"
    if any(name.startswith("Optimizer.") for name in names):
        return "optimizer"
    return "matmuls with weights" if set(_MATMULS).intersection(names) else "other ops"


def profile(name, options, folder):
    method, source, size, _, more = BENCHMARKS[name]
    rows = list(islice(source(options.data, transformers.AutoTokenizer.from_pretrained(options.model)), size * 3))
    settings = {"model": options.model, "output": str(folder / name), "method": method, "batch_size": size}
    settings |= {"shuffle": False, "max_length": 8192, "lora.rank": (more or {}).get("lora", 0)}
    if method == "grpo":
        settings |= {"rl.group_size": 8, "rl.max_new_tokens": more["new"], "rl.reward": [f"{grpo.__file__}:varied"]}
    profiler, times = torch.profiler.profile(), []

    def after_step(run, _):
        if run.step == WARM_UP:
            profiler.start()
        times.append(time.perf_counter())
        if run.step > WARM_UP:
            profiler.stop()
            raise _Profiled

    try:
        skylift.train(skylift.Config().updated(settings), data=rows, callbacks=after_step)
    except _Profiled:
        shares = Counter()
        for event in profiler.events():
            shares[part_of(event)] += event.self_cpu_time_total / 1e6 / (times[-1] - times[-2])
        shares["Python"] = 1 - shares.total()
        print(name, json.dumps({part: f"{share:.0%}" for part, share in shares.most_common()}), flush=True)


class _Profiled(BaseException):
    """Ends a run before it saves anything."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[name for name in BENCHMARKS if name != "moe"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            profile(name, options, Path(folder))


if __name__ == "__main__":
    main()
