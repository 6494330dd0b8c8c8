"""`skylift preprocess`."""

from pathlib import Path

from skylift.cli.flags import DATA_KEYS, Parser
from skylift.console import say
from skylift.dispatch import checked
from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.files import only_writer


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("preprocess", summary, [*DATA_KEYS, "data.cache", "data.last_turn_only", "max_length"])
    parser.add_argument("--output", dest="target", metavar="PATH", help="Where to write. Default: train's own cache.")
    parser.add_argument(
        "--format",
        choices=("store", "megatron"),
        default="store",
        help="A Skylift store, or .bin and .idx files for Megatron and MindSpeed. Default: store.",
    )
    config, parsed = parser.read(arguments)
    config = checked(config, to_train=False)
    if parsed.format == "megatron" and not parsed.target:
        raise SkyliftError("--format megatron needs --output PREFIX.")
    if parsed.target and getattr(parsed, "data.cache"):
        raise SkyliftError("--data.cache has no effect here: --output says where to write.")
    if parsed.target:
        target = Path(parsed.target).expanduser()
        preflight.check_output(target.absolute().parent)
        if parsed.format == "store" and (target.is_file() or any(target.glob("*"))):
            raise SkyliftError(f"--output {target} already exists. Remove it, or choose another.")
    preflight.check_inputs(config)

    from skylift.data import dataset
    from skylift.data.loader import has_media, report
    from skylift.engine.resolve import open_model

    _, reading = open_model(config, "all")
    if not parsed.target:
        report(parts := [part for entry in dataset.open_entries(config.data.files, reading) for part in entry])
        has_media(parts, config.media)
        return
    write = dataset.write_megatron if parsed.format == "megatron" else dataset.write_store
    is_megatron_file = parsed.format == "megatron" and target.suffix in (".bin", ".idx")  # which stands for its prefix
    with only_writer(target.with_suffix("") if is_megatron_file else target):
        report(parts := [write(config.data.files, reading, target)])
    say(f"Train on it with --data {parsed.target}")
    has_media(parts, config.media)
