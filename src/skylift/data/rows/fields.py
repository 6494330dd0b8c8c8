"""Reading the fields of a row while keeping account of them, so that whatever was not read can be named."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

_LONGEST_NAME = 100  # characters


def is_filled(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return bool(value) and not value.isspace()
    if isinstance(value, dict | list):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    return value is not None and value == value  # pandas writes an empty cell as NaN


@lru_cache(1024)
def snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


class Fields:
    """A row, or an object inside one. A field counts as unused until `take` has handed it out."""

    def __init__(self, values: dict[str, Any], keys: dict[str, str], mapped: Collection[str] = ()) -> None:
        """`keys` gives the key in `values` for each standard name. `mapped` are the names that the user chose."""
        self._values, self._keys, self.mapped = values, keys, mapped
        self._path = ""
        self._taken: set[str] = set()
        self._opened: list[Fields] = []
        self.notes: set[str] = set()  # shared by the whole row; see `Encoded.notes`

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def names(self) -> list[str]:
        return list(self._keys)

    def first(self, *names: str) -> str:
        """The first of `names` that is present, or "". One that the user chose goes before the others."""
        present = [name for name in names if name in self._keys]
        return min(present, key=lambda name: name not in self.mapped) if present else ""

    def filled(self, *names: str) -> str:
        """Like `first`, among the fields that are not empty."""
        return self.first(*(name for name in names if name in self._keys and is_filled(self.peek(name))))

    def peek(self, name: str) -> Any:
        return self._values[self._keys[name]] if name in self._keys else None

    def take(self, *names: str) -> Any:
        """The value of the first of `names`, which are spellings of one field. A copy under another is used too."""
        present = [name for name in names if name in self._keys]
        if not present:
            return None
        value = self.peek((len(present) > 1 and self.filled(*present)) or present[0])
        self._taken.update(self._keys[name] for name in present if (own := self.peek(name)) is value or own == value)
        return value

    def open(self, values: dict[str, Any], name: str) -> "Fields":
        """Keep account of an object that the field `name` holds, alone or in a list."""
        inner = Fields(values, {snake_case(str(key)): key for key in values})
        inner._path, inner.notes = f"{self.spelling(name)}.", self.notes
        self._opened.append(inner)
        return inner

    def inside(self, *names: str) -> "Fields":
        """The fields of the object under one of `names`. Where there is no such envelope, these same fields."""
        name = self.first(*(name for name in names if isinstance(self.peek(name), dict)))
        return self.open(self.take(name), name) if name else self

    def spelling(self, name: str) -> str:
        """The field as the row spells it, after the fields that hold it, such as `messages.loss`."""
        return f"{self._path}{self._keys.get(name, name)}"[:_LONGEST_NAME]

    def unused(self) -> set[str]:
        """The filled fields that were not taken, without those of the objects inside."""
        left = (key for key, value in self._values.items() if key not in self._taken and is_filled(value))
        return {f"{self._path}{key}"[:_LONGEST_NAME] for key in left}

    def unused_inside(self) -> set[str]:
        return {name for inner in self._opened for name in inner.unused() | inner.unused_inside()}
