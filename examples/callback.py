"""A callback that shows an answer as training goes on, and ends the run once the smoothed loss is low enough.

python examples/callback.py [MODEL]
skylift train --model MODEL --data examples/demo.jsonl --output out --callbacks examples/callback.py:StopWhenLearned
"""

import json
import sys
from pathlib import Path

import skylift


class StopWhenLearned:
    def __init__(self, target=1.0):
        self.target, self.smoothed = target, None

    def __call__(self, run, metrics):
        """Every rank calls this after each step. What it returns is logged with the step's metrics."""
        self.smoothed = metrics["loss"] if self.smoothed is None else (self.smoothed + metrics["loss"]) / 2
        if run.step % 4 == 0:
            [[answer]] = run.trainer.sample(["What is Skylift?"], max_new_tokens=24, temperature=0)
            if run.trainer.rank == 0:
                print(f"step {run.step}: {answer.text!r}")
        if self.smoothed < self.target:
            run.stop()
        return {"smoothed_loss": self.smoothed}

    # With these two methods, the average is saved in each checkpoint and survives a resume.
    def state_dict(self):
        return {"smoothed": self.smoothed}

    def load_state_dict(self, state):
        self.smoothed = state["smoothed"]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rows = [json.loads(line) for line in Path(__file__).with_name("demo.jsonl").read_text().splitlines()]
    config = skylift.Config(model=model, output="out-callback", epochs=3, batch_size=8, lr=2e-4)
    skylift.train(config, data=rows, callbacks=[StopWhenLearned()])


if __name__ == "__main__":
    main(*sys.argv[1:])
