"""Ends every rank when one has failed, died or stalled, and says which one.

A thread on each rank reports progress to the job's store. When no rank has made any for the timeout, or a collective
fails, there is a roll call. A rank that does not answer is dead or frozen. If all answer, the stuck one is the one
that is not waiting for the others.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from skylift.distributed import launch
from skylift.distributed.world import World
from skylift.errors import KINDS, RankFailure, SkyliftError

_WAITING_IN = ("torch/distributed/", "skylift/cluster/", "skylift/parallel/collectives", "threading.py")
_BEAT = 0.5  # seconds
_ROLL_CALL = 6 * _BEAT
_ENDING = _ROLL_CALL + 8 * _BEAT  # from the alarm to the last rank's exit
_LOST_STORE = "rank 0, or the machine that it runs on, no longer answers."


class Watchdog:
    def __init__(self, store: Any, world: World, timeout: float) -> None:
        self._store, self._world, self._timeout = store, world, timeout
        self._trainer = threading.get_ident()
        self._heard = self._moved = time.monotonic()  # from the store; of any rank's progress
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._talk, self._judge)]
        self._failure: SkyliftError | None = None
        self._marks = self._progress = -1
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def _talk(self) -> None:
        try:
            while not self._failure and not self._stopped.wait(_BEAT):
                self._beat()
        except dist.DistError:
            self._failure = self._failure or RankFailure(_LOST_STORE)

    def _beat(self) -> None:
        pulse = self._world.pulse
        moved, self._marks = pulse.marks != self._marks or bool(pulse.long_tasks), pulse.marks
        progress = self._store.add("progress", int(moved))
        self._heard = time.monotonic()
        if progress != self._progress:
            self._progress, self._moved = progress, self._heard
        if self._heard - self._moved > self._timeout - _ENDING or self._store.check(["alarm"]):
            self._failure = self._verdict()

    def _judge(self) -> None:
        """Apart from `_talk`, because a call to a frozen store never returns."""
        while not self._failure and not self._stopped.wait(_BEAT):
            if time.monotonic() - self._heard > self._timeout - 3 * _BEAT:
                self._failure = RankFailure(_LOST_STORE)
        if self._failure and not self._stopped.wait(2 * _BEAT):  # rank 0 keeps the store up while the others read it
            launch.report(self._failure)
            os._exit(1)

    def _verdict(self) -> SkyliftError:
        """The first failure that any rank has posted, after a roll call if none has."""
        store, world = self._store, self._world
        store.set(f"answer/{world.rank}", json.dumps(self._whereabouts()))
        calls = store.add("alarm", 1) == 1
        deadline = time.monotonic() + _ROLL_CALL + (0 if calls else 2 * _BEAT)
        while not store.check(["failure"]):
            if time.monotonic() > deadline:
                keys = {rank: f"answer/{rank}" for rank in range(world.size)}
                answers = {rank: json.loads(store.get(key)) for rank, key in keys.items() if store.check([key])}
                self._post(RankFailure(self._blame(answers)))
            time.sleep(0.05)
        kind, message = json.loads(store.get("failure"))
        return KINDS.get(kind, SkyliftError)(message)

    def _post(self, error: SkyliftError) -> None:
        self._store.compare_set("failure", "", json.dumps([type(error).__name__, str(error)]))

    def _whereabouts(self) -> dict[str, Any]:
        frame = sys._current_frames()[self._trainer]
        file = frame.f_code.co_filename
        where = f"{frame.f_code.co_name} ({Path(file).name}, line {frame.f_lineno})"
        return {"waiting": any(part in file for part in _WAITING_IN), "where": where, "marks": self._marks}

    def _blame(self, answers: dict[int, dict[str, Any]]) -> str:
        if silent := [rank for rank in range(self._world.size) if rank not in answers]:
            others = f", and so do {len(silent) - 1} more" if len(silent) > 1 else ""
            return f"rank {silent[0]} stays silent{others}: it has died or is frozen."
        rank = min(answers, key=lambda rank: (answers[rank]["waiting"], answers[rank]["marks"]))
        return (
            f"rank {rank} is stuck in {answers[rank]['where']}, and the job has not moved within --parallel.timeout "
            f"{self._timeout:g}. If it was only slow, raise that."
        )

    def failed(self, error: SkyliftError | None) -> tuple[SkyliftError, bool]:
        """This rank has failed with `error`, or has lost another if that is None.

        Returns the job's first failure, and whether all ranks have come here. If not, this process is about to end.
        """
        try:
            if error:
                self._post(error)
            self._store.add("failed", 1)
            deadline = time.monotonic() + 2 * _BEAT
            while error and time.monotonic() < deadline:
                if self._store.add("failed", 0) == self._world.size:
                    self.stop()
                    time.sleep(_BEAT * (self._world.rank == 0))
                    return error, True
                time.sleep(0.02)
            self._failure = self._verdict()
        except dist.DistError:
            self._failure = self._failure or error or RankFailure(_LOST_STORE)
        if self._world.rank == 0:
            time.sleep(_BEAT)
        return self._failure, False
