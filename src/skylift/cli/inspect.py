"""`skylift inspect`."""

from typing import Any

from skylift.cli.flags import DATA_KEYS, Parser
from skylift.dispatch import checked
from skylift.engine import preflight
from skylift.errors import SkyliftError

_KEYS = [*DATA_KEYS, "data.cache", "data.cross_document_attention", "method", "max_length", "model_config"]
_KEYS += ["data.last_turn_only"]


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("inspect", summary, _KEYS)
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="How many samples to show. Default: 3.")
    parser.add_argument("--json", action="store_true", help="Print the counts, warnings, ids and masks as JSON.")
    config, parsed = parser.read(arguments)
    if parsed.samples < 0:
        raise SkyliftError(f"--samples must be at least 0, not {parsed.samples}.")
    config = checked(config, to_train=False)
    preflight.check_inputs(config)

    from skylift import recipes
    from skylift.data import display
    from skylift.data.dataset import open_entries
    from skylift.data.loader import has_media
    from skylift.engine.resolve import open_model
    from skylift.rl.tools import for_rollouts

    # Unless told the method, show rows whole: both answers of a pair, and those labelled no as well.
    view: Any = recipes.pick(config).VIEW if parsed.method or parsed.config else "all"
    if view is None:
        raise SkyliftError("diffusion has no tokens to show or to prepare. `skylift train` caches its latents.")
    source, reading = open_model(config, view)
    if config.rl.agent or config.rl.env:
        raise SkyliftError("an agent or an environment makes its own prompts. Read them in a run's rollouts folder.")
    parts = [part for entry in open_entries(config.data.files, for_rollouts(reading, config.rl)) for part in entry]
    has_media(parts, config.media)
    show = display.print_json if parsed.json else display.print_report
    show(parts, source.tokenizer, parsed.samples)
