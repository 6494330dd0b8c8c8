"""Saving and loading tensor shards with torch's distributed checkpoint (DCP), which reshards them for any layout."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint import planner as dcp_planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from skylift import torch_compat
from skylift.distributed.world import World
from skylift.errors import SkyliftError, first_line
from skylift.region import Region, TensorShard

INDEX = ".metadata"
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=r"torch\.distributed\.checkpoint")  # torch 2.7


def _chunks(shard: TensorShard) -> Iterator[tuple[dcp.ChunkStorageMetadata, torch.Tensor]]:
    for box, local in shard.region.boxes():
        tensor = shard.tensor.detach()[local]
        yield dcp.ChunkStorageMetadata(torch.Size(span.start for span in box), tensor.shape), tensor


@contextmanager
def _explaining_errors(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise SkyliftError(prefix + first_line(cause)) from None


def write(folder: Path, shards: list[TensorShard], world: World) -> None:
    """Every rank writes a file of its own, and rank 0 writes the index."""
    options = {"process_group": world.host} if world.size > 1 else {"no_dist": True}
    # Copying ahead would make a stream and wait on it from this thread, which breaks the capture of a CUDA graph.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    with _explaining_errors():
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(shards, world), **options)


def read(folder: Path, shards: list[TensorShard], index: dcp.Metadata | None = None) -> None:
    """Load into the tensors of `shards`, in place."""
    index = index or read_index(folder)
    with _explaining_errors(f"{folder} cannot be loaded: "):
        dcp.load({}, storage_reader=_Reader(folder, index), planner=_LoadPlanner(shards, index), no_dist=True)


class TensorReader:
    """Reads whole tensors from a checkpoint, one at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._index = folder, read_index(folder)

    def __contains__(self, key: str) -> bool:
        return key in self._index.state_dict_metadata

    def whole(self, key: str, shape: tuple[int, ...]) -> torch.Tensor:
        entry: Any = self._index.state_dict_metadata.get(key)
        if entry is None or tuple(entry.size) != shape:
            raise SkyliftError(f"{self._folder} has no {key} of the shape that the run's config.yaml gives it.")
        tensor = torch.empty(shape, dtype=entry.properties.dtype)
        read(self._folder, [TensorShard(key, tensor, Region.whole(shape))], self._index)
        return tensor


def files_with(folder: Path, shards: list[TensorShard]) -> set[str]:
    index = read_index(folder)
    return {index.storage_data[item.storage_index].relative_path for item in _LoadPlanner(shards, index).items}


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:  # torch.save hides a full disk behind an error about the file position.
            raise error.__context__ or error from None


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: list[TensorShard], world: World) -> None:
        super().__init__(flatten_state_dict=False)
        self._world = world
        self._items: list[dcp.WriteItem] = []
        self._chunks: dict[dcp_metadata.MetadataIndex, torch.Tensor] = {}
        for shard in shards:
            for chunk, tensor in _chunks(shard):
                index = dcp_metadata.MetadataIndex(shard.key, chunk.offsets)
                properties = dcp_metadata.TensorProperties(dtype=tensor.dtype)
                data = dcp_planner.TensorWriteData(chunk, properties, torch.Size(shard.region.shape))
                self._items.append(dcp.WriteItem(index, dcp_planner.WriteItemType.SHARD, tensor_data=data))
                self._chunks[index] = tensor

    def create_local_plan(self) -> dcp.SavePlan:
        self.plan = dcp.SavePlan(self._items)
        return self.plan

    def lookup_object(self, index: dcp_metadata.MetadataIndex) -> torch.Tensor:
        self._world.heartbeat()
        return self._chunks[index]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: list[TensorShard], index: dcp.Metadata) -> None:
        super().__init__(flatten_state_dict=False)
        self.items: list[dcp.ReadItem] = []
        self._chunks: dict[str, torch.Tensor] = {}
        for shard in shards:
            entry: Any = index.state_dict_metadata.get(shard.key)
            if entry is None or tuple(entry.size) != shard.region.shape:
                raise SkyliftError(f"the checkpoint has no {shard.key} of this model's shape. Choose another --output.")
            for chunk, tensor in _chunks(shard):
                name = str(len(self._chunks))  # It is not the key, because a rank may hold two shards of one key.
                self._chunks[name] = tensor
                for item in create_read_items_for_chunk_list(shard.key, entry, [chunk]):
                    self.items.append(replace(item, dest_index=dcp_metadata.MetadataIndex(name)))

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self.items)

    def lookup_tensor(self, index: dcp_metadata.MetadataIndex) -> torch.Tensor:
        return self._chunks[index.fqn]


class IndexUnpickler(pickle.Unpickler):
    """DCP's index is a pickle. This allows only the plain records in it, so a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module == dcp_metadata.__name__ and getattr(vars(dcp_metadata).get(name), "__module__", "") == module:
            return vars(dcp_metadata)[name]
        if module.startswith("pathlib") and name.endswith("PosixPath"):
            return Path
        if (module, name) in {("torch", "Size"), *torch_compat.DCP_INDEX_GLOBALS}:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_index(folder: Path) -> dcp.Metadata:
    path = folder / INDEX
    try:
        with path.open("rb") as file:
            index = IndexUnpickler(file).load()
        # DCP would unpickle any other value without restriction.
        if not all(isinstance(entry, dcp.TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise pickle.UnpicklingError("it holds something other than tensors")
    except pickle.UnpicklingError as error:
        raise SkyliftError(f"{path} was not written by Skylift, and is not loaded: {error}.") from None
    return index


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path, index: dcp.Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index
