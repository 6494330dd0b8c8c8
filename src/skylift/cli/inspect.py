"""`skylift inspect`."""

from skylift.cli.flags import DATA_KEYS, Parser
from skylift.config.rules import checked
from skylift.errors import SkyliftError

_KEYS = [*DATA_KEYS, "data.cache", "data.cross_document_attention", "method", "max_length", "model_config"]


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("inspect", summary, _KEYS)
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="How many samples to show. Default: 3.")
    parser.add_argument("--json", action="store_true", help="Print the counts, token ids and masks as JSON.")
    config, parsed = parser.read(arguments)
    if parsed.samples < 0:
        raise SkyliftError(f"--samples must be at least 0, not {parsed.samples}.")
    config = checked(config, needs_output=False)

    from skylift.data import display
    from skylift.data.dataset import open_entries
    from skylift.training.inputs import has_media, open_model

    # Unless told the method, show rows whole: both answers of a pair, and those labelled no as well.
    method_given = parsed.method or parsed.config
    config, source, reading = open_model(config)
    parts = open_entries(config.data.files, reading if method_given else reading.of_whole_rows())
    has_media([part for entry in parts for part in entry], config)
    show = display.print_json if parsed.json else display.print_report
    show([part for entry in parts for part in entry], source.tokenizer, parsed.samples)
