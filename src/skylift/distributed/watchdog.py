"""Ends every rank when one has failed, died or stalled, and says which one.

A thread on each rank reports progress to the job's store. When no rank has made any for the timeout, or one raises an
exception, an alarm makes every rank post its status. A rank that posts none is dead or frozen. If all do, the stuck
rank is the one that the others wait for: it has issued fewer collectives than they have.
"""

import json
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from skylift.distributed import launch, network
from skylift.distributed.world import World
from skylift.errors import KINDS, RankFailure, SkyliftError, describe_error, first_line
from skylift.torch_compat import collectives_issued

_POLL = 0.5  # seconds
_STATUS_WAIT = 6 * _POLL  # after the alarm, a live rank posts its status within this time
_SHUTDOWN = _STATUS_WAIT + 8 * _POLL  # from the alarm to the last rank's exit


class Watchdog:
    def __init__(self, store: Any, world: World, timeout: float) -> None:
        self._store, self._world, self._timeout = store, world, timeout
        self._training_thread = threading.get_ident()
        self._last_reply = time.monotonic()  # from the store
        self._lost_store = RankFailure(f"{world.describe(0)}, or the machine that it runs on, no longer answers.")
        self._failure: SkyliftError | None = None
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._monitor, self._exit_on_failure)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def failed(self, error: Exception) -> tuple[SkyliftError, bool]:
        """Handle an exception on this rank, which may be the cause of the job's failure or only an effect of it.

        Returns the cause, and whether every rank has raised an exception. If not, this process is about to be ended.
        """
        store, rank, everyone = self._store, self._world.rank, False
        name = self._world.describe(rank)
        own = SkyliftError(f"on {name}: {describe_error(error)}") if isinstance(error, OSError) else error
        failure = own if isinstance(own, SkyliftError) else None
        try:
            if failure:
                self._post(failure)
            store.add("failed", 1)
            deadline = time.monotonic() + 2 * _POLL
            while not (everyone := store.add("failed", 0) == self._world.size) and time.monotonic() < deadline:
                time.sleep(0.02)
            if everyone:
                self.stop()
            failure = failure if everyone and failure else self._diagnose(error)
        except dist.DistError:
            failure, everyone = self._failure or failure or self._lost_store, False
        self._failure = failure
        time.sleep(_POLL if rank == 0 else 0)  # rank 0 may be serving the store that the others still read
        return failure, everyone

    def _monitor(self) -> None:
        progress, reported, total, last_progress = self._world.progress, -1, -1, time.monotonic()
        try:
            while not self._failure and not self._stopped.wait(_POLL):
                busy = progress.long_tasks and not progress.in_p2p  # a transfer from a lost machine never ends
                advanced, reported = progress.heartbeats != reported or busy, progress.heartbeats
                before, total = total, self._store.add("progress", int(bool(advanced)))
                self._last_reply = time.monotonic()
                if total != before:
                    last_progress = self._last_reply
                if self._last_reply - last_progress > self._timeout - _SHUTDOWN or self._store.check(["alarm"]):
                    self._failure = self._diagnose()
        except dist.DistError:
            self._failure = self._failure or self._lost_store

    def _exit_on_failure(self) -> None:
        """This needs a thread apart from `_monitor`, because a call to a frozen store never returns."""
        while not self._failure and not self._stopped.wait(_POLL):
            if time.monotonic() - self._last_reply > self._timeout - 3 * _POLL:
                self._failure = self._lost_store
        if self._failure and not self._stopped.wait(2 * _POLL):  # the delay lets the others read the store first
            launch.report(self._failure)
            os._exit(1)

    def _diagnose(self, error: Exception | None = None) -> SkyliftError:
        """Raise the alarm, and return the first failure that any rank posts. `error` is this rank's exception.

        An exception is the cause only if every rank is still alive. Otherwise it just means that a collective broke.
        """
        store, rank = self._store, self._world.rank
        keys = [f"status/{other}" for other in range(self._world.size)]
        store.set(keys[rank], json.dumps(self._status()))
        deadline = time.monotonic() + _STATUS_WAIT + (0 if store.add("alarm", 1) == 1 else 2 * _POLL)
        raised = (
            f"{self._world.describe(rank)} failed with {type(error).__name__}: {first_line(error)}" if error else ""
        )
        while not store.check(["failure"]):
            if error and store.check(keys) and store.add("tracebacks", 1) == 1:
                traceback.print_exception(error)
                self._post(RankFailure(raised))
            elif time.monotonic() > deadline:
                statuses = {other: json.loads(store.get(key)) for other, key in enumerate(keys) if store.check([key])}
                self._post(RankFailure(self._blame(statuses) + (raised and f" Then {raised}")))
            time.sleep(0.05)
        kind, message = json.loads(store.get("failure"))
        return KINDS.get(kind, SkyliftError)(message)

    def _post(self, error: SkyliftError) -> None:
        self._store.compare_set("failure", "", json.dumps([type(error).__name__, str(error)]))

    def _status(self) -> dict[str, Any]:
        frame, progress = sys._current_frames()[self._training_thread], self._world.progress
        where = f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}, line {frame.f_lineno})"
        collectives: dict[str, int] = {}
        groups: list[Any] = [dist.group.WORLD, *self._world.groups]
        for group in groups:
            if group and group not in progress.p2p_groups:  # sends and receives are not matched by the whole group
                with suppress(RuntimeError):  # not every backend counts its collectives
                    collectives[group.group_name] = collectives_issued(group)
        status = {"where": where, "heartbeats": progress.heartbeats, "issued": collectives}
        return status | {"in_p2p": progress.in_p2p, "connecting": progress.connecting}

    def _blame(self, statuses: dict[int, dict[str, Any]]) -> str:
        describe = self._world.describe
        if silent := [rank for rank in range(self._world.size) if rank not in statuses]:
            others = f", and so do {len(silent) - 1} more" if len(silent) > 1 else ""
            causes = "has died, is frozen or is cut off" if self._world.machines else "has died or is frozen"
            return f"{describe(silent[0])} stays silent{others}: it {causes}."
        if self._world.machines and (connecting := [rank for rank in statuses if statuses[rank]["connecting"]]):
            return f"{describe(connecting[-1])} cannot connect to the other ranks. {network.advice()}"
        fewest: dict[str, int] = {}
        for status in statuses.values():
            fewest |= {group: min(count, fewest.get(group, count)) for group, count in status["issued"].items()}

        def is_waiting(status: dict[str, Any]) -> bool:
            return status["in_p2p"] or any(count > fewest[group] for group, count in status["issued"].items())

        rank = min(statuses, key=lambda rank: (is_waiting(statuses[rank]), statuses[rank]["heartbeats"]))
        return (
            f"{describe(rank)} is stuck in {statuses[rank]['where']}, and the job has not moved within "
            f"--parallel.timeout {self._timeout:g}. If it was only slow, raise that."
        )
