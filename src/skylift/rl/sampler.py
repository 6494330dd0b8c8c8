"""Sampling from the model under training: where it runs, and how it gets the trainer's weights."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from skylift.config.rl_rules import REWARD_MODEL, reward_functions, servers
from skylift.config.values import convert, flatten
from skylift.console import warn
from skylift.data.row_encoder import RowEncoder
from skylift.distributed.collectives import Axis
from skylift.distributed.world import World
from skylift.engine.resolve import background_cache_bytes, samples_in_place
from skylift.errors import SkyliftError
from skylift.models.load import seed_for
from skylift.rl.agents import Agents
from skylift.rl.environments import Environments
from skylift.rl.episode import Episode, by_prompt
from skylift.rl.episode_runner import EpisodeRunner, new_episodes
from skylift.rl.rewards import Rewards, load_reward_model
from skylift.rl.server_probe import probe_servers
from skylift.rl.tools import Tools
from skylift.rl.weight_sync import WeightSync
from skylift.rl.workers import WorkerPool
from skylift.sampling import remote
from skylift.sampling.base import SamplerBackend, SamplingParams
from skylift.sampling.local import LocalSampler
from skylift.sampling.sharded import ShardedSampler
from skylift.sampling.vllm_client import VllmSampler
from skylift.types import Sample, Sequence
from skylift.worker_process import WorkerProcess

if TYPE_CHECKING:
    from skylift.trainer import Trainer

T = TypeVar("T")


class Sampler:
    """One version of the policy, as `Trainer.submit` hands it out. Every rank makes the same calls.

    Each rank generates and scores only its own share of the prompts, and `gather` then gives every rank all of them.
    """

    def __init__(self, service: "SamplerService", version: int) -> None:
        self._service = service
        self.version = version  # the trainer's, when the weights were taken
        self.unfinished: list[tuple[Sample, list[Episode]]] = []  # groups that are carried over, with their prompts
        self._budget: int | None = None
        self._carries_over = False

    def carry_over(self, unfinished: list[tuple[Sample, list[Episode]]], budget: int | None) -> None:
        """Make `generate` go on with `unfinished` too, and pause an episode after `budget` tokens.

        It then returns only the groups that are whole, of which some rank has at least one. The rest are `unfinished`.
        """
        self.unfinished, self._budget, self._carries_over = unfinished, budget, True

    def generate(
        self,
        prompts: Iterable[Any] | Mapping[int, Any],
        n: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Iterable[str] | None = None,
        seed: int | None = None,
    ) -> list[list[Episode]]:
        """`n` episodes for each prompt of this rank's share. The options default to the trainer's `rl` group.

        An episode's randomness depends only on `seed`, its number, and its prompt's index, or key if `prompts` is a
        dict. Without a seed, each call draws anew.
        """
        service, trainer, world = self._service, self._service.trainer, self._service.world
        given = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "stop": stop,
        }
        options = replace(trainer.config.rl, **{k: convert(f"rl.{k}", x) for k, x in given.items() if x is not None})
        if (
            n < 1
            or isinstance(prompts, str)
            or (isinstance(prompts, Mapping) and not all(type(x) is int for x in prompts))
        ):
            raise SkyliftError("give a list of prompts, and an `n` of at least 1.")
        service.calls += 1
        seed = seed_for(trainer.config.seed, f"{self.version}/{service.calls}") if seed is None else seed
        with world.propagate_errors():
            # Every rank encodes every prompt, so that all learn the same stop tokens.
            listed = prompts.items() if isinstance(prompts, Mapping) else enumerate(prompts)
            encoded = [(key, x if isinstance(x, Sample) else trainer.encode(x, view="prompts")) for key, x in listed]
            own = {key: sample[0] for key, sample in encoded[world.rank :: world.size]}
            params = SamplingParams.of(options, [*trainer._loader.source.stop_ids(), *trainer._stop_ids])
            limit = trainer._reading.max_length
            if any(sequence.num_supervised or len(sequence) >= limit for _, (sequence, *_) in encoded):
                raise SkyliftError(
                    'a prompt has an answer, or fills max_length. Pass its row, or encode it with view="prompts".'
                )
            service.prompts.update((key, sample[0]) for key, sample in encoded)
            runner = EpisodeRunner(service.backend, trainer.tokenizer, service.tools, options, limit, seed)
            groups = self._play(runner, own, n, params)
        while self._carries_over and not self._keep_unfinished(groups):
            with world.propagate_errors():
                groups = self._play(runner, {}, n, params)
        for episode in (episode for group in groups for episode in group):
            episode.version = self.version
        return [group for group in groups if not any(episode.paused for episode in group)]

    def _play(
        self, runner: EpisodeRunner, prompts: dict[int, Sequence], n: int, params: SamplingParams
    ) -> list[list[Episode]]:
        service, world, environments = self._service, self._service.world, self._service.environments
        with service.backend.session(with_routes=True) if service.tools or service.agents else nullcontext() as engine:
            if service.agents and engine:
                return service.agents.run_episodes(engine, prompts, n, params, runner.options, runner.seed)
            groups = environments.start(prompts, n) if environments else new_episodes(prompts, n)
            service.prompts.update((group[0].group, prompt) for (prompt,), group in self.unfinished)
            for (prompt,), group in self.unfinished[world.rank :: world.size]:
                # Copies, since the step before may not have saved them yet.
                groups.append([replace(Episode.of(deepcopy(x.record())), media=prompt.media) for x in group])
            runner.play(groups, params, self._budget)
        if environments:
            environments.finish(groups)
        return groups

    def _keep_unfinished(self, groups: list[list[Episode]]) -> bool:
        """Tell every rank of the groups with a paused episode. Return whether any other group exists."""
        paused = [[x.record() for x in group] for group in groups if any(episode.paused for episode in group)]
        by_rank = self._service.world.all_gather_object([paused, len(groups) > len(paused)])
        episodes = sorted((Episode.of(x) for own, _ in by_rank for group in own for x in group), key=lambda x: x.group)
        self.unfinished = [(Sample([self._service.prompts[x[0].group]]), x) for x in by_prompt(episodes)]
        return any(has_whole for _, has_whole in by_rank) or not episodes

    def score(self, groups: list[list[Episode]], step: int = 0) -> None:
        """Set the `reward` of this rank's episodes by the option `rl.reward`. The functions are told `step`."""
        service = self._service
        if not (service.trainer.config.rl.reward or service.agents or service.environments):
            raise SkyliftError("score() needs the option rl.reward. Or set each episode's `reward` yourself.")
        with service.world.propagate_errors():
            rows = []
            for first, *_ in groups:
                prompt = service.prompts[first.group]
                # A store that was prepared for no method has only the tokens of each prompt.
                turns = prompt.metadata.get("prompt") or [
                    {"role": "user", "content": service.trainer.tokenizer.decode(prompt.tokens)}
                ]
                rows.append({**prompt.metadata, "prompt": turns, "media": prompt.media, "place": prompt.place})
                first.question = (first.row.get("prompt") or turns)[-1]["content"] if first.tokens else ""
            service.rewards.score(list(zip(rows, groups, strict=True)), step)

    def gather(self, groups: list[list[Episode]]) -> list[list[Episode]]:
        """Every rank's groups, in the order of their prompts. Fails if most episodes could not be scored."""
        world, episodes = self._service.world, [episode for group in groups for episode in group]
        if world.size > 1:
            records = world.all_gather_object([episode.record() for episode in episodes])
            episodes = [Episode.of(record) for part in records for record in part]
        episodes.sort(key=lambda episode: episode.group)
        for episode in episodes:
            episode.version = self.version
            if not episode.has_own_media:
                episode.media = self._service.prompts[episode.group].media
        if faults := [episode.fault for episode in episodes if episode.fault]:
            message = f"{len(faults)} of {len(episodes)} samples could not be scored. The first: {faults[0]}"
            if 2 * len(faults) > len(episodes):
                raise SkyliftError(f"{message}. Repair that code, or raise --rl.timeout; the same command resumes.")
            warn(f"{message}. They are left out.")
        return by_prompt(episodes)


