"""What a checkpoint holds of an engine: all that training changes. The rest comes from the source again."""

import torch

from skylift.engine.engine import Engine
from skylift.models.balance import BIAS
from skylift.region import Piece, Region
from skylift.runs.checkpoints import Checkpoint


def _whole(key: str, tensor: torch.Tensor, primary: bool) -> Piece:
    return Piece(key, tensor, Region.whole(tensor.shape), primary)


def _random(engine: Engine) -> Piece:
    rank = engine.mesh.world.rank
    key = f"random/{engine.device.torch_device.type}" + (f"/{rank}" if rank else "")
    return _whole(key, engine.device.random_state(), True)


def weights(engine: Engine) -> list[Piece]:
    shards, first = engine.shards, engine.mesh.world.rank == 0
    biases = [(name, x) for name, x in engine.decoder.model.named_buffers() if name.endswith(BIAS)]
    trained = [shards.piece(name, shard.tensor, "model/{}") for name, shard in shards.trained.items()]
    return trained + [_whole(f"model/{name}", bias, first) for name, bias in biases]


def _moments(engine: Engine) -> list[Piece]:
    slots = [(key.split("/"), tensor) for key, tensor in engine.optimizer.state().items()]
    return [engine.shards.piece(name, tensor, f"optimizer/{{}}/{slot}") for (name, slot), tensor in slots]


def pieces(engine: Engine) -> list[Piece]:
    return [*weights(engine), *_moments(engine), _random(engine)]


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    keys = checkpoint.keys()
    slots: dict[str, list[str]] = {}
    for _, name, slot in (key.split("/") for key in keys if key.startswith("optimizer/")):
        slots.setdefault(name, []).append(slot)
    engine.optimizer.allocate(slots)
    # A rank that is new, or is on another kind of device, keeps the random state that it was seeded with.
    random = [piece for piece in [_random(engine)] if piece.key in keys]
    checkpoint.load([*weights(engine), *_moments(engine), *random])
    engine.optimizer.put_away()
    for piece in random:
        engine.device.set_random_state(piece.tensor)
