"""The trainer of language and multimodal models, and the data that it trains on."""

import gc
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

from skylift.config import Config, rl_rules
from skylift.config.rules import check_step_size, validated
from skylift.data.loader import DataLoader, open_loader
from skylift.data.read_options import ReadOptions
from skylift.data.row_encoder import RowEncoder
from skylift.distributed.mesh import Mesh
from skylift.engine import fit, memory, resolve
from skylift.engine.base import LossFunction, Objective
from skylift.engine.base_trainer import BaseTrainer, Normalize, join_job
from skylift.engine.build import build_engine
from skylift.engine.engine import Engine
from skylift.engine.model_loader import ModelLoader
from skylift.engine.optimizer_step import Metrics
from skylift.engine.peak_memory import PeakMemory
from skylift.engine.reference import ReferenceWeights
from skylift.engine.tower_memory import TowerMemory
from skylift.errors import SkyliftError
from skylift.losses import cross_entropy
from skylift.models import structure
from skylift.models.fingerprint import ModelFingerprint, of_language_model
from skylift.models.options import ModelOptions
from skylift.models.routing import Routing
from skylift.models.source import ModelSource, open_source, source_in_memory
from skylift.rl.episode import Episode
from skylift.rl.sampler import Sampler, SamplerService
from skylift.rl.tools import for_rollouts
from skylift.types import Sample, Sequence, View

T = TypeVar("T")


def load_data(config: Config, rows: Any = None, *, view: View = "all") -> DataLoader:
    """Tokenise `config.data`, or `rows` in its place: a list of dicts, a `datasets.Dataset`, or paths.

    No weights are read. Give the result to `Trainer`, which then plans for this data's lengths and media.
    """
    config = validated(config)
    with join_job(config)[1].propagate_errors():
        return _load_data(config, rows, *resolve.open_model(config, view))


def _load_data(config: Config, rows: Any, source: ModelSource, reading: ReadOptions) -> DataLoader:
    reading = for_rollouts(reading, config.rl)
    # Only a teacher with another tokenizer needs them, which is not known yet. Prepared data has none.
    reading = replace(reading, keeps_chats=bool(config.distill.teacher))
    entries, batching = resolve.data_entries(config, rows), resolve.batching(config)
    data = open_loader(entries, config.eval_data, reading, batching, config.media)
    check_step_size(data._next_size(0, 0))
    if reading.raw_rows:  # What the model will be sent is not known yet.
        data._longest = reading.max_length
    data._opened = replace(source, with_media=data._has_media), reading
    return data


class Trainer(BaseTrainer):
    """A language or multimodal model with its optimizer, in one process or sharded over the ranks of torchrun.

    Every rank makes the same calls with the same samples. The trainer divides them, packs them into micro-batches and
    accumulates their gradients, and none of that changes the result.
    """

    _loader: ModelLoader
    _reading: ReadOptions
    _memory: fit.MemoryPlan
    _oom_advice = (
        "A lower --micro-tokens would not help. Try --memory.recompute full, which does not change the result; or "
        "lower --max-length, or train an adapter with --lora.rank 16."
    )

    def __init__(
        self,
        config: Config,
        data: DataLoader | None = None,
        *,
        head: Literal["lm", "score"] = "lm",
        from_scratch: bool = False,
        balance_experts: bool = True,
        like: "Trainer | None" = None,
        frozen: bool = False,
        _source: ModelSource | None = None,
    ) -> None:
        """Check and resolve the options, as a recipe does. The weights are read when they are first needed.

        `from_scratch` allows a model that has a config and no weights. Without `balance_experts`, a mixture of experts
        is balanced only as far as the `moe` options say. See `from_pretrained` for the rest.
        """
        super().__init__(config)
        config, device, world, is_reward = self.config, self._device, self._world, head == "score"
        rl_rules.check(config)
        self._like, self._data, self._reserved_bytes = (
            like,
            data,
            0 if like else resolve.background_cache_bytes(config, device),
        )
        self._is_frozen = frozen
        self._service: SamplerService | None = None
        self._encoders: dict[View, RowEncoder] = {}
        self._stop_ids = list(data._stop_ids) if data else []
        with world.propagate_errors():
            source, self._reading = (
                data._opened if data else resolve.open_model(config, "scored" if is_reward else "all", _source)
            )
            self._generates, longest = self._reading.view == "prompts", self._reading.max_length
            if data:
                longest = min(longest, data._longest + config.rl.max_new_tokens * self._generates)
            if like:
                self._shares_tokenizer = resolve.same_tokens(like.tokenizer, source.tokenizer)
                source, longest = resolve.beside(source, like._loader.source, frozen), like._loader.longest
            else:
                resolve.check_source(config, source)
            changes = resolve.for_any_model(config, device, world, source.width) | (
                {} if like else resolve.for_adapter(config, source)
            )
            config = config.updated(changes | {"max_length": self._reading.max_length})
            self._loader = loader = ModelLoader(ModelOptions.of(config, is_reward, frozen), source, longest, device)
            if like:
                config = config.updated(resolve.for_second_model(config, like.config, loader.meta_model))
                loader.options = ModelOptions.of(config, is_reward, frozen)
            else:
                config = config.updated(resolve.for_meta_model(config, loader, device, balance_experts))
            paired = bool(data and data.kind == "pairs" and self._reading.view != "supervised")
            workload = resolve.workload_of(
                config, is_reward, longest, paired, self._generates and not like, device.is_host
            )
            trains_towers = source.with_media and "encoder" not in loader.options.freeze
            workload = replace(workload, model=loader.options, trains_towers=trains_towers)
            self._peak = PeakMemory(workload, loader.meta_model, device.compiles, device.is_host)
            parallel = config.parallel if like else fit.choose_layout(self._peak, device, world)
            self._layout = loader.layout(parallel, config.memory, world.size)
            if config.rl.tp > 1 and not like:
                loader.check_generator(config.rl.tp, world.size)
            lr = resolve.learning_rate(config, loader.stored.absent, from_scratch)
            self.config = replace(config, parallel=parallel, lr=lr)
            self._fingerprint = loader.stored.fingerprint()
        self._flops_per_token = memory.flops_per_weight(loader.options) * self._peak.counts.active
        if like:
            like._reserved_bytes += self._peak.fixed(self._layout)
        if source.in_memory and len(set(world.all_gather_object(source.in_memory.checksum()))) > 1:
            raise SkyliftError(
                "the ranks hold different weights. Seed torch the same on all before building the model."
            )

    @classmethod
    def from_pretrained(
        cls,
        model: Any,
        *,
        tokenizer: Any = None,
        head: Literal["lm", "score"] | None = None,
        like: "Trainer | None" = None,
        frozen: bool = False,
        text_only: bool = False,
        **options: Any,
    ) -> "Trainer":
        """Load a model by its name or folder, or take a transformers model with its `tokenizer` or processor.

        `options` are the fields and groups of `Config`. In one process, a model object learns in place, in fp32, and
        what is frozen in it stays so; under LoRA or torchrun it is left as it is. `head="score"` gives a reward model
        or a critic, and is the default for a model that is one. `like` shares another trainer's options, layout and
        micro-batch size, as a critic or a teacher needs. A `frozen` one only runs forward, and so keeps its weights
        in the type that it computes in. `text_only` leaves a multimodal model's encoders out.
        """
        named = isinstance(model, str | os.PathLike)
        source = None if named else source_in_memory(model, tokenizer)
        config = cls._config_from(source.base if source else os.fspath(model), options)
        if like:
            config.refuse_changed(["parallel"], "is taken from the trainer given as `like`")
            same: dict[str, Any] = {} if config.model == like.config.model else {"model_config": {}}
            same |= resolve.FOR_A_FROZEN_MODEL if frozen else {}
            config = like.config.updated({"model": config.model, "quant.export": "none", **same}).updated(options)
        with join_job(validated(config))[1].propagate_errors():
            source = source or open_source(config.model, config.model_config)
        if named:
            with_media = structure.is_composite(source.config)
            source = replace(source, with_media=with_media, tokenizer=tokenizer or source.tokenizer)
        source = replace(source, with_media=source.with_media and not text_only)
        method = config.method  # only its meaning for the model applies here
        head = head or ("score" if source.is_scorer or method == "reward" else "lm")
        if source.in_memory and source.is_scorer != (head == "score"):
            raise SkyliftError(f"a {type(model).__name__} does not have that head. Give its name or folder.")
        config = config.updated({"method": "reward"}) if head == "score" else config  # as `skylift convert` reads it
        trainer = cls(config, head=head, from_scratch=method == "pretrain", like=like, frozen=frozen, _source=source)
        if not like or (like._built and not frozen):
            trainer.load()
        return trainer

    def _build(self) -> Engine:
        config, loader, like = self.config, self._loader, self._like
        mesh = like._engine.mesh if like else Mesh(self._world, self._layout, self.device)
        if like:
            tokens = like._engine.budget.tokens  # Building its engine has also chosen its memory.
            chosen = replace(like._memory, tokens=tokens)
        else:
            chosen = fit.choose_memory(self._peak, self._device, mesh, self._reserved_bytes, config.deterministic)
        self._memory, self.config = chosen, replace(config, memory=chosen.options, micro_tokens=chosen.tokens)
        loaded = loader.load(mesh, config.parallel, chosen.options, bool(config.compile))
        self._exported, processor = loaded.exported, self._reading.processor if loader.source.with_media else None
        media = (processor, TowerMemory(loader.meta_model, loader.options, chosen.spare_bytes)) if processor else None
        self._exported.warn_of_unlearnable(self._stop_ids)
        engine = build_engine(self.config, loaded.decoder, loaded.parallel, self._device, media)
        routed = bool(structure.expert_modules(engine.decoder.model)) and engine.decoder.can_share_prefixes
        if config.rl.replay_routing and not like and not routed:
            raise SkyliftError(
                "--rl.replay-routing has no effect here: it needs a mixture of experts that shares prefixes."
            )
        if routed and not like and (self._generates or config.rl.replay_routing):
            engine.routing = Routing(engine.decoder.model, config.rl.replay_routing)
        self._reference = ReferenceWeights(engine, loader, self._fingerprint)
        return engine

    def _unload(self) -> None:
        """Free the weights of a frozen model. They are read again if it is used."""
        for name in ("_exported", "_reference"):
            vars(self).pop(name, None)
        self._built = None
        gc.collect()
        self._device.release_cache()

    @property
    def model(self) -> Any:
        """The transformers model under training, to inspect. It runs only through this trainer."""
        return self._engine.decoder.model

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer, with the chat template that is in use."""
        return self._reading.tokenizer

    def encode(self, row: Any, *, view: View | None = None) -> Sample:
        """Tokenise any row that a data file could hold. A string is a plain text document.

        By default every answer is kept, so a preference pair gives two sequences, the chosen one first.
        """
        view = view or ("scored" if self._loader.options.is_reward else "all")
        if view not in self._encoders:
            self._encoders[view] = RowEncoder(for_rollouts(replace(self._reading, view=view), self.config.rl))
        sample = self._encoders[view].encode(row)
        self._stop_ids = list(dict.fromkeys([*self._stop_ids, *self._encoders[view].stop_ids]))
        return sample

    def load_data(self, rows: Any = None, *, view: View | None = None, **options: Any) -> DataLoader:
        """Like `skylift.load_data`, for this model. `options` such as `batch_size` override the trainer's own."""
        view = view or ("scored" if self._loader.options.is_reward else "all")
        config = validated(self.config.updated({"epochs": None} if "steps" in options else {}).updated(options))
        with self._world.propagate_errors():
            data = _load_data(config, rows, self._loader.source, replace(self._reading, options=config.data, view=view))
        self._stop_ids = list(dict.fromkeys([*self._stop_ids, *data._stop_ids]))
        return data

    def forward_backward(
        self,
        samples: Iterable[Sample],
        loss: LossFunction = cross_entropy,
        *,
        normalize: Normalize = "tokens",
        keep_together: bool = True,
        temperature: float = 1.0,
        teacher: "Trainer | None" = None,
    ) -> Metrics:
        """Add the gradients of `loss` on `samples`, which may be any number: gradient accumulation is automatic.

        `loss` takes the `ModelOutput` of one micro-batch and returns a sum, never a mean, or a dict of sums with
        "loss" among them. Each is divided by `normalize`: the count of supervised "tokens", "sequences" or "samples"
        in the whole call, or a number. Several calls before one `optim_step` need a number.

        `keep_together` keeps each sample's sequences in one micro-batch; a loss that is a plain sum over tokens packs
        better without it. `temperature` divides the logits. `teacher` supplies its logits to `out.map_logits`.
        """
        if self._is_frozen:
            raise SkyliftError("this model was loaded with frozen=True, so it cannot be trained.")
        plan, normalizer = self._prepare(samples, keep_together, normalize)
        if self._engine.neftune:
            self._engine.neftune.step = self.version
        return self._forward_backward(plan, self._objective(loss, normalizer, temperature, teacher), normalize)

    def evaluate(
        self,
        samples: Iterable[Sample],
        loss: LossFunction = cross_entropy,
        *,
        normalize: Normalize = "tokens",
        keep_together: bool = True,
        temperature: float = 1.0,
        teacher: "Trainer | None" = None,
    ) -> Metrics:
        """The metrics of `forward_backward`, with no gradients and no dropout. `Metrics.mean` combines several."""
        plan, normalizer = self._prepare(samples, keep_together, normalize)
        return self._evaluate(plan, self._objective(loss, normalizer, temperature, teacher))

    def logprobs(
        self, samples: Iterable[Sample], *, temperature: float = 1.0, reference: bool = False
    ) -> list[torch.Tensor]:
        """For each sample, the log-probability of each supervised token, with no gradient, on every rank.

        With `reference`, they are those of the weights that training started from, after a resume too.
        """
        return self._per_token(samples, "logprobs", _positive(temperature), reference)

    def top_logprobs(
        self, samples: Iterable[Sample], k: int, *, temperature: float = 1.0
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each sample, the `k` highest log-probabilities at each supervised position, and their tokens."""
        samples = self._checked(samples)
        both = self._engine.top_logprobs([x for sample in samples for x in sample], k, _positive(temperature))
        return [(x[:, :k], x[:, k:].long()) for x in both.split([sample.num_supervised for sample in samples])]

    def scores(self, samples: Iterable[Sample]) -> list[torch.Tensor]:
        """For each sample, the score head's output at each supervised position, with no gradient, on every rank."""
        return self._per_token(samples, "scores", 1.0, False)

    def sample(self, prompts: Iterable[Any], n: int = 1, **options: Any) -> list[list[Episode]]:
        """Generate `n` completions of each prompt with the current weights. Every rank gets all of them.

        A prompt is a row, a string or an encoded prompt. `options` are those of `Sampler.generate`: `max_new_tokens`,
        `temperature`, `top_k`, `top_p`, `stop` and `seed`. Each completion's `sample` is ready to train on.
        """
        return self.submit(lambda x: x.gather(x.generate(prompts, n, **options)), wait=True).result()

    def sample_async(self, prompts: Iterable[Any], n: int = 1, **options: Any) -> "Future[list[list[Episode]]]":
        """`sample` on another thread, from a copy of the present weights. Each completion has their `version`."""
        prompts = list(prompts)
        return self.submit(lambda x: x.gather(x.generate(prompts, n, **options)))

    def submit(self, work: Callable[[Sampler], T], *, wait: bool = False) -> "Future[T]":
        """Run `work` with a `Sampler` for the weights as they are now, so that it can sample, score and sample again.

        Calls run in order on one thread while training goes on. With `wait`, the result is there on return, and no
        copy of the model is needed where the trainer can sample in place.
        """
        if self._loader.options.is_reward:
            raise SkyliftError("a model with a score head cannot generate.")
        if self._service and not (wait or self._service.in_background):
            self.close()
        if not self._service:
            self._resources.callback(setattr, self, "_service", None)
            self._service = SamplerService(
                self, self._resources, in_background=not wait or self.config.rl.staleness > 0
            )
        return self._service.submit(work, wait)

    def _model_fingerprint(self) -> ModelFingerprint:
        return of_language_model(self._loader.source, self._loader.stored, self.config)

    def _checked(self, samples: Iterable[Any]) -> list[Sample]:
        samples, loader = list(samples), self._loader
        if not samples or not all(isinstance(x, tuple) and x and isinstance(x[0], Sequence) for x in samples):
            raise SkyliftError(
                "give a list of samples, at least one: from trainer.encode(row) or a completion's .sample."
            )
        sequences = [sequence for sample in samples for sequence in sample]
        if not loader.source.with_media and any(sequence.media for sequence in sequences):
            raise SkyliftError("a sample has media, and this trainer was loaded for text. Load it with its encoders.")
        if (length := max(map(len, sequences))) > loader.longest:
            if (
                length > (loader.source.positions or length)
                and loader.source.config.model_type in resolve.LEARNED_POSITIONS
            ):
                raise SkyliftError(f"a sequence of {length:,} tokens is beyond this model's positions. Cut it.")
            if reason := loader.why_not_longer(length):
                raise SkyliftError(
                    f"a sequence has {length:,} tokens, and this model is set up for {loader.longest:,}: {reason}. "
                    "Load it with a larger max_length."
                )
            loader.longest = length
        return list(map(Sample, samples))

    def _counts(self, samples: list[Sample]) -> dict[str, int]:
        tokens = sum(sample.num_supervised for sample in samples)
        return {"tokens": tokens, "sequences": sum(map(len, samples)), "samples": len(samples)}

    def _objective(self, loss: LossFunction, normalizer: float, temperature: float, teacher: Any) -> Objective:
        if teacher and teacher._like is not self:
            raise SkyliftError(
                "a teacher runs on the student's layout. Load it with from_pretrained(..., like=student)."
            )
        if teacher:
            if not teacher._shares_tokenizer:
                raise SkyliftError("this teacher has another tokenizer. Let skylift.Teacher align the two by text.")
            teacher._engine.check_can_teach(self._engine)
        return Objective(loss, normalizer, _positive(temperature), teacher and teacher._engine)

    def _per_token(
        self, samples: Iterable[Sample], name: str, temperature: float, reference: bool
    ) -> list[torch.Tensor]:
        samples, engine = self._checked(samples), self._engine
        # The reference routes its tokens for itself, even where the sampler's choice of experts is replayed.
        sequences = [replace(x, routes=None) if reference else x for sample in samples for x in sample]
        with self._reference.in_place() if reference and self.version else nullcontext():
            values = engine.per_token(sequences, name, temperature)
        return list(values.split([sample.num_supervised for sample in samples]))

    def _fetcher(self) -> Callable[[str, torch.dtype], torch.Tensor]:
        """Gathers a tensor on rank 0. Every rank must ask for the same ones, in the same order."""
        world, shards, model = self._world, self._engine.shards, self._exported.model
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        first_names = {parameter: name for name, parameter in model.named_parameters()}

        def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
            if name in buffers:
                return buffers[name].to("cpu", dtype)
            with world.pause_long_task():
                return shards.gather(first_names[model.get_parameter(name)], dtype)

        return fetch

    def _disk_tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        """What an export would hold, for rank 0. Meanwhile the others call `_write_model` without a folder."""
        fetch = self._fetcher()
        return self._exported.on_disk(
            (name, fetch(name, kind)) for name, kind in self._exported.exported("none").items()
        )

    def _write_model(self, folder: Path | None, integers: str) -> None:
        fetch, world = self._fetcher(), self._world
        if folder is None:
            for name, dtype in self._exported.exported(integers).items():
                fetch(name, dtype)
            return
        self._exported.export(folder, self._stop_ids, fetch, world.size, integers)
        if self._reading.processor and self._loader.source.with_media and (self._data or self.config.media.processor):
            self._reading.processor.save(folder)

    def _limit_micro_tokens(self, tokens: int) -> None:
        self._engine.budget, self.config = (
            replace(self._engine.budget, tokens=tokens),
            replace(self.config, micro_tokens=tokens),
        )

    def _wait_for_sampling(self) -> None:
        if self._service:
            self._service.wait()

    def _explain_export(self) -> None:
        self._exported.explain_export(self._stop_ids)


def _positive(temperature: float) -> float:
    if not temperature > 0:
        raise SkyliftError(f"log-probabilities need a temperature above 0, not {temperature!r}.")
    return temperature
