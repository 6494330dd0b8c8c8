"""From one `--data` entry to the files that it stands for."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl

from skylift.data import mindspeed_sets
from skylift.data.readers import READERS, file_format
from skylift.data.readers.in_memory import InMemoryRows
from skylift.data.store import MANIFEST
from skylift.errors import SkyliftError, first_line

HUB = "hf://"
_NOT_DATA = re.compile(r"readme.*|licen[sc]e.*|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)


@dataclass
class Located:
    files: list[Path] = field(default_factory=list)  # to tokenise
    stores: list[Path] = field(default_factory=list)
    megatron: list[Path] = field(default_factory=list)  # path prefixes of indexed datasets
    mindspeed: list[Path] = field(default_factory=list)  # path prefixes of MindSpeed's instruction and pairwise sets
    rows: InMemoryRows | None = None
    notes: list[str] = field(default_factory=list)  # warnings about the entry, such as files that were left out

    @property
    def is_prepared(self) -> bool:
        return bool(self.stores or self.megatron or self.mindspeed)


def absolute(entry: str) -> str:
    return entry if entry.startswith(HUB) else os.path.abspath(Path(entry).expanduser())  # noqa: PTH100


def locate(entry: str) -> Located:
    if entry.startswith(HUB):
        return Located(files=_from_hub(entry))
    found = Located()
    path = Path(entry).expanduser()
    if path.is_file():
        if not _add(path, found):
            endings = ", ".join([*READERS, ".bin", ".idx"])
            raise SkyliftError(f"{entry}: its ending does not tell its format. Rename it to end in one of {endings}.")
        return found
    if not path.exists() and Path(f"{path}.idx").exists():
        _add(Path(f"{path}.idx"), found)
        return found
    if not path.exists() and mindspeed_sets.exists(path):
        return Located(mindspeed=[path])
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        hint = f" For a data set on the Hub, write {HUB}{entry}." if re.fullmatch(r"[\w-]+/[\w-]+", entry) else ""
        raise SkyliftError(f"the data {entry} does not exist. Check the path.{hint}")
    for match in matches:
        _walk(match, found)
    if not (found.files or found.is_prepared):
        raise SkyliftError(f"{entry} holds no data files. They end in one of {', '.join(READERS)}, or .idx.")
    for paths in (found.files, found.stores, found.megatron, found.mindspeed):
        paths[:] = dict.fromkeys(paths)
    return found


def _walk(path: Path, found: Located) -> None:
    if (path / MANIFEST).is_file():
        found.stores.append(path)
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                _walk(child, found)
    elif not _NOT_DATA.fullmatch(path.name):
        _add(path, found)


def _add(file: Path, found: Located) -> bool:
    if file.suffix in (".bin", ".idx"):
        owner = mindspeed_sets.owner(file.with_suffix(""))
        (found.mindspeed if owner else found.megatron).append(owner or file.with_suffix(""))
    elif file_format(file) in READERS:
        found.files.append(file)
    else:
        return False
    return True


def _from_hub(entry: str) -> list[Path]:
    """`datasets` downloads the split and converts it to Arrow files, which we read like any others."""
    name, _, query = entry.removeprefix(HUB).removeprefix("datasets/").partition("?")
    options = dict(parse_qsl(query))
    if unknown := options.keys() - {"config", "split", "revision"}:
        raise SkyliftError(f"{entry}: unknown setting {min(unknown)}. Use config, split or revision.")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        import datasets
    except ImportError:
        raise SkyliftError(f"{entry} needs Skylift's `hub` extra: pip install datasets") from None
    try:
        splits = datasets.load_dataset(name, options.get("config"), revision=options.get("revision"))
    except Exception as error:  # a wrong name, no network and a broken data set each raise another type
        raise SkyliftError(f"{entry} cannot be loaded: {first_line(error)} Check its name and the network.") from None
    split = options.get("split", "train")
    if split not in splits:
        raise SkyliftError(f"{entry} has no split {split!r}. Add ?split= with one of {', '.join(splits)}.")
    return [Path(file["filename"]) for file in splits[split].cache_files]
