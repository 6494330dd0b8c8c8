"""One trainer's side of a benchmark. It reads a job as JSON, and reports each step through `turns.Clock`."""

import json
import sys
import time
from pathlib import Path

import grpo
from turns import Clock


def command(job):
    return [sys.executable, __file__, json.dumps(job)]


def run_skylift(job):
    import skylift.run
    import skylift.trainer

    options = {name: job[name] for name in ("model", "data", "output", "method", "steps", "batch_size", "precision")}
    options |= {"lr": 1e-6, "shuffle": False, "optim.schedule": "constant", "lora.rank": job.get("lora", 0)}
    if job["method"] == "grpo":
        options |= {"rl.group_size": 8, "rl.max_new_tokens": job["new"], "rl.reward": [f"{grpo.__file__}:varied"]}
    clock = Clock()
    config = skylift.Config().updated(options | {"max_length": job.get("longest")} | job["options"])
    skylift.train(config, callbacks=lambda _, metrics: clock.end_turn(**metrics))


def run_trl(job):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from skylift.devices.cpu import keep_freed_memory

    found = {}
    if job.get("allocator"):
        keep_freed_memory()

    class Turns(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            clock.end_turn(loss=logs["loss"], **found)

    class DpoTrainer(trl.DPOTrainer):
        def _precompute_ref_logps(self, *args, **kwargs):
            start = time.perf_counter()
            result = super()._precompute_ref_logps(*args, **kwargs)
            found["reference_seconds"] = time.perf_counter() - start
            return result

    class GrpoTrainer(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            start = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            found["tokens"] = int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
            found["rollout_seconds"] = time.perf_counter() - start
            return batch

    size, method = job["options"].get("per_device_train_batch_size", 8), job["method"]
    # Weights that are trained stay in fp32 on both sides. A frozen base is in the type that the run computes in.
    dtype = torch.bfloat16 if job.get("lora") and job["precision"] == "bf16" else torch.float32
    options = {"output_dir": job["output"], "max_steps": job["steps"], "bf16": job["precision"] == "bf16"}
    options |= {"learning_rate": 1e-6, "lr_scheduler_type": "constant", "model_init_kwargs": {"dtype": dtype}}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": []}
    options["use_cpu"] = not torch.accelerator.is_available()
    if method == "grpo":
        options = grpo.trl_options(job | {"micro_batch": size}, 8 * job["batch_size"]) | options
    else:
        options |= {"gradient_accumulation_steps": job["batch_size"] // size}
        options |= {"max_length": None, "train_sampling_strategy": "sequential"}
    trainer_type, config_type, more = {
        "sft": (trl.SFTTrainer, trl.SFTConfig, {}),
        "dpo": (DpoTrainer, trl.DPOConfig, {}),
        "grpo": (GrpoTrainer, trl.GRPOConfig, {"reward_funcs": grpo.varied}),
    }[method]
    if rank := job.get("lora"):
        more["peft_config"] = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    rows = datasets.Dataset.from_list([json.loads(line) for line in Path(job["data"]).read_text().splitlines()])
    clock, arguments = Clock(), config_type(**options | job["options"])
    trainer_type(model=job["model"], args=arguments, train_dataset=rows, callbacks=[Turns()], **more).train()


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    {"skylift": run_skylift, "trl": run_trl}[given["trainer"]](given)
