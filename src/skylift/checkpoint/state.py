"""What a checkpoint holds: of an engine, all that training changes; of any other object, its `state_dict`.

Frozen weights are read from the source model again. Nothing is pickled.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from skylift.checkpoint.checkpoints import Checkpoint
from skylift.checkpoint.imported import MOMENTS, ImportedState
from skylift.checkpoint.tied_head import stored_key
from skylift.console import warn
from skylift.engine.base import BaseEngine
from skylift.errors import SkyliftError
from skylift.region import Region, TensorShard

Engines = dict[str, BaseEngine]  # by the prefix of their entries, which is empty for the model that is exported
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}


def tensor_shards(engines: Engines) -> list[TensorShard]:
    return [*_weights_and_moments(engines), _random_state(engines[""])]


def _random_state(engine: BaseEngine) -> TensorShard:
    rank, state = engine.mesh.world.rank, engine.device.random_state()
    key = f"random/{engine.device.torch_device.type}" + (f"/{rank}" if rank else "")
    return TensorShard(key, state, Region.whole(state.shape))


def _weights_and_moments(engines: Engines) -> list[TensorShard]:
    shards = []
    for prefix, engine in engines.items():
        slots = [(key.split("/"), tensor) for key, tensor in engine.optimizer.state().items()]
        moments = [engine.shards.tensor_shard(name, x, f"optimizer/{{}}/{slot}") for (name, slot), x in slots]
        shards += [replace(shard, key=prefix + shard.key) for shard in (*engine.weights(), *moments)]
    return shards


def restore(engines: Engines, checkpoint: Checkpoint) -> None:
    keys = checkpoint.keys()
    for prefix, engine in engines.items():
        slots: dict[str, list[str]] = {}
        for *_, name, slot in (key.split("/") for key in keys if key.startswith(f"{prefix}optimizer/")):
            slots.setdefault(name, []).append(slot)
        if not checkpoint.has_checksum:  # Such a run has no record of its model's config either.
            _check_none_left_over(engine, set(slots), checkpoint)
        engine.optimizer.allocate(slots)
    # A rank that is new, or is on another kind of device, keeps the random state that it was seeded with.
    random = [shard for shard in [_random_state(engines[""])] if shard.key in keys]
    checkpoint.load([*(replace(x, key=stored_key(x.key, keys)) for x in _weights_and_moments(engines)), *random])
    for engine in engines.values():
        engine.optimizer.store_state()
    for shard in random:
        engines[""].device.set_random_state(shard.tensor)


def restore_weights(engine: BaseEngine, checkpoint: Checkpoint) -> None:
    """Only what an export needs."""
    keys = checkpoint.keys()
    checkpoint.load([replace(x, key=stored_key(x.key, keys)) for x in engine.weights()])


def _check_none_left_over(engine: BaseEngine, trained: set[str], checkpoint: Checkpoint) -> None:
    held = engine.mesh.world.all_gather_object([shard.key.rpartition("/")[2] for shard in engine.weights()])
    if left_over := trained.difference(*held):
        raise SkyliftError(
            f"the model has changed since {checkpoint.folder} was written: it no longer has {min(left_over)}. "
            "Put its config back, or choose another --output."
        )


def restore_imported(engine: BaseEngine, imported: ImportedState) -> None:
    """Only Adam's moments: the weights are those that the model was loaded with."""
    if not imported.adam:
        return
    trainable = engine.shards.trainable
    keys = {shard.key for shard in trainable.values()}
    engine.optimizer.allocate({key: ["step", *MOMENTS] for key in keys if imported.has(key)})
    with engine.mesh.world.propagate_errors():
        for key, tensor in engine.optimizer.state().items():
            name, slot = key.split("/")
            if slot == "step":
                tensor.fill_(imported.adam["steps"])
            elif tensor.numel():
                tensor.copy_(imported.read(slot, trainable[name].key, trainable[name].region))
    engine.optimizer.store_state()
    if new := sorted(key for key in keys if not imported.has(key)):
        warn(f"Adam starts from zero for {len(new)} weights that it has no state of, such as {new[0]}.")


def encode(value: Any, key: str, tensors: list[TensorShard]) -> Any:
    """A `state_dict` as JSON that keeps its types. Its tensors and arrays are added to `tensors`, under `key`."""
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.tensor(value) if isinstance(value, np.ndarray) else value.detach()
        tensors += [TensorShard(key, tensor, Region.whole(tensor.shape))] if tensor.numel() else []
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"array" if isinstance(value, np.ndarray) else "tensor": [list(tensor.shape), dtype]}
    if isinstance(value, dict):
        return {"dict": encode(list(value.items()), key, tensors)}
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return {name: [encode(item, f"{key}/{index}", tensors) for index, item in enumerate(value)]}
    if value is None or isinstance(value, str | int | float | np.number | np.bool_):
        return value.item() if isinstance(value, np.generic) else value
    raise SkyliftError(
        f"the state_dict of {key.split('/')[1]} holds a {type(value).__name__}, and a checkpoint is never a pickle. "
        "Keep to numbers, strings, lists, tuples, sets, dicts, arrays and tensors."
    )


def decode(record: Any, key: str, tensors: list[TensorShard]) -> Any:
    """The reverse of `encode`. Its tensors are empty until `tensors` has been loaded."""
    if not isinstance(record, dict):
        return record
    ((kind, content),) = record.items()
    if kind == "dict":
        return dict(decode(content, key, tensors))
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](decode(item, f"{key}/{index}", tensors) for index, item in enumerate(content))
    tensor = torch.empty(content[0], dtype=getattr(torch, content[1]))
    tensors += [TensorShard(key, tensor, Region.whole(tensor.shape))] if tensor.numel() else []
    return tensor.numpy() if kind == "array" else tensor
