"""Telling a data set's splits apart by the names of its files, folders or sheets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key")

_SPLITS = {
    "train": r"train(?:ing|val)?|训练",
    "validation": r"val|valid|validate|validation|dev|eval|evaluation|验证",
    "test": r"test(?:ing|s)?|hold_?out|held_?out|测试",
}
_WORDS = {
    split: re.compile(rf"(?<![a-z])(?:{words})(?:_?(?:set|data|dataset|split)|集)?(?![a-z])")
    for split, words in _SPLITS.items()
}
_SHARD = re.compile(r"_\d+_of_\d+(_[0-9a-f]+)?|\d+")


@dataclass(frozen=True)
class Choice(Generic[Key]):
    left_out: list[Key]
    doubtful: list[Key]  # named like a held-out split, but with no training split that it would belong to


def _marks(names: tuple[str, ...]) -> dict[str, str]:
    """For each split that one of `names` mentions, the rest of that name: `squad_` for `squad-dev-01`."""
    marks: dict[str, str] = {}
    for name in names:
        words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
        for split, word in _WORDS.items():
            if word.search(words):
                marks.setdefault(split, _SHARD.sub("", word.sub("", words)).strip("_"))
                break
    return marks


def choose(names: Mapping[Key, tuple[str, ...]], training: bool) -> Choice[Key]:
    """Which parts of a data set not to read. Each has the names of its folders and its own, without the ending.

    Beside a training split, `training` takes all but the held-out splits. Otherwise only the validation split is taken,
    or the test split if there is none.
    """
    marks = {key: _marks(own) for key, own in names.items()}
    held_out = {key: own for key, own in marks.items() if own.keys() - {"train"}}
    trained = {own["train"] for key, own in marks.items() if own and key not in held_out}
    # `squad_test` belongs to `squad_train`, and a bare `test` to any training split. `blood_test` is only a topic.
    certain = {
        key: split
        for key, own in held_out.items()
        for split, rest in own.items()
        if split != "train" and trained and (not rest or rest in trained)
    }
    if training:
        is_one_split = len(held_out) == len(marks) and len({frozenset(own) for own in marks.values()}) == 1
        return Choice(list(certain), [key for key in held_out if key not in certain and not is_one_split])
    wanted = "validation" if "validation" in certain.values() else "test"
    return Choice([key for key in names if certain and certain.get(key) != wanted], [])
