"""A whole GRPO loop: sample, score, advantages, update. It teaches SmolLM2 to write without the letter e.

python examples/grpo_loop.py [MODEL]
torchrun --nproc-per-node 2 examples/grpo_loop.py [MODEL]
"""

import random
import sys
from statistics import fmean

import skylift

THINGS = ["a cat", "rain", "a mountain", "music", "a city", "autumn", "a ship", "coffee", "a forest", "the moon"]
STEPS, PROMPTS, GROUP_SIZE = 16, 2, 8


def reward(text):
    """The share of words that have no e."""
    return fmean("e" not in word for word in text.lower().split() or ["empty"])


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    trainer = skylift.Trainer.from_pretrained(model, lr=2e-5)
    with skylift.Run("out-grpo", trainer, checkpoint_every=8) as run:
        for step in run.steps(STEPS):
            # Seeded by the step, so that every rank and every resume draws the same.
            prompts = [{"prompt": f"Describe {thing}."} for thing in random.Random(step).sample(THINGS, PROMPTS)]
            groups = trainer.sample(prompts, n=GROUP_SIZE, max_new_tokens=12, temperature=1.0, seed=step)

            rewards = [[reward(completion.text) for completion in group] for group in groups]

            batch = []
            for group, scores in zip(groups, rewards, strict=True):
                advantages = skylift.advantages.group_relative(scores)
                batch += [x.sample.with_inputs(advantage=a) for x, a in zip(group, advantages, strict=True)]

            # A group's completions share their prompt, which is computed once.
            metrics = trainer.forward_backward(batch, skylift.losses.ppo_clip, normalize="tokens")
            metrics |= trainer.optim_step()
            run.log(metrics | {"reward": fmean(map(fmean, rewards))})
    [[completion]] = trainer.sample(["Describe a garden."], max_new_tokens=12, temperature=0)
    trainer.save_pretrained("out-grpo/model")
    if trainer.rank == 0:
        print(completion.text)


if __name__ == "__main__":
    main(*sys.argv[1:])
