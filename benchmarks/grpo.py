"""GRPO beside TRL on GSM8K, 4 prompts of 8 samples a step; and one very long rollout on a narrow model.

python benchmarks/grpo.py speed long
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def varied(completion_ids, **_):
    """It differs within every group, so that no trainer has anything to skip."""
    return [float(sum(ids) % 97) for ids in completion_ids]


def run_skylift(job, output):
    import skylift

    options = {"group_size": job.get("samples", 8), "max_new_tokens": job["new"], "reward": [f"{__file__}:varied"]}
    config = {"model": job["model"], "data": job["data"], "steps": job["steps"], "batch_size": job.get("prompts", 4)}
    skylift.train(skylift.Config(method="grpo", output=output, shuffle=False, rl=skylift.RlConfig(**options), **config))
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def trl_options(job, samples):
    import torch

    size = job["micro_batch"]
    options = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": samples // size,
        "num_generations": 8,
    }
    options |= {"max_completion_length": job["new"], "max_steps": job["steps"], "shuffle_dataset": False}
    options |= {"bf16": torch.accelerator.is_available(), "model_init_kwargs": {"dtype": torch.float32}, "beta": 0.0}
    options |= {"gradient_checkpointing": False, "logging_steps": 1, "save_strategy": "no", "report_to": []}
    return options


def run_trl(job, output):
    import datasets
    import transformers
    import trl

    from skylift.devices.cpu import keep_freed_memory

    steps = []
    if job.get("allocator"):
        keep_freed_memory()

    class Timed(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            began = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            tokens = int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
            steps.append({"began": began, "tokens": tokens, "rollout_seconds": time.perf_counter() - began})
            return batch

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, **__):
            steps[-1].setdefault("seconds", time.perf_counter() - steps[-1]["began"])

    options = trl_options(job, 32)
    lines = Path(job["data"]).read_text().splitlines()
    rows = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": json.loads(x)["prompt"]}]} for x in lines]
    )
    Timed(job["model"], varied, trl.GRPOConfig(str(output), **options), rows, callbacks=[Clock()]).train()
    return steps


TRAINERS = {"skylift": run_skylift, "trl": run_trl}
CONTENDERS = {
    "Skylift": {"trainer": "skylift"},
    "TRL, two samples a pass": {"trainer": "trl", "micro_batch": 2},
    "TRL, four samples a pass, Skylift's allocator": {"trainer": "trl", "micro_batch": 4, "allocator": True},
}


def measured(job):
    """In a process of its own: the sums over its steps, and its peak memory."""
    done = subprocess.run([sys.executable, __file__, "--one", json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def one(job):
    with tempfile.TemporaryDirectory() as output:
        steps = TRAINERS[job["trainer"]](job, output)
    sums = {name: sum(step[name] for step in steps) for name in ("tokens", "seconds", "rollout_seconds")}
    print(json.dumps(sums | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))


def row(title, found):
    seconds, rollout = found["seconds"], found["rollout_seconds"]
    print(
        f"| {title} | {found['tokens']:,} | {found['tokens'] / seconds:.0f} | {rollout:.0f} s "
        f"| {seconds - rollout:.0f} s | {found['peak']:.1f} |",
        flush=True,
    )


def speed(options, folder):
    lines = (options.data / "gsm8k" / "train.jsonl").read_text().splitlines()[: 4 * options.steps]
    (folder / "gsm8k.jsonl").write_text(
        "".join(json.dumps({"prompt": json.loads(x)["question"]}) + "\n" for x in lines)
    )
    job = {"model": options.model, "data": str(folder / "gsm8k.jsonl"), "steps": options.steps, "new": 128}
    for title, contender in CONTENDERS.items():
        row(title, measured(job | contender))


def long(_, folder):
    """Random weights, and a stop token that they never choose."""
    import torch
    import transformers

    import synthetic

    model = synthetic.save_model(folder / "model", "tiny", torch.device("cpu"))
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 40_000}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": synthetic.WORDS, "eos_token_id": 0}
    narrow = transformers.PhiForCausalLM(transformers.PhiConfig(**shape))
    narrow.lm_head.bias.data[0] = -100
    narrow.save_pretrained(model)
    (folder / "prompt.jsonl").write_text('{"prompt": "1 2 3"}\n')
    job = {"trainer": "skylift", "model": model, "data": str(folder / "prompt.jsonl"), "steps": 1, "new": 32_768}
    row("two samples of 32,768 new tokens", measured(job | {"prompts": 1, "samples": 2}))


def main():
    if sys.argv[1:2] == ["--one"]:
        return one(json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["speed", "long"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds gsm8k/")
    parser.add_argument("--steps", type=int, default=1)
    options = parser.parse_args()
    print("| trainer | tokens | tokens/s | rollout | update | peak GiB |\n|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            {"speed": speed, "long": long}[name](options, Path(folder))


if __name__ == "__main__":
    main()
