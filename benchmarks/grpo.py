"""One very long rollout on a narrow model, and the GRPO runs that other benchmarks share.

python benchmarks/grpo.py
"""

import json
import resource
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

    steps = []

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


def long(folder):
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
    (step,) = run_skylift(job | {"prompts": 1, "samples": 2}, folder / "out")
    rollout, peak = step["rollout_seconds"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Two samples of 32,768 new tokens: {rollout:.0f} s, and {step['seconds'] - rollout:.0f} s to train.")
    print(f"The peak is {peak:.1f} GiB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        long(Path(temporary))
