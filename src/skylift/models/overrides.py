"""Changing fields of a model's config: --model-config, and turning dropout off."""

import copy
import difflib
import re
from itertools import cycle, islice
from typing import Any

from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.models.structure import without_talker

_DROPOUT = re.compile(r"dropout|pdrop|layerdrop|drop_path")


def apply_overrides(config: Any, overrides: dict[str, Any]) -> Any:
    """A new config, built from scratch so that the family checks it and derives its other fields again."""
    if not overrides:
        return config
    values = config.to_dict()
    text = config.get_text_config()
    outer = without_talker(config)
    outer_values = values if outer is config else values["thinker_config"]
    text_values = next((outer_values[name] for name in outer.sub_configs if getattr(outer, name) is text), values)
    for name, value in overrides.items():
        name, value = _standard_form(text, name, value)
        if name == "rope_parameters" and (kinds := _rope_kinds(text_values)) and isinstance(value, dict):
            if value.keys() - kinds:
                form = f'rope_parameters={{"{min(kinds)}": {{...}}}}'
                warn(f"--model-config has no effect on this model's RoPE, which is set for each kind of layer: {form}.")
            value = {kind: x for kind, x in value.items() if kind in kinds}
        owners = [owner for owner in (text_values, values) if name in owner]
        if not owners:
            close = difflib.get_close_matches(name, text_values, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise SkyliftError(f"--model-config: a {config.model_type} config has no field {name!r}.{hint}")
        if name == text.attribute_map.get("num_hidden_layers", "num_hidden_layers") and isinstance(value, int):
            _set_depth(text_values, text.num_hidden_layers, value, keep=set(overrides))
        for owner in owners:
            owner[name] = owner[name] | value if isinstance(owner[name], dict) and isinstance(value, dict) else value
    try:
        return type(config).from_dict(values)
    except Exception as error:  # Each family raises its own errors for invalid fields.
        raise SkyliftError(f"--model-config gives no valid config: {' '.join(str(error).split())[:300]}") from None


def _rope_kinds(values: dict[str, Any]) -> set[str]:
    """The kinds of layer that have a RoPE of their own, as Gemma 3's have."""
    rope = values.get("rope_parameters") or {}
    return set(rope) if any(isinstance(each, dict) for each in rope.values()) else set()


def _standard_form(config: Any, name: str, value: Any) -> tuple[str, Any]:
    """Translate a field to its current name. Model cards still give YaRN and theta as transformers 4 did."""
    if name == "rope_theta":
        return "rope_parameters", {"rope_theta": value}
    if name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
        return "rope_parameters", {"rope_type" if key == "type" else key: item for key, item in value.items()}
    return config.attribute_map.get(name, name), value


def _set_depth(values: dict[str, Any], old: int, new: int, keep: set[str]) -> None:
    """Cut or repeat the lists that have an entry for each layer."""
    for name, value in values.items():
        if isinstance(value, list) and len(value) == old and name not in keep and re.search("layers?_|_types$", name):
            values[name] = list(islice(cycle(value), max(new, 0)))


def dropout_fields(config: Any) -> list[str]:
    """The names of the dropout rates that are not zero, in the config and its sub-configs."""
    return [name for part in _with_sub_configs(config) for name in _dropout_rates(part)]


def _with_sub_configs(config: Any) -> list[Any]:
    inner = filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return [config, *(part for each in inner for part in _with_sub_configs(each))]


def _dropout_rates(config: Any) -> list[str]:
    return [name for name, x in vars(config).items() if _DROPOUT.search(name) and isinstance(x, float) and x]


def for_training(config: Any, dropout: bool) -> Any:
    """A copy to build the model from, without dropout unless it is asked for. The export saves the original."""
    config = copy.deepcopy(config)
    for part in [] if dropout else _with_sub_configs(config):
        for name in _dropout_rates(part):
            setattr(part, name, 0.0)
    if getattr(config.get_text_config(), "output_router_logits", False):
        config.get_text_config().output_router_logits = False
    return config
