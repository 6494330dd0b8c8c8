"""Skylift beside TRL: the same model, samples, precision and step size, one process after another.

python benchmarks/train.py sft dpo dpo-long sharing no-sharing
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
import transformers

import workloads
from skylift import Config, devices, load_data
from skylift.data.batching.microbatches import assign_microbatches
from skylift.data.batching.pack import TokenBudget
from skylift.data.batching.tree import PrefixSharing


def trl(micro_batch, allocator=False, **options):
    options |= {"per_device_train_batch_size": micro_batch, "gradient_checkpointing": False}
    return {"trainer": "trl", "options": options, "allocator": allocator}


SKYLIFT = {"Skylift": {"trainer": "skylift", "options": {}}}
AGAIN = {"Skylift again, to show the noise": SKYLIFT["Skylift"]}
UNSHARED = {"Skylift, sharing off": {"trainer": "skylift", "options": {"share_prefixes": False}}}
TRL_SFT = {
    "TRL, one sample a pass": trl(1),
    "the same, Skylift's allocator": trl(1, allocator=True),
    "TRL, four padding-free, Skylift's allocator": trl(4, allocator=True, padding_free=True),
}
TRL_DEFAULTS = {"TRL, defaults": {"trainer": "trl", "options": {}}}
TRL_DPO = {
    "TRL, one pair a pass": trl(1),
    "the same, reference up front, Skylift's allocator": trl(1, allocator=True, precompute_ref_log_probs=True),
}
# name: (method, rows, samples in a step, timed steps, contenders)
BENCHMARKS = {
    "sft": ("sft", workloads.alpaca, 16, 2, SKYLIFT | TRL_SFT | AGAIN | TRL_DEFAULTS),
    "dpo": ("dpo", workloads.pairs, 8, 1, SKYLIFT | TRL_DPO),
    "dpo-long": ("dpo", workloads.long_prompts, 4, 1, SKYLIFT | TRL_DPO),
    "sharing": ("sft", workloads.system_prompt, 16, 1, SKYLIFT | UNSHARED),
    "no-sharing": ("sft", workloads.nothing_shared, 16, 3, SKYLIFT | UNSHARED),
}


def matmul_flops(device, precision):
    """The best of twelve large matmuls."""
    size = 2048 if device.torch_device.type == "cpu" else 8192
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    x, times = torch.randn(size, size, device=device.torch_device, dtype=dtype), []
    for _ in range(12):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def packing_seconds(model, data, count, sharing):
    """The host time to pack one step, which is all that the tree adds when nothing is shared."""
    samples = load_data(Config(model=model, data=data)).samples(count, count)
    start = time.perf_counter()
    for _ in range(100):
        assign_microbatches(samples, TokenBudget(4096, sharing))
    return (time.perf_counter() - start) / 100


def compare(name, options, folder):
    method, source, size, steps, contenders = BENCHMARKS[name]
    steps = options.steps or steps
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    # The first step is not timed. Under DPO its rows are tiny, so that the whole reference pass can be counted.
    rows = [workloads.TINY_PAIR] * size if method == "dpo" else []
    rows += islice(source(options.data, tokenizer), size * (steps + 1) - len(rows))
    data = folder / f"{name}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    device = devices.select("auto")
    precision = device.precision()
    job = {"model": options.model, "data": str(data), "method": method, "steps": steps + 1, "batch_size": size}
    job |= {"longest": config.max_position_embeddings, "lr": 1e-6, "precision": precision}
    print(f"\n{name}: {steps} timed steps of {size} samples on {device.name()}, in {precision}\n")
    print("| trainer | tokens/s | Skylift is | computed tokens | peak GiB | matmul GFLOP/s | share of it | last loss |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    tokens = ours = None
    after = matmul_flops(device, precision)
    for title, contender in contenders.items():
        command = [
            sys.executable,
            Path(__file__).with_name("contender.py"),
            json.dumps(job | contender),
            folder / "out",
        ]
        finished = subprocess.run(command, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(f"{title} failed:\n{finished.stderr[-3000:]}")
        result = json.loads((folder / "out").read_text())
        before, after = after, matmul_flops(device, precision)
        ceiling = (before + after) / 2
        tokens = tokens or sum(result["tokens"][1:])
        computed = sum(result["computed_tokens"][1:]) if "computed_tokens" in result else tokens
        seconds = sum(result["seconds"][1:]) + result["reference_seconds"]
        ours = ours or seconds
        share = computed * weights * (8 if method == "dpo" else 6) / seconds / ceiling
        print(
            f"| {title} | {tokens / seconds:,.0f} | {seconds / ours:.2f}x | {computed:,} of {tokens:,} "
            f"| {result['peak_bytes'] / 2**30:.1f} | {ceiling / 1e9:,.0f} | {share:.0%} | {result['losses'][-1]:.4f} |",
            flush=True,
        )
    if name == "no-sharing":
        on, off = (packing_seconds(options.model, str(data), size, sharing) for sharing in (PrefixSharing(0.03), None))
        print(f"\nPacking a step takes {on * 1e3:.2f} ms with the tree and {off * 1e3:.2f} ms without.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds llama-factory/")
    parser.add_argument("--steps", type=int, help="timed steps; more give steadier figures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
