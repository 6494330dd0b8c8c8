"""Parsing a list or a dict as Python and NumPy print it, which is how pandas saves one in a CSV cell.

`ast.literal_eval` will not do: NumPy puts no commas between the items of an array, so it would join adjacent strings.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any

from skylift.data.readers.row import MAX_NESTING

_ESCAPE = r"""\\[\\'"nrtxuU]"""  # those that repr writes
_TOKEN = re.compile(
    rf"""(?P<string>b?'[^'\\\n]*(?:{_ESCAPE}[^'\\\n]*)*'|b?"[^"\\\n]*(?:{_ESCAPE}[^"\\\n]*)*")"""
    r"|(?P<call>(?:array|list|np\.\w+)\()"
    r"|(?P<dtype>dtype=(?:\w+|'[^']*'))"
    r"|(?P<number>[-+]?\d+\.?\d*(?:e[-+]?\d+)?)"
    r"|(?P<other>[\w.]+|[^\s,])"
)
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_CONSTANTS = {"None": None, "nan": None, "True": True, "False": False, "np.True_": True, "np.False_": False}


def parse(text: str) -> Any:
    """Raises ValueError for anything but plain data, and RecursionError if it is nested too deep. Nothing is run."""
    values = _items((token for token in _TOKEN.finditer(text) if token.lastgroup != "dtype"), None, 0)
    if len(values) != 1:
        raise ValueError("not one value")
    return values[0]


def _items(tokens: Iterator[re.Match[str]], closer: str | None, depth: int) -> list[Any]:
    """The values up to `closer`. In a dict, `...` stands for each colon."""
    if depth > 2 * MAX_NESTING:  # array([...]) is two levels here
        raise RecursionError
    items: list[Any] = []
    for token in tokens:
        if token[0] == closer:
            return items
        items.append(... if (closer, token[0]) == ("}", ":") else _value(token, tokens, depth))
    if closer:
        raise ValueError(f"{closer} is missing")
    return items


def _value(token: re.Match[str], tokens: Iterator[re.Match[str]], depth: int) -> Any:
    word = token[0]
    if token.lastgroup == "string":
        try:
            return ast.literal_eval(word)  # one string literal, by the pattern
        except SyntaxError:
            raise ValueError("a broken string") from None
    if token.lastgroup == "number":
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    if token.lastgroup == "call":
        (value,) = _items(tokens, ")", depth + 1)
        return value
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if word not in _CLOSERS:
        raise ValueError(f"{word[:20]} is not a value")
    items = _items(tokens, _CLOSERS[word], depth + 1)
    if word != "{":
        return items
    keys, colons, values = items[::3], items[1::3], items[2::3]
    if not all(isinstance(key, str | int) for key in keys) or colons != [...] * len(keys) or ... in values:
        raise ValueError("a broken dict")
    return dict(zip(map(str, keys), values, strict=True))
