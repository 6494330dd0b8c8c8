"""Supervised fine-tuning: cross-entropy on the assistant's turns, as a mean over the step's supervised tokens."""

from __future__ import annotations

from functools import partial
from typing import Any, Final

import skylift

OPTIONS = {"sft": ["mtp.layers", "indexer_weight", "neftune"]}
VIEW: Final = "supervised"


def configure(config: skylift.Config) -> skylift.Config:
    return config


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    data = skylift.load_data(config, rows, view=VIEW)
    data.require(["chats", "documents", "captions", "pairs", "labelled"], "sft")
    trainer = skylift.Trainer(config, data)
    next_token = loss or skylift.losses.cross_entropy
    evaluate = partial(trainer.evaluate, loss=skylift.losses.with_token_accuracy(next_token), keep_together=False)

    with skylift.Run(
        config.output,
        trainer,
        data=data,
        validate=lambda: data.validation_metrics(evaluate),
        callbacks=callbacks,
        loss_should_fall=not loss,
        export=True,
    ) as run:
        for batch in run.batches(keep_together=False):
            metrics = trainer.forward_backward(batch, next_token, normalize="tokens", keep_together=False)
            run.log(metrics | trainer.optim_step(run.lr))
