"""The tensors in a model's folder, by the names that they have on disk."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from skylift.errors import SkyliftError, first_line
from skylift.files import checksum
from skylift.models import hubs
from skylift.models.source import Source, read_json


class StoredWeights(Mapping[str, torch.Tensor]):
    """Reads a tensor only when it is asked for. Empty for a folder that holds just a config and a tokenizer."""

    def __init__(self, source: Source, allow_pickle: bool) -> None:
        self.folder = hubs.fetch(source.base, weights=True)
        files = self._files("model.safetensors")
        if not files and allow_pickle:
            self.folder = hubs.fetch(source.base, pickles=True)
            files = self._files("pytorch_model.bin")
        if not files:
            self._refuse_other_formats(source)
        self._adapter = source.adapter
        self.pickled = any(file.suffix == ".bin" for file in files)
        self._homes: dict[str, Path] = {}
        for file in files:
            try:
                names = _unpickle(file) if self.pickled else safe_open(file, "pt").keys()
            except (OSError, RuntimeError, SafetensorError) as error:
                raise SkyliftError(f"{file} cannot be read ({first_line(error)}). Download it again.") from None
            self._homes |= dict.fromkeys(names, file)

    def _files(self, single: str) -> list[Path]:
        index = self.folder / f"{single}.index.json"
        if (self.folder / single).exists():
            return [self.folder / single]
        names = set(read_json(index)["weight_map"].values()) if index.exists() else set()
        return [self.folder / name for name in sorted(names)]

    def _refuse_other_formats(self, source: Source) -> None:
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
        file = self._homes[name]
        return _unpickle(file)[name] if self.pickled else safe_open(file, "pt").get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)

    def fingerprint(self) -> str:
        """Tells one set of starting weights from another without reading them whole."""
        adapters = self._adapter.glob("adapter_model.*") if self._adapter else ()
        digest = hashlib.sha256("".join(map(checksum, sorted(adapters))).encode())
        names = sorted(self)
        for name in names[:: max(1, len(names) // (4 if self.pickled else 64))]:
            digest.update(self[name].flatten()[:4096].view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()[:32]

    def dequantised(self, name: str, block: tuple[int, ...]) -> torch.Tensor:
        """The tensor, times its block scales if it is stored in fp8."""
        tensor = self[name]
        if f"{name}_scale_inv" not in self:
            return tensor
        scales = self[f"{name}_scale_inv"].float()
        if scales.numel() > 1:
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            scales = scales[..., : tensor.shape[-2], : tensor.shape[-1]]
        return tensor.float() * scales


def _unpickle(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True)
