"""Decoding beside llama.cpp's batched benchmark: 32 samples of one prompt, in fp32 and in bf16.

python benchmarks/decode.py --bench llama.cpp/build/bin/llama-batched-bench

Build that program for this machine, with -DGGML_NATIVE=ON: conda-forge's is several times slower. Its figure is that
of the better of two set-ups. It draws no tokens, and Skylift's figure includes that.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from skylift import Config, devices
from skylift.engine.model_loader import load_sampler
from skylift.engine.resolve import open_model
from skylift.models.options import ModelOptions
from skylift.sampling.base import Request, SamplingParams

SAMPLES, PROMPT, NEW = 32, 128, 64
SET_UPS = (["--flash-attn", "off"], ["--flash-attn", "on", "--kv-unified"])


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return sys.exit(done.stderr[-3000:]) if done.returncode else done.stdout


def skylift_speed(sampler):
    """From the last sample's first token on, which leaves out the prefill."""
    times, request = [], Request(list(range(100, 100 + PROMPT)), list(range(SAMPLES)), NEW + 1)
    sampler.generate([request], SamplingParams(), lambda _: times.append(time.perf_counter()))
    return SAMPLES * NEW / (times[-1] - times[SAMPLES - 1])


def llama_cpp_speed(program, gguf, set_up):
    sizes = ["-npp", PROMPT, "-ntg", NEW, "-npl", SAMPLES, "-pps", "-c", 8192, "-t", torch.get_num_threads()]
    lines = output_of(program, "-m", gguf, *sizes, *set_up, "--output-format", "jsonl").splitlines()
    return next(json.loads(line)["speed_tg"] for line in lines if line.startswith("{"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", required=True, help="llama-batched-bench")
    parser.add_argument("--converter", default=Path(sys.prefix, "llama.cpp/source/convert_hf_to_gguf.py"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("| precision | Skylift, tokens/s | llama.cpp | Skylift is | in each run |", flush=True)
    for precision in options.precisions:
        config = Config(model=options.model, precision=precision)
        source, reading = open_model(config, "prompts")
        sampler = load_sampler(ModelOptions.of(config), source, reading, devices.select("cpu"))
        skylift_speed(sampler)  # llama.cpp warms up too.
        with tempfile.TemporaryDirectory() as folder:
            gguf, kind = Path(folder, "model.gguf"), precision.replace("fp32", "f32")
            output_of(sys.executable, options.converter, source.folder, "--outfile", gguf, "--outtype", kind)
            runs = [
                (skylift_speed(sampler), max(llama_cpp_speed(options.bench, gguf, x) for x in SET_UPS))
                for _ in range(options.runs)
            ]
        (ours, theirs), ratios = map(median, zip(*runs, strict=True)), [a / b for a, b in runs]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {precision} | {ours:,.0f} | {theirs:,.0f} | {median(ratios):.2f}x | {each} |", flush=True)


if __name__ == "__main__":
    main()
