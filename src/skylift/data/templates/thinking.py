"""`--data.thinking` becomes a default in the chat template itself, so that rollouts and the export have it too."""

from typing import Any

from skylift.console import warn
from skylift.data.templates.template import template_variables

SWITCHES = ("enable_thinking", "thinking")


def with_thinking_default(template: Any, thinking: bool) -> Any:
    """`template` is a Jinja text, or a dict of those by name."""
    if isinstance(template, dict):
        return {name: with_thinking_default(text, thinking) for name, text in template.items()}
    name = next((name for name in SWITCHES if name in template_variables(template or "")), None)
    if not name:
        warn("--data.thinking has no effect here: the chat template has no enable_thinking or thinking.")
        return template
    default = f"{{% if {name} is not defined %}}{{% set {name} = {str(thinking).lower()} %}}{{% endif %}}"
    return default + template.removeprefix(default)
