"""Skylift beside TRL: the same model, samples, precision and step size, with their steps taken in turn.

python benchmarks/train.py sft lora moe dpo dpo-long grpo sharing no-sharing

Each is run against the fastest set-up of TRL that we have found. `--peers` picks others, by their names in PEERS.
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch
import transformers

import contender
import workloads
from skylift import devices
from skylift.engine.memory import ParameterCounts
from skylift.torch_compat import onednn_linear
from turns import take_turns

WARM_UP = 2  # untimed steps. The second is the first with the optimizer's state, and so still takes new memory.


def trl(micro_batch, allocator=True, **options):
    """`allocator` gives TRL the settings of malloc that Skylift makes for itself."""
    options |= {"per_device_train_batch_size": micro_batch, "gradient_checkpointing": False}
    return {"trainer": "trl", "options": options, "allocator": allocator}


PEERS = {
    "defaults": {"trainer": "trl", "options": {}},
    "1-own-malloc": trl(1, allocator=False),
    **{str(size): trl(size) for size in (1, 2, 4, 8)},
    **{f"{size}-padding-free": trl(size, padding_free=True) for size in (2, 4, 8)},
    "1-reference-first": trl(1, precompute_ref_log_probs=True),
    "unshared": {"trainer": "skylift", "options": {"share_prefixes": False}},
}


class Benchmark(NamedTuple):
    method: str
    rows: Any
    batch_size: int
    peer: str
    job: dict | None = None


BENCHMARKS = {
    "sft": Benchmark("sft", workloads.alpaca, 8, "1"),
    "lora": Benchmark("sft", workloads.alpaca, 8, "2-padding-free", {"lora": 16}),
    "moe": Benchmark("sft", workloads.alpaca, 8, "8-padding-free"),
    "dpo": Benchmark("dpo", workloads.pairs, 1, "1-reference-first"),
    "dpo-long": Benchmark("dpo", workloads.long_prompts, 2, "1-reference-first"),
    "grpo": Benchmark("grpo", workloads.questions, 2, "4", {"new": 64}),
    "sharing": Benchmark("sft", workloads.system_prompt, 8, "unshared"),
    "no-sharing": Benchmark("sft", workloads.nothing_shared, 8, "unshared"),
}


def save_moe(folder, tokenizer):
    """A random Qwen3-MoE of 161M weights, of which a token uses 46M: 4 of 32 experts in each of 6 layers."""
    sizes = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 2}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 448, "head_dim": 64}
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**sizes, vocab_size=len(tokenizer), tie_word_embeddings=True)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def matmul_flops(device, precision):
    """The best of three large matmuls in each library: torch's default, oneDNN and numpy's OpenBLAS."""
    size, dtype = 1536 if device.is_host else 8192, torch.float32 if precision == "fp32" else torch.bfloat16
    x, times = torch.randn(size, size).to(device.torch_device, dtype), []
    calls = [lambda: x @ x]
    if device.is_host and precision == "fp32":
        calls += [lambda: onednn_linear(x, x.T, None), lambda: x.numpy() @ x.numpy()]
    for call in (call for call in calls for _ in range(3)):
        with suppress(RuntimeError):
            start = time.perf_counter()
            call()[0, 0].item()
            times.append(time.perf_counter() - start)
    time.sleep(0.2)  # OpenBLAS's threads spin for a while.
    return 2 * size**3 / min(times)


def paired_run(jobs, device, flops_per_token):
    """For each job, the figures of one run. A reference pass counts by the timed steps' share of the tokens."""
    ceilings, precision = [], jobs[0]["precision"]
    with tempfile.TemporaryDirectory() as folder:
        commands = [contender.command(job | {"output": f"{folder}/{n}"}) for n, job in enumerate(jobs)]
        reports = take_turns(commands, jobs[0]["steps"], lambda: ceilings.append(matmul_flops(device, precision)))
    results = []
    for steps in reports:
        counts = [own.get("tokens", ours["tokens"]) for own, ours in zip(steps, reports[0], strict=True)]
        tokens, reference = sum(counts[WARM_UP:]), steps[0].get("reference_seconds", 0.0)
        seconds = sum(step["seconds"] for step in steps[WARM_UP:]) + reference * tokens / sum(counts)
        computed = sum(step.get("computed_tokens", 0) for step in steps[WARM_UP:]) or tokens
        rollout = sum(step.get("rollout_seconds", 0) for step in steps[WARM_UP:])
        results.append(
            {"speed": tokens / seconds, "computed": computed / tokens, "peak": steps[-1]["peak_bytes"] / 2**30}
            | {"ceiling": mean(ceilings) / 1e9, "share": computed * flops_per_token / seconds / mean(ceilings)}
            | {"rollout": rollout / seconds, "loss": steps[-1]["loss"]}
        )
    return [result | {"ratio": results[0]["speed"] / result["speed"]} for result in results]


def compare(name, options, folder):
    method, source, size, peer, more = BENCHMARKS[name]
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(options.model), folder / f"{name}.jsonl"
    rows = islice(source(options.data, tokenizer), size * (options.steps + WARM_UP))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = save_moe(folder / "moe", tokenizer) if name == "moe" else options.model
    config, device = transformers.AutoConfig.from_pretrained(model), devices.select("auto")
    with torch.device("meta"):
        weights = ParameterCounts.of(transformers.AutoModelForCausalLM.from_config(config)).active
    job = {"model": model, "data": str(data), "method": method, "steps": options.steps + WARM_UP, "batch_size": size}
    job |= {"longest": 8192, "precision": device.precision(options.precision, config.hidden_size), **(more or {})}
    contenders = {"Skylift": {"trainer": "skylift", "options": {}}} | {x: PEERS[x] for x in options.peers or [peer]}
    flops = weights * (4 if job.get("lora") else 6 if method == "sft" else 8)
    runs = [paired_run([job | x for x in contenders.values()], device, flops) for _ in range(options.runs)]
    print(f"\n{name}: medians of {options.runs} runs of {options.steps} steps, {device.name()}, {job['precision']}\n")
    print("| trainer | tokens/s | Skylift is | in each run | computed | peak GiB | GFLOP/s | share | rollout | loss |")
    for title, own in zip(contenders, zip(*runs, strict=True), strict=True):
        middle = {key: median(run[key] for run in own) for key in own[0]}
        line = "| {title} | {speed:,.0f} | {ratio:.2f}x | {each} | {computed:.0%} | {peak:.2f} | {ceiling:,.0f} "
        line += "| {share:.0%} | {rollout:.0%} | {loss:.4f} |"
        print(line.format(title=title, each=", ".join(f"{run['ratio']:.2f}" for run in own), **middle), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds llama-factory/ and gsm8k/")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="all are in memory at once")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
