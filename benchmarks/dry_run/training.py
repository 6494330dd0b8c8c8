"""A step of Skylift's own `Trainer`."""

import os
import tempfile

import numpy as np

import skylift
import synthetic
from dry_run import collectives, stand_ins
from dry_run.costs import attended_pairs
from dry_run.measure import graphs_per_block, measure
from dry_run.timeline import PEAK_FLOPS

_GROUP = 32  # samples that share a prefix


def samples_of(case, shorter=0):
    """The step's samples, on all cards. A warm-up takes `shorter` ones, so that the step shows any recompile."""
    random, own, samples = np.random.default_rng(0), case.length - case.prefix, []
    together = _GROUP if case.prefix else 1
    for _ in range(case.cards * case.tokens // (case.prefix + together * own)):
        prefix = random.integers(1000, 9000, case.prefix)
        for index in range(together):
            tokens = np.concatenate([prefix, [index], random.integers(1000, 9000, own - 1 - shorter)])
            samples.append(skylift.Sample([skylift.Sequence(tokens, np.arange(len(tokens)) >= max(case.prefix, 1))]))
    return samples


def model_flops(case):
    """For each card and step, from the config alone. Recomputation and masked scores do not count."""
    own, together = case.length - case.prefix, _GROUP if case.prefix else 1
    groups = case.tokens / (case.prefix + together * own)
    pairs = attended_pairs(case.prefix, case.prefix, True) + together * attended_pairs(own, case.length, True)
    lora = "lora.rank" in case.options
    return synthetic.model_flops(case.config, case.tokens, groups * together * own, groups * pairs, lora)


def speed(case, seconds):
    return {
        "tokens_per_second": round(case.tokens / seconds),
        "mfu": round(model_flops(case) / seconds / PEAK_FLOPS, 3),
    }


def trainer_of(case):
    """Of the last rank, which in a pipeline has the head."""
    stand_ins.install()
    if case.cards > 1:
        collectives.join(case.cards - 1, case.cards)
        os.environ.update(RANK=str(case.cards - 1), WORLD_SIZE=str(case.cards), MASTER_ADDR="127.0.0.1")
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(case.cards))
    with tempfile.TemporaryDirectory() as folder:
        stand_ins.save_config(case, folder)
        options = {"device": "cuda", "max_length": case.length, "batch_size": case.cards * case.tokens // case.length}
        return skylift.Trainer.from_pretrained(folder, **options | case.options)


def trace(case):
    trainer, samples = trainer_of(case), samples_of(case)

    def step(batch):
        trainer.forward_backward(batch, keep_together=False)
        trainer.optim_step()

    step(samples_of(case, shorter=64))
    figures, record = measure(lambda: step(samples))
    plan, stages = trainer._engine.plan(samples).batches, trainer.config.parallel.pp
    batches, longest = len(plan), max(batch.forest.tokens for batch in plan)
    planned = trainer._peak.parts(trainer._layout, trainer.config.memory, longest, accumulates=batches > 1)
    # One rank alone never waits for its neighbours, so the bubble of a 1F1B pipeline is added.
    seconds = record.seconds * (1 + (stages - 1) / batches)
    return figures | speed(case, seconds) | {
        "step_ms": round(1e3 * seconds, 2),
        "graphs_per_block": graphs_per_block(
            batches * sum(len(x.blocks) for x in trainer._engine.runner.stages.values())
        ),
        "recompute": trainer.config.memory.recompute,
        "micro_batches": batches,
        "planned_gib": round(sum(planned.values()) / 2**30, 2),
    }, record
