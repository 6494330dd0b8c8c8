"""Getting the trainer's weights to the sampler: in memory, through a folder, or over NCCL."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file

from skylift.console import say
from skylift.distributed.world import World
from skylift.errors import SkyliftError, first_line
from skylift.sampling import vllm_transfer
from skylift.sampling.local import LocalSampler
from skylift.sampling.vllm_client import VllmSampler

if TYPE_CHECKING:
    from skylift.trainer import Trainer

Load = Callable[[], None]


class WeightSync:
    def __init__(
        self, trainer: "Trainer", backend: Any, world: World, in_background: bool, resources: ExitStack
    ) -> None:
        """`world` is that of the sampling thread. Every rank makes one."""
        self._trainer, self._backend, self._world, self._in_background = trainer, backend, world, in_background
        run, self._published, self._transfers = trainer._run_folder, 0, None
        if isinstance(backend, LocalSampler):
            return
        # A vLLM server needs the folder on storage which it can see.
        self._folder = run.path / ".weights" if run else Path(tempfile.mkdtemp(prefix="skylift-"))
        self._writes = world.rank == 0 if isinstance(backend, VllmSampler) else not run or run.storage.is_writer
        if self._writes:
            shutil.rmtree(self._folder, ignore_errors=True)
            resources.callback(shutil.rmtree, self._folder, ignore_errors=True)
        if isinstance(backend, VllmSampler) and trainer.config.lora.rank:
            backend.adapter_prefix = world.all_gather_object(backend.adapter_prefix)[0]
            resources.callback(lambda: backend.unload_adapter() if self._writes else None)
        elif isinstance(backend, VllmSampler):
            self._transfers = self._connect(backend, resources)

    def _connect(self, backend: VllmSampler, resources: ExitStack) -> list[Any] | None:
        """For each server, vLLM's engine on rank 0 and None on the others. No list if the weights go by disk."""
        trainer, reason, transfers = self._trainer, None, [None] * len(backend.servers)
        with self._world.propagate_errors(), _as_our_error():
            if self._world.rank == 0:
                beside = "they are sent while the trainer has moved on" if self._in_background else None
                reason = vllm_transfer.why_not(backend.servers, trainer.device) or beside
                for number, server in enumerate(() if reason else backend.servers):
                    tensors = trainer._exported.disk_shapes, trainer._disk_tensors
                    transfers[number] = vllm_transfer.connect(server, *tensors, trainer.device, self._world.timeout)
                    resources.callback(_shut_down, transfers[number])
        reason = self._world.all_gather_object(reason)[0]
        say(f"Weights go to vLLM {f'by disk, since {reason}' if reason else f'over {vllm_transfer.TRANSPORT}'}.")
        return None if reason else transfers

    def publish(self) -> Load:
        """Take the weights as they are now. The result, called on the sampling thread, gives them to the back end."""
        backend, engine = self._backend, self._trainer._engine
        if isinstance(backend, LocalSampler):
            parts = ((name, backend.own_part(name, x.detach())) for name, x in engine.unsharded_weights())
            if self._in_background:
                copies = [(name, x.to("cpu", copy=True)) for name, x in parts]
                return lambda: backend.load(copies)
            if backend.decoder is not engine.decoder:
                backend.load(parts)
            return lambda: None
        return self._broadcast(self._transfers) if self._transfers else self._write()

    def _broadcast(self, transfers: list[Any]) -> Load:
        with self._world.propagate_errors():
            for transfer in transfers:
                if transfer is None:
                    self._trainer._write_model(None, "none")  # This sends rank 0 the shards.
                    continue
                with _as_our_error():
                    transfer.send_weights()
            if self._world.rank == 0:
                self._backend.reset_caches()
        return lambda: None

    def _write(self) -> Load:
        self._published += 1
        path, is_vllm = self._folder / str(self._published), isinstance(self._backend, VllmSampler)
        if is_vllm:
            self._trainer._export(path)
        for number, (name, tensor) in enumerate(() if is_vllm else self._trainer._engine.unsharded_weights()):
            if self._writes:
                path.mkdir(parents=True, exist_ok=True)
                save_file({name: tensor.detach().cpu().contiguous()}, path / f"{number}.safetensors")
        is_adapter, version = is_vllm and self._trainer.config.lora.rank, self._published

        def load() -> None:
            self._world.all_gather_object()  # no rank is still generating
            with self._world.propagate_errors():
                if is_adapter:
                    self._backend.switch_adapter(version, path if self._writes else None)
                elif self._writes or not is_vllm:
                    self._backend.load(path)
            if self._writes:  # vLLM reads an adapter again if it has dropped it from memory.
                shutil.rmtree(path.with_name(str(version - 1)) if is_adapter else path, ignore_errors=True)

        return load


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise SkyliftError(
            f"the weights could not be sent to vLLM over {vllm_transfer.TRANSPORT}: {first_line(error)}. "
            "Start it without "
            "--weight-transfer-config, and they go by disk."
        ) from None


def _shut_down(transfer: Any) -> None:
    with suppress(OSError, RuntimeError):  # The server may be gone.
        transfer.shutdown()
