"""Rewards and tools for the tests, written as a user would write them, and small RL runs."""

import asyncio
import json
import os
import time
from pathlib import Path


def named(function):
    return f"{__file__}:{function.__name__}"


def varied(completion_ids):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def constant_on_even_rows(completion_ids, row):
    return [0.5 if number % 2 == 0 else score for number, score in zip(row, varied(completion_ids), strict=True)]


async def by_the_row(prompts, completions, row, trainer_state, **others):
    await asyncio.sleep(0)
    print("what a reward prints does not get into its answer")
    return [10 * number + trainer_state.global_step + len(text) for number, text in zip(row, prompts, strict=True)]


def unreliable(completions):
    for text in completions:
        if text == "raises":
            raise KeyError("no such thing")
        if text == "hangs":
            time.sleep(1000)
        if text == "dies":
            os._exit(3)
    return [{"nan": float("nan"), "none": None}.get(text, 1.0) for text in completions]


def broken(completions):
    raise ValueError("the judge is down")


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    time.sleep(1000 * (a < 0))
    return a + b


def echo(text: str) -> str:
    """Say it back.

    Args:
        text: What to say.
    """
    return text


def write_prompts(path, count=12):
    rows = [{"prompt": "sky " * (n % 4) + f"kite {n}", "answer": str(n), "row": n} for n in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def episodes(output, step):
    lines = Path(output, "rollouts", f"step-{step:08}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[1:]]


# One token in thirty ends a sample, so that lengths vary.
SMALL = {
    "method": "grpo",
    "rl__reward": [named(varied)],
    "rl__group_size": 4,
    "rl__max_new_tokens": 10,
    "rl__stop": list("aeiouAEIOU"),
    "rl__workers": 1,
    "batch_size": 3,
    "steps": 2,
    "lr": 1e-2,
    "optim__eps": 1e-4,
    "optim__schedule": "constant",
}
