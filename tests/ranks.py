"""Processes that stay up between tests, so that a layout costs no imports. Each job gets a new process group."""

import gc
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

import psutil
import torch.distributed as dist

from skylift import SkyliftError
from skylift.torch_compat import destroy_process_group

SECONDS = 300
# torch's caches keep some destroyed process groups alive, and each one's threads go on polling.
MOST_THREADS = 48
PRELOAD = ["skylift.run", "skylift.dispatch", "torch.utils.tensorboard", "pytest"]


def _serve(pipe):
    gc.freeze()
    gc.set_threshold(20_000)
    while job := pipe.recv():
        function, args, options, rank, size, meeting, variables = job
        os.environ |= variables
        dist.init_process_group("gloo", store=dist.FileStore(meeting, size), rank=rank, world_size=size)
        try:
            reply = "result", function(*args, **options)
        except SkyliftError as error:
            reply = "refusal", str(error)
        except BaseException:
            return pipe.send(("fault", f"rank {rank}: {traceback.format_exc()}"))
        dist.barrier()
        destroy_process_group()
        pipe.send(reply)


class Ranks:
    def __init__(self, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOAD)
        self._folder, self._jobs, self._workers = folder, 0, []

    def run(self, size, function, *args, machines=1, **options):
        """`function` on `size` ranks, and each one's result. A SkyliftError must come from all ranks alike."""
        if any(psutil.Process(process.pid).num_threads() > MOST_THREADS for process, _ in self._workers):
            self.close()
        while len(self._workers) < size:
            ours, theirs = self._context.Pipe()
            self._workers.append((self._context.Process(target=_serve, args=(theirs,)), ours))
            self._workers[-1][0].start()
        self._jobs += 1
        pipes, each = [pipe for _, pipe in self._workers[:size]], size // machines
        for rank, pipe in enumerate(pipes):
            variables = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % each, "LOCAL_WORLD_SIZE": each}
            variables |= {"MASTER_ADDR": "127.0.0.1", "SKYLIFT_CACHE": os.environ["SKYLIFT_CACHE"]}
            variables = {name: str(value) for name, value in variables.items()}
            pipe.send((function, args, options, rank, size, str(self._folder / str(self._jobs)), variables))
        replies = {}
        try:
            while waiting := [pipe for pipe in pipes if pipe not in replies]:
                ready = wait(waiting, SECONDS)
                assert ready, f"the ranks hang; so far: {list(replies.values())}"
                replies |= {pipe: pipe.recv() for pipe in ready}
                faults = [text for kind, text in replies.values() if kind == "fault"]
                assert not faults, faults[0]
        except BaseException:
            self.close()
            raise
        if refusals := [text for kind, text in replies.values() if kind == "refusal"]:
            assert refusals == refusals[:1] * size
            raise SkyliftError(refusals[0])
        return [replies[pipe][1] for pipe in pipes]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []
