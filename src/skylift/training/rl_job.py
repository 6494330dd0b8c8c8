"""A run of GRPO, DAPO or PPO. One step is one rollout, and all the updates that are made on it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from skylift.config.values import updated
from skylift.console import say
from skylift.engine.engine import Engine
from skylift.errors import SkyliftError
from skylift.losses.policy import Experience, Target, Value
from skylift.models import hf_compat, load
from skylift.models.routing import Routing
from skylift.models.source import open_source
from skylift.models.weights import StoredWeights
from skylift.region import even_spans
from skylift.rl import advantages, episode
from skylift.rl.collect import by_prompt
from skylift.rl.episode import Episode, Rollout
from skylift.training import assemble, state, steps
from skylift.training.language_job import LanguageJob
from skylift.training.placement import Placement
from skylift.training.rollouts import Rollouts
from skylift.training.steps import Taken
from skylift.types import MediaItem, Sample, Sequence


class RlJob(LanguageJob):
    def _prepare(self, stack: ExitStack) -> None:
        """While the model is still the one that the run started from."""
        config, engine, options = self.config, self.engine, self.config.rl
        head, heat = engine.decoder.head, options.temperature
        engine.head = replace(head, scale=head.scale / heat, softcap=head.softcap and head.softcap / heat)
        routed = bool(hf_compat.expert_modules(engine.decoder.model)) and engine.decoder.shares
        if options.replay_routing and not routed:
            raise SkyliftError(
                "--rl.replay-routing has no effect here: it needs a mixture of experts that shares prefixes."
            )
        engine.routing = Routing(engine.decoder.model, options.replay_routing) if routed else None
        self._start = [x.tensor.detach().to("cpu", copy=True) for x in state.weights(engine)] if options.kl else []
        if config.method == "ppo":
            self._critic = self.engines["critic/"] = self._new_critic()
        self._rollouts = None if options.replay else Rollouts(self, stack)

    def _new_critic(self) -> Engine:
        name = self.config.rl.critic
        config = updated(self.config, {"method": "reward", "model": name or self.config.model, "quant.export": "none"})
        with self.world.propagate_errors():
            source = open_source(config.model, {} if name else config.model_config)
            if source.tokenizer.get_vocab() != self.source.tokenizer.get_vocab():
                raise SkyliftError(f"--rl.critic {name} has another vocabulary than the policy, whose tokens it reads.")
            if self.data.has_media and source.config.model_type != self.source.config.model_type:
                raise SkyliftError(f"--rl.critic {name} is of another family than the policy, whose media it reads.")
            load.as_scorer(source := replace(source, with_media=self.data.has_media))
            meta_model = load.build_meta_model(load.model_class(source, scorer=True), source.config)
            placement = Placement(config, source, meta_model, self.data.longest, self.device, self.world.size)
            stored = StoredWeights(source, config.allow_pickle)
        placed = placement.load(config, stored, self.engine.mesh)
        return assemble.build_engine(
            config, placed.decoder, placed.divided, Value(config.rl), self.device, self.processor
        )

    def upcoming(self) -> Iterator[Rollout]:
        if self._rollouts:
            yield from self._rollouts.upcoming()
        while self.progress.step < self.steps:
            folder, vocabulary = Path(self.config.rl.replay or "", "rollouts"), self.source.text_config.vocab_size
            with self.world.propagate_errors():
                rollout = episode.load(folder, self.progress.step + 1, vocabulary)
            yield replace(rollout, figures=rollout.figures | {"rollout_seconds": 0.0})

    def settle(self) -> None:
        if self._rollouts:
            self._rollouts.settle()

    def take(self, rollout: Any, lr: float, caught: list[int], alarm: bool) -> Taken:
        options, began = self.config.rl, time.perf_counter()
        if self._rollouts and self.world.rank == 0:
            episode.save(self.run.rollouts, self.progress.step + 1, rollout, options.replay_routing)
        groups = by_prompt([each for each in rollout.episodes if each.reward is not None])
        sequences, targets = self._experience(groups)
        spans = [span for span in even_spans(len(groups), options.mini_batches) if span]
        parts = [[x for index in span for x in sequences[index]] for span in spans]
        kept = [self._worth_training(part) for part in parts]
        self._measure([x for part in kept for x in part], once=len(parts) * options.updates == 1)
        taken, fitted = [], []
        for _ in range(options.updates):
            for whole, part in zip(parts, kept, strict=True):
                self._weigh(whole, part)
                taken.append(
                    steps.take(
                        self.engine, self.engine.plan([Sample([x]) for x in part]), lr, self.progress, caught, alarm
                    )
                )
                fitted += [self._fit_critic([targets[x] for x in whole], lr)] if targets else []
        values = {name: fmean(x.values.get(name, 0.0) for x in taken) for name in taken[0].values}
        if compared := values.pop("routes_compared", 0):
            values["routing_mismatch"] = values.pop("routes_differing") / compared
        values.pop("routes_differing", None)
        values |= {"value_loss": fmean(fitted)} if fitted else {}
        values["tokens"] = sum(len(each.prompt) + len(each.tokens) for each in rollout.episodes)
        values["computed_tokens"] = sum(x.values["computed_tokens"] for x in taken)
        values |= rollout.figures | {"update_seconds": time.perf_counter() - began}
        return Taken(values, max(x.signal for x in taken), any(x.alarm for x in taken), rollout.prompts)

    def _experience(self, groups: list[list[Episode]]) -> tuple[list[list[Sequence]], dict[Sequence, Sequence]]:
        """Each episode with its advantages; and for PPO, what the critic is to learn from it."""
        options, sequences, rewards = self.config.rl, [], []
        for group in groups:
            penalties = [
                advantages.overlong_penalty(len(x.tokens), options.max_new_tokens, options.overlong or 0) for x in group
            ]
            rewards.append(np.array([each.reward for each in group]) + penalties)
            scores = advantages.in_group(rewards[-1], options.variant)
            media = self._media(group[0])
            sequences.append([_sequence(each, score, media) for each, score in zip(group, scores, strict=True)])
        if self.config.method != "ppo":
            return sequences, {}
        # The value of a token is read where the policy chose it: at the position before.
        states = {x: replace(x, mask=np.roll(x.mask, -1), metadata=None) for group in sequences for x in group}
        values = self._critic.per_token(list(states.values()), scores=True)
        pairs = zip(np.concatenate(rewards), values, strict=True)
        estimates = [advantages.generalised(reward, own, options.gamma, options.gae_lambda) for reward, own in pairs]
        for sequence, own, estimate, white in zip(
            states, values, estimates, advantages.whitened(estimates), strict=True
        ):
            sequence.metadata.advantages = white
            states[sequence] = replace(states[sequence], metadata=Target(own + estimate, own, 0.0))
        return sequences, states

    def _media(self, played: Episode) -> tuple[MediaItem, ...]:
        """A rollout has only tokens, and its prompt's place in the stream leads to the rest."""
        if not self.data.has_media:
            return ()
        ((prompt,),) = self.data.order.samples(played.group, 1)
        if prompt.tokens.tolist() != played.prompt:
            raise SkyliftError("--rl.replay takes the media from --data. Give the data and seed of the run replayed.")
        return prompt.media

    def _worth_training(self, sequences: list[Sequence]) -> list[Sequence]:
        """One without advantage has no gradient, unless another term needs it. One always runs, for the log."""
        options, moe = self.config.rl, self.config.moe
        if options.kl or options.entropy or moe.aux_weight or moe.bias_rate:
            return sequences
        return [x for x in sequences if x.metadata.advantages.any()] or [min(sequences, key=len)]

    def _measure(self, sequences: list[Sequence], once: bool) -> None:
        """The old policy is the present one if there is only one update, and so needs no pass."""
        for sequence, old in () if once else zip(sequences, self.engine.per_token(sequences), strict=True):
            sequence.metadata.old = old
        if self.config.rl.kl:
            with self._as_at_the_start():
                references = self.engine.per_token([replace(x, metadata=None) for x in sequences])
            for sequence, reference in zip(sequences, references, strict=True):
                sequence.metadata.reference = reference

    @contextmanager
    def _as_at_the_start(self) -> Iterator[None]:
        """The reference is this model with its first weights, which are kept on the host, so it needs no other."""

        @torch.no_grad()
        def swap() -> None:
            for index, piece in enumerate(state.weights(self.engine)):
                other, self._start[index] = self._start[index], piece.tensor.detach().to("cpu", copy=True)
                piece.tensor.copy_(other)

        swap()
        try:
            yield
        finally:
            swap()

    def _weigh(self, whole: list[Sequence], trained: list[Sequence]) -> None:
        """Those that are not trained stay in the denominators."""
        options, total = self.config.rl, sum(len(x.metadata.sampled) for x in whole)
        share = 1 / sum(len(x.metadata.sampled) for x in trained)
        for facts in (sequence.metadata for sequence in trained):
            length = options.max_new_tokens if options.variant == "dr_grpo" else len(facts.sampled)
            facts.weight, facts.share = 1 / (len(whole) * length if self.config.method == "grpo" else total), share

    def _fit_critic(self, states: list[Sequence], lr: float) -> float:
        critic, config = self._critic, self.config
        weight = 1 / sum(len(x.metadata.old) for x in states)
        step = critic.plan([Sample([replace(x, metadata=replace(x.metadata, weight=weight))]) for x in states])
        rate = (config.rl.critic_lr or 0.0) * (lr / config.lr if config.lr else 1.0)
        return steps.take(critic, step, rate, self.progress, [], False).values["loss"]

    def validate(self) -> dict[str, float]:
        assert self._rollouts
        prompts, collector = (
            [self.data.validation[x] for x in range(len(self.data.validation))],
            self._rollouts.collector,
        )
        figures = self._rollouts.with_present_weights(lambda: collector.evaluate(prompts, self.progress.step)).result()
        say(f"step {self.progress.step}  eval_reward {figures['reward']:.4f}")
        return {f"eval_{name}": value for name, value in figures.items()}


def _sequence(played: Episode, advantage: float, media: tuple[MediaItem, ...]) -> Sequence:
    mask = np.array([0] * len(played.prompt) + played.sampled, dtype=bool)
    facts = Experience(np.array(played.logprobs), np.full(len(played.logprobs), advantage), played.routes)
    return Sequence(np.array(played.prompt + played.tokens, dtype=np.int32), mask, metadata=facts, media=media)
