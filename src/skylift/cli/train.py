"""`skylift train`."""

import skylift
from skylift.cli.flags import Parser
from skylift.options.rules import checked
from skylift.options.values import FIELDS


def main(arguments: list[str], summary: str) -> None:
    config, _ = Parser("train", summary, FIELDS).read(arguments)
    skylift.train(checked(config))  # checked here too, so that a slip is reported before torch has loaded
