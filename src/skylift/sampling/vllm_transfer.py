"""Sending weights to vLLM over NCCL, by the trainer's side of vLLM's own weight transfer API."""

import importlib.util
import socket
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import torch

from skylift.errors import SkyliftError
from skylift.sampling.vllm_server import VllmServer

TRANSPORT = "NCCL"
Tensors = Callable[[], Iterable[tuple[str, torch.Tensor]]]  # by the names that they have on disk


def why_not(servers: list[VllmServer], device: torch.device) -> str | None:
    """What keeps the weights from going over NCCL, if anything does."""
    if device.type != "cuda":
        return "the trainer is not on NVIDIA GPUs"
    try:
        from vllm.distributed.weight_transfer.base import WeightSource

        if not (hasattr(WeightSource, "iter_full") and importlib.util.find_spec("requests")):
            raise ImportError
    except ImportError:
        return "vLLM 0.36 or later is not installed beside Skylift"
    for server in servers:
        try:
            config = server.call("/server_info?config_format=json", None, lambda reply: reply["vllm_config"])
        except SkyliftError:
            return f"{server.address} does not show its configuration"
        if (config.get("weight_transfer_config") or {}).get("backend") != "nccl":
            return f"""{server.address} was not started with --weight-transfer-config '{{"backend": "nccl"}}'"""
    return None


def connect(server: VllmServer, shapes: Tensors, tensors: Tensors, device: torch.device, timeout: float) -> Any:
    """vLLM's engine, whose `send_weights()` sends `tensors()`. `shapes()` gives the same on the meta device."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    class Source(WeightSource):
        @cached_property
        def metadata(self) -> list[Any]:
            return [ParamMeta(name, x.dtype, tuple(x.shape)) for name, x in shapes()]

        def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
            return ((name, x.to(device).contiguous()) for name, x in tensors())

    host, port = _rendezvous(server.address)
    workers = server.call("/get_world_size", None, lambda reply: int(reply["world_size"]))
    group = NCCLTrainerInitInfo(master_address=host, master_port=port, world_size=1 + workers, rank=0)
    client = HTTPVLLMWeightSyncClient(server.address, timeout)
    return WeightTransferTrainerFactory.trainer_init(group, client=client, source=Source())


def _rendezvous(address: str) -> tuple[str, int]:
    """This machine's address as the server sees it, and a port that is free there."""
    url = urlsplit(address)
    with socket.create_connection((url.hostname, url.port or (443 if url.scheme == "https" else 80))) as connection:
        host, family = connection.getsockname()[0], connection.family
    with socket.create_server((host, 0), family=family) as free:
        return host, free.getsockname()[1]
