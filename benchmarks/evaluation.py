"""Five-shot multiple choice beside lm-eval: the time, and how far the log-likelihoods differ. Needs the `eval` extra.

python benchmarks/evaluation.py --task mmlu --data mmlu/data --subject anatomy --limit 48
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEFINITIONS = {"mmlu": "mmlu/default/mmlu_{}.yaml", "cmmlu": "cmmlu/cmmlu_{}.yaml"}


def file_of(job, split):
    return Path(
        job["data"], split, f"{job['subject']}_{split}.csv" if job["task"] == "mmlu" else f"{job['subject']}.csv"
    )


def run_skylift(job, folder):
    import skylift.evals.during_training  # noqa: F401
    from skylift.cli.main import run

    flags = {"model": job["model"], "task": job["task"], "data": file_of(job, "test"), "limit": job["limit"]}
    flags |= {"shots": 5, "precision": "fp32", "device": job["device"], "output": folder}
    began = time.perf_counter()
    assert run(["eval", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    seconds, lines = time.perf_counter() - began, (folder / "answers.jsonl").read_text().splitlines()
    return seconds, [x for line in lines for x in json.loads(line)["logprobs"].values()]


def run_lm_eval(job, folder):
    """Its own definition of the task, pointed at the same questions."""
    import lm_eval
    import yaml
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from skylift.devices.cpu import keep_freed_memory

    if job["allocator"]:
        keep_freed_memory()
    files = {split: str(folder / f"{split}.jsonl") for split in ("dev", "test")}
    for split, name in files.items():
        with file_of(job, split).open(encoding="utf-8", newline="") as file:
            rows = list((csv.reader if job["task"] == "mmlu" else csv.DictReader)(file))
        if job["task"] == "mmlu":
            rows = [{"question": x[0], "choices": x[1:5], "answer": "ABCD".index(x[5])} for x in rows]
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    definition = Path(lm_eval.__file__).parent / "tasks" / DEFINITIONS[job["task"]].format(job["subject"])
    task = {"include": str(definition), "task": "local", "tag": [], "dataset_path": "json", "dataset_name": None}
    task["dataset_kwargs"] = {"data_files": files, "cache_dir": str(folder / "cache")}
    (folder / "local.yaml").write_text(yaml.safe_dump(task))
    began = time.perf_counter()
    loaded = TaskManager(include_path=folder, include_defaults=False).load("local")
    loaded["tasks"]["local"].set_config("num_fewshot", 5)
    model = HFLM(job["model"], dtype="float32", batch_size=job["batch_size"], device=job["device"])
    samples = lm_eval.evaluate(model, loaded, limit=job["limit"])["samples"]["local"]
    return time.perf_counter() - began, [x[0][0] for sample in samples for x in sample["resps"]]


def measured(job):
    """In a process of its own: (seconds after the imports, seconds in all, log-likelihoods)."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, __file__, "--job", json.dumps(job), folder], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds, logprobs = json.loads(Path(folder, "measured.json").read_text())
        return seconds, time.perf_counter() - began, logprobs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--task", choices=DEFINITIONS, default="mmlu")
    parser.add_argument("--data", required=True, help="The folder that holds dev/ and test/.")
    parser.add_argument("--subject", default="anatomy")
    parser.add_argument("--limit", type=int, default=48)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--against", nargs="+", default=["1", "1+", "8+"], help="Batch sizes; + adds our allocator.")
    job = vars(parser.parse_args())
    seconds, whole, ours = measured(job)
    print(f"{len(ours) // 4} questions\n\n| | seconds | Skylift is | with imports | Skylift is | largest difference |")
    print(f"|---|--:|--:|--:|--:|--:|\n| Skylift | {seconds:.1f} | | {whole:.1f} | | |", flush=True)
    for name in job["against"]:
        size, allocator = int(name.rstrip("+")), name.endswith("+")
        own, in_all, theirs = measured(job | {"batch_size": size, "allocator": allocator})
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        cells = [
            f"lm-eval, batch size {size}{', with our allocator' * allocator}",
            f"{own:.1f}",
            f"{own / seconds:.1f}x",
        ]
        print("|", " | ".join([*cells, f"{in_all:.1f}", f"{in_all / whole:.1f}x", f"{gap:.0e}"]), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job, folder = json.loads(sys.argv[2]), Path(sys.argv[3])
        result = (run_lm_eval if "batch_size" in job else run_skylift)(job, folder)
        (folder / "measured.json").write_text(json.dumps(result))
    else:
        main()
