"""One decode step of the built-in sampler, half-way through a rollout."""

import tempfile

import numpy as np

import skylift
from dry_run import stand_ins
from dry_run.measure import graphs_per_block, measure
from skylift import devices
from skylift.engine.model_loader import load_sampler
from skylift.engine.resolve import open_model
from skylift.models import structure
from skylift.models.options import ModelOptions
from skylift.sampling import gumbel
from skylift.sampling.base import Request, SamplingParams
from skylift.sampling.runner import ModelRunner

_GROUP, _PROMPTS = 8, 8


def trace(case):
    """The prompts have `case.prefix` tokens, and the samples have reached `case.length`."""
    stand_ins.install()
    with tempfile.TemporaryDirectory() as folder:
        stand_ins.save_config(case, folder)
        config = skylift.Config(model=folder, precision="bf16", max_length=2 * case.length)
        source, reading = open_model(config, "prompts")
        sampler = load_sampler(ModelOptions.of(config), source, reading, devices.select("cuda"))
    generated, results, decode = case.length - case.prefix, [], ModelRunner.decode

    def jump_ahead(runner, samples):
        """In place of the first step: make the samples long, capture that step's graph, and trace its replay."""
        for sample in samples:
            sample.completion.tokens[:] = [1] * generated

        def step():
            gumbel.draw(decode(runner, samples), SamplingParams(), [x.rng for x in samples])

        warm_up = measure(step)[0]
        graphs = graphs_per_block(2 * case.config.num_hidden_layers)  # It has run once before its capture.
        figures, record = measure(step)
        results.append((figures | {"graphs_per_block": graphs}, record, warm_up["recompiles"]))
        for sample in samples:
            sample.completion.tokens[:] = [1] * (2 * generated)
        return decode(runner, samples)

    ModelRunner.decode = jump_ahead
    for seed in range(2):
        prompts = np.random.default_rng(seed).integers(1000, 9000, (_PROMPTS, case.prefix - 16 * seed)).tolist()
        sampler.generate([Request(x, list(range(_GROUP)), 2 * generated) for x in prompts], SamplingParams())
    (figures, record, _), (_, _, recompiles) = results
    model, text = sampler.decoder.model, case.config
    weights = sum(x.nbytes for x in model.parameters())
    weights -= (
        0 if text.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    )  # Only a few rows are read.
    tokens = _PROMPTS * (case.prefix + _GROUP * generated)
    cache = 2 * tokens * text.num_hidden_layers * structure.kv_size_per_token(text)
    return figures | {
        "recompiles": recompiles,
        "kernels": len(record.launches),
        "bytes_over_least": round(1e9 * figures["gigabytes"] / (weights + cache), 2),
        "tokens_per_second": round(_PROMPTS * _GROUP / record.seconds),
    }, record
