"""Fast kernels that check themselves: each is compared with its reference at first use, on the user's own device.

A kernel that disagrees or raises is disabled for the rest of the process, with a warning, and the reference runs.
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
from skylift.devices import npu
from skylift.errors import first_line

Randn = Callable[..., torch.Tensor]  # makes a random tensor of a given shape, with the device and dtype under test
Case = tuple[Callable[..., Any], Callable[..., Any], list[torch.Tensor]]  # the kernel, the reference, and their inputs
HALF_DTYPES = (torch.bfloat16, torch.float16)
ALL_DTYPES = (*HALF_DTYPES, torch.float32)
KERNELS: list["Kernel"] = []
_DISABLERS: list[None] = []  # an entry for each open `references_only` context


@dataclass(eq=False)
class Kernel:
    name: str
    runs_on: Callable[[torch.device], bool]
    make_case: Callable[[Randn, int], Case]  # the int scales the inputs: 1 for a check, and more for a timing
    dtypes: tuple[torch.dtype, ...] = ALL_DTYPES
    tolerance: float | None = None  # relative to each result's norm; the default depends on the dtype
    _passed: dict[tuple[torch.device, torch.dtype], bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        KERNELS.append(self)

    def usable(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether to use the kernel. The first call for each device and dtype runs the check."""
        if _DISABLERS:
            return False
        if (device, dtype) not in self._passed:
            if not (dtype in self.dtypes and self.runs_on(device)):
                return False
            self._check(device, dtype)
        return self._passed[device, dtype]

    def usable_for(self, tensor: torch.Tensor) -> bool:
        return self.usable(tensor.device, tensor.dtype)

    @torch.compiler.disable
    def _check(self, device: torch.device, dtype: torch.dtype) -> bool:
        # A new thread is free of the caller's autocast, no_grad and activation checkpointing.
        with ThreadPoolExecutor(1) as thread:
            problem = thread.submit(self.find_fault, device, dtype).result()
        self._passed[device, dtype] = not problem
        if problem:
            warn_of_fault(self.name, device, problem)
        return not problem

    def find_fault(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Compare the output and the gradients with the reference's in fp32, and describe the first difference."""
        tolerance = self.tolerance or (1e-3 if dtype == torch.float32 else 3e-2)
        try:
            with nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device):
                fast, reference, inputs = self.make_case(_randn(device, dtype), 1)
                fp32_inputs = [x.detach().float().requires_grad_() if x.requires_grad else x for x in inputs]
                pairs = zip(_output_and_grads(fast, inputs), _output_and_grads(reference, fp32_inputs), strict=True)
                for index, (got, want) in enumerate(pairs):
                    error = float((got.float() - want).norm() / want.norm()) if got.shape == want.shape else 1.0
                    if not error <= tolerance:  # NaN fails too
                        what = f"the gradient of input {index}" if index else "its output"
                        return f"is wrong: {what} is off by {error:.1%}"
        except Exception as error:  # A vendor's kernel may raise anything.
            return f"fails with {type(error).__name__}: {first_line(error)}"
        return None

    def speed_up(self, device: torch.device, dtype: torch.dtype, size: int) -> float:
        """The reference's time divided by the kernel's, for a forward and a backward pass."""
        fast, reference, inputs = self.make_case(_randn(device, dtype), size)

        def seconds(function: Callable[..., Any]) -> float:
            start = time.perf_counter()
            _output_and_grads(function, inputs)[-1].sum().item()
            return time.perf_counter() - start

        return min(seconds(reference) for _ in range(3)) / min(seconds(fast) for _ in range(3))


def warn_of_fault(name: str, device: torch.device, problem: str) -> None:
    """Every rank prints, because only one card may be faulty."""
    message = f"warning: the fast {name} on {device} {problem}. The slower reference runs in its place."
    print(printable(message), file=sys.stderr, flush=True)


def is_cpu(device: torch.device) -> bool:
    """False for a CPU that the tests let stand in for an NPU."""
    return device.type == "cpu" and not npu.is_npu(device)


def recheck_finds_fault() -> bool:
    """Check every kernel that is in use again. Return whether that has disabled any."""
    results = [kernel._check(*key) for kernel in KERNELS for key, passed in list(kernel._passed.items()) if passed]
    return not all(results)


@contextmanager
def references_only() -> Iterator[None]:
    """Disable every fast kernel within this context."""
    _DISABLERS.append(None)
    try:
        yield
    finally:
        _DISABLERS.pop()


def _randn(device: torch.device, dtype: torch.dtype) -> Randn:
    generator = torch.Generator().manual_seed(0)  # The run's own random state must not move.
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()


def _output_and_grads(function: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    output = function(*inputs)
    grad = torch.arange(output.numel(), device=output.device).float().cos().view(output.shape).to(output.dtype)
    leaves = [x for x in inputs if x.requires_grad and output.requires_grad]
    return [output.detach(), *(torch.autograd.grad(output, leaves, grad) if leaves else ())]
