"""Bringing a model onto the devices: whole for one process, or only each rank's shards of it for several."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from skylift.config import MemoryConfig, ParallelConfig
from skylift.data.read_options import ReadOptions
from skylift.devices import Device
from skylift.distributed import inference, parallelize
from skylift.distributed.collectives import Axis
from skylift.distributed.layout import Layout
from skylift.distributed.layout_rules import LayoutRules
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.errors import SkyliftError
from skylift.models import load, lora, low_precision, replacements, structure, support
from skylift.models.decoder import Decoder
from skylift.models.initial_weights import InitialWeights
from skylift.models.media_encoders import MediaEncoders
from skylift.models.model_with_adapter import ModelWithAdapter, build_meta_model, cast_weights
from skylift.models.options import ModelOptions
from skylift.models.overrides import for_training
from skylift.models.source import ModelSource
from skylift.models.support import ModelCapabilities
from skylift.models.weights import StoredWeights
from skylift.sampling.local import LocalSampler


@contextmanager
def preserved_random_state(device: Device) -> Iterator[None]:
    """Building a model reseeds torch, which must not change what dropout draws afterwards."""
    on_host, on_device = torch.get_rng_state(), device.random_state()
    try:
        yield
    finally:
        torch.set_rng_state(on_host)
        device.set_random_state(on_device)


@dataclass(frozen=True)
class LoadedModel:
    exported: ModelWithAdapter  # on several ranks, a meta model of the whole, which says what an export holds
    decoder: Decoder
    parallel: parallelize.ParallelModel


class ModelLoader:
    """Making one reads no weights, so everything can be checked and planned on its meta model first."""

    def __init__(self, options: ModelOptions, source: ModelSource, longest: int, device: Device) -> None:
        """`longest` is the length up to which the model's fast path has to be exact."""
        self.options, self.source, self.longest, self._device = options, source, longest, device
        self.meta_model = build_meta_model(options, source)
        self._capabilities = ModelCapabilities(support.no_packing_reason_from_config(source.text_config, longest))

    @cached_property
    def stored(self) -> StoredWeights:
        return StoredWeights(self.source, self.options.allow_pickle)

    def layout(self, parallel: ParallelConfig, memory: MemoryConfig, ranks: int) -> Layout:
        """Fails if this model cannot be run so. It must be called before `load` on several ranks."""
        if ranks > 1:
            self._capabilities = self._probe(self._probe_model())
        layout = LayoutRules(self.meta_model, self._capabilities, self.options.is_reward).layout(parallel, ranks)
        adapter = self.source.adapter if self.options.lora.rank else None
        if layout.tp > 1 and adapter and lora.stored_options(adapter).get("trainable_token_indices"):
            raise SkyliftError(f"--parallel.tp cannot divide the trainable tokens of {adapter}. Leave it out.")
        if memory.batches_per_gather > 1 and (layout.shards == 1 or self._capabilities.no_packing_reason):
            reason = (
                self._capabilities.no_packing_reason or "no weights are gathered without several data-parallel ranks"
            )
            raise SkyliftError(f"--memory.batches-per-gather has no effect here: {reason}.")
        return layout

    def why_not_longer(self, length: int) -> str | None:
        """Why the path that was chosen for `longest` tokens would be wrong for `length`, if it would."""
        text, lengths = self.source.text_config, (self.longest, length)
        before, after = (support.no_packing_reason_from_config(text, each) for each in lengths)
        if lengths[0] <= (getattr(text, "sliding_window", None) or 0) < lengths[1] and not after:
            with preserved_random_state(self._device):
                model = self._probe_model()
                before, after = (self._probe(model, each).no_packing_reason for each in lengths)
        return None if before else after

    def _probe_model(self) -> Any:
        return load.build_probe_model(
            self.meta_model, for_training(self.source.config, self.options.dropout), self._device
        )

    def _probe(self, model: Any, length: int | None = None) -> ModelCapabilities:
        options, text = self.options, self.source.text_config
        replacements.use_grouped_experts(model, self._device.torch_device, options.dtype, quiet=True)
        return support.probe(model, text, self._device, length or self.longest, options.is_reward, options.any_dropout)

    def initial_weights(self) -> InitialWeights:
        return InitialWeights(self.options, self.source, self.stored, self.options.base_dtype)

    def load(self, mesh: Mesh, parallel: ParallelConfig, memory: MemoryConfig, compiled: bool = False) -> LoadedModel:
        if mesh.world.size == 1:
            return self._load_whole(mesh, memory, frozen=False, compiled=compiled)
        with mesh.world.propagate_errors():
            initial = self.initial_weights()
            exported, working = (self._with_adapter(initial.meta_model()) for _ in range(2))
            low_precision.shrink_base(working.model, self.options, initial.integer_format)
        decoder, sharded = self.parallelized(working.model, mesh, parallel, memory, compiled)
        with mesh.world.propagate_errors():
            parallelize.load_shards(working.model, sharded, initial)
        return LoadedModel(exported, decoder, sharded)

    def parallelized(
        self, meta_model: Any, mesh: Mesh, parallel: ParallelConfig, memory: MemoryConfig, compiled: bool = False
    ) -> tuple[Decoder, parallelize.ParallelModel]:
        decoder = self._decoder(meta_model, self._capabilities, memory)
        return decoder, parallelize.parallelize(
            decoder, mesh, parallel, memory, self.options.dtype, self.options.is_reward, compiled
        )

    def load_replica(self, longest: int | None = None) -> Decoder:
        """A whole copy on this rank that only runs forward, in the type that it computes in."""
        options = replace(self.options, precision=self.options.precision.replace("fp8", "bf16"))
        with preserved_random_state(self._device):
            same = options == self.options and longest is None
            loader = self if same else ModelLoader(options, self.source, longest or self.longest, self._device)
            return loader._load_whole(Mesh(World(), Layout(), self._device.torch_device), MemoryConfig(), True).decoder

    def check_generator(self, tp: int, ranks: int) -> None:
        """Fail unless a replica can be divided over `tp` of the job's `ranks`. It must be called after `layout`."""
        if ranks % tp:
            raise SkyliftError(f"--rl.tp {tp} does not divide the {ranks} process{'es' * (ranks > 1)} of this job.")
        rules = LayoutRules(self.meta_model, self._capabilities, False)
        if reason := self._capabilities.no_packing_reason or rules.why_not_generator(tp):
            raise SkyliftError(
                f"--rl.tp {tp} cannot be used with this {self.source.config.model_type} model: {reason}."
            )

    def load_sharded_replica(self, axis: Axis) -> inference.ShardedModel:
        """Like `load_replica`, but only this rank's part of a copy that the ranks of `axis` hold together."""
        options = replace(self.options, precision=self.options.precision.replace("fp8", "bf16"))
        with preserved_random_state(self._device):
            loader = ModelLoader(options, self.source, self.longest, self._device)
            initial = loader.initial_weights()
            cast_weights(model := loader._with_adapter(initial.meta_model()).model, options.dtype)
            sharded = inference.shard_for_generation(loader._decoder(model, self._capabilities, MemoryConfig()), axis)
            inference.load_for_generation(sharded, axis, initial, self._device.torch_device)
        return sharded

    def _with_adapter(self, base: Any) -> ModelWithAdapter:
        return ModelWithAdapter(self.options, self.source, self.stored, base)

    def _load_whole(self, mesh: Mesh, memory: MemoryConfig, frozen: bool, compiled: bool = False) -> LoadedModel:
        options, own, base = self.options, self.source.in_memory, None
        if own:
            in_place = not (frozen or options.lora.rank)
            base = (
                own.shared_copy(mesh.device, options.dropout) if in_place else own.separate_copy("cpu", options.dropout)
            )
            cast_weights(base, options.base_dtype)
        if own or options.quant.base == "none":
            whole = self._with_adapter(base)
            low_precision.shrink_base(whole.model, options, lambda _: None)
        else:  # Not even the host ever holds the weights in 16 bits.
            initial = self.initial_weights()
            whole = self._with_adapter(initial.meta_model())
            low_precision.shrink_base(whole.model, options, initial.integer_format)
            initial.fill(whole.model)
        if frozen:
            cast_weights(whole.model, options.dtype)
        decoder = self._decoder(whole.model, self._probe(whole.model.to(mesh.device)), memory)
        return LoadedModel(whole, decoder, parallelize.single_device(decoder, mesh, memory, compiled))

    def _decoder(self, model: Any, capabilities: ModelCapabilities, memory: MemoryConfig) -> Decoder:
        decoder, device, dtype = (
            Decoder(model, capabilities, self.options.is_reward),
            self._device.torch_device,
            self.options.dtype,
        )
        replacements.use_fast_modules(model, device, dtype, not capabilities.no_packing_reason, memory.mlp_chunk)
        low_precision.convert(model, self.options, self._device)
        replacements.use_grouped_experts(model, device, dtype)
        if decoder.body is not structure.without_head(model) and not capabilities.custom_head:
            decoder.media_encoders = MediaEncoders(model, capabilities.no_packing_reason)
        elif self.source.with_media:
            raise SkyliftError(f"Skylift cannot run this {model.config.model_type} model's encoders. Train it on text.")
        return decoder


def load_sampler(options: ModelOptions, source: ModelSource, reading: ReadOptions, device: Device) -> LocalSampler:
    """A whole model that only generates."""
    loader = ModelLoader(options, source, reading.max_length, device)
    loader.stored.required()
    return LocalSampler(loader.load_replica(), source.tokenizer, reading.processor, device, options.dtype, graphs=True)
