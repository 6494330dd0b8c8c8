"""The tensors in a model's folder, by the names that they have on disk."""

import hashlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from skylift.errors import SkyliftError, first_line
from skylift.files import checksum, fingerprint
from skylift.models import hf_compat, hubs
from skylift.models.integer_weights import IntegerWeights
from skylift.models.source import ModelSource, read_json
from skylift.region import Region

_SCALES = ("_scale_inv", ".activation_scale", "_scales")


class StoredWeights(Mapping[str, torch.Tensor]):
    """Reads a tensor only when it is asked for. Empty for a folder that holds just a config and a tokenizer."""

    def __init__(self, source: ModelSource, allow_pickle: bool) -> None:
        self._in_memory = source.in_memory
        self.folder = source.folder if source.in_memory else hubs.fetch(source.base, weights=True)
        files = self._files("model.safetensors")
        if not files and allow_pickle and not source.in_memory:
            self.folder = hubs.fetch(source.base, pickles=True)
            files = self._files("pytorch_model.bin")
        if not files and not source.in_memory:
            self._refuse_other_formats(source)
        self._adapter = source.adapter
        self.pickled = any(file.suffix == ".bin" for file in files)
        self._scheme = source.quantisation
        self._file_of: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for file in files:
            try:
                shapes = _shapes(file)
            except (OSError, RuntimeError, SafetensorError) as error:
                raise SkyliftError(f"{file} cannot be read ({first_line(error)}). Download it again.") from None
            self._file_of |= dict.fromkeys(shapes, file)
            self._shapes |= shapes
        self.integers = IntegerWeights(self, self.shape, self._scheme)

    def _files(self, single: str) -> list[Path]:
        index = self.folder / f"{single}.index.json"
        if (self.folder / single).exists():
            return [self.folder / single]
        names = set(read_json(index)["weight_map"].values()) if index.exists() else set()
        return [self.folder / name for name in sorted(names)]

    def _refuse_other_formats(self, source: ModelSource) -> None:
        """Weights that we did not recognise must never be taken for a wish to start from random ones."""
        if not Path(source.base).is_dir() or any(self.folder.glob("pytorch_model*.bin")):
            raise SkyliftError(
                f"{source.base} has no safetensors weights. If it has pytorch_model.bin, which is a pickle, and you "
                "trust it, add --allow-pickle true."
            )
        for file in self.folder.iterdir():
            if file.suffix in (".safetensors", ".gguf", ".pt", ".pth", ".h5", ".msgpack", ".onnx"):
                raise SkyliftError(
                    f"{self.folder} has {file.name}, but neither model.safetensors nor its index. Restore those or, "
                    "to start from random weights, copy the config and tokenizer to a folder of their own."
                )

    def __getitem__(self, name: str) -> torch.Tensor:
        file = self._file_of[name]
        return _unpickle(file)[name] if self.pickled else safe_open(file, "pt").get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)

    @property
    def absent(self) -> bool:
        """Whether the model has to start from random weights."""
        return not (self or self._in_memory)

    def required(self) -> "StoredWeights":
        if self.absent:
            raise SkyliftError(f"{self.folder} has a config but no weights.")
        return self

    def fingerprint(self) -> str:
        """Tells one set of starting weights from another without reading them whole."""
        if self._in_memory:  # it may have learned in place, so only its shapes stay the same
            return fingerprint({name: list(tensor.shape) for name, tensor in self._in_memory.state.items()})
        adapters = self._adapter.glob("adapter_model.*") if self._adapter else ()
        digest = hashlib.sha256("".join(map(checksum, sorted(adapters))).encode())
        names = sorted(self)
        for name in names[:: max(1, len(names) // (4 if self.pickled else 64))]:
            digest.update(self[name].flatten()[:4096].view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:32]

    def has(self, name: str) -> bool:
        """Whether this tensor is stored, as it is or in integers."""
        return name in self or name in self.integers

    def plain_names(self) -> list[str]:
        """The names that the tensors would have if none were quantised."""
        if not self._scheme:
            return list(self)
        names = filter(None, map(self.integers.plain_name, self))
        return [name.removesuffix("_blocks") for name in names if not name.endswith(_SCALES)]

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self.integers:
            return self.integers.shape(name)
        if name not in self:  # MXFP4 packs 32 numbers into each block, and is stored transposed
            experts, columns, blocks, _ = self.shape(f"{name}_blocks")
            return experts, 32 * blocks, columns
        return self._shapes[name]

    def read(self, name: str, region: Region | None = None) -> torch.Tensor:
        """A region of one of `plain_names`. Of a tensor that is not quantised, no more than that is read."""
        region = region or Region.whole(self.shape(name))
        if name in self.integers:
            return region.take(self.integers.dequantised(name))
        if name not in self:
            (experts,), rest = region.spans[0], region.spans[1:]
            parts = (self[f"{name}_{part}"][experts.start : experts.stop] for part in ("blocks", "scales"))
            own = hf_compat.dequantise_mxfp4(*parts)
            return Region(tuple(own.shape), ((range(len(own)),), *rest)).take(own)
        if f"{name}_scale_inv" in self:
            return region.take(self._scaled(name))
        lazily = not self.pickled and region.shape
        return region.take(safe_open(self._file_of[name], "pt").get_slice(name) if lazily else self[name])

    def _scaled(self, name: str) -> torch.Tensor:
        tensor, scales = self[name], self[f"{name}_scale_inv"].float()
        if scales.numel() > 1:
            rows, columns = self._scheme.get("weight_block_size") or (128, 128)
            scales = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
            scales = scales[..., : tensor.shape[-2], : tensor.shape[-1]]
        return tensor.float() * scales


def _shapes(file: Path) -> dict[str, tuple[int, ...]]:
    if file.suffix == ".bin":
        return {name: tuple(tensor.shape) for name, tensor in _unpickle(file).items()}
    opened = safe_open(file, "pt")
    return {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}  # noqa: SIM118


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    # A vendor's plug-in replaces `torch.load` with one that maps a file only if its path is a string.
    return torch.load(str(file), map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
