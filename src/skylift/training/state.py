"""What a checkpoint holds of an engine: all that training changes. The rest comes from the source again."""

from dataclasses import replace

from skylift.checkpoint.checkpoints import Checkpoint
from skylift.checkpoint.imported import MOMENTS, ImportedState
from skylift.console import warn
from skylift.engine.learner import Learner
from skylift.region import Region, TensorShard


def _random(engine: Learner) -> TensorShard:
    rank = engine.mesh.world.rank
    key = f"random/{engine.device.torch_device.type}" + (f"/{rank}" if rank else "")
    state = engine.device.random_state()
    return TensorShard(key, state, Region.whole(state.shape))


def weights(engine: Learner) -> list[TensorShard]:
    shards = engine.shards
    return [
        shards.tensor_shard(name, shard.tensor, "model/{}") for name, shard in shards.trainable.items()
    ] + engine.kept()


def _moments(engine: Learner) -> list[TensorShard]:
    slots = [(key.split("/"), tensor) for key, tensor in engine.optimizer.state().items()]
    return [engine.shards.tensor_shard(name, tensor, f"optimizer/{{}}/{slot}") for (name, slot), tensor in slots]


def _learned(engines: dict[str, Learner]) -> list[TensorShard]:
    return [
        replace(x, key=prefix + x.key) for prefix, each in engines.items() for x in (*weights(each), *_moments(each))
    ]


def pieces(engines: dict[str, Learner]) -> list[TensorShard]:
    """`engines` are keyed by the prefix of their entries, which is empty for the model that is exported."""
    return [*_learned(engines), _random(engines[""])]


def _inherit(engine: Learner, start: ImportedState) -> None:
    """The weights are those that the model was loaded with."""
    if not start.adam:
        return
    trained = engine.shards.trainable
    keys = {shard.key for shard in trained.values()}
    engine.optimizer.allocate({key: ["step", *MOMENTS] for key in keys if start.has(key)})
    with engine.mesh.world.propagate_errors():
        for key, tensor in engine.optimizer.state().items():
            name, slot = key.split("/")
            if slot == "step":
                tensor.fill_(start.adam["steps"])
            elif tensor.numel():
                tensor.copy_(start.read(slot, trained[name].key, trained[name].region))
    engine.optimizer.store_state()
    if new := sorted(key for key in keys if not start.has(key)):
        warn(f"Adam starts from zero for {len(new)} weights that it has no state of, such as {new[0]}.")


def restore(engines: dict[str, Learner], checkpoint: Checkpoint | ImportedState) -> None:
    if isinstance(checkpoint, ImportedState):
        return _inherit(engines[""], checkpoint)
    keys = checkpoint.keys()
    for prefix, engine in engines.items():
        slots: dict[str, list[str]] = {}
        for *_, name, slot in (key.split("/") for key in keys if key.startswith(f"{prefix}optimizer/")):
            slots.setdefault(name, []).append(slot)
        engine.optimizer.allocate(slots)
    # A rank that is new, or is on another kind of device, keeps the random state that it was seeded with.
    random = [piece for piece in [_random(engines[""])] if piece.key in keys]
    checkpoint.load([*_learned(engines), *random])
    for engine in engines.values():
        engine.optimizer.store_state()
    for piece in random:
        engines[""].device.set_random_state(piece.tensor)
