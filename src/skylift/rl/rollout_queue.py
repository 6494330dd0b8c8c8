"""The rollouts of an RL run, one for each step: sampled now, sampled early on a thread, or replayed from files."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from skylift.errors import SkyliftError
from skylift.rl import episode
from skylift.rl.episode import Episode, Rollout
from skylift.rl.sampler import Sampler
from skylift.rl.stall import StallCheck
from skylift.types import Sample

if TYPE_CHECKING:
    from skylift.run import Run

Groups = list[list[Episode]]
Collect = Callable[[Sampler, Callable[[], dict[int, Sample]], int], tuple[Groups, dict[str, float]]]


class RolloutQueue:
    """`next(queue)` gives the rollout of the run's present step, saves it, and moves the data position.

    `collect(sampler, next_prompts, steps_done)` returns the groups to train on and their metrics. Each call of
    `next_prompts()` draws a batch of the run's data. With the option `rl.staleness` N, a step's rollout starts N steps
    early, from the weights of that moment. With `rl.replay`, rollouts are read from another run's folder. With
    `rl.carry_over`, the sampler also goes on with the groups that earlier steps left unfinished.
    """

    def __init__(self, run: "Run", collect: Collect) -> None:
        if not run.data:
            raise SkyliftError("a RolloutQueue draws its prompts from the Run's `data`. Give the Run a loader.")
        self._run, self._data, self._collect, self._options = run, run.data, collect, run.trainer.config.rl
        # The run's own position moves only with a rollout that is trained on, so a resume samples the others again.
        self._started, self._position = run.step, run.data.position
        self._in_flight: deque[tuple[int, Future[Rollout]]] = deque()
        self._stall = StallCheck(has_critic=self._options.critic_lr is not None)
        self._carried = self._carried_at_resume() if self._options.carry_over and not self._options.replay else []

    def _carried_at_resume(self) -> list[Episode]:
        run, world, records = self._run, self._run.trainer._world, []
        with world.propagate_errors():
            if run.step and run.step != run._forked_at and world.rank == 0:  # A fork starts with none.
                carried = episode.load_carried(run._folder.rollouts, run.step, run.trainer._reading.vocabulary)
                records = [each.record() for each in carried]
        return list(map(Episode.of, world.all_gather_object(records)[0]))

    def __next__(self) -> Rollout:
        with self._run._monitor.timing("wait"):
            rollout = self._replayed() if self._options.replay else self._sampled()
        self._data.position += rollout.prompts
        if groups := rollout.groups:
            self._stall.observe(groups)
        return rollout

    def _sampled(self) -> Rollout:
        run, staleness = self._run, self._options.staleness
        while len(self._in_flight) <= staleness and self._started < run.total_steps:
            future = run.trainer.submit(partial(self._roll_out, self._started), wait=not staleness)
            self._in_flight.append((run.step, future))
            self._started += 1
        started_in, future = self._in_flight.popleft()
        rollout = future.result()
        rollout.metrics |= {"staleness": run.step - started_in} if staleness else {}
        if run.trainer.rank == 0:
            episode.save(run._folder.rollouts, run.step, rollout, self._options.replay_routing)
        return rollout

    def _roll_out(self, steps_done: int, sampler: Sampler) -> Rollout:
        start, began = self._position, time.perf_counter()
        size = self._data._next_size(steps_done, start) or self._data._batching.batch_size

        def next_prompts() -> dict[int, Sample]:
            self._position += size
            return dict(enumerate(self._data.samples(self._position - size, size), self._position - size))

        if budget := self._options.carry_over:  # The last step finishes them all.
            unfinished = [(self._data.samples(x[0].group, 1)[0], x) for x in episode.by_prompt(self._carried)]
            sampler.carry_over(unfinished, budget if steps_done + 1 < self._run.total_steps else None)
        groups, metrics = self._collect(sampler, next_prompts, steps_done)
        self._carried = [each for _, group in sampler.unfinished for each in group]
        metrics = metrics | ({"carried_groups": len(sampler.unfinished)} if budget else {})
        metrics = metrics | {"rollout_seconds": time.perf_counter() - began}
        return Rollout([each for group in groups for each in group], self._position - start, metrics, self._carried)

    def _replayed(self) -> Rollout:
        trainer = self._run.trainer
        with trainer._world.propagate_errors():
            folder = Path(self._options.replay or "", "rollouts")
            rollout = episode.load(folder, self._run.step, trainer._reading.vocabulary)
            # A saved rollout has only tokens. Its prompt's position in the stream leads to the media.
            has_media = self._data._has_media and not rollout.episodes[0].has_own_media
            for group in episode.by_prompt(rollout.episodes) if has_media else ():
                ((prompt,),) = self._data.samples(group[0].group, 1)
                if prompt.tokens.tolist() != group[0].prompt:
                    raise SkyliftError(
                        "--rl.replay takes the media from --data. Give the data and seed of the run replayed."
                    )
                for each in group:
                    each.media = prompt.media
        return replace(rollout, metrics=rollout.metrics | {"rollout_seconds": 0.0})


def rollout_metrics(groups: Iterable[list[Episode]]) -> dict[str, float]:
    """The mean reward, the mean of each reward function if there are several, and the lengths of the completions."""
    episodes = [each for group in groups for each in group]
    scored = [each for each in episodes if each.reward is not None]
    metrics = {"reward": fmean(each.reward or 0.0 for each in scored)} if scored else {}
    names = dict.fromkeys(name for each in scored for name in each.rewards)
    for name in names if len(names) > 1 else ():
        metrics[f"reward_{name}"] = fmean(each.rewards[name] for each in scored if name in each.rewards)
    metrics["completion_tokens"] = sum(len(x.logprobs) for each in episodes for x in each.sequences)
    metrics["completion_length"] = metrics["completion_tokens"] / len(episodes)
    metrics["truncated"] = fmean(not each.stopped for each in episodes)
    metrics["failed_rewards"] = len(episodes) - len(scored)
    if calls := sum(turn["role"] == "tool" for each in episodes for turn in each.turns):
        metrics["tool_calls"] = calls / len(episodes)
    return metrics


def greedy_validation(run: "Run") -> dict[str, float]:
    """`rollout_metrics` of the likeliest answers to the run's held-out prompts."""
    prompts = [prompt for batch in (run.data.validation_batches() if run.data else ()) for prompt in batch]

    def answer(sampler: Sampler) -> dict[str, float]:
        groups = sampler.generate(prompts, temperature=0.0)
        sampler.score(groups, run.step)
        return rollout_metrics(sampler.gather(groups))

    return run.trainer.submit(answer, wait=True).result()
