"""Bringing the model onto the devices: whole for one process, or only each rank's part of it for several."""

from dataclasses import dataclass
from typing import Any

from skylift.config import Config
from skylift.devices import Device
from skylift.distributed import parallelize
from skylift.distributed.layout import Layout
from skylift.distributed.limits import LayoutRules
from skylift.distributed.mesh import Mesh
from skylift.distributed.world import World
from skylift.errors import SkyliftError
from skylift.models import hf_compat, load, low_precision, replacements, support
from skylift.models.decoder import Decoder
from skylift.models.initial_weights import InitialWeights
from skylift.models.model_with_adapter import DTYPES, ModelWithAdapter, base_dtype
from skylift.models.overrides import for_training
from skylift.models.source import ModelSource
from skylift.models.support import ModelTraits
from skylift.models.towers import Towers
from skylift.models.weights import StoredWeights


@dataclass(frozen=True)
class Placed:
    trainee: ModelWithAdapter  # on several ranks, an outline of the whole model, to export by
    decoder: Decoder
    divided: parallelize.ParallelModel


class Placement:
    def __init__(
        self, config: Config, source: ModelSource, meta_model: Any, longest: int, device: Device, ranks: int
    ) -> None:
        """Finds the layout, or refuses it. No weight is read."""
        self._config, self._source, self._longest, self._device = config, source, longest, device
        self._scorer, self._dtype = config.method == "reward", DTYPES[config.precision]
        self._traits = ModelTraits(support.packing_ruled_out(source.text_config, longest))
        if ranks > 1:
            self._traits = self._probe(
                load.probe_model(meta_model, for_training(source.config, config.dropout), device)
            )
        self.layout: Layout = LayoutRules(meta_model, self._traits, self._scorer).layout(config.parallel, ranks)
        if config.memory.batches_per_gather > 1 and (self.layout.shards == 1 or self._traits.no_packing_reason):
            reason = self._traits.no_packing_reason or "no weights are gathered without several data-parallel ranks"
            raise SkyliftError(f"--memory.batches-per-gather has no effect here: {reason}.")

    def _probe(self, model: Any) -> ModelTraits:
        dropout = self._config.dropout or self._config.lora.dropout > 0
        replacements.use_grouped_experts(model, self._device.torch_device, self._dtype, quiet=True)
        return support.probe(model, self._source.text_config, self._device, self._longest, self._scorer, dropout)

    def mesh(self, world: World) -> Mesh:
        return Mesh(world, self.layout, self._device.torch_device)

    def load(self, config: Config, stored: StoredWeights, mesh: Mesh, frozen: bool = False) -> Placed:
        """`config` now has its memory options decided. A `frozen` model only runs, and has no master weights."""
        source = self._source
        if mesh.world.size == 1:
            trainee = ModelWithAdapter(config, source, stored)
            low_precision.shrink_base(trainee.model, config)
            for name, parameter in trainee.model.named_parameters() if frozen else ():
                if parameter.is_floating_point() and not load.stays_fp32(trainee.model, name):
                    parameter.data = parameter.data.to(self._dtype)
            decoder = self._decoder(config, trainee.model, self._probe(trainee.model.to(mesh.device)))
            return Placed(trainee, decoder, parallelize.single_device(decoder, mesh, config))
        with mesh.world.propagate_errors():
            origin = InitialWeights(config, source, stored, base_dtype(config))
            trainee, working = (ModelWithAdapter(config, source, stored, origin.meta_model()) for _ in range(2))
        decoder, divided = self.divided(config, working.model, mesh)
        with mesh.world.propagate_errors():
            parallelize.load_shards(working.model, divided, origin)
        return Placed(trainee, decoder, divided)

    def divided(self, config: Config, meta_model: Any, mesh: Mesh) -> tuple[Decoder, parallelize.ParallelModel]:
        low_precision.shrink_base(meta_model, config)
        decoder = self._decoder(config, meta_model, self._traits)
        return decoder, parallelize.parallelize(decoder, mesh, config)

    def _decoder(self, config: Config, model: Any, traits: ModelTraits) -> Decoder:
        decoder, device = Decoder(model, traits, self._scorer), self._device.torch_device
        replacements.use_grouped_experts(model, device, self._dtype)
        replacements.use_fast_modules(model, device, self._dtype, not traits.no_packing_reason, config.memory.mlp_chunk)
        low_precision.convert(model, config, self._device)
        if decoder.body is not hf_compat.headless(model) and not traits.own_head:
            decoder.towers = Towers(model)
        elif self._source.with_media:
            raise SkyliftError(f"Skylift cannot take this {model.config.model_type} model's towers apart. Use text.")
        return decoder
