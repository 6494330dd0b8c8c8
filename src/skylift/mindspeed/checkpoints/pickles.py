"""Reads a `torch.save` file without running any code that it names, and without reading a tensor until it is needed.

The file is a zip of one pickle and the raw storages. Whatever class or function the pickle names, other than tensors
and plain containers, is replaced by a placeholder. torch's own weights-only loader would refuse Megatron's files.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from skylift.errors import SkyliftError, first_line

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}
_ZIP_LENGTHS = struct.Struct("<26xHH")  # of the name and the extra field that follow a zip entry's header


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]


StateDict = dict[str, LazyTensor]


class Placeholder:
    """Stands for any object. It keeps the attributes, which is all that an argparse.Namespace is."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}

    __call__ = __setitem__ = append = extend = add = __init__


@dataclass(frozen=True)
class _Storage:
    path: Path
    start: int
    size: int
    dtype: torch.dtype


def _lazy_tensor(storage: Any, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Any:
    if not isinstance(storage, _Storage):
        return Placeholder()
    dtype, width = storage.dtype, storage.dtype.itemsize
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if min(offset, 0, *shape, *stride) < 0 or (offset + span) * width > storage.size:
        raise ValueError("a tensor reaches beyond its storage")

    def read() -> torch.Tensor:
        if not span:
            return torch.empty(shape, dtype=dtype)
        mapped = np.memmap(storage.path, np.uint8, "c", storage.start + offset * width, (span * width,))
        return torch.from_numpy(mapped).view(dtype).as_strided(shape, stride)

    return LazyTensor(tuple(shape), dtype, read)


class _Unpickler(pickle.Unpickler):
    def __init__(self, source: IO[bytes], path: Path, records: dict[str, tuple[int, int]]) -> None:
        super().__init__(source)
        self._path, self._records = path, records

    def find_class(self, module: str, name: str) -> Any:
        """Functions and classes are made anew each time, since a pickle can set their attributes."""
        if module in ("torch", "torch_npu", "torch.cuda") and name in _STORAGES:
            return _STORAGES[name]
        if name in ("_rebuild_tensor_v2", "_rebuild_npu_tensor"):
            return lambda *arguments: _lazy_tensor(*arguments)
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        if name == "_rebuild_from_type_v2":  # a tensor that has attributes
            return lambda rebuild, _, arguments, __: rebuild(*arguments)
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return lambda *_: OrderedDict()
        return type("Placeholder", (Placeholder,), {})

    def persistent_load(self, saved: Any) -> Any:
        _, dtype, key, *_ = saved
        return _Storage(self._path, *self._records[key], dtype) if isinstance(dtype, torch.dtype) else Placeholder()


def load(path: Path) -> Any:
    """The saved object, with a `LazyTensor` in place of each tensor."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            records = {}  # the offset and size of each storage, so that it can be memory-mapped
            for entry in archive.infolist():
                if "/data/" in entry.filename and entry.compress_type == zipfile.ZIP_STORED:
                    file.seek(entry.header_offset)
                    lengths = _ZIP_LENGTHS.unpack(file.read(_ZIP_LENGTHS.size))
                    records[entry.filename.rpartition("/")[2]] = file.tell() + sum(lengths), entry.file_size
            (index,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(index) as source:
                return _Unpickler(source, path, records).load()
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise SkyliftError(f"{path} is not a whole torch.save file ({first_line(error)}). Copy it again.") from None
