"""What the doctor tries on the device. Each prints its findings as lines of JSON as soon as it has them."""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict

from skylift.devices.compatibility import Finding
from skylift.errors import SkyliftError, describe_error, first_line


def ops(name: str) -> Iterator[Finding]:
    import torch

    import skylift.run  # noqa: F401  (every op registers itself, and every dependency is tried)
    from skylift import devices
    from skylift.ops.kernels import KERNELS

    device = devices.select(name)
    yield Finding("ok", "device", f"{device.count()} x {device.name()}")
    preferred = torch.bfloat16 if device.prefers_bf16() else torch.float32
    for kernel in (kernel for kernel in KERNELS if kernel.fits(device.torch_device)):
        dtype = preferred if preferred in kernel.dtypes else kernel.dtypes[0]
        kind = str(dtype).removeprefix("torch.")
        if fault := kernel.fault(device.torch_device, dtype):
            fix = "Training uses the slower reference in its place. Please report this, with `skylift doctor --json`"
            yield Finding("fault", kernel.name, f"in {kind} {fault}", fix)
        else:
            gain = kernel.speed_up(device.torch_device, dtype, 8 if device.is_host else 32)
            yield Finding("ok", kernel.name, f"is right in {kind}, forward and backward, at {gain:.1f}x the speed")


def collective(name: str) -> Iterator[Finding]:
    import torch

    from skylift import devices
    from skylift.distributed import env
    from skylift.distributed.collectives import Axis
    from skylift.distributed.join import process_group

    here = env.current()
    device = devices.select(name, here.local_rank)
    with process_group(here, device.backend, 120) as world:
        axis, ranks = (
            Axis(torch.distributed.group.WORLD, world.size, world.rank),
            torch.arange(world.size, device=device.torch_device).float(),
        )
        own, large = ranks[world.rank, None], ranks.new_ones(1 << 24)
        results = [axis.gather(own), axis.all_to_all(own.repeat(world.size)), axis.sum(ranks) / world.size]
        right = all(torch.equal(x, ranks) for x in results) and torch.equal(axis.scatter(ranks), own * world.size)
        right = all(world.all_gather_object(right and axis.pass_on(own)().item() == (world.rank - 1) % world.size))
        began = time.perf_counter()
        axis.sum(large)[0].item()
        rate = large.nbytes / (time.perf_counter() - began) / 1e9
    if world.rank == 0 and right:
        yield Finding(
            "ok", "collectives", f"are right over {world.size} {device.backend} ranks; sums at {rate:.1f} GB/s"
        )
    elif world.rank == 0:
        yield Finding("fault", "collectives", f"give wrong results over {device.backend}", "Check the cards' links")


def main() -> None:
    trial, name = sys.argv[1:]
    try:
        for finding in {"ops": ops, "collective": collective}[trial](name):
            print(json.dumps(asdict(finding)), flush=True)
    except Exception as error:  # torch and its back ends fail to load in every way
        sys.exit(
            describe_error(error) if isinstance(error, SkyliftError) else f"{type(error).__name__}: {first_line(error)}"
        )


if __name__ == "__main__":
    main()
