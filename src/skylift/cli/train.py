"""`skylift train`."""

from pathlib import Path

import skylift
from skylift.cli.flags import Parser
from skylift.cli.translate import suggest_translation
from skylift.config import Config
from skylift.config.values import FIELDS
from skylift.dispatch import checked
from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.mindspeed.checkpoints import as_hugging_face, is_megatron


def main(arguments: list[str], summary: str) -> None:
    parser = Parser("train", summary, FIELDS)
    add = parser.add_argument_group("when --model is a Megatron folder").add_argument
    add("--config", dest="described_by", metavar="HF_FOLDER", help="The config and tokenizer, if it has none.")
    add("--resume", action="store_true", help="Go on from its step, data position and optimizer state.")
    with suggest_translation(arguments):
        config, parsed = parser.read(arguments)
    if config.model and is_megatron(config.model):
        config = _converted(checked(config), parsed.described_by, parsed.resume)
    elif parsed.described_by:
        raise SkyliftError("--config is for a Megatron folder as --model. A YAML file of options needs no flag.")
    elif parsed.resume:
        raise SkyliftError("--resume is for a Megatron folder as --model. A run resumes when its command is repeated.")
    skylift.train(config)


def _converted(config: Config, described_by: str | None, resume: bool) -> Config:
    preflight.check_output(Path(config.output).expanduser())
    preflight.check_data(config.data.files, config.data)

    from skylift.checkpoint.imported import has_imported_state
    from skylift.data.cache import cache_folder

    model = as_hugging_face(Path(config.model), described_by, cache_folder(config.data, "models"), resume)
    if resume and not has_imported_state(model):
        raise SkyliftError(f"--resume has no effect here: {config.model} records no training of its weights.")
    return config.updated({"model": str(model)})