class SamplerService:
    def __init__(self, trainer: "Trainer", resources: ExitStack, in_background: bool) -> None:
        """`resources` ends the processes and the thread that this starts."""
        options, world = trainer.config.rl, trainer._world
        self.trainer, self.in_background, self._engine = trainer, in_background, trainer._engine
        self.world, self.calls = world.with_own_group(), 0
        self.prompts: dict[int, Any] = {}  # of the work in progress, by their keys
        self._thread = ThreadPoolExecutor(1, initializer=trainer._device.enter_thread)
        resources.callback(self._thread.shutdown, wait=False, cancel_futures=True)
        with_media, generator = trainer._loader.source.with_media, None
        if options.tp > 1:  # Process groups of its own, since it may run beside the trainer.
            generator = (
                Axis(world.group(world.runs_of(options.tp)), options.tp, world.rank % options.tp),
                world.neighbours(options.tp),
            )
        with world.propagate_errors():
            models = [name for name in options.reward if name.startswith(REWARD_MODEL)]
            count = options.workers or min(8, max(1, (os.cpu_count() or 1) // world.local_size))
            workers = WorkerPool([] if options.env else [*reward_functions(options), *options.tools], count)
            resources.callback(workers.close)
            arguments = trainer._loader.options, trainer.config.media, trainer._reading.max_length, trainer._device
            scorers = {name: load_reward_model(name.removeprefix(REWARD_MODEL), *arguments) for name in models}
            self.rewards = Rewards(options, workers, scorers, trainer.tokenizer)
            self.backend = self._start_backend(resources, generator)
            if isinstance(self.backend, LocalSampler):
                self.backend.reserved_bytes = background_cache_bytes(trainer.config, trainer._device)
            reading = replace(trainer._reading, processor=trainer._reading.processor if with_media else None)
            self.environments = Environments(options, reading, count, resources) if options.env else None
            self.rewards.environments = self.environments
            self.tools = self.environments or (Tools(options, workers, trainer.tokenizer) if options.tools else None)
            self.agents = None
            if options.agent:
                stop_ids = [*trainer._loader.source.stop_ids(), *RowEncoder(replace(reading, view="prompts")).stop_ids]
                self.agents = Agents(options, reading, stop_ids, count, resources)
        self._weights = WeightSync(trainer, self.backend, self.world, in_background, resources)

    def _start_backend(self, resources: ExitStack, generator: tuple[Axis, World] | None) -> SamplerBackend:
        trainer, config, device = self.trainer, self.trainer.config, self.trainer._device
        processor = trainer._reading.processor
        if config.rl.engine == "vllm":
            processor = processor if trainer._loader.source.with_media else None
            return VllmSampler(servers(config.rl), config.parallel.timeout, trainer.tokenizer, processor)
        if config.rl.engine == "process":
            process = WorkerProcess("skylift.rl.sampler_process")
            resources.callback(process.close)
            # It takes a device of its own if the machine has one to spare for each rank.
            index, ranks = device.torch_device.index, 1 if trainer._env.own_device else trainer._world.local_size
            index = index + ranks if index is not None and device.count() >= 2 * ranks else index
            return remote.SubprocessSampler(process, flatten(config), index, trainer._loader.source.with_media)
        if generator:
            model = trainer._loader.load_sharded_replica(generator[0])
            return ShardedSampler(model, generator[1], trainer.tokenizer, processor, device, self._engine.dtype)
        in_place = trainer.world_size == 1 and samples_in_place(config, device.is_host, self.in_background)
        decoder = self._engine.decoder if in_place else trainer._loader.load_replica(trainer._reading.max_length)
        # CUDA graphs cannot be captured while another thread trains on the same device.
        return LocalSampler(
            decoder, trainer.tokenizer, trainer._reading.processor, device, self._engine.dtype, not self.in_background
        )

    def submit(self, work: Callable[[Sampler], T], wait: bool) -> "Future[T]":
        load, sampler = self._weights.publish(), Sampler(self, self.trainer.version)
        is_loaded = False
        if isinstance(self.backend, VllmSampler) and self.backend.applies_temperature is None:
            load()  # The probe runs the trainer, so it cannot wait for the sampling thread.
            is_loaded, self.backend.applies_temperature = True, probe_servers(self.backend, self.trainer)

        def run() -> T:
            if not is_loaded:
                load()
            self.prompts.clear()
            return work(sampler)

        future: Future[T] = self._thread.submit(run) if self.in_background else Future()
        if not self.in_background:
            future.set_result(run())
        elif wait:
            future.exception()
        return future

    def wait(self) -> None:
        """For the work in flight, since all ranks take part in it."""
        self._thread.submit(int).result()
