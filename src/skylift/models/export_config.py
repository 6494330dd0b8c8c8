"""An export's config.json: the source's own file, edited only where the run changed the model.

transformers 5 writes fields that version 4 misreads in silence, so every edit is made in the source's own spelling.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import transformers

from skylift.console import warn
from skylift.errors import SkyliftError
from skylift.models.source import SAME_ARCHITECTURE, ModelSource, load_config, read_json

Values = dict[str, Any]
_BOOKKEEPING = ("_name_or_path", "transformers_version")


def save(folder: Path, source: ModelSource, config: Any) -> None:
    """Write a config.json that transformers reads as `config`."""
    file, target, wanted = source.folder / "config.json", folder / "config.json", _fields(config)
    published = file.exists() and not source.in_memory
    original = read_json(file) if published else _in_older_spelling(json.loads(config.to_json_string()))
    values = json.loads(json.dumps(original))
    _edit(values, _read_back(target, values), wanted)
    if _comparable(_read_back(target, values)) != _comparable(wanted):
        if published:
            warn(f"{file} has no way to say what this run changed, so the export's config needs transformers 5.")
        config.save_pretrained(folder)
    elif published and values == original:
        shutil.copyfile(file, target)


def write_json(file: Path, values: Values) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _fields(config: Any) -> Values:
    """Every field, with the types that it has in a file."""
    return json.loads(json.dumps(config.to_dict()))


def _read_back(file: Path, values: Values) -> Values:
    """Write `values`, and return the fields that transformers makes of them: none if it refuses them."""
    write_json(file, values)
    try:
        return _fields(load_config(file.parent))
    except SkyliftError:
        return {}


def _comparable(fields: Values, depth: int = 0) -> Values:
    """Without what says nothing of the model. A part takes its type from the whole, and `type` repeats `rope_type`."""
    ignored = (*_BOOKKEEPING, *(("dtype", "type") if depth else ()))
    kept = {key: value for key, value in fields.items() if key not in ignored and value is not None}
    return {key: _comparable(x, depth + 1) if isinstance(x, dict) else x for key, x in kept.items()}


def _edit(values: Values, before: Values, after: Values, nested: bool = False) -> None:
    """Make in a file's `values` the changes that lead from the fields `before` to the fields `after`."""
    for key in ("auto_map", "quantization_config"):
        if key not in after:
            values.pop(key, None)
    if values.get("model_type") in SAME_ARCHITECTURE:  # The published name needs the model's own code.
        values["model_type"] = SAME_ARCHITECTURE[values["model_type"]]
    for key, new in after.items():
        old = before.get(key)
        if key in _BOOKKEEPING or key == "model_type" or new == old:
            continue
        if key == "dtype":
            names = [name for name in ("torch_dtype", "dtype") if name in values] or ["torch_dtype"] * (not nested)
            values.update(dict.fromkeys(names, new))
        elif key == "rope_parameters" and key not in values and new:
            was, now = _older_rope(old or {}), _older_rope(new)
            values.update({name: x for name, x in now.items() if name not in was or x != was[name]})
        elif isinstance(old, dict) and isinstance(new, dict) and "model_type" in new:
            _edit_part(values, key, old, new)
        else:
            values.update(dict.fromkeys(_spellings(key, after, values), new))


def _edit_part(values: Values, key: str, before: Values, after: Values) -> None:
    """Older multimodal configs have the language model's fields at the top level, instead of or beside its part."""
    flat = key == "text_config" and "num_hidden_layers" in values
    if isinstance(values.get(key), dict) or not flat:
        values[key] = values.get(key) or {}
        _edit(values[key], before, after, nested=True)
    if flat:
        scheme = {name: values[name] for name in ("quantization_config",) if name in values}
        _edit(values, before, after | scheme, nested=True)


def _spellings(key: str, fields: Values, values: Values) -> list[str]:
    """The names under which the file has the field `key`. Some families accept several."""
    family = fields.get("model_type")
    kind = transformers.CONFIG_MAPPING[family] if family in transformers.CONFIG_MAPPING else None  # noqa: SIM401
    aliases = [alias for alias, name in getattr(kind, "attribute_map", {}).items() if name == key]
    return [name for name in (key, *aliases) if name in values] or [key]


def _older_rope(rope: Values) -> Values:
    """`rope_parameters` as the separate fields of transformers 4."""
    if isinstance(rope.get("full_attention"), dict):
        local = (rope.get("sliding_attention") or {}).get("rope_theta")
        return _older_rope(rope["full_attention"]) | {"rope_local_base_freq": local}
    separate = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaling = {name: value for name, value in rope.items() if name not in separate}
    scaling |= {"type": scaling["rope_type"]} if {"type", "rope_type"} <= scaling.keys() else {}
    return separate | {"rope_scaling": None if scaling in ({}, {"rope_type": "default"}) else scaling}


def _in_older_spelling(values: Values) -> Values:
    """For a model that has no file of its own to keep. transformers 5 reads this spelling too."""
    older = {
        key: _in_older_spelling(x) if isinstance(x, dict) and "model_type" in x else x for key, x in values.items()
    }
    if older.get("rope_parameters"):
        older |= _older_rope(older.pop("rope_parameters"))
    return older | ({"torch_dtype": older["dtype"]} if "dtype" in older else {})
