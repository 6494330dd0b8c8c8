"""Preference tuning: DPO, IPO, hinge, SimPO and ORPO on pairs, and KTO on answers that are labelled yes or no.

The reference model is the starting one. Its log-probabilities are computed once, before the first step.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Final

import numpy as np

import skylift

OPTIONS = {"dpo": ["dpo"]}
VIEW: Final = "all"
_ONLY_FOR = {
    "dpo.label_smoothing": ("sigmoid", "simpo"),
    "dpo.margin": ("simpo",),
    "dpo.sft_weight": ("sigmoid", "ipo", "hinge", "simpo"),
    "dpo.desirable_weight": ("kto",),
    "dpo.undesirable_weight": ("kto",),
}


def configure(config: skylift.Config) -> skylift.Config:
    return config.updated({"lr": 1e-5 if config.lora.rank else 1e-6}) if config.lr is None else config


def configure_for_data(config: skylift.Config, has_pairs: bool) -> skylift.Config:
    if config.loss:
        same_inputs = ["dpo.loss"] if config.dpo.loss in ("ipo", "hinge") else []  # as the default gives a loss
        config.refuse_changed([*_ONLY_FOR, "dpo.beta", *same_inputs], "is for the built-in loss, which --loss replaces")
    variant = config.dpo.loss or ("sigmoid" if has_pairs else "kto")
    if (variant == "kto") == has_pairs:
        needs = "answers labelled yes or no" if variant == "kto" else "pairs of a chosen and a rejected answer"
        raise skylift.SkyliftError(
            f"--dpo.loss {variant} needs {needs}. Leave it out to get the loss that fits this data."
        )
    if variant == "kto" and (*config.batch_ramp, config.batch_size)[0] < 2:
        size = "the start of --batch-ramp" if config.batch_ramp else "--batch-size"
        raise skylift.SkyliftError(f"--dpo.loss kto compares each answer with another of its step. Raise {size}.")
    for name, variants in _ONLY_FOR.items():
        if variant not in variants:
            config.refuse_changed([name], f"needs --dpo.loss {' or '.join(variants)}")
    beta = config.dpo.beta or (2.0 if variant == "simpo" else 0.1)
    return config.updated({"dpo.loss": variant, "dpo.beta": None if config.loss else beta})


def train(config: skylift.Config, rows: Any, loss: skylift.LossFunction | None, callbacks: list[Any]) -> None:
    data = skylift.load_data(config, rows, view=VIEW)
    data.require(["pairs", "labelled"], "dpo", mixed=False)
    trainer = skylift.Trainer(configure_for_data(config, data.kind == "pairs"), data)
    options: Any = trainer.config.dpo
    mismatched = partial(mismatched_answers, max_length=trainer.config.max_length)

    def needs_reference(batch: list[skylift.Sample]) -> list[skylift.Sequence]:
        return [*chain(*batch), *(mismatched(batch) if options.loss == "kto" else ())]

    def with_inputs(batch: list[skylift.Sample]) -> list[skylift.Sample]:
        if options.loss in ("orpo", "simpo"):
            return list(map(with_whole_chosen_chat, batch)) if options.loss == "orpo" else batch
        batch = [x.with_inputs(label=x[0].labels[0]) for x in batch] if options.loss == "kto" else batch
        return [skylift.Sample(x.with_inputs(reference_logprob=reference(x)) for x in sample) for sample in batch]

    def loss_for(batch: list[skylift.Sample]) -> skylift.LossFunction:
        """KTO and ORPO use a mean over the whole step, which must not depend on its micro-batches."""
        if options.loss == "kto":
            others = mismatched(batch)
            total = sum(x.sum() for x in trainer.logprobs(skylift.Sample([x]) for x in others))
            kl = ((total - sum(map(reference, others))) / len(others)).clamp(min=0)  # type: ignore[union-attr]
            weights = {"desirable_weight": options.desirable_weight, "undesirable_weight": options.undesirable_weight}
            return partial(skylift.losses.kto, kl=kl, beta=options.beta, **weights)
        if options.loss == "orpo":
            tokens = sum(chosen.num_supervised for chosen, _ in batch) / len(batch)
            return partial(skylift.losses.orpo, tokens_per_pair=tokens, beta=options.beta)
        shape = {"beta": options.beta, "label_smoothing": options.label_smoothing, "margin": options.margin}
        return partial(skylift.losses.dpo, variant=options.loss, sft_weight=options.sft_weight, **shape)

    def evaluate(batch: list[skylift.Sample]) -> skylift.Metrics:
        batch = with_inputs(batch)
        return trainer.evaluate(batch, loss or loss_for(batch), normalize="samples")

    with skylift.Run(
        config.output,
        trainer,
        data=data,
        validate=lambda: data.validation_metrics(evaluate),
        callbacks=callbacks,
        loss_should_fall=not loss,
        export=True,
    ) as run:
        if options.loss not in ("orpo", "simpo"):
            batches = chain(data.remaining_batches(run.step), data.validation_batches())
            reference = run.cache_reference(map(needs_reference, batches))
        for batch in run.batches(with_inputs):
            metrics = trainer.forward_backward(batch, loss or loss_for(batch), normalize="samples")
            run.log(metrics | trainer.optim_step(run.lr))


def with_whole_chosen_chat(pair: skylift.Sample) -> skylift.Sample:
    """ORPO's likelihood term covers the chosen chat's prompt too."""
    chosen, rejected = pair
    whole = replace(chosen, mask=np.arange(len(chosen)) > 0).with_inputs(is_chosen=1, is_answer=chosen.mask[1:])
    return skylift.Sample([whole, rejected.with_inputs(is_chosen=0, is_answer=1)])


def mismatched_answers(batch: list[skylift.Sample], max_length: int | None) -> list[skylift.Sequence]:
    """Each prompt with the answer of the sample before it, from which KTO estimates its KL baseline."""
    sequences, result = [sample[0] for sample in batch], []
    for own, other in zip(sequences, sequences[-1:] + sequences[:-1], strict=True):
        prompt, answer = slice(own.mask.argmax()), slice(other.mask.argmax(), None)
        tokens = np.concatenate([own.tokens[prompt], other.tokens[answer]])
        mask = np.concatenate([own.mask[prompt], other.mask[answer]])
        result.append(skylift.Sequence(tokens[:max_length], mask[:max_length], media=own.media))
    return result
