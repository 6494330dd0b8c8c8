"""The model under training, from its source folder to its export."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skylift.config import Config
from skylift.console import say, warn
from skylift.models import export, hf_compat, load, lora, low_precision, mtp
from skylift.models.overrides import for_training
from skylift.models.source import ModelSource
from skylift.models.weights import StoredWeights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def base_dtype(config: Config) -> torch.dtype:
    """Frozen weights need no master copy."""
    return DTYPES[config.precision] if config.lora.rank else torch.float32


def freeze(model: Any, config: Config, source: ModelSource) -> None:
    """Towers that are shown nothing have nothing to learn from."""
    parts, part = config.media.freeze if source.with_media else ("encoder", "projector"), hf_compat.part_of(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.is_floating_point() and (part(name) not in parts or name == "score.weight"))


class ModelWithAdapter:
    def __init__(self, config: Config, source: ModelSource, stored: StoredWeights, meta_model: Any = None) -> None:
        """The whole model, on the host. Given the `outline` of the base model, it stays on the meta device."""
        self._config, self._source, self._stored = config, source, stored
        self.scorer = config.method == "reward"
        self._adapter: Any = None  # peft's wrapper
        kind = load.model_class(source, self.scorer, config.mtp.layers)
        model_config = for_training(source.config, config.dropout)
        if meta_model is not None:
            model = meta_model
        elif not stored:
            model = load.from_random(kind, model_config, config.seed)
        else:
            model = load.from_stored(kind, model_config, source, stored, base_dtype(config), config.seed)
        if config.lora.rank and source.adapter:
            self._adapter = lora.resume(model, source.adapter, source.base, self.scorer)
        elif config.lora.rank:
            self._adapter = lora.add(model, config.lora, source.base, self.scorer, config.seed, config.media.freeze)
        elif source.adapter:
            model = lora.merge(model, source.adapter, self.scorer)
        if not config.lora.rank:
            freeze(model, config, source)
        for name, module in model.named_modules():
            if isinstance(module, nn.Dropout) and not config.dropout and not ("lora_" in name and config.lora.dropout):
                module.p = 0.0
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        self.model = model

    def _new_stops(self, stop_ids: list[int]) -> list[int]:
        return [stop for stop in stop_ids if stop not in self._source.stop_ids()]

    def warn_of_unlearnable(self, stop_ids: list[int]) -> None:
        """A base model has never been taught to say the end-of-turn token, and a frozen head leaves it so."""
        if not self._adapter or self.scorer:
            return
        new = self._new_stops(stop_ids)
        if new and not any(x.requires_grad for x in self.model.get_output_embeddings().parameters()):
            token = self._source.tokenizer.convert_ids_to_tokens(new[0])
            warn(
                f"turns end with {token}, which this model was not made to stop at, and LoRA leaves its head frozen: "
                "it may never learn to stop. Add --lora.full lm_head, or start from the instruct model."
            )

    def exported(self, integers: str) -> dict[str, torch.dtype]:
        """The tensors that `export` will fetch, in its order, and in which type."""
        if self._adapter:
            return {name: x.dtype for name, x in self.model.named_parameters() if x.requires_grad}
        # Rounded from the master weights, as quantisation-aware training rounds them.
        exact = dict.fromkeys(self._to_round(integers), torch.float32)
        return export.wanted(self.model, self._stored, self._export_dtype()) | exact

    def _to_round(self, integers: str) -> list[str]:
        layers = low_precision.linears(self.model, low_precision.GROUP) if integers != "none" else {}
        return [f"{path}.weight" for path in layers]

    def export(
        self,
        folder: Path,
        stop_ids: list[int],
        fetch: Callable[[str, torch.dtype], torch.Tensor],
        ranks: int,
        integers: str,
    ) -> None:
        source = self._source
        export.save_tokenizer(folder, source, None if self.scorer else stop_ids)
        export.copy_processor(folder, source)
        tensors = ((name, fetch(name, dtype)) for name, dtype in self.exported(integers).items())
        if self._adapter:
            export.save_adapter(folder, self._adapter, source, dict(tensors))
            if source.overrides:
                warn("an adapter has no config of its own: outside Skylift, apply --model-config to its model again.")
            return
        dtype = self._export_dtype()
        scheme = low_precision.integer_scheme(self.model, integers) if integers != "none" else None
        export.save_config(
            folder, self.model, mtp.declared(self.model, source, self._stored), dtype, self.scorer, scheme
        )
        share = sum(x.numel() for x in self.model.parameters()) * dtype.itemsize // ranks
        pack = partial(low_precision.packed, kind=integers, dtype=dtype) if scheme else None
        named = mtp.with_copies(self.model, tensors, self._stored)
        on_disk = export.disk_tensors(self.model, named, source, self._stored, dtype, self._to_round(integers), pack)
        export.save_shards(folder, on_disk, share if ranks > 1 else None)

    def explain_export(self, stop_ids: list[int]) -> None:
        if self._adapter and self.scorer:
            needs = f"num_labels=1, pad_token_id={self._source.tokenizer.pad_token_id}"
            say(f"An adapter has no config of its own: load this one in transformers with {needs}.")
        elif self._adapter and self._new_stops(stop_ids):
            say(
                "transformers takes an adapter's generation config from its base model, which does not stop at the "
                f"end of a turn. Pass eos_token_id={stop_ids} to generate()."
            )

    def _export_dtype(self) -> torch.dtype:
        if self._config.export_dtype != "auto":
            return DTYPES[self._config.export_dtype]
        published = self._source.config.dtype
        return published if self._config.precision != "fp32" and published in DTYPES.values() else torch.float32
