"""`skylift report`."""

from pathlib import Path

from skylift.cli.flags import Command
from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.files import write_text
from skylift.tools.records import RunLogs
from skylift.tools.report import TITLE, page


def main(arguments: list[str], summary: str) -> None:
    parser = Command("report", summary)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run, live or not, or a folder of runs.")
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: report.html in the first folder.")
    parsed = parser.parse_args(arguments)
    runs = [RunLogs.read(folder) for given in parsed.runs for folder in _run_folders(given)]
    write_report(runs, parsed.output or parsed.runs[0] / "report.html")


def _run_folders(given: Path) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    inside = [] if (given / "config.yaml").exists() else sorted(file.parent for file in given.glob("*/run.json"))
    return inside or [given]


def write_report(runs: list[RunLogs], file: Path) -> None:
    if file.exists() and not (file.is_file() and TITLE.encode() in file.read_bytes()[:1000]):
        raise SkyliftError(f"{file} exists and is not an earlier report. Choose another --output.")
    preflight.check_output(file, is_file=True)
    write_text(file, page(runs))
    print(file)
