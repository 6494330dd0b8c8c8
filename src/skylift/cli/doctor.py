"""`skylift doctor`."""

import importlib.metadata
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from skylift.cli.flags import Command
from skylift.console import printable
from skylift.devices import installed
from skylift.devices.compatibility import Finding
from skylift.devices.kinds import HOST_NAME, KINDS
from skylift.distributed import launch
from skylift.distributed.env import DistEnv
from skylift.errors import SkyliftError
from skylift.tools.doctor.diagnosis import diagnose

_SECONDS = 600


def main(arguments: list[str], summary: str) -> None:
    parser = Command("doctor", summary)
    parser.add_argument("--json", action="store_true", help="Print all that was found as JSON, for a bug report.")
    parser.add_argument("--device", default="auto", choices=["auto", *KINDS], help="Default: the best.")
    options = parser.parse_args(arguments)
    facts = installed.read(Path("/"), os.environ, sys.path, sys.version_info[:2])
    findings: list[Finding] = []

    def note(found: list[Finding]) -> None:
        findings.extend(found)
        for x in () if options.json else found:
            print(printable(f"{x.level:8}{x.subject}: {x.text}" + (x.fix and f"\n{'':8}fix: {x.fix}")), flush=True)

    note(diagnose(facts))
    note(_trial("ops", options.device, 1, "torch"))
    if device := next((x.text for x in findings if x.subject == "device"), None):
        ranks = 2 if HOST_NAME in device else int(device.split()[0])
        note(_trial("collective", options.device, ranks, "collectives") if ranks > 1 else [])
    if options.json:
        report = {"version": 1, "skylift": importlib.metadata.version("skylift"), "system": asdict(facts)}
        print(json.dumps(report | {"findings": list(map(asdict, findings))}, indent=2))
    if faults := sum(x.level == "fault" for x in findings):
        raise SkyliftError(f"{faults} fault{'s' * (faults > 1)} found. The first is often the cause of the others.")


def _trial(name: str, device: str, ranks: int, subject: str) -> list[Finding]:
    """In processes of its own, since a broken back end may crash or hang the one that loads it."""
    deadline = time.monotonic() + _SECONDS
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "skylift.tools.doctor.trials", name, device]
        with launch.workers(command, Path(folder), DistEnv(), ranks, output) as workers:
            while not any(codes := [x.poll() for x in workers.values()]) and None in codes:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.05)
        output.seek(0)
        lines = output.read().decode(errors="replace").strip().splitlines()
    found = [Finding(**json.loads(line)) for line in lines if line.startswith('{"level": ')]
    if any(codes) or None in codes:
        last = next((line for line in reversed(lines) if not line.startswith('{"level": ')), "")
        code = next(filter(None, codes), 0)
        text = f"fails: {last}" if code > 0 else f"crashes with signal {-code}" if code else "hangs"
        found.append(Finding("fault", subject, text, "Put the faults above right first, or install torch again"))
    return found
