"""GRPO on episodes of eight turns after a system prompt of 1,000 tokens, beside TRL on the same environment.

python benchmarks/agents.py [--prompts N] [--keep FOLDER]

SmolLM2 has never seen a tool call, so it is first taught to make eight. Every contender starts from those weights,
and takes one step in a process of its own.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpo

TURNS, SAMPLES, NEW_TOKENS = 8, 8, 320
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{% if loop.first %}{% for tool in tools or [] %} Tool: {{ tool.function.name }}{% endfor %}{% endif %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


class Walk:
    def reset(self, **row):
        self.place = 0

    def go(self, by: int) -> int:
        """Walk on.

        Args:
            by: How many steps.
        """
        self.place += by
        return self.place

    def get_reward(self):
        return float(self.place)


def prompt(system, number):
    return [{"role": "system", "content": system}, {"role": "user", "content": f"Walk from gate {number}."}]


def teach(model, system, folder):
    import skylift

    draw, rows = random.Random(0), []
    for number in range(48):
        walk, turns = Walk(), prompt(system, number)
        walk.reset()
        for by in draw.choices(range(1, 10), k=TURNS):
            call = {"type": "function", "function": {"name": "go", "arguments": {"by": by}}}
            turns += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": str(walk.go(by))},
            ]
        rows.append({"messages": turns[:-1], "tools": [{"type": "function", "function": {"name": "go"}}]})
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "template.jinja").write_text(TEMPLATE)
    data = skylift.DataConfig(chat_template=str(folder / "template.jinja"))
    config = skylift.Config(model=model, data=data, output=folder / "taught", batch_size=4, lr=2e-4, max_length=2048)
    return str(skylift.train(config, data=rows))


def run_skylift(job, output):
    import torch

    import skylift

    rl = skylift.RlConfig(
        env=f"{__file__}:Walk", max_turns=TURNS, max_new_tokens=NEW_TOKENS, group_size=SAMPLES, workers=1
    )
    options = {"method": "grpo", "steps": 1, "batch_size": len(job["rows"]), "share_prefixes": job["shares"]}
    options["precision"] = "bf16" if torch.accelerator.is_available() else "fp32"  # as TRL's
    skylift.train(skylift.Config(model=job["model"], output=output, rl=rl, **options), data=job["rows"])
    line = json.loads(Path(output, "metrics.jsonl").read_text())
    episode = json.loads(next(Path(output, "rollouts").iterdir()).read_text().splitlines()[1])
    return line | {"turns": line["tool_calls"] + 1, "episode": episode}


def run_calls_alone(job, _):
    """The update with each call as a sample of its own. One episode is timed, and stands for all of them."""
    import numpy as np

    import skylift

    trainer, episode = skylift.Trainer.from_pretrained(job["model"], share_prefixes=False), job["episode"]
    whole, calls = skylift.Episode.of(episode).sample[0], []
    for span in whole.answer_spans():
        call = skylift.Sequence(whole.tokens[: span.stop], np.arange(span.stop) >= span.start)
        calls.append(skylift.Sample([call.with_inputs(advantage=1.0)]))
    began, count = time.perf_counter(), SAMPLES * len(job["rows"])
    tokens = trainer.forward_backward(calls, skylift.losses.ppo_clip)["tokens"] * count
    seconds = (time.perf_counter() - began) * count
    return {"turns": len(calls), "tokens": tokens, "computed_tokens": tokens, "rollout_seconds": 0, "seconds": seconds}


def run_trl(job, output):
    import datasets
    import transformers
    import trl

    tokenizer, found = transformers.AutoTokenizer.from_pretrained(job["model"]), {}
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    fields = {
        "content": {"close": "<|im_end|>"},
        "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
    }
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "defaults": {"role": "assistant", "content": ""},
        "fields": fields,
    }

    class Timed(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            found["began"] = time.perf_counter()
            batch = super()._generate_and_score_completions(inputs)
            found["tokens"] = found["computed_tokens"] = int(
                batch["prompt_mask"].sum() + batch["completion_mask"].sum()
            )
            found["rollout_seconds"] = time.perf_counter() - found["began"]
            return batch

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            found.setdefault("seconds", time.perf_counter() - found["began"])
            found.setdefault("turns", logs.get("tools/call_frequency", 0) + 1)

    options = grpo.trl_options(job, SAMPLES * len(job["rows"])) | {"max_tool_calling_iterations": TURNS - 1}
    arguments = {"train_dataset": datasets.Dataset.from_list(job["rows"]), "processing_class": tokenizer}
    Timed(
        job["model"],
        args=trl.GRPOConfig(str(output), **options),
        environment_factory=Walk,
        callbacks=[Clock()],
        **arguments,
    ).train()
    return found


CONTENDERS = {
    "Skylift": {"trainer": "skylift", "shares": True},
    "each call alone, extrapolated from one episode": {"trainer": "calls"},
    "each episode alone": {"trainer": "skylift", "shares": False},
    "TRL, one sample a pass, Skylift's allocator": {"trainer": "trl", "micro_batch": 1},
}


def one(job):
    from skylift.devices.cpu import keep_freed_memory

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as output:
        found = {"skylift": run_skylift, "calls": run_calls_alone, "trl": run_trl}[job["trainer"]](job, output)
    print(json.dumps(found | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}))


def main():
    if sys.argv[1:2] == ["--one"]:
        return one(json.load(sys.stdin))
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds shakespeare/")
    parser.add_argument("--prompts", type=int, default=1, help=f"in the step, with {SAMPLES} episodes each")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the taught model for the next time")
    parser.add_argument("--first", type=int, help="run only so many of the contenders")
    options = parser.parse_args()
    tokenizer, text = (
        transformers.AutoTokenizer.from_pretrained(options.model),
        min((options.data / "shakespeare").glob("*.txt")),
    )
    system = tokenizer.decode(tokenizer.encode(text.read_text()[:8000])[:1000])
    with tempfile.TemporaryDirectory() as folder:
        model = teach(options.model, system, options.keep or Path(folder))
        job = {
            "model": model,
            "rows": [{"prompt": prompt(system, 100 + n)} for n in range(options.prompts)],
            "steps": 1,
            "new": NEW_TOKENS,
        }
        print("| trainer | turns | tokens | computed | rollout | update | step | peak GiB |\n|---|" + "--:|" * 7)
        for title, contender in list(CONTENDERS.items())[: options.first]:
            done = subprocess.run(
                [sys.executable, __file__, "--one"], input=json.dumps(job | contender), capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr[-3000:])
            x = json.loads(done.stdout.splitlines()[-1])
            job.setdefault("episode", x.get("episode"))
            times = x["rollout_seconds"], x["seconds"] - x["rollout_seconds"], x["seconds"]
            cells = [
                f"{x['turns']:.1f}",
                f"{x['tokens']:,}",
                f"{x['computed_tokens']:,}",
                *(f"{y:.1f} s" for y in times),
            ]
            print(f"| {title} | {' | '.join(cells)} | {x['peak']:.1f} |", flush=True)


if __name__ == "__main__":
    main()
