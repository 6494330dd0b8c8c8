"""From one `--data` entry to the files that it stands for."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl

from skylift.config import DataConfig
from skylift.data import split_names
from skylift.data.entry_names import HUB, check_exists, is_mindspeed_set, mindspeed_set_of
from skylift.data.folders import OTHER_SPREADSHEETS, Listing, stem
from skylift.data.readers import READERS, file_format, spreadsheet
from skylift.data.readers.in_memory import InMemoryRows
from skylift.errors import SkyliftError, first_line

_OTHER_TEXT = ("", ".dat", ".data", ".log", ".out", ".tab", ".psv", ".jsonlines", ".jl", ".markdown", ".rst", ".raw")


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


def locate_all(entries: Iterable[str | InMemoryRows], options: DataConfig, training: bool = True) -> list[Located]:
    """Also warns of a held-out split among the entries for training, where the shell may have put it for `data/*`."""
    located = [Located(rows=x) if isinstance(x, InMemoryRows) else locate(x, options, training) for x in entries]
    single = {index: found.files[0] for index, found in enumerate(located) if len(found.files) == 1}
    folders_differ = len({path.parent.name for path in single.values()}) > 1
    names = {index: (path.parent.name if folders_differ else "", stem(path)) for index, path in single.items()}
    for index in split_names.choose(names, training=True).left_out if training else ():
        located[index].notes.append("it is named like a held-out split, and is trained on. Did you mean --eval-data?")
    return located


def locate(entry: str, options: DataConfig = DataConfig(), training: bool | None = True) -> Located:  # noqa: B008
    """Of a folder with several splits, the one for `training` or the one for validation; with None, all of them."""
    if entry.startswith(HUB):
        return Located(files=_from_hub(entry))
    check_exists(entry)
    found = Located()
    path = Path(entry).expanduser()
    if path.is_file():
        if not _add(path, found):
            raise SkyliftError(f"{entry}: {_format_problem(path)}")
        return found
    if not path.exists() and Path(f"{path}.idx").exists():
        _add(Path(f"{path}.idx"), found)
        return found
    if not path.exists() and is_mindspeed_set(path):
        return Located(mindspeed=[path])
    listing = Listing(path, options)
    if training is not None:
        listing.keep_split(training)
    found.notes = listing.notes()
    if not listing.paths:
        reasons = "".join(f" {note[0].upper()}{note[1:]}" for note in found.notes)
        raise SkyliftError(f"{entry} holds no data files. They end in one of {', '.join(READERS)}, or .idx.{reasons}")
    for each in listing.paths:
        if each.is_dir():
            found.stores.append(each)
        else:
            _add(each, found)
    for paths in (found.megatron, found.mindspeed):
        paths[:] = dict.fromkeys(paths)
    return found


def _format_problem(file: Path) -> str:
    """Renaming helps only a file that already is in one of the formats."""
    ending, endings = file_format(file), ", ".join([*READERS, ".bin", ".idx"])
    if ending in OTHER_SPREADSHEETS:
        return f"a {ending} spreadsheet is not read. {spreadsheet.SAVE_AS}"
    if ending in _OTHER_TEXT:
        return f"its ending does not tell its format. Rename it to end in its own, which may be one of {endings}."
    return f"files with the ending {ending} are not read. Unpack or export it to one of {endings}."


def _add(file: Path, found: Located) -> bool:
    if file.suffix in (".bin", ".idx"):
        owner = mindspeed_set_of(file.with_suffix(""))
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
