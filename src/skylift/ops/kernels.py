"""A fast op earns its place on the user's own device: it is compared with its reference at first use.

One that disagrees or fails is put aside for the rest of the process, with a warning, and the reference runs instead.
"""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from skylift.console import printable
from skylift.errors import first_line

Make = Callable[..., torch.Tensor]  # a random tensor of this shape, on the device and in the type under test
# The fast form, the reference, and the inputs of both. `size` is 1 for a check and larger for a timing.
Case = Callable[[Make, int], tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]]
HALF = (torch.bfloat16, torch.float16)
ANY = (*HALF, torch.float32)
KERNELS: list["Kernel"] = []
_ASIDE: list[None] = []


@dataclass(eq=False)
class Kernel:
    name: str
    fits: Callable[[torch.device], bool]  # whether it is for this device at all
    case: Case
    dtypes: tuple[torch.dtype, ...] = ANY
    tolerance: float | None = None  # of each result's norm. Default: by type
    _verdicts: dict[tuple[torch.device, torch.dtype], bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS.append(self)

    def usable(self, device: torch.device, dtype: torch.dtype) -> bool:
        if _ASIDE:
            return False
        if (device, dtype) not in self._verdicts:
            if not (dtype in self.dtypes and self.fits(device)):
                return False
            self._judge(device, dtype)
        return self._verdicts[device, dtype]

    def takes(self, tensor: torch.Tensor) -> bool:
        return self.usable(tensor.device, tensor.dtype)

    @torch.compiler.disable
    def _judge(self, device: torch.device, dtype: torch.dtype) -> None:
        # A new thread is free of the caller's autocast, no_grad and recomputation.
        with ThreadPoolExecutor(1) as thread:
            fault = thread.submit(self.fault, device, dtype).result()
        self._verdicts[device, dtype] = not fault
        if fault:  # on every rank, since the fault may be one card's
            message = f"warning: the fast {self.name} on {device} {fault}. The slower reference runs in its place."
            print(printable(message), file=sys.stderr, flush=True)

    def fault(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """What is wrong with it, forward or backward."""
        tolerance = self.tolerance or (1e-3 if dtype == torch.float32 else 3e-2)
        try:
            with _on(device):
                fast, reference, inputs = self.case(_maker(device, dtype), 1)
                exact = [x.detach().float().requires_grad_() if x.requires_grad else x for x in inputs]
                pairs = zip(_results(fast, inputs), _results(reference, exact), strict=True)
                for number, (got, wanted) in enumerate(pairs):
                    error = float((got.float() - wanted).norm() / wanted.norm()) if got.shape == wanted.shape else 1.0
                    if not error <= tolerance:
                        what = f"the gradient of input {number}" if number else "its output"
                        return f"is wrong: {what} is off by {error:.1%}"
        except Exception as error:  # whatever a vendor's kernel raises means the same
            return f"fails with {type(error).__name__}: {first_line(error)}"
        return None

    def speed_up(self, device: torch.device, dtype: torch.dtype, size: int) -> float:
        """The reference's time over the fast form's, forward and backward."""
        fast, reference, inputs = self.case(_maker(device, dtype), size)

        def seconds(function: Callable[..., Any]) -> float:
            began = time.perf_counter()
            _results(function, inputs)[-1].sum().item()
            return time.perf_counter() - began

        return min(seconds(reference) for _ in range(3)) / min(seconds(fast) for _ in range(3))


def recheck_finds_fault() -> bool:
    """Check again those that are in use."""
    in_use = [(kernel, key) for kernel in KERNELS for key, sound in kernel._verdicts.items() if sound]
    for kernel, key in in_use:
        kernel._judge(*key)
    return not all(kernel._verdicts[key] for kernel, key in in_use)


@contextmanager
def set_aside() -> Iterator[None]:
    """Only the references run here."""
    _ASIDE.append(None)
    try:
        yield
    finally:
        _ASIDE.pop()


def _on(device: torch.device) -> Any:
    return nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


def _maker(device: torch.device, dtype: torch.dtype) -> Make:
    generator = torch.Generator().manual_seed(0)  # the run's own random state stays as it is
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()


def _results(function: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    output = function(*inputs)
    slope = torch.arange(output.numel(), device=output.device).float().cos().view(output.shape).to(output.dtype)
    learning = [x for x in inputs if x.requires_grad and output.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output, learning, slope) if learning else ())]
