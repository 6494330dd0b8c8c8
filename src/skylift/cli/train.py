"""`skylift train`."""

import skylift
from skylift.cli.flags import Parser
from skylift.options.values import FIELDS


def main(arguments: list[str], summary: str) -> None:
    config, _ = Parser("train", summary, FIELDS).read(arguments)
    skylift.train(config)
