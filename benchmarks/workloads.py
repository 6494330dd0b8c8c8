"""The rows of each training benchmark, in a spelling that both Skylift and TRL read."""

import json

ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def turn(role, content):
    return {"role": role, "content": content}


def _load(data, name):
    return json.loads((data / "llama-factory" / name).read_text())


def alpaca(data, _):
    for row in _load(data, "alpaca_en_demo.json"):
        question = "\n".join(filter(None, [row["instruction"], row["input"]]))
        yield {"prompt": [turn("user", question)], "completion": [turn("assistant", row["output"])]}


def pairs(data, _):
    for row in _load(data, "dpo_en_demo.json"):
        turns = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
        yield {name: [turn(ROLES[each["from"]], each["value"]) for each in part] for name, part in turns.items()}


def questions(data, _):
    for line in (data / "gsm8k" / "train.jsonl").read_text().splitlines():
        yield {"prompt": [turn("user", json.loads(line)["question"])]}


def solved_problems(data):
    for part in ("train", "test"):
        for row in map(json.loads, (data / "gsm8k" / f"{part}.jsonl").read_text().splitlines()):
            yield {"prompt": [turn("user", row["question"])], "completion": [turn("assistant", row["answer"])]}


def _passages(data, tokenizer):
    """A function that gives the next so many tokens of web text."""
    lines = (data / "llama-factory" / "c4_demo.jsonl").read_text().split("\n")
    ids = iter(tokenizer.backend_tokenizer.encode(" ".join(json.loads(line)["text"] for line in lines if line)).ids)
    return lambda count: tokenizer.decode([next(ids) for _ in range(count)]).strip()


def long_prompts(data, tokenizer):
    """Pairs with 500 tokens of prompt and 40 of answer."""
    take = _passages(data, tokenizer)
    while True:
        answers = {side: [turn("assistant", take(40))] for side in ("chosen", "rejected")}
        yield {"prompt": [turn("user", take(470))], **answers}


def system_prompt(data, tokenizer):
    """Chats that share 500 tokens and have 100 of their own."""
    take = _passages(data, tokenizer)
    system = turn("system", take(492))
    while True:
        yield {"prompt": [system, turn("user", take(32))], "completion": [turn("assistant", take(60))]}


def nothing_shared(data, tokenizer):
    """Chats of 100 tokens that differ from their first word on."""
    take = _passages(data, tokenizer)
    while True:
        yield {"prompt": [turn("system", take(8)), turn("user", take(20))], "completion": [turn("assistant", take(56))]}
