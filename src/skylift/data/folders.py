"""Which files of a folder or a glob are data. Every other file is named, with a reason."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from skylift.config import DataConfig
from skylift.data import split_names
from skylift.data.entry_names import MANIFEST
from skylift.data.readers import READERS, file_format, plain, spreadsheet

OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers", ".et")
_NAMES_SHOWN = 12
# README_zh.md and LICENSE-MIT.txt describe the data, and license_questions.txt is data.
_ABOUT = re.compile(r"(?i:(readme|licen[sc]e)s?([._-][a-z]{2}([_-][a-z]{2})?)?)|(README|LICEN[SC]E)[._-].*")
_METADATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)
_RUN_FILES = re.compile(
    r"run\.json|config\.yaml|(metrics|usage)\.jsonl|reference\.dat|report\.html"
    r"|checkpoints|model(-\w+)?|exports|rollouts|evals|tensorboard|modules|profile"
)
_MODEL_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
_MODEL_PARTS = ("*.safetensors", "*/*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "tokenizer_config.json")

_HIDDEN = "hidden or temporary"
_DESCRIBES = "about the data, and not part of it"
_RUN = "written by a run"
_MODEL = "a model"
_CACHE = "the cache of tokenised data"
_UNKNOWN = "not a format that holds rows (media are read only where a row names them)"


def stem(path: Path) -> str:
    """The file's name without its format and compression."""
    ending = file_format(path)
    return path.name[: path.name.lower().rfind(ending)] if ending else path.name


class Listing:
    """The data below one `--data` entry, in the order of its names."""

    def __init__(self, path: Path, options: DataConfig) -> None:
        self._found: dict[Path, None] = {}  # data files and prepared stores
        self._left_out: dict[Path, str] = {}
        self._doubtful: list[Path] = []
        self._products: dict[Path, str | None] = {}
        if path.exists():
            self._root, self.matches = path, [path]
        else:
            self._root = Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
            self.matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        for match in self.matches:
            self._add_match(match)
        if not self._found and self._root != path:  # a glob such as runs/*/rollouts/*.jsonl means what it says
            for match in filter(Path.is_file, self.matches):
                self._walk(match, ())
            if self._found:
                self._left_out = {x: reason for x, reason in self._left_out.items() if reason not in (_RUN, _MODEL)}
        self._leave_out_workbooks(options)

    @property
    def paths(self) -> list[Path]:
        return list(self._found)

    def keep_split(self, training: bool) -> None:
        names = {x: (*x.relative_to(self._root).parts[:-1], x.name if x.is_dir() else stem(x)) for x in self._found}
        choice = split_names.choose(names, training)
        held_out = "a held-out split (give it as --eval-data, or name it in --data to train on it)"
        self._drop(choice.left_out, held_out if training else "not the split to validate on")
        self._doubtful = choice.doubtful

    def notes(self) -> list[str]:
        by_reason = defaultdict(list)
        for path, reason in self._left_out.items():
            by_reason[reason].append(path)
        notes = [f"left out as {reason}: {self._names(paths)}." for reason, paths in by_reason.items()]
        if self._doubtful:
            notes.append(f"read for training, though named like a held-out split: {self._names(self._doubtful)}.")
        return notes

    def _names(self, paths: list[Path]) -> str:
        """Rare endings come first, so that a thousand images do not hide one table."""
        counts = Counter(path.suffix.lower() for path in paths)
        paths = sorted(paths, key=lambda path: counts[path.suffix.lower()]) if len(paths) > _NAMES_SHOWN else paths
        names = [f"{path.relative_to(self._root)}{'/' * path.is_dir()}" for path in paths[:_NAMES_SHOWN]]
        rest = Counter(path.suffix.lower() or "other" for path in paths[_NAMES_SHOWN:])
        return ", ".join(names + [f"{count:,} more {ending} files" for ending, count in rest.most_common()])

    def _drop(self, paths: Iterable[Path], reason: str) -> None:
        for path in list(paths):
            del self._found[path]
            self._left_out[path] = reason

    def _add_match(self, match: Path) -> None:
        """A glob reaches into folders that a walk would not enter."""
        parts = match.relative_to(self._root).parts
        for depth in range(1, len(parts)):
            folder = self._root.joinpath(*parts[:depth])
            if reason := self._product(folder):
                self._left_out[folder] = reason
                return
            if (folder / MANIFEST).is_file():
                self._found[folder] = None
                return
        self._walk(match, ())

    def _walk(self, path: Path, above: tuple[Path, ...]) -> None:
        """`above` are the real folders that lead here."""
        if path != self._root and (reason := self._product(path) or _not_data(path)):
            self._left_out[path] = reason
        elif not path.is_dir() or (path / MANIFEST).is_file():
            self._found[path] = None
        elif (real := path.resolve()) in above:
            self._left_out[path] = "a link to a folder above it"
        else:
            for child in sorted(path.iterdir()):
                if child.name.startswith("."):
                    self._left_out[child] = _HIDDEN
                else:
                    self._walk(child, (*above, real))

    def _product(self, path: Path) -> str | None:
        """Why this is something that training made, if it is."""
        if path not in self._products:
            # The data folder may be the run's own, and then only the run's files are left out.
            is_own = path.parent == self._root and _RUN_FILES.fullmatch(path.name) and _is_run(self._root)
            self._products[path] = _RUN if is_own else _made_by_training(path) if path.is_dir() else None
        return self._products[path]

    def _leave_out_workbooks(self, options: DataConfig) -> None:
        """Beside other data, a workbook is often the source of an export, or holds only notes."""
        workbooks = [x for x in self._found if READERS.get(file_format(x)) is spreadsheet.read]
        others = self._found.keys() - set(workbooks)
        if workbooks and others:
            exported = {x.parent / stem(x) for x in others if READERS.get(file_format(x)) is not plain.read}
            twins = [x for x in workbooks if x.parent / stem(x) in exported]
            self._drop(twins, "a workbook that has been exported to a file of the same name")
            empty = [x for x in workbooks if x not in twins and not spreadsheet.has_table(x, options)]
            self._drop(empty, "a workbook with no table that can be read (name it in --data to see why)")


