"""Driving Skylift from tests."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import skylift
from skylift import devices
from skylift.config.rules import checked
from skylift.config.values import updated
from skylift.distributed.world import World
from skylift.losses.likelihood import Likelihood
from skylift.models import load
from skylift.models.weights import StoredWeights
from skylift.training.assemble import build_engine
from skylift.training.inputs import open_data, open_model
from skylift.training.language_job import LanguageJob
from skylift.training.placement import Placement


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


def engine(model, objective=None, longest=256, world=None, device=None, **options):
    """An engine for samples that the test makes itself."""
    config, source, _ = open_model(settings(model, "unused", **{"micro_tokens": 4096, "max_length": 16, **options}))
    device, world = device or devices.select("cpu"), world or World()
    meta_model = load.build_meta_model(load.model_class(source, config.method == "reward"), source.config)
    placement = Placement(config, source, meta_model, longest, device, world.size)
    placed = placement.load(config, StoredWeights(source, False), placement.mesh(world))
    return build_engine(config, placed.decoder, placed.divided, objective or Likelihood(), device)


@contextmanager
def started(model, data, output, **options):
    """A job that is ready for its first step."""
    job = LanguageJob(settings(model, data, output, **options), devices.select("cpu"), World())
    with job.run.locked(), ExitStack() as stack:
        job.start(stack)
        yield job


def data(model, files, **options):
    config, _, reading = open_model(settings(model, files, **options))
    return open_data(config, reading)


def epoch(model, files, **options):
    """Every sample, in order, as lists of (ids, mask)."""
    order = data(model, files, **options).order
    return [listed(sample) for sample in order.samples(0, order.epoch)]


def listed(sample):
    return [(sequence.tokens.tolist(), sequence.mask.tolist()) for sequence in sample]


def weights(output):
    return {name: x for file in Path(output, "model").glob("*.safetensors") for name, x in load_file(file).items()}


def parallel(text):
    """Options from words such as "tp=2 cp_mode=ring"."""
    pairs = (word.split("=") for word in text.split())
    return {f"parallel__{name}": value.split(",") if "," in value else value for name, value in pairs}


def assert_same_run(output, expected, tolerance=1e-4):
    """Every figure of every step, and the exported weights."""
    ours, theirs = metrics(output), metrics(expected)
    assert column(ours, "step") == column(theirs, "step")
    for line, wanted in zip(ours, theirs, strict=True):
        for name in (x for x in wanted if not x.endswith("seconds") and x != "computed_tokens"):
            # At the first step of DPO every margin is zero but for rounding, so its sign means nothing.
            if not (name == "reward_accuracy" and line["step"] == 1):
                assert line[name] == pytest.approx(wanted[name], rel=tolerance, abs=tolerance / 5), (line["step"], name)
    torch.testing.assert_close(weights(output), weights(expected), rtol=tolerance, atol=tolerance)


def mostly_slow(values, quick):
    """Parameters of which only the `quick` ones run in `make test`."""
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41))"


def only_loopback():
    """The words that run a command in a network of its own."""
    alone = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'python3 -c "$0" && exec "$@"', LOOPBACK_UP]
    if subprocess.run(["sh", "-c", '"$@"', "sh", *alone, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    return alone
