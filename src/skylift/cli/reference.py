"""Prints docs/options.md."""

from skylift.cli.flags import description, placeholder
from skylift.config.values import FIELDS, GROUPS, flag

_OPENING = """# Options

These are the flags of `skylift train`. `make options` writes this page from the fields of `skylift.Config`.

In YAML and in Python a flag's hyphens become underscores and its group becomes a level: `--optim.weight-decay 0.1` is
`optim: {weight_decay: 0.1}` or `optim=skylift.OptimConfig(weight_decay=0.1)`. `--data` is `data.files`; with no other
data option, `data` itself may be a path or a list. Flags override the YAML, and paths are relative to the working
directory. An option that cannot take effect is an error.

A run may resume with another value of an option that is marked free.
"""


def markdown() -> str:
    page = _OPENING
    for group in ["", *sorted(GROUPS)]:
        page += f"\n## {group or 'General'}\n\n| flag | meaning | free |\n|---|---|---|\n"
        for key in (key for key in FIELDS if key.rpartition(".")[0] == group):
            usage = f"{flag(key)} {placeholder(key)}".replace("|", "\\|")
            page += f"| `{usage}` | {description(key)} | {'yes' if FIELDS[key].metadata['free'] else ''} |\n"
    return page


if __name__ == "__main__":
    print(markdown(), end="")
