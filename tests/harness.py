"""Driving Skylift from tests."""

import json
from pathlib import Path

import skylift
from skylift import devices
from skylift.models.trainee import Trainee
from skylift.models.weights import StoredWeights
from skylift.objectives.likelihood import Likelihood
from skylift.options.rules import checked
from skylift.options.values import updated
from skylift.training.assemble import build_engine
from skylift.training.inputs import open_data, open_model


def settings(model, data, output="unused", **options):
    """Options are spelled as in Config, with `__` for the dot in a group's."""
    config = skylift.Config(model=model, data=data, output=output, precision="fp32", shuffle=False, batch_size=4)
    return checked(updated(config, {name.replace("__", "."): value for name, value in options.items()}))


def train(model, data, output, **options):
    skylift.train(settings(model, data, output, **options))
    return metrics(output)


def metrics(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def column(lines, name):
    return [line[name] for line in lines]


def engine(model, objective=None, longest=256, **options):
    """An engine for samples that the test makes itself."""
    config, source, _ = open_model(settings(model, "unused", **{"micro_tokens": 4096, "max_length": 16, **options}))
    device = devices.select("cpu")
    trainee = Trainee(config, source, StoredWeights(source, False), device)
    return build_engine(config, trainee.model, objective or Likelihood(), longest, device)


def data(model, files, **options):
    config, _, reading = open_model(settings(model, files, **options))
    return open_data(config, reading)


def epoch(model, files, **options):
    """Every sample, in order, as lists of (ids, mask)."""
    order = data(model, files, **options).order
    return [listed(sample) for sample in order.samples(0, order.epoch)]


def listed(sample):
    return [(sequence.tokens.tolist(), sequence.mask.tolist()) for sequence in sample]
