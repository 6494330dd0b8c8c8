"""GRPO teaches SmolLM2 to say which of two numbers is larger, in four tokens at most. It is shown no answer."""

import json
import random
from collections import Counter
from itertools import combinations
from pathlib import Path

import skylift

FOLDER = Path("out-compare")


def write(name, pairs):
    rows = [{"prompt": f"Which is larger, {a} or {b}?", "answer": str(max(a, b))} for a, b in pairs]
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return FOLDER / name


def main():
    FOLDER.mkdir(exist_ok=True)
    generator = random.Random(0)
    # No pair is in both sets, in either order.
    pairs = [generator.sample(pair, 2) for pair in generator.sample(list(combinations(range(10, 100), 2)), 600)]
    held_out, training = write("held-out.jsonl", pairs[:100]), write("train.jsonl", pairs[100:])
    rl = skylift.RlConfig(reward=["math"], max_new_tokens=4, group_size=16)
    options = {"method": "grpo", "data": training, "eval_data": held_out, "rl": rl, "batch_size": 6}
    options["model"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # A step at a rate of zero changes nothing, and so scores the model as it is.
    skylift.train(skylift.Config(output=FOLDER / "before", steps=1, lr=0, **options))
    skylift.train(skylift.Config(output=FOLDER / "run", steps=30, eval_every=10, lr=3e-5, **options))
    print(f"\nThe best constant answer: {Counter(map(max, pairs[:100])).most_common(1)[0][1]}%")
    for run in ("before", "run"):
        for line in map(json.loads, (FOLDER / run / "metrics.jsonl").read_text().splitlines()):
            if "eval_reward" in line:
                print(f"After {line['step'] * (run == 'run')} steps: {line['eval_reward']:.0%} of held-out prompts")


if __name__ == "__main__":
    main()