def _is_run(folder: Path) -> bool:
    return (folder / "run.json").is_file() and any(
        (folder / name).exists() for name in ("config.yaml", "metrics.jsonl", "checkpoints")
    )


def _made_by_training(folder: Path) -> str | None:
    is_checkpoint = (folder / "checkpoint.json").is_file() and re.fullmatch(r"step-\d+", folder.name)
    is_evaluation = all((folder / name).is_file() for name in ("results.json", "answers.jsonl"))
    if _is_run(folder) or is_checkpoint or is_evaluation:
        return _RUN
    if any((folder / x).is_file() for x in _MODEL_CONFIGS) and any(any(folder.glob(x)) for x in _MODEL_PARTS):
        return _MODEL
    is_cache = folder.name == "data" and any(
        re.fullmatch(r"[0-9a-f]{32}", x.parent.name) for x in folder.glob(f"*/{MANIFEST}")
    )
    return _CACHE if is_cache else None


def _not_data(path: Path) -> str | None:
    if path.name.startswith("~$") or path.name in ("__MACOSX", "__pycache__"):  # Excel's lock file starts with ~$
        return _HIDDEN
    if path.is_dir():
        return None
    if path.exists() and not path.is_file():  # a broken link goes on, to be reported as data that is missing
        return "not a regular file"
    ending = file_format(path)
    if _METADATA.fullmatch(path.name) or (_ABOUT.fullmatch(stem(path)) and ending in ("", ".txt", ".text", ".md")):
        return _DESCRIBES
    if ending in OTHER_SPREADSHEETS:
        return "a kind of spreadsheet that is not read (save it as .xlsx or CSV)"
    if path.suffix == ".bin" and not path.with_suffix(".idx").exists():
        return "a .bin file with no Megatron .idx beside it"
    return None if ending in READERS or path.suffix in (".bin", ".idx") else _UNKNOWN
