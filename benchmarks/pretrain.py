"""Pretraining beside torchtitan's Llama, on one rank and on two.

pip install --no-deps --target titan torchtitan==0.2.2 triton tyro torchdata docstring-parser typeguard
PYTHONPATH=titan python benchmarks/pretrain.py

torchtitan's trainer cannot start on a CPU: with no accelerator it takes "cuda". So the loop here is ours. The model,
its FSDP, its compilation and its loss are torchtitan's. The loop reads no data, and logs and saves nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

WIDTH, LAYERS, HEADS, KV_HEADS, INNER, VOCABULARY = 512, 4, 8, 4, 1536, 8192
LENGTH, SAMPLES, WARM_UP, STEPS = 512, 4, 2, 5


def run_torchtitan(precision, compiles):
    """One rank. The first prints the seconds of each step."""
    from torchtitan.components.loss import cross_entropy_loss
    from torchtitan.config.job_config import Compile
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs
    from torchtitan.models.llama3.infra.parallelize import apply_compile, apply_fsdp

    from skylift.devices.cpu import keep_freed_memory

    keep_freed_memory()
    torch.distributed.init_process_group("gloo")
    ranks, seconds = torch.distributed.get_world_size(), []
    sizes = {"dim": WIDTH, "n_layers": LAYERS, "n_heads": HEADS, "n_kv_heads": KV_HEADS, "vocab_size": VOCABULARY}
    model = Transformer(TransformerModelArgs(**sizes, max_seq_len=LENGTH))
    assert model.layers["0"].feed_forward.w1.out_features == INNER
    if compiles:
        apply_compile(model, Compile())
    if ranks > 1:
        mesh = torch.distributed.init_device_mesh("cpu", (ranks,))
        apply_fsdp(model, mesh, torch.bfloat16 if precision == "bf16" else torch.float32, torch.float32, False)
        for module in model.modules():
            if isinstance(module, torch.distributed.fsdp.FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo lacks the PREMUL_SUM that it would use.
    loss = torch.compile(cross_entropy_loss) if compiles else cross_entropy_loss
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(WARM_UP + STEPS):
        tokens, start = torch.randint(VOCABULARY, (SAMPLES // ranks, LENGTH + 1)), time.perf_counter()
        with torch.autocast("cpu", enabled=precision == "bf16" and ranks == 1):
            total = loss(model(tokens[:, :-1].contiguous()), tokens[:, 1:].contiguous())
        (total / (SAMPLES * LENGTH)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    if torch.distributed.get_rank() == 0:
        print(json.dumps(seconds))
    torch.distributed.destroy_process_group()


def output_of(ranks, *arguments):
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks))}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
    return sys.exit(done.stderr[-3000:]) if done.returncode else done.stdout


def torchtitan_seconds(ranks, precision, compiles):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return json.loads(output_of(ranks, *launch, __file__, "--rank", precision, int(compiles)).splitlines()[-1])


def skylift_seconds(ranks, precision, folder):
    with tempfile.TemporaryDirectory() as output:
        flags = ["--method", "pretrain", "--model", folder / "model", "--data", folder / "text.jsonl"]
        flags += ["--max-length", LENGTH, "--batch-size", SAMPLES, "--steps", WARM_UP + STEPS, "--nproc", ranks]
        output_of(ranks, "-m", "skylift", "train", *flags, "--precision", precision, "--output", output)
        return [json.loads(line)["seconds"] for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def prepare(folder):
    import transformers

    import synthetic

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "intermediate_size": INNER, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, eos_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained(synthetic.save_model(folder / "model", "tiny"))
    synthetic.save_text(folder / "text.jsonl", SAMPLES * (WARM_UP + STEPS), LENGTH)


def main():
    if sys.argv[1:2] == ["--rank"]:
        return run_torchtitan(sys.argv[2], int(sys.argv[3]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--eager", action="store_true", help="do not compile torchtitan's blocks")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        print("| ranks | Skylift, tokens/s | torchtitan | Skylift is | in each run |", flush=True)
        for ranks in options.ranks:
            runs = []
            for _ in range(options.runs):
                both = [skylift_seconds(ranks, options.precision, folder)]
                both.append(torchtitan_seconds(ranks, options.precision, not options.eager))
                runs.append([STEPS * SAMPLES * LENGTH / sum(seconds[WARM_UP:]) for seconds in both])
            (ours, theirs), ratios = map(median, zip(*runs, strict=True)), [a / b for a, b in runs]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"| {ranks} | {ours:,.0f} | {theirs:,.0f} | {median(ratios):.2f}x | {each} |", flush=True)


if __name__ == "__main__":
    main()
