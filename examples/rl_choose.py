"""GRPO teaches SmolLM2 to pick the word of a kind out of three, and to say only that. It is shown no answer."""

import json
import random
import re
from collections import Counter
from pathlib import Path

FOLDER = Path("out-choose")
WORDS = {
    "an animal": "dog cat horse cow lion tiger bear wolf rabbit sheep monkey elephant",
    "a color": "red blue green yellow purple pink brown black white gray violet crimson",
    "a fruit": "apple banana grape mango peach pear cherry lemon plum melon strawberry pineapple",
    "a country": "France Spain China Japan Brazil Canada India Egypt Italy Mexico Germany Kenya",
}


def chosen(completions, ground_truth, words):
    """1 for naming the right word and neither of the others."""
    said = [set(re.findall(r"\w+", text.lower())) for text in completions]
    return [float([x for x in y if x.lower() in z] == [t]) for y, z, t in zip(words, said, ground_truth, strict=True)]


def write(name, count, half):
    generator, rows = random.Random(half), []
    for _ in range(count):
        kinds = generator.sample(list(WORDS), 3)
        words, right = [generator.choice(WORDS[kind].split()[half::2]) for kind in kinds], generator.randrange(3)
        prompt = "{}, {} or {}: which is {}?".format(*words, kinds[right])
        rows.append({"prompt": prompt, "answer": words[right], "words": words})
    (FOLDER / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return FOLDER / name, rows


def main():
    import skylift

    FOLDER.mkdir(exist_ok=True)
    (training, _), (held_out, rows) = write("train.jsonl", 400, 0), write("held-out.jsonl", 100, 1)  # no word in both
    rl = skylift.RlConfig(reward=[f"{__file__}:chosen"], max_new_tokens=2, group_size=16)
    options = {"method": "grpo", "data": training, "eval_data": held_out, "rl": rl, "batch_size": 8}
    options["model"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # A step at a rate of zero changes nothing, and so scores the model as it is.
    skylift.train(skylift.Config(output=FOLDER / "before", steps=1, lr=0, **options))
    skylift.train(skylift.Config(output=FOLDER / "run", steps=24, eval_every=8, lr=1.5e-5, **options))
    print(f"\nThe best constant answer: {Counter(row['answer'] for row in rows).most_common(1)[0][1]}%")
    for run in ("before", "run"):
        for line in map(json.loads, (FOLDER / run / "metrics.jsonl").read_text().splitlines()):
            if "eval_reward" in line:
                print(f"After {line['step'] * (run == 'run')} steps: {line['eval_reward']:.0%} of held-out prompts")


if __name__ == "__main__":
    main()
