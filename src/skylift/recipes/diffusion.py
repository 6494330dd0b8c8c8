"""An image or video generator: the mean squared error of its flow, noise or velocity, as a mean over the pictures."""

from __future__ import annotations

from typing import Any, Final

import skylift

OPTIONS = {"diffusion": ["diffusion", "diffusion.timesteps", "diffusion.weighting", "diffusion.prompt_dropout"]}
VIEW: Final = None  # it has no tokens


def configure(config: skylift.Config) -> skylift.Config:
    if not (config.diffusion.samples and (config.eval_data or config.data.validation)):
        reason = "is for the pictures of a validation, and needs held-out data and --diffusion.samples above 0"
        config.refuse_changed(["diffusion.denoising_steps", "diffusion.guidance"], reason)
    return config


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    trainer = skylift.DiffusionTrainer(config)
    data, denoising = trainer.load_data(rows), loss or skylift.losses.denoising_mse

    def validate() -> dict[str, float]:
        trainer.log_samples(run)
        return data.validation_metrics(lambda batch: trainer.evaluate(batch, denoising))

    with skylift.Run(
        config.output,
        trainer,
        data=data,
        validate=validate,
        callbacks=callbacks,
        loss_should_fall=not loss,
        export=True,
    ) as run:
        for pictures in run.batches():
            metrics = trainer.forward_backward(pictures, denoising)
            run.log(metrics | trainer.optim_step(run.lr))
