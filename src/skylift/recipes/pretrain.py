"""Pretraining: cross-entropy on windows of plain text, from stored weights or, if the model has none, random ones."""

from __future__ import annotations

from functools import partial
from typing import Any, Final

import skylift

OPTIONS = {"pretrain": ["mtp.layers", "indexer_weight", "neftune"]}
VIEW: Final = "supervised"


def configure(config: skylift.Config) -> skylift.Config:
    return config


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    data = skylift.load_data(config, rows, view=VIEW)
    data.require(["documents", "captions"], "pretrain")
    trainer = skylift.Trainer(config, data, from_scratch=True)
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
        # The documents of a window do not attend to each other, so they may go to different micro-batches.
        for windows in run.batches(keep_together=False):
            metrics = trainer.forward_backward(windows, next_token, normalize="tokens", keep_together=False)
            run.log(metrics | trainer.optim_step(run.lr))
