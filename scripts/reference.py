"""Writes docs/options.md from the fields of Config, and docs/api.md from the public names' docstrings."""

import ast
import inspect
from itertools import pairwise
from pathlib import Path

import skylift
from skylift.cli.flags import description, placeholder
from skylift.config.values import FIELDS, GROUPS, flag

_OPENING = """# Options

These are the flags of `skylift train`. `make docs` writes this page from the fields of `skylift.Config`.

In YAML and in Python a flag's hyphens become underscores and its group becomes a level: `--optim.weight-decay 0.1` is
`optim: {weight_decay: 0.1}` or `optim=skylift.OptimConfig(weight_decay=0.1)`. `--data` is `data.files`; with no other
data option, `data` itself may be a path or a list. Flags override the YAML, and paths are relative to the working
directory. A YAML file may have 4 MiB, 100,000 values and 64 levels; an alias counts as what it stands for.

An option that cannot take effect is an error. A few that leave the run sound get a warning instead, such as `--rl.clip`
with one update for each rollout.

A run may resume with another value of an option that is marked free.
"""


def options_page():
    page = _OPENING
    for group in ["", *sorted(GROUPS)]:
        page += f"\n## {group or 'General'}\n\n| flag | meaning | free |\n|---|---|---|\n"
        for key in (key for key in FIELDS if key.rpartition(".")[0] == group):
            usage = f"{flag(key)} {placeholder(key)}".replace("|", "\\|")
            page += f"| `{usage}` | {description(key)} | {'yes' if FIELDS[key].metadata['free'] else ''} |\n"
    return page


_API_OPENING = """# Python API reference

Every public name of `skylift`; all others are private. [Training from Python](python.md) shows how they fit together,
and [Options](options.md) has the fields of `Config` and its groups. `make docs` writes this page from the docstrings.
"""
_SECTIONS = {
    "Jobs": "train Config Callback SkyliftError Interrupted",
    "Trainers": "Trainer Teacher ModelOutput LossFunction Metrics",
    "Generators": "DiffusionTrainer DiffusionSample DiffusionOutput Drawing",
    "Runs": "Run WandbCallback SwanLabCallback MLflowCallback",
    "Data": "Sample Sequence load_data DataLoader",
    "Losses": "losses",
    "Reinforcement learning": "Episode Sampler RolloutQueue Rollout rollout_metrics greedy_validation advantages",
}


def _signature(name, function):
    arguments = ast.parse(inspect.cleandoc("\n" + inspect.getsource(function))).body[0].args
    arguments.args = [x for x in arguments.args if x.arg not in ("self", "cls")]
    for argument in [*arguments.args, *arguments.kwonlyargs, *filter(None, [arguments.kwarg])]:
        argument.annotation = None
    return f"{name}({ast.unparse(arguments)})".replace(", _source=None", "")


def _entry(name, value, level="###"):
    if inspect.ismodule(value):
        members = "".join(_entry(f"{name}.{x}", getattr(value, x)) for x in value.__all__)
        return f"\n{inspect.getdoc(value)}\n{members}"
    if inspect.isfunction(value):
        return f"\n{level} `{_signature(name, value)}`\n\n{inspect.getdoc(value)}\n"
    if not inspect.isclass(value) or not value.__module__.startswith("skylift"):  # a type alias
        return f"\n{level} `{name}`\n\n{_alias_docstring(name)}\n"
    text = f"\n{level} `{name}`\n\n{inspect.getdoc(value)}\n"
    fields = [x for x in vars(value).get("__annotations__", ()) if not x.startswith("_")]
    text += f"\nAttributes: {', '.join(f'`{x}`' for x in fields)}.\n" if fields and name != "Config" else ""
    owners = [owner for owner in value.__mro__ if owner.__module__.startswith("skylift")]
    for member in dict.fromkeys(member for owner in owners for member in vars(owner)):
        found = inspect.getattr_static(value, member)
        function = getattr(found, "__func__", found)
        if member == "__init__" and name in ("Run", "RolloutQueue", "Trainer", "DiffusionTrainer"):
            text += f"\n#### `{_signature(name, function)}`\n"
            text += f"\n{inspect.getdoc(function)}\n" if function.__doc__ else ""
        elif not member.startswith("_") and inspect.isfunction(function) and function.__doc__:
            text += _entry(f"{name}.{member}", function, "####")
        elif not member.startswith("_") and type(found).__name__.endswith("property") and found.__doc__:
            text += f"\n#### `{name}.{member}`\n\n{inspect.getdoc(found)}\n"
    return text


def _alias_docstring(name):
    """The string that follows its assignment."""
    for file in Path(skylift.__file__).parent.rglob("*.py"):
        for node, after in pairwise(ast.parse(file.read_text(encoding="utf-8")).body):
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                return inspect.cleandoc(after.value.value)


def api_page():
    names = [name for names in _SECTIONS.values() for name in names.split()]
    assert {*names, *(group.__name__ for group in GROUPS.values())} == set(skylift.__all__)
    sections = {title: [_entry(x, getattr(skylift, x)) for x in names.split()] for title, names in _SECTIONS.items()}
    return _API_OPENING + "".join(f"\n## {title}\n{''.join(entries)}" for title, entries in sections.items())


PAGES = {"options.md": options_page, "api.md": api_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parents[1] / "docs" / name).write_text(page(), encoding="utf-8")
