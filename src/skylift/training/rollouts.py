"""Where an RL job's rollouts come from, and how the generator gets the trainer's weights.

With staleness N, the rollout of a step is started N steps early, on another thread, from the weights of that moment.
"""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import save_file

from skylift.config.rl_rules import REWARD_MODEL
from skylift.config.values import flatten
from skylift.rl import rewards
from skylift.rl.collect import Collector
from skylift.rl.episode import Rollout
from skylift.rl.episode_runner import EpisodeRunner
from skylift.rl.tools import Tools
from skylift.rl.workers import WorkerPool
from skylift.sampling import remote
from skylift.sampling.base import SamplerBackend, SamplingParams
from skylift.sampling.local import LocalSampler
from skylift.training import whole
from skylift.training.fit import generates_in_place
from skylift.training.language_job import LanguageJob
from skylift.training.progress import next_size
from skylift.worker_process import WorkerProcess

T = TypeVar("T")


class Rollouts:
    def __init__(self, job: LanguageJob, stack: ExitStack) -> None:
        """`stack` ends the processes and the thread that this starts."""
        config, options, tokenizer = job.config, job.config.rl, job.source.tokenizer
        assert config.max_length
        self._job, self._world = job, job.world.with_own_group()
        self._folder, self._versions = job.run.path / ".weights", 0
        if job.run.storage.is_writer:
            shutil.rmtree(self._folder, ignore_errors=True)
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._thread = ThreadPoolExecutor(1, initializer=job.device.enter_thread)
        stack.callback(self._thread.shutdown, wait=False, cancel_futures=True)
        models = [name for name in options.reward if name.startswith(REWARD_MODEL)]
        with job.world.propagate_errors():
            functions = [name for name in (*options.reward, *options.tools) if name not in models]
            workers = WorkerPool(
                functions, options.workers or min(8, max(1, (os.cpu_count() or 1) // job.world.local_size))
            )
            stack.callback(workers.close)
            scorers = {x: whole.reward_model(config, x.removeprefix(REWARD_MODEL), job.device) for x in models}
            self._generator = self._start_generator(stack)
            tools = Tools(options, workers, tokenizer) if options.tools else None
        sampling = SamplingParams.of(options, [*job.source.stop_ids(), *job.data.stop_ids])
        player = EpisodeRunner(self._generator, tokenizer, tools, options, config.max_length, config.seed)
        scoring = rewards.Rewards(options, workers, scorers)
        self.collector = Collector(config, job.data.order, player, scoring, sampling, self._world)

    def _start_generator(self, stack: ExitStack) -> SamplerBackend:
        job, config, engine = self._job, self._job.config, self._job.engine
        if config.rl.engine == "vllm":
            return remote.VllmSampler(config.rl.server or "", config.parallel.timeout)
        if config.rl.engine == "process":
            helper = WorkerProcess("skylift.cli.generator")
            stack.callback(helper.close)
            # It takes a device of its own if the machine has one to spare for each rank.
            index, ranks = job.device.torch_device.index, 1 if job.place.own_device else job.world.local_size
            spare = index is not None and job.device.count() >= 2 * ranks
            return remote.SubprocessSampler(
                helper, flatten(config), (index or 0) + ranks if spare else index, job.data.has_media
            )
        if generates_in_place(config, job.device, job.world.size):
            return LocalSampler(
                engine.decoder, job.source.tokenizer, job.processor, job.device, engine.dtype, graphs=True
            )
        return whole.generator(config, job.source, job.device)

    def _publish(self) -> Callable[[], None]:
        """Take the weights as they are now. The result, called on the rollout's thread, gives them to the generator."""
        job, generator, options = self._job, self._generator, self._job.config.rl
        if isinstance(generator, LocalSampler) and not options.staleness:
            if generator.decoder is not job.engine.decoder:
                generator.load(self._job.learned())
            return lambda: None
        if isinstance(generator, LocalSampler):
            copies = [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in self._job.learned()]
            return lambda: generator.load(copies)
        self._versions += 1
        path = self._folder / str(self._versions)
        writes = job.world.rank == 0 if options.engine == "vllm" else job.run.storage.is_writer
        if options.engine == "vllm":
            job.export(path)
        else:
            self._write(path, writes)

        def load() -> None:
            self._world.all_gather_object()  # no rank is still generating
            with self._world.propagate_errors():
                if writes or options.engine == "process":
                    generator.load(path)
            if writes:
                shutil.rmtree(path)

        return load

    def _write(self, folder: Path, writes: bool) -> None:
        for number, (name, tensor) in enumerate(self._job.learned()):
            if writes:
                folder.mkdir(parents=True, exist_ok=True)
                save_file({name: tensor.detach().cpu().contiguous()}, folder / f"{number}.safetensors")

    def with_present_weights(self, work: Callable[[], T]) -> "Future[T]":
        load = self._publish()

        def loaded_and_done() -> T:
            load()
            return work()

        if self._job.config.rl.staleness:
            return self._thread.submit(loaded_and_done)
        done: Future[T] = Future()
        done.set_result(loaded_and_done())
        return done

    def upcoming(self) -> Iterator[Rollout]:
        """Only a rollout that has been trained on moves the run's position, so a resume plays the others again."""
        job, staleness = self._job, self._job.config.rl.staleness
        step, ahead = job.progress.step, {"position": job.progress.position}
        coming: deque[tuple[int, Future[Rollout | None]]] = deque()

        def play(number: int) -> Rollout | None:
            if not (size := next_size(job.config, job.data, number, ahead["position"])):
                return None
            rollout = self.collector.rollout(ahead["position"], size, number)
            ahead["position"] += rollout.prompts
            return rollout

        while job.progress.step < job.steps:
            while len(coming) <= staleness and step < job.steps:
                coming.append((job.progress.step, self.with_present_weights(partial(play, step))))
                step += 1
            version, future = coming.popleft()
            rollout: Any = future.result()
            rollout.figures |= {"staleness": job.progress.step - version} if staleness else {}
            yield rollout

    def settle(self) -> None:
        """Wait for what is in flight, since all ranks take part in it."""
        self._thread.submit(int).result()
