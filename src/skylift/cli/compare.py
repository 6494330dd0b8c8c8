"""`skylift compare`."""

from pathlib import Path

from skylift.cli.flags import Command
from skylift.config.values import flag
from skylift.console import printable
from skylift.errors import SkyliftError
from skylift.tools.compare import compare
from skylift.tools.records import RunLogs, differing_options


def main(arguments: list[str], summary: str) -> None:
    parser = Command("compare", summary)
    parser.add_argument("runs", nargs=2, type=Path, metavar="RUN", help="Two runs that were trained with --record.")
    allowed = "The relative difference to allow. Default: by the lower precision, 1e-3 for fp32 and 0.1 for bf16."
    parser.add_argument("--tolerance", type=float, metavar="X", help=allowed)
    parsed = parser.parse_args(arguments)
    if parsed.tolerance is not None and not parsed.tolerance > 0:
        raise SkyliftError(f"--tolerance must be above 0, not {parsed.tolerance}.")
    first, second = map(RunLogs.read, parsed.runs)
    agree, message = compare(first, second, parsed.tolerance)
    for key, (one, other) in differing_options([first, second]).items():
        print(printable(f"{flag(key)}: {one} | {other}"))
    print(printable(message))
    if not agree:
        raise SkyliftError("the runs differ.")
