"""Trainers in processes of their own that take their steps in turn, so that a machine's drift slows them all alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

_PREFIX = "TURN "


class Clock:
    """A trainer's side. It is made once the imports are done."""

    def __init__(self):
        self._resumed = time.perf_counter()
        self.end_turn()

    def end_turn(self, **report):
        """Report on a step, and wait until the others have taken theirs."""
        import torch

        from skylift.devices.cpu import Cpu

        if on_accelerator := torch.accelerator.is_available():
            torch.accelerator.synchronize()
        report["seconds"] = time.perf_counter() - self._resumed
        report["peak_bytes"] = torch.accelerator.max_memory_allocated() if on_accelerator else Cpu.peak_bytes()
        print(f"\n{_PREFIX}{json.dumps(report)}", flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        self._resumed = time.perf_counter()


def take_turns(commands, steps, between=lambda: None):
    """For each command, its reports on `steps` steps. The first includes loading. `between` runs after each round."""
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [
            stack.enter_context(subprocess.Popen(command, stderr=log, **pipes))
            for command, log in zip(commands, logs, strict=True)
        ]

        def report(index):
            for line in processes[index].stdout:
                if line.startswith(_PREFIX):
                    return json.loads(line.removeprefix(_PREFIX))
            logs[index].seek(0)
            sys.exit(f"{commands[index]} failed:\n{logs[index].read()[-3000:]}")

        reports = [[report(index)] for index in range(len(commands))]
        for _ in range(steps):
            for index, process in enumerate(processes):
                print(file=process.stdin, flush=True)
                reports[index].append(report(index))
            between()
        for process in processes:
            process.stdin.close()
            process.stdout.read()
    return [own[1:] for own in reports]
