"""Driving Skylift from tests."""

import json
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import skylift
import tiny
from skylift import devices, recipes
from skylift.dispatch import checked
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.engine.base import Objective
from skylift.engine.build import build_engine
from skylift.engine.engine import Engine
from skylift.engine.model_loader import ModelLoader
from skylift.engine.resolve import open_model
from skylift.models.options import ModelOptions

DEVICE = "cpu"  # pytest's --device sets it
HAS_PIPELINES = torch.__version__ >= (2, 9)  # Without them, a layout of several axes is tested on its other ones.
needs_torch_2_9 = pytest.mark.skipif(torch.__version__ < (2, 9), reason="Skylift uses this only from torch 2.9 on")


def settings(model, data, output="unused", **options):
    """Options are spelled as in Config, with `__` for the dot in a group's."""
    if not HAS_PIPELINES and options.keys() & {"parallel__tp", "parallel__cp", "parallel__ep", "parallel__replicas"}:
        options = {name: value for name, value in options.items() if not name.startswith("parallel__pp")}
    config = skylift.Config(model=model, data=data, output=output, precision="fp32", shuffle=False, batch_size=4)
    config = config.updated({} if DEVICE == "cpu" else {"compile": False})  # or each tiny model would be compiled
    return checked(config.updated({name.replace("__", "."): value for name, value in options.items()}))


def train(model, data, output, **options):
    skylift.train(settings(model, data, output, **options))
    return metrics(output)


def metrics(output):
    return [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]


def column(lines, name):
    return [line[name] for line in lines]


class NextToken(Engine):
    """An engine with cross-entropy as its loss, for tests below the level of a trainer."""

    def accumulate(self, plan, times=1):
        supervised = times * sum(sequence.num_supervised for sequence in plan.sequences)
        return super().accumulate(plan, Objective(skylift.losses.cross_entropy, max(supervised, 1)))

    def train(self, plan, lr):
        return self.update(self.accumulate(plan), lr)

    evaluate = torch.no_grad()(accumulate)


def next_token(engine):
    engine.__class__ = NextToken
    return engine


def engine(model, longest=256, world=None, device=None, **options):
    """An engine for samples that the test makes itself."""
    config = settings(model, "unused", **{"micro_tokens": 4096, "max_length": 16, **options})
    device, world = device or devices.select(DEVICE), world or World()
    loader = ModelLoader(ModelOptions.of(config), open_model(config, "all")[0], longest, device)
    mesh = Mesh(world, loader.layout(config.parallel, config.memory, world.size), device.torch_device)
    loaded = loader.load(mesh, config.parallel, config.memory, bool(config.compile))
    return next_token(build_engine(config, loaded.decoder, loaded.parallel, device))


def engine_for(model, files, **options):
    """(the engine of an SFT run on these files, its data)."""
    config = settings(model, files, **options)
    loader = skylift.load_data(config, view="supervised")
    return next_token(skylift.Trainer(config, loader)._engine), loader


def data(model, files, **options):
    config = settings(model, files, **options)
    loader = skylift.load_data(config, view=recipes.pick(config).VIEW)
    return SimpleNamespace(order=loader._order, validation=loader._validation, stop_ids=loader._stop_ids)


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
            # Nor does that of a small margin at the tolerance of bf16.
            if not (name == "reward_accuracy" and (line["step"] == 1 or tolerance > 1e-2)):
                assert line[name] == pytest.approx(wanted[name], rel=tolerance, abs=tolerance / 5), (line["step"], name)
    torch.testing.assert_close(weights(output), weights(expected), rtol=tolerance, atol=tolerance)


def needs_grouped_mm(name):
    """For a test of how experts run, as opposed to what they compute."""
    if torch.__version__ < (2, 9) and "expert" in str(tiny.config(name).to_dict().keys()):
        pytest.skip("this torch has no grouped matmul, so the experts run in a loop")


def mostly_slow(values, quick):
    """Parameters of which only the `quick` ones run in `make test`."""
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


LOOPBACK_UP = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41))"


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def only_loopback():
    """The words that run a command in a network of its own."""
    alone = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'python3 -c "$0" && exec "$@"', LOOPBACK_UP]
    if subprocess.run(["sh", "-c", '"$@"', "sh", *alone, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    return alone
