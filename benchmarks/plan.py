"""The planner's peak memory beside the measured one, and how long it takes on a large model.

python benchmarks/plan.py
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers

import synthetic

_SMALL = {"vocab_size": 32000, "head_dim": 64, "num_key_value_heads": 2, "num_attention_heads": 6, "hidden_size": 384}
MODELS = {
    "Llama, 44M": ("llama", {**_SMALL, "intermediate_size": 1024, "num_hidden_layers": 12}),
    "Qwen3, 30M": ("qwen3", {**_SMALL, "intermediate_size": 1536, "num_hidden_layers": 8, "tie_word_embeddings": True}),
    "Qwen3-MoE, 55M": (
        "qwen3_moe",
        {**_SMALL, "num_hidden_layers": 6, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    ),
}
_LATENT = {"kv_lora_rank": 64, "q_lora_rank": 128, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}
_ROUTED = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DEEPSEEK = {"vocab_size": 20000, "hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 6}
MODELS["DeepSeek-V3, 42M"] = (
    "deepseek_v3",
    _DEEPSEEK | _LATENT | _ROUTED | {"intermediate_size": 1024, "moe_intermediate_size": 192, "num_hidden_layers": 7},
)
MODELS["Gemma 3, 45M"] = (
    "gemma3_text",
    {**_SMALL, "vocab_size": 50000, "intermediate_size": 2048, "num_hidden_layers": 10, "sliding_window": 256},
)
MODELS["GPT-2, 51M"] = "gpt2", {"n_embd": 512, "n_layer": 8, "n_head": 8}
# model, length, samples a step, ranks, options
RUNS = [
    ("Llama, 44M", 256, 2, 1, "--memory.recompute none"),
    ("Qwen3, 30M", 2048, 1, 1, "--memory.recompute none"),
    ("Qwen3, 30M", 2048, 1, 1, "--memory.recompute full"),
    ("Qwen3-MoE, 55M", 512, 2, 1, "--memory.recompute selective"),
    ("Llama, 44M", 512, 2, 2, "--memory.recompute none"),
    ("Llama, 44M", 1024, 1, 2, "--memory.recompute none --parallel.tp 2"),
    # The estimate's constants were not chosen on these.
    ("DeepSeek-V3, 42M", 1024, 2, 1, "--memory.recompute none"),
    ("Gemma 3, 45M", 1024, 2, 1, "--memory.recompute selective"),
    ("GPT-2, 51M", 1024, 2, 1, "--memory.recompute none"),
]


def skylift(*words):
    return subprocess.run(
        [sys.executable, "-m", "skylift", *map(str, words)], capture_output=True, text=True, check=True
    )


def peak(folder, model, length, samples, ranks, words):
    """Of the first rank, at the end of the second step."""
    with tempfile.TemporaryDirectory() as output:
        data = synthetic.save_text(folder / "text.jsonl", 2 * samples, length)
        skylift(
            *("train", "--method", "pretrain", "--model", model, "--data", data, "--output", output, "--steps", 3),
            *("--max-length", length, "--batch-size", samples, "--micro-tokens", length, "--nproc", ranks, *words),
        )
        return json.loads(Path(output, "usage.jsonl").read_text().splitlines()[1])["peak_bytes"]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = synthetic.save_model(folder / "tiny", "tiny")
        idle = {ranks: peak(folder, tiny, 16, 2, ranks, []) for ranks in (1, 2)}  # Python, torch and transformers
        print("| model | tokens | ranks | options | planned | measured | |\n|---|--:|--:|---|--:|--:|--:|")
        for title, length, samples, ranks, options in RUNS:
            transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(model := folder / title)
            transformers.AutoConfig.for_model(MODELS[title][0], **MODELS[title][1]).save_pretrained(model)
            words = ["--model", model, "--max-length", length, "--batch-size", samples, "--micro-tokens", length]
            found = json.loads(
                skylift("plan", *words, "--count", ranks, "--top", 99, "--json", *options.split()).stdout
            )
            axis = "tp" if "tp" in options else "shards"
            planned = next(x["peak"] for x in found if x["layout"][axis] == ranks and x["layout"]["ep"] == 1)
            measured = peak(folder, model, length, samples, ranks, options.split()) - idle[ranks]
            sizes = f"{planned / 2**20:,.0f} MiB | {measured / 2**20:,.0f} MiB | {planned / measured - 1:+.0%}"
            print(f"| {title} | {samples} x {length:,} | {ranks} | `{options}` | {sizes} |", flush=True)
        transformers.DeepseekV3Config().save_pretrained(folder / "large")
        began, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        skylift(
            "plan",
            "--model",
            folder / "large",
            "--device",
            "h100",
            "--count",
            4096,
            "--batch-size",
            15360,
            "--max-length",
            4096,
        )
        used = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - used
        print(f"DeepSeek-V3 on 4,096 devices: {time.perf_counter() - began:.1f} s, with {used:.1f} s of CPU")


if __name__ == "__main__":
    main()
