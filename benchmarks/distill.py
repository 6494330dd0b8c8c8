"""Distilling SmolLM2-360M-Instruct into the 135M by forward KL on the data's answers, beside TRL's GKDTrainer.

python benchmarks/distill.py speed memory

`speed` also gives the held-out KL before and after, by plain transformers. Each contender has a process of its own.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

import psutil

import workloads

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH, TIMED_STEPS, LR, LONG = 4, 3, 3e-5, 2048


def run_skylift(job):
    import skylift

    options = {"method": "distill", "distill.teacher": TEACHER, "optim.schedule": "constant", "shuffle": False}
    options |= {"lr": LR, "batch_size": job["batch"], "memory.recompute": "full" if job["recompute"] else "none"}
    skylift.train(
        skylift.Config(model=STUDENT, output=job["output"], precision="fp32").updated(options), data=job["rows"]
    )
    lines = list(map(json.loads, Path(job["output"], "metrics.jsonl").read_text().splitlines()))
    return {name: [line[name] for line in lines] for name in ("seconds", "loss", "tokens")}


def run_trl(job):
    import datasets
    import torch
    import transformers
    from trl.experimental import gkd

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

        on_train_begin = on_step_end

    options = {"lmbda": 0.0, "beta": 0.0, "temperature": 1.0, "max_length": LONG, "bf16": False, "report_to": []}
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": job["batch"], "num_train_epochs": 1}
    options |= {"learning_rate": LR, "lr_scheduler_type": "constant", "train_sampling_strategy": "sequential"}
    options |= {"gradient_checkpointing": job["recompute"], "logging_steps": 1, "save_strategy": "no"}
    models = [transformers.AutoModelForCausalLM.from_pretrained(x, dtype=torch.float32) for x in (STUDENT, TEACHER)]
    trainer = gkd.GKDTrainer(
        *models,
        args=gkd.GKDConfig(job["output"], **options),
        train_dataset=datasets.Dataset.from_list(job["rows"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(STUDENT),
        callbacks=[Clock()],
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"seconds": [b - a for a, b in pairwise(ends)], "loss": losses}


def one(job):
    import transformers  # noqa: F401

    from skylift import Trainer  # noqa: F401
    from skylift.devices.cpu import keep_freed_memory

    if job.get("allocator"):
        keep_freed_memory()
    imported = psutil.Process().memory_info().rss
    found = {"skylift": run_skylift, "trl": run_trl}[job["trainer"]](job)
    print(json.dumps(found | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - imported}))


def contend(**job):
    done = subprocess.run([sys.executable, __file__, "--one"], input=json.dumps(job), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(done.stdout.splitlines()[-1])


def held_out_kl(students, rows):
    import torch
    import transformers

    def logprobs(name):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for row in rows:
            ids = tokenizer.apply_chat_template(row["messages"], return_dict=False)[:-1]  # less the last line break
            start = len(tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True).input_ids)
            yield model(torch.tensor([ids])).logits[0, start - 1 : -1].log_softmax(-1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT)
    with torch.no_grad():
        teacher = torch.cat(list(logprobs(TEACHER)))
        return [(teacher.exp() * (teacher - torch.cat(list(logprobs(x))))).sum(-1).mean().item() for x in students]


def speed(chats, steps, folder):
    rows, job = list(islice(chats, 12 + BATCH * steps)), {"batch": BATCH, "recompute": False, "allocator": True}
    ours = contend(trainer="skylift", rows=rows[12:], output=f"{folder}/ours", **job)
    theirs = contend(trainer="trl", rows=rows[12:][: BATCH * (1 + TIMED_STEPS)], output=f"{folder}/trl", **job)
    timed = slice(1, 1 + TIMED_STEPS)
    for name, found in (("Skylift", ours), ("TRL, one sample a pass, Skylift's allocator", theirs)):
        rate = sum(ours["tokens"][timed]) / sum(found["seconds"][timed])
        print(f"{name}: {rate:.0f} tokens/s, first loss {found['loss'][0]:.4f}", flush=True)
    before, after = held_out_kl([STUDENT, f"{folder}/ours/model"], rows[:12])
    print(f"Held-out KL for each token: {before:.4f} before, {after:.4f} after {steps} steps")


def memory(data, folder):
    """A short step first, so that the optimizer's state is there during the long one."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT)
    ids = tokenizer.encode(min((data / "shakespeare").glob("*.txt")).read_text()[:12000])
    texts = ["Yes.", tokenizer.decode(ids[: LONG - 40])]
    rows = [{"messages": [workloads.turn("user", "Recite."), workloads.turn("assistant", text)]} for text in texts]
    fixed = 12 * 134_515_008 + 4 * 361_821_120  # the student's weights and moments, and the teacher's weights
    for recompute in (True, False):
        for trainer in ("skylift", "trl"):
            found = contend(
                trainer=trainer, rows=rows, batch=1, recompute=recompute, output=f"{folder}/{trainer}{recompute}"
            )
            above = (found["peak"] - fixed) / 2**30
            print(
                f"{trainer}, recompute {recompute}: {above:.2f} GiB above those, {found['seconds'][1]:.0f} s",
                flush=True,
            )


def main():
    if sys.argv[1:] == ["--one"]:
        return one(json.load(sys.stdin))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["speed", "memory"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--steps", type=int, default=12, help=f"of {BATCH} chats")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "speed" in options.parts:
            chats = ({"messages": x["prompt"] + x["completion"]} for x in workloads.alpaca(options.data, None))
            speed(chats, options.steps, folder)
        if "memory" in options.parts:
            memory(options.data, folder)


if __name__ == "__main__":
    main()
