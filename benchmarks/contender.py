"""One timed training job in a process of its own: reads a JSON job, writes a JSON result."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path


def run_skylift(job, output):
    import skylift

    config = skylift.Config(
        model=job["model"],
        data=job["data"],
        output=output,
        method=job["method"],
        steps=job["steps"],
        batch_size=job["batch_size"],
        max_length=job["longest"],
        lr=job["lr"],
        shuffle=False,
        precision=job["precision"],
        optim=skylift.OptimConfig(schedule="constant"),
        **job["options"],
    )
    skylift.train(config)
    lines = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    return {
        "seconds": [line["seconds"] for line in lines],
        "losses": [line["loss"] for line in lines],
        "reference_seconds": lines[0].get("reference_seconds", 0.0),
        "tokens": [line["tokens"] for line in lines],
        "computed_tokens": [line["computed_tokens"] for line in lines],
    }


def run_trl(job, output):
    import datasets
    import torch
    import transformers
    import trl

    seconds, reference_seconds = [], []
    if job.get("allocator"):
        from skylift.devices.cpu import keep_freed_memory

        keep_freed_memory()

    def now():
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return time.perf_counter()

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.last = now()

        def on_step_end(self, *_, **__):
            seconds.append(now() - self.last)
            self.last = now()

    class TimedDpoTrainer(trl.DPOTrainer):
        def _precompute_ref_logps(self, *args, **kwargs):
            start = now()
            result = super()._precompute_ref_logps(*args, **kwargs)
            reference_seconds.append(now() - start)
            return result

    options = {"per_device_train_batch_size": 8, **job["options"]}
    trainer_type, config_type = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (TimedDpoTrainer, trl.DPOConfig),
    }[job["method"]]
    arguments = config_type(
        output_dir=output,
        max_steps=job["steps"],
        gradient_accumulation_steps=job["batch_size"] // options["per_device_train_batch_size"],
        max_length=None,
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        bf16=job["precision"] == "bf16",
        model_init_kwargs={"dtype": torch.float32},
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **options,
    )
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    trainer = trainer_type(
        model=job["model"], args=arguments, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Clock()]
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {"seconds": seconds, "losses": losses, "reference_seconds": sum(reference_seconds)}


def peak_bytes():
    import torch

    if torch.accelerator.is_available():
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    job = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as output:
        result = {"skylift": run_skylift, "trl": run_trl}[job["trainer"]](job, output)
    Path(sys.argv[2]).write_text(json.dumps({**result, "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
