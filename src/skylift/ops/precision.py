"""Mixed precision (autocast), including for our own ops, which autocast does not know."""

import torch


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a matmul on `tensor` would run under the current autocast."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def no_autocast(tensor: torch.Tensor) -> torch.autocast:
    """A context in which every op on `tensor`'s device runs in the dtype of its inputs."""
    return torch.autocast(tensor.device.type, enabled=False)


def autocast_to(device: torch.device, dtype: torch.dtype, cached: bool = True) -> torch.autocast:
    """A context in which matmuls run in `dtype`. `cached` keeps each weight's cast until it ends."""
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half, cache_enabled=cached)
