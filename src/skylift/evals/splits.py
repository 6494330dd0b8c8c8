"""Finding which files in a benchmark's folder hold the questions, and which the few-shot examples.

A file's split and subject are in its path, in one of three ways: `test/SUBJECT_test.csv`, `test/SUBJECT.csv`, or the
Hub's `SUBJECT/test-00000-of-00001.parquet`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from skylift.console import warn
from skylift.data.locate import HUB, locate
from skylift.data.readers import file_format
from skylift.errors import SkyliftError

_SPLITS = {"test": "test", "val": "val", "valid": "val", "validation": "val", "dev": "dev", "train": "train"}
_SHARD = re.compile(r"-\d+(-of-\d+)?(-[0-9a-f]+)?$")
_PROSE = (".txt", ".text", ".md")
_DUPLICATES = re.compile(r"all|socratic|example_\w+")  # These subsets repeat the questions of the others.


class SplitFile(NamedTuple):
    path: Path
    subject: str
    split: str | None


def parse_path(path: Path) -> SplitFile:
    stem, folder = _SHARD.sub("", path.name[: path.name.lower().rfind(file_format(path))]), path.absolute().parent.name
    subject, _, last = stem.rpartition("_")
    if last.lower() in _SPLITS:
        return SplitFile(path, subject or folder, _SPLITS[last.lower()])
    return SplitFile(path, stem, _SPLITS.get(folder.lower()))


def local_files(entry: str) -> list[Path]:
    if entry.startswith(HUB):
        raise SkyliftError(f"{entry}: a benchmark is read from local files. Download it, and give its folder.")
    found = locate(entry, training=None)
    for note in found.notes:
        warn(f"{entry}: {note}")
    if not found.files:
        raise SkyliftError(f"{entry} holds tokens, and evaluation reads text. Give the files that it was made from.")
    return found.files


def question_files(entry: str, splits: tuple[str, ...]) -> list[SplitFile]:
    """Return the files of the first of `splits` that exists, or else those with no split, or else the only split."""
    files = [parse_path(path) for path in local_files(entry) if file_format(path) not in _PROSE]
    if not files:
        raise SkyliftError(f"{entry} holds no questions. They are read from CSV, JSON, JSONL, Parquet or Arrow files.")
    files = [file for file in files if not _DUPLICATES.fullmatch(file.subject)] or files
    present = {file.split for file in files}
    for split in (*splits, None, *(present if len(present) == 1 else ())):
        if split in present:
            return [file for file in files if file.split == split]
    raise SkyliftError(f"{entry} has no {splits[0]} split. Give the file or folder of the split to evaluate on.")


def fewshot_files(file: SplitFile, split: str, by_subject: bool) -> list[Path]:
    """Return the files of `split` that are in the folder of `file`, or in a sibling folder named after the split."""
    parent = file.path.absolute().parent
    for folder in (parent, *([parent.parent / split] if parent.name.lower() in _SPLITS else ())):
        paths = [x for x in sorted(folder.glob("[!.]*")) if file_format(x) == file_format(file.path) and x.is_file()]
        others = [parse_path(path) for path in paths if not path.samefile(file.path)]
        if found := [x.path for x in others if x.split == split and (x.subject == file.subject or not by_subject)]:
            return found
    return []
