"""SmolVLM on easy-VQA: speed beside TRL, what it learns, and a few steps of the other methods.

python benchmarks/vision.py speed learning methods
"""

import argparse
import io
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import skylift

BATCH = 16
UNTILED = {"do_image_splitting": False}


def train(options, data, output, **changes):
    """With the encoder frozen and no tiling."""
    media = skylift.MediaConfig(freeze=("encoder",), processor=UNTILED)
    settings = {"model": options.model, "data": str(data), "output": str(output), "batch_size": BATCH, "media": media}
    settings["precision"] = "bf16" if torch.accelerator.is_available() else "fp32"  # as TRL's
    skylift.train(skylift.Config(**settings | changes))
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def first_rows(options, count):
    return pq.read_table(options.data / "easy-vqa" / "train.parquet").slice(0, count)


def run_skylift(options, folder):
    pq.write_table(first_rows(options, BATCH * options.steps), folder / "rows.parquet")
    constant = skylift.OptimConfig(schedule="constant")
    lines = train(options, folder / "rows.parquet", folder / "run", shuffle=False, lr=2e-5, optim=constant)
    return [line["seconds"] for line in lines]


def run_trl(options, folder):
    import datasets
    import torch
    import transformers
    import trl

    from skylift.devices.cpu import keep_freed_memory

    keep_freed_memory()
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
            "image": Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB"),
        }
        for row in first_rows(options, BATCH * options.steps).to_pylist()
    ]
    model = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    times = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": BATCH // 4, "max_steps": options.steps}
    settings |= {"train_sampling_strategy": "sequential", "gradient_checkpointing": False, "max_length": None}
    settings |= {"bf16": torch.accelerator.is_available(), "save_strategy": "no", "report_to": []}
    processor = transformers.AutoProcessor.from_pretrained(options.model, **UNTILED)
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": processor, "callbacks": [Clock()]}
    trl.SFTTrainer(model, trl.SFTConfig(str(folder / "trl"), **settings), **given).train()
    return [after - before for before, after in itertools.pairwise(times)]


def speed(options, _):
    """Each in a process of its own. The first step is not timed."""
    for name in ("run_skylift", "run_trl"):
        words = [name, "--model", options.model, "--data", options.data, "--steps", options.steps]
        done = subprocess.run(
            [sys.executable, __file__, *map(str, words)], stdout=subprocess.PIPE, text=True, check=True
        )
        seconds = json.loads(done.stdout.splitlines()[-1])[1:]
        print(f"{name[4:]}: {BATCH * len(seconds) / sum(seconds):.2f} samples/s", flush=True)


def accuracy(model, file):
    """An answer is the first word of the completion that is among the file's answers."""
    words = ["generate", "--model", model, "--data", file, "--temperature", 0, "--max-new-tokens", 8]
    words += ["--media.processor", json.dumps(UNTILED)]
    done = subprocess.run(
        [sys.executable, "-m", "skylift", *map(str, words)], stdout=subprocess.PIPE, text=True, check=True
    )
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    known = {row["ground_truth"] for row in rows}
    said = [
        next((x for x in re.findall("[a-z]+", row["completion"].lower().replace("grey", "gray")) if x in known), "")
        for row in rows
    ]
    return sum(x == row["ground_truth"] for x, row in zip(said, rows, strict=True)) / len(rows)


def learning(options, folder):
    test = pq.read_table(options.data / "easy-vqa" / "test.parquet")
    Image.new("RGB", (64, 64), "white").save(white := io.BytesIO(), "PNG")
    pq.write_table(test.set_column(0, "image", pa.array([white.getvalue()] * len(test))), folder / "blank.parquet")
    train(options, options.data / "easy-vqa" / "train.parquet", folder / "run", steps=48, lr=1e-4, optim={"warmup": 2})
    for title, model, file in (
        ("after", folder / "run" / "model", options.data / "easy-vqa" / "test.parquet"),
        ("after, shown blank images", folder / "run" / "model", folder / "blank.parquet"),
        ("before", options.model, options.data / "easy-vqa" / "test.parquet"),
    ):
        print(f"{title}: {accuracy(model, file):.1%} of {len(test)}", flush=True)


def starts_rightly(completions, answer, **_):
    return [float(text.strip().lower().startswith(truth)) for text, truth in zip(completions, answer, strict=True)]


def methods(options, folder):
    rows = first_rows(options, 8)
    pq.write_table(rows, folder / "prompts.parquet")
    wrong = pa.array(["no" if answer == "yes" else "yes" for answer in rows["answer"].to_pylist()])
    pq.write_table(
        rows.rename_columns(["image", "prompt", "chosen"]).append_column("rejected", wrong), folder / "pairs.parquet"
    )
    rl = skylift.RlConfig(reward=(f"{__file__}:starts_rightly",), group_size=4, max_new_tokens=4)
    for name, data, changes in (
        ("dpo", folder / "pairs.parquet", {"method": "dpo", "batch_size": 8}),
        ("grpo", folder / "prompts.parquet", {"method": "grpo", "batch_size": 4, "rl": rl}),
        ("sft", options.data / "llama-factory" / "mllm_demo.json", {"batch_size": 6}),
    ):
        for line in train(options, data, folder / name, steps=2, **changes):
            print(
                name,
                {key: round(line[key], 6) for key in ("loss", "grad_norm", "reward", "logprob_gap") if key in line},
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["speed", "learning", "methods", "run_skylift", "run_trl"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds easy-vqa/ and llama-factory/")
    parser.add_argument("--steps", type=int, default=3, help="for speed")
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            if result := globals()[name](options, Path(folder)):
                print(json.dumps(result))


if __name__ == "__main__":
    main()
