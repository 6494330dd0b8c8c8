"""Everything worth knowing about Skylift on one GPU or NPU, in under twenty minutes and with no network, as one file.

Each part is a process of its own with a time limit, so a crash or a hang costs only that part. What it had found by
then is kept, and the exit status is not zero unless every part has run. `--tiny`
runs the same parts on toy sizes, to try the script on a CPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# (part in gpu_parts.py, its share of the time that is left when it starts, in seconds), in order of worth
PARTS = [
    ("prepare", 45),
    ("ops", 85),
    ("steps 0.6B", 30),
    ("steps 0.6B compiled selective", 60),
    ("steps 30B-A3B compiled full", 70),
    ("steps 30B-A3B lora", 35),
    ("speed 0.6B", 45),
    ("speed 4B", 60),
    ("speed moe", 55),
    ("speed lora", 60),
    ("speed moe-lora", 65),
    ("speed selective", 55),
    ("peer 0.6B", 45),
    ("peer 4B", 55),
    ("trl 0.6B", 35),
    ("rl", 80),
    ("memory", 60),
    ("fp8", 90),
    ("tests", 60),
]


def run_part(part, seconds, folder, tiny):
    command = [sys.executable, str(Path(__file__).with_name("gpu_parts.py")), folder, str(int(tiny)), *part.split()]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SKYLIFT_CACHE": f"{folder}/cache"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            command, stdout=output, stderr=errors, env=os.environ | offline, start_new_session=True
        )
        began = time.monotonic()
        try:
            state = "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            state = "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group that was started above
            process.wait()
        output.seek(0), errors.seek(0)
        found = [json.loads(line.removeprefix("found ")) for line in output if line.startswith("found ")]
        log = errors.read().replace(str(Path.home()), "~")[-3000:] if state != "done" else ""
    state = "skipped" if state == "done" and any("skipped" in finding for finding in found) else state
    return {"state": state, "seconds": round(time.monotonic() - began), "found": found, "log": log}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="Only the parts that begin with one of these words.")
    options = parser.parse_args()
    parts = [x for x in PARTS if x[0].startswith(("prepare", *(options.only or [""])))]
    if unknown := [word for word in options.only or () if not any(part.startswith(word) for part, _ in PARTS)]:
        parser.error(f"no part begins with {unknown[0]}. The parts are: {', '.join(part for part, _ in PARTS)}")
    deadline, report = (
        time.monotonic() + sum(share for _, share in parts),
        {"version": 1, "tiny": options.tiny, "parts": {}},
    )
    with tempfile.TemporaryDirectory() as folder:
        for number, (part, share) in enumerate(parts):
            seconds = (deadline - time.monotonic()) * share / sum(share for _, share in parts[number:])
            result = report["parts"][part] = run_part(
                part, 1.5 * seconds if number < 2 else seconds, folder, options.tiny
            )
            options.output.write_text(json.dumps(report, indent=2))
            print(f"{part}: {result['state']} in {result['seconds']} s", flush=True)
            if part == "prepare" and result["state"] != "done":
                print(result["log"].strip().rpartition("\n")[2])
                break
    print(f"The report is in {options.output}")
    missing = [part for part, _ in parts if report["parts"].get(part, {}).get("state") != "done"]
    sys.exit(f"These parts did not run to their end: {', '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
