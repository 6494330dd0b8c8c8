"""A reward model: Bradley-Terry on pairs, or a yes/no classifier on labelled answers or on each of their steps."""

from __future__ import annotations

from typing import Any, Final

import skylift

OPTIONS: dict[str, list[str]] = {"reward": []}
VIEW: Final = "scored"


def configure(config: skylift.Config) -> skylift.Config:
    config.refuse_changed(["eval_tasks"], "needs a model that predicts tokens, and a reward model gives scores")
    return config


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    data = skylift.load_data(config, rows, view=VIEW)
    data.require(["pairs", "labelled", "steps"], "reward", mixed=False)
    trainer, has_pairs = skylift.Trainer(config, data, head="score"), data.kind == "pairs"
    built_in = skylift.losses.bradley_terry if has_pairs else skylift.losses.pointwise_reward
    objective: dict[str, Any] = {"loss": loss or built_in, "normalize": "samples" if has_pairs else "tokens"}

    def with_labels(batch: list[skylift.Sample]) -> list[skylift.Sample]:
        return batch if has_pairs else [sample.with_inputs(label=sample[0].labels) for sample in batch]

    def evaluate(batch: list[skylift.Sample]) -> skylift.Metrics:
        return trainer.evaluate(with_labels(batch), **objective)

    with skylift.Run(
        config.output,
        trainer,
        data=data,
        validate=lambda: data.validation_metrics(evaluate),
        callbacks=callbacks,
        loss_should_fall=not loss,
        export=True,
    ) as run:
        for batch in run.batches(with_labels):
            metrics = trainer.forward_backward(batch, **objective)
            run.log(metrics | trainer.optim_step(run.lr))
