"""Reads Megatron's torch_dist format as if one rank had saved the whole model.

It is a distributed checkpoint of torch's, in which each tensor has its global shape. Where the layers are alike, they
are stacked along a first dim, and a layer's experts are stacked along the next.
"""

import io
import pickle
import re
from collections import defaultdict
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import torch

from skylift.checkpoint import dcp_io
from skylift.errors import SkyliftError, first_line
from skylift.mindspeed.checkpoints.pickles import LazyTensor, Placeholder, StateDict
from skylift.mindspeed.checkpoints.rules import EXPERT

COMMON = "common.pt"  # what is not sharded, such as the args
_STACKED_LAYERS, _STACKED_EXPERTS = re.compile(r"^decoder\.layers\.(?=\D)"), re.compile(r"mlp\.experts\.experts\.")
_OPTIMIZER = re.compile(r"(?:chained_\d+\.)?optimizer\.(?:state\.(\w+)\.(.*))?")
_SLOTS = {"fp32_param": "param"}  # The master weights' name without the distributed optimizer, and with it.


class _IndexUnpickler(dcp_io.IndexUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Megatron adds records of its own, which are not needed."""
        try:
            return super().find_class(module, name)
        except pickle.UnpicklingError:
            return type("Placeholder", (Placeholder,), {})


class TorchDistCheckpoint:
    def __init__(self, folder: Path) -> None:
        self._folder, self.weights = folder, StateDict()
        self.optimizer: dict[str, StateDict] = defaultdict(dict)  # by slot, if it was saved by the weights' names
        self.has_optimizer = False
        try:
            with (folder / dcp_io.INDEX).open("rb") as file:
                index = _IndexUnpickler(file).load()
            self._places = {(x.fqn, tuple(x.offset or ())): place for x, place in index.storage_data.items()}
            entries = {key: x for key, x in index.state_dict_metadata.items() if hasattr(x, "chunks")}
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise SkyliftError(
                f"{folder / dcp_io.INDEX} cannot be read ({first_line(error)}). Copy it again. "
                "Of Megatron's distributed formats, Skylift reads only torch_dist."
            ) from None
        for key, entry in entries.items():
            if not (state := _OPTIMIZER.match(key)):
                self.weights |= self._unstacked(key, key, entry)
            elif state[1]:
                self.optimizer[_SLOTS.get(state[1], state[1])] |= self._unstacked(state[2], key, entry)
            self.has_optimizer |= bool(state)

    def _unstacked(self, name: str, key: str, entry: Any) -> StateDict:
        """A tensor for each layer and expert, by the name that it has in a model."""
        name, layers = _STACKED_LAYERS.subn("decoder.layers.{}.", name)
        name, experts = _STACKED_EXPERTS.subn(EXPERT + "{}.", name)
        stacked, chunks = layers + experts, defaultdict(list)
        for chunk in entry.chunks:
            spans = zip(chunk.offsets[:stacked], chunk.sizes, strict=False)
            for index in product(*(range(start, start + size) for start, size in spans)):
                chunks[index].append(chunk)
        shape, dtype = tuple(entry.size[stacked:]), entry.properties.dtype
        return {
            name.format(*index) if stacked else name: LazyTensor(
                shape, dtype, partial(self._read, key, index, own, shape, dtype)
            )
            for index, own in chunks.items()
        }

    def _read(
        self, key: str, index: tuple[int, ...], chunks: list[Any], shape: tuple[int, ...], dtype: Any
    ) -> torch.Tensor:
        if sum(prod(chunk.sizes[len(index) :]) for chunk in chunks) != prod(shape):
            raise SkyliftError(f"{self._folder} lacks a part of {key}. Have Megatron save it again.")
        whole = torch.empty(shape, dtype=dtype)
        for chunk in chunks:
            place = self._places[key, tuple(chunk.offsets)]
            path = self._folder / Path(place.relative_path).name
            try:
                with path.open("rb") as file:
                    file.seek(place.offset)
                    saved = torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
            except Exception as error:
                raise SkyliftError(
                    f"{path} cannot be read ({first_line(error)}). Copy the files of every machine."
                ) from None
            spans = [slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)]
            within = tuple(at - start for at, start in zip(index, chunk.offsets, strict=False))
            whole[tuple(spans[len(index) :])] = saved.reshape(chunk.sizes)[within]
        return whole
