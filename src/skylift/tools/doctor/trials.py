"""The doctor's checks that need torch. Each prints its findings as lines of JSON as soon as it has them."""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

from skylift.config import ParallelConfig
from skylift.devices.compatibility import Finding
from skylift.distributed import env, launch
from skylift.errors import SkyliftError, first_line

_OPS = ("adamw", "attention", "experts", "gated", "head", "mxfp8", "norm", "recurrent", "rope", "sparse_attention")


def ops(name: str) -> Iterator[Finding]:
    """Compare each fast kernel that this device has with its reference implementation, and time both."""
    import torch

    from skylift import devices
    from skylift.ops.kernels import KERNELS

    # Importing an op registers its kernels. The libraries are imported to find a broken install.
    for module in (*(f"skylift.ops.{op}" for op in _OPS), "transformers.modeling_utils", "peft"):
        importlib.import_module(module)
    device = devices.select(name)
    yield Finding("ok", "device", f"{device.count()} x {device.name()}")
    preferred = torch.bfloat16 if device.prefers_bf16() else torch.float32
    for kernel in (kernel for kernel in KERNELS if kernel.runs_on(device.torch_device)):
        dtype = preferred if preferred in kernel.dtypes else kernel.dtypes[0]
        kind = str(dtype).removeprefix("torch.")
        if fault := kernel.find_fault(device.torch_device, dtype):
            fix = "Training uses the slower reference in its place. Please report this, with `skylift doctor --json`"
            yield Finding("fault", kernel.name, f"in {kind} {fault}", fix)
        else:
            gain = kernel.speed_up(device.torch_device, dtype, 8 if device.is_host else 32)
            yield Finding("ok", kernel.name, f"is right in {kind}, forward and backward, at {gain:.1f}x the speed")


def collectives(name: str) -> Iterator[Finding]:
    """On every rank: check each collective that training uses, and measure the bandwidth of an all-reduce."""
    import torch

    from skylift import devices
    from skylift.distributed.collectives import Axis
    from skylift.distributed.join import process_group

    here = env.current()
    device = devices.select(name, here.local_rank)
    with process_group(here, device.backend, 120) as world:
        rank, size = world.rank, world.size
        axis, ranks = (
            Axis(torch.distributed.group.WORLD, size, rank),
            torch.arange(size).float().to(device.torch_device),
        )
        own, large = ranks[rank, None], ranks.new_ones(1 << 24)
        results = [axis.all_gather(own), axis.all_to_all(own.repeat(size)), axis.all_reduce(ranks) / size]
        checks = [torch.equal(x, ranks) for x in results]
        checks.append(torch.equal(axis.reduce_scatter(ranks), own * size))
        checks.append(axis.ring_shift(own)().item() == (rank - 1) % size)
        correct = all(world.all_gather_object(all(checks)))
        began = time.perf_counter()
        axis.all_reduce(large)[0].item()
        rate = large.nbytes / (time.perf_counter() - began) / 1e9
    if rank == 0 and correct:
        yield Finding("ok", "collectives", f"are right over {size} {device.backend} ranks; sums at {rate:.1f} GB/s")
    elif rank == 0:
        yield Finding("fault", "collectives", f"give wrong results over {device.backend}", "Check the cards' links")


def _print_findings(device: str, ranks: int) -> None:
    for finding in (ops if ranks == 1 else collectives)(device):
        print(json.dumps(asdict(finding)), flush=True)


def main(device: str, ranks: int) -> None:
    """Try the ops if `ranks` is 1, and otherwise the collectives, on that many new processes of this machine."""
    trial = partial(_print_findings, device, ranks)
    try:
        trial() if ranks == 1 else launch.run(trial, env.DistEnv(), ranks, ParallelConfig(), device)
    except Exception as error:  # torch and its backends fail to load in every way
        sys.exit(str(error) if isinstance(error, SkyliftError) else f"{type(error).__name__}: {first_line(error)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
