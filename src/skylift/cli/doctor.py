"""`skylift doctor`. This process never imports torch, so that it still works when torch does not."""

import importlib.metadata
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from skylift.cli.flags import Command
from skylift.console import printable
from skylift.devices import installed
from skylift.devices.compatibility import Finding
from skylift.devices.kinds import HOST_NAME, KINDS
from skylift.errors import SkyliftError
from skylift.tools.doctor.diagnosis import diagnose

_TIMEOUT = 600  # seconds


def main(arguments: list[str], summary: str) -> None:
    parser = Command("doctor", summary)
    parser.add_argument("--json", action="store_true", help="Print all that was found as JSON, for a bug report.")
    parser.add_argument("--device", default="auto", choices=["auto", *KINDS], help="Default: the best.")
    options = parser.parse_args(arguments)
    system = installed.read(Path("/"), os.environ, sys.path, sys.version_info[:2])
    findings: list[Finding] = []

    def note(found: list[Finding]) -> None:
        findings.extend(found)
        for x in () if options.json else found:
            print(printable(f"{x.level:8}{x.subject}: {x.text}" + (x.fix and f"\n{'':8}fix: {x.fix}")), flush=True)

    note(diagnose(system))
    note(_trial(options.device, 1, "torch"))
    if device := next((x.text for x in findings if x.subject == "device"), None):
        ranks = 2 if HOST_NAME in device else int(device.split()[0])
        note(_trial(options.device, ranks, "collectives") if ranks > 1 else [])
    if options.json:
        report = {"version": 1, "skylift": importlib.metadata.version("skylift"), "system": asdict(system)}
        print(json.dumps(report | {"findings": list(map(asdict, findings))}, indent=2))
    if faults := sum(x.level == "fault" for x in findings):
        raise SkyliftError(f"{faults} fault{'s' * (faults > 1)} found. The first is often the cause of the others.")


def _trial(device: str, ranks: int, subject: str) -> list[Finding]:
    """Run a trial in a subprocess, since a broken backend may crash or hang the process that loads it."""
    command = [sys.executable, "-m", "skylift.tools.doctor.trials", device, str(ranks)]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_TIMEOUT)
        output, code = done.stdout, done.returncode
    except subprocess.TimeoutExpired as error:
        output, code = error.stdout or b"", None
    lines = output.decode(errors="replace").strip().splitlines()
    found = [Finding(**json.loads(line)) for line in lines if line.startswith('{"level": ')]
    if code != 0:
        last = next((line for line in reversed(lines) if not line.startswith('{"level": ')), "")
        text = "hangs" if code is None else f"fails: {last}" if code > 0 else f"crashes with signal {-code}"
        found.append(Finding("fault", subject, text, "Put the faults above right first, or install torch again"))
    return found
