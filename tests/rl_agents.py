"""Agents and environments for the tests, written as a user would write them."""

import asyncio
import os
import time

import openai

SYSTEM = {"role": "system", "content": "the sky lifts a red kite over nine quiet hills"}


def score(text):
    return sum(text.encode()) % 7 / 7


async def chats(row, base_url, api_key, model):
    client, messages = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), [SYSTEM]
    for turn in range(3):
        messages.append({"role": "user", "content": f"{row['task']} {turn}"})
        reply = await client.chat.completions.create(model=model, messages=messages, max_tokens=8, temperature=0)
        messages.append(reply.choices[0].message)
    return score(messages[-1].content)


async def forks(row, base_url, api_key, model):
    """It tries two continuations at once, and then goes on under another system prompt."""
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)

    async def ask(messages, text):
        messages = [*messages, {"role": "user", "content": text}]
        stream = await client.chat.completions.create(model=model, messages=messages, max_tokens=6, stream=True)
        return [
            *messages,
            {"role": "assistant", "content": "".join([x.choices[0].delta.content or "" async for x in stream])},
        ]

    start = await ask([SYSTEM], row["task"])
    left, _ = await asyncio.gather(ask(start, "left"), ask(start, "right"))
    return score((await ask([{"role": "system", "content": "Be brief."}, *left[1:]], "end"))[-1]["content"])


def looks(row, base_url, api_key, model):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages = []
    for picture in row["pictures"]:
        messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture}}]})
        messages.append(client.chat.completions.create(model=model, messages=messages).choices[0].message)
    return score(messages[-1].content)


async def unreliable(row, base_url, api_key, model):
    if row["task"] == "is silent":
        return 1.0
    reward = await chats(row, base_url, api_key, model)
    while row["task"] == "never ends":
        await chats(row, base_url, api_key, model)
    if row["task"] == "raises":
        raise KeyError("no such thing")
    if row["task"] == "dies":
        os._exit(3)
    time.sleep(1000 * (row["task"] == "blocks"))
    return "good" if row["task"] == "praises" else reward


class Counter:
    def reset(self, start, **row):
        self.value = start
        if start < 0:
            raise ValueError("it is negative")
        return f" from {start}"

    def add(self, step: int) -> int:
        """Add to the counter.

        Args:
            step: How much.
        """
        time.sleep(1000 * (step < 0))
        self.value += step
        return self.value

    async def look(self) -> int:
        """Read the counter."""
        await asyncio.sleep(0)
        return self.value

    def get_reward(self):
        return float(self.value)


def is_even(environments, completions, **columns):
    return [float(x.value % 2 == 0) + 100 * (len(environments) != len(completions)) for x in environments]


TOTAL = []


def accumulate(step: int) -> int:
    """Add to a total.

    Args:
        step: How much.
    """
    TOTAL.append(step)
    return sum(TOTAL)


def widths(images, image):
    return [own[0].width + 0.5 * (first is own[0]) for own, first in zip(images, image, strict=True)]
