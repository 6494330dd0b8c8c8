"""A whole GRPO loop: sample, score, advantages, update. SmolLM2 learns to name the right word of three, at once.

python examples/grpo_loop.py [MODEL]
torchrun --nproc-per-node 2 examples/grpo_loop.py [MODEL]
"""

import random
import sys
from statistics import fmean

import skylift

WORDS = {
    "an animal": ["dog", "horse", "lion", "bear", "rabbit", "monkey"],
    "a color": ["red", "green", "purple", "brown", "white", "violet"],
    "a fruit": ["apple", "grape", "peach", "cherry", "plum", "strawberry"],
    "a country": ["France", "China", "Brazil", "India", "Italy", "Germany"],
}
STEPS, PROMPTS, GROUP_SIZE = 16, 8, 16


def question(rng):
    """A prompt, and its right answer."""
    kinds = rng.sample(list(WORDS), 3)
    words, right = [rng.choice(WORDS[kind]) for kind in kinds], rng.randrange(3)
    return {"prompt": "{}, {} or {}: which is {}?".format(*words, kinds[right])}, words[right]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    trainer = skylift.Trainer.from_pretrained(model, lr=1.5e-5)
    with skylift.Run("out-grpo", trainer, checkpoint_every=8) as run:
        for step in run.steps(STEPS):
            rng = random.Random(step)  # so that every rank and every resume draws the same prompts
            prompts, answers = zip(*(question(rng) for _ in range(PROMPTS)), strict=True)
            groups = trainer.sample(prompts, n=GROUP_SIZE, max_new_tokens=2, temperature=1.0, seed=step)

            rewards = [
                [float(answer.lower() in completion.text.lower()) for completion in group]
                for group, answer in zip(groups, answers, strict=True)
            ]

            batch = []
            for group, scores in zip(groups, rewards, strict=True):
                advantages = skylift.advantages.group_relative(scores)
                batch += [x.sample.with_inputs(advantage=a) for x, a in zip(group, advantages, strict=True)]

            # A group's completions share their prompt, which is computed once.
            metrics = trainer.forward_backward(batch, skylift.losses.ppo_clip, normalize="tokens")
            metrics |= trainer.optim_step()
            run.log(metrics | {"reward": fmean(map(fmean, rewards))})
    unseen = "Spain, cat or lemon: which is a fruit?"
    [[completion]] = trainer.sample([unseen], max_new_tokens=2, temperature=0)
    trainer.save_pretrained("out-grpo/model")
    if trainer.rank == 0:
        print(unseen, completion.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
