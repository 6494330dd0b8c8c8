"""Fine-tune with a loss of your own: here focal loss, which weights each token by how badly it is predicted.

    python examples/custom_loss.py [MODEL]
    torchrun --nproc-per-node 2 examples/custom_loss.py [MODEL]
    skylift train --model MODEL --data examples/demo.jsonl --output out --loss examples/custom_loss.py:focal

Run it again and it resumes, on any number of processes.
"""

import json
import sys
from pathlib import Path

import skylift


def focal(out):
    """Sums over one micro-batch, never means: the trainer divides each by the whole step's supervised tokens."""
    difficulty = (1 - out.logprobs.exp()) ** 2
    return {"loss": -(difficulty * out.logprobs).sum(), "cross_entropy": -out.logprobs.sum()}


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    trainer = skylift.Trainer.from_pretrained(model, lr=2e-4, optim=skylift.OptimConfig(warmup=2))
    rows = map(json.loads, Path(__file__).with_name("demo.jsonl").read_text().splitlines())
    data = trainer.load_data(list(rows), batch_size=8)
    with skylift.Run("out-focal", trainer, data=data, checkpoint_every=4) as run:
        for _ in run.steps(8):
            metrics = trainer.forward_backward(data.next_batch(), focal, normalize="tokens")
            metrics |= trainer.optim_step(run.lr)
            run.log(metrics)
    trainer.save_pretrained("out-focal/model")


if __name__ == "__main__":
    main(*sys.argv[1:])
