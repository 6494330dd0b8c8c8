"""PyYAML's safe loader, with limits on what a small file may expand to, and a line for every value that it refuses."""

from typing import Any

import yaml

MAX_BYTES = 4 << 20  # of the file, and of its text once every alias is written out
_MAX_VALUES = 100_000
_MAX_DEPTH = 64


class RefusedValue(yaml.MarkedYAMLError):
    """Valid YAML that cannot be a config. Its `problem` is a whole message, with the fix."""

    def __init__(self, problem: str, mark: Any) -> None:
        super().__init__(problem=problem, problem_mark=mark)


class ConfigLoader(yaml.SafeLoader):
    """An alias counts as much as what it stands for, since that is what every later step has to walk through."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self._values = self._characters = self._depth = 0
        self._sizes: dict[Any, tuple[int, int]] = {}  # the values and characters under each finished node

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (OverflowError, ValueError):  # as from the escape \UFFFFFFFF
            raise RefusedValue("an escape or a number is out of range. Correct it", self.get_mark()) from None

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values, characters = self.peek_event(), self._values, self._characters
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise RefusedValue(f"it is nested deeper than {_MAX_DEPTH} levels. Flatten it", event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            own_text = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
            self._sizes[node] = self._values - values + 1, self._characters - characters + own_text
        elif node not in self._sizes:
            raise RefusedValue(f"the alias *{event.anchor} is inside its own value. Remove it", event.start_mark)
        self._values, self._characters = values + self._sizes[node][0], characters + self._sizes[node][1]
        if self._values > _MAX_VALUES or self._characters > MAX_BYTES:
            raise RefusedValue(
                f"with its aliases written out, the config is over the limit of {_MAX_VALUES:,} values or "
                f"{MAX_BYTES >> 20} MiB. Use fewer",
                event.start_mark,
            )
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            problem = f"{str(node.value)[:40]!r} is not a valid {node.tag.rpartition(':')[2]}"
            raise RefusedValue(f"{problem}. Correct it or, if it is text, put it in quotes", node.start_mark) from None

    def construct_yaml_int(self, node: Any) -> Any:
        if len(node.value) > 1000:  # Python prints no number of thousands of digits, and is slow to compute one.
            raise OverflowError
        return super().construct_yaml_int(node)


ConfigLoader.add_constructor("tag:yaml.org,2002:int", ConfigLoader.construct_yaml_int)
# No option is a date, so `output: 2026-01-31` names a folder.
ConfigLoader.add_constructor("tag:yaml.org,2002:timestamp", ConfigLoader.construct_yaml_str)  # type: ignore[type-var]
