"""`skylift report`."""

from pathlib import Path

from skylift.cli.flags import Command
from skylift.errors import SkyliftError
from skylift.files import write_text
from skylift.tools.records import RunLogs
from skylift.tools.report import TITLE, page


def main(arguments: list[str], summary: str) -> None:
    parser = Command("report", summary)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The --output of a run, which may be live.")
    parser.add_argument("--output", type=Path, metavar="FILE", help="Default: report.html in the first run's folder.")
    parsed = parser.parse_args(arguments)
    runs, file = list(map(RunLogs.read, parsed.runs)), parsed.output or parsed.runs[0] / "report.html"
    if file.exists() and not (file.is_file() and TITLE.encode() in file.read_bytes()[:1000]):
        raise SkyliftError(f"{file} exists and is not an earlier report. Choose another --output.")
    write_text(file, page(runs))
    print(file)
