"""Diffusion-DPO: a generator learns to denoise the chosen picture of a pair better than its starting weights do.

Both pictures get the same noise. That is new in each step, so the reference runs in each step too.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Final

import skylift

OPTIONS = {
    "diffusion-dpo": ["diffusion", "diffusion.timesteps", "diffusion.weighting", "diffusion.prompt_dropout", "dpo"]
}
VIEW: Final = None  # it has no tokens
_BETA = 5000.0  # the paper's, for SDXL


def configure(config: skylift.Config) -> skylift.Config:
    if config.loss:
        config.refuse_changed(["dpo"], "is for the built-in loss, which --loss replaces")
    if not (config.diffusion.samples and (config.eval_data or config.data.validation)):
        reason = "is for the pictures of a validation, and needs held-out data and --diffusion.samples above 0"
        config.refuse_changed(["diffusion.denoising_steps", "diffusion.guidance"], reason)
    lr = (1e-5 if config.lora.rank else 1e-6) if config.lr is None else config.lr
    return config.updated({"lr": lr, "dpo.beta": None if config.loss else config.dpo.beta or _BETA})


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    trainer, options = skylift.DiffusionTrainer(config), config.dpo
    data = trainer.load_data(rows, view="pairs")
    shape = {"beta": options.beta or _BETA, "label_smoothing": options.label_smoothing}
    preference = loss or partial(skylift.losses.diffusion_dpo, **shape)

    def validate() -> dict[str, float]:
        trainer.log_samples(run)
        return data.validation_metrics(lambda pairs: trainer.evaluate(pairs, preference, reference=True))

    with skylift.Run(config.output, trainer, data=data, validate=validate, callbacks=callbacks, export=True) as run:
        for pairs in run.batches():
            metrics = trainer.forward_backward(pairs, preference, reference=True)
            run.log(metrics | trainer.optim_step(run.lr))
