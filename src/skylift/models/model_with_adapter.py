"""The model under training, from its source folder to its export."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from skylift.console import say, warn
from skylift.errors import SkyliftError
from skylift.models import export, hf_compat, load, lora, low_precision, mtp, structure
from skylift.models.export import Tensors
from skylift.models.options import DTYPES, ModelOptions
from skylift.models.overrides import for_training
from skylift.models.rounding import RoundingLoss
from skylift.models.source import ModelSource
from skylift.models.stored_adapter import StoredAdapter
from skylift.models.weights import StoredWeights


def build_meta_model(options: ModelOptions, source: ModelSource) -> Any:
    """The model on the meta device, with no adapter, to plan with."""
    if source.in_memory:
        model = source.in_memory.separate_copy("meta", options.dropout)
    else:
        model = load.build_meta_model(load.model_class(source, options.is_reward, options.mtp_layers), source.config)
    _freeze(model, options, source)
    return model


def _freeze(model: Any, options: ModelOptions, source: ModelSource) -> None:
    """Without media the encoders have nothing to learn from. What the user has frozen in their own model stays so."""
    frozen, part = options.freeze if source.with_media else ("encoder", "projector"), structure.component_of(model)
    for name, parameter in model.named_parameters():
        trainable = parameter.requires_grad if source.in_memory else parameter.is_floating_point()
        trainable &= not options.is_frozen
        parameter.requires_grad_(trainable and (part(name) not in frozen or name == "score.weight"))


def cast_weights(model: Any, dtype: torch.dtype) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not name.endswith(".scales"):  # those of a packed weight
            parameter.data = parameter.data.to(torch.float32 if hf_compat.stays_fp32(model, name) else dtype)


class ModelWithAdapter:
    def __init__(self, options: ModelOptions, source: ModelSource, stored: StoredWeights, base: Any = None) -> None:
        """Loads the whole model into host memory, unless `base` is given, which may be on the meta device."""
        self._options, self._source, self._stored = options, source, stored
        self._adapter: Any = None  # peft's wrapper
        self._frozen: dict[str, torch.Tensor] = {}  # what a stored adapter holds besides the weights that learn
        model = self._load() if base is None else base
        if options.lora.rank:
            mtp.require_stored(model, stored)
        if options.lora.rank and source.adapter:
            adapter = StoredAdapter(model, source, options.is_reward)
            self._adapter, self._frozen = adapter.wrapper, adapter.frozen()
        elif options.lora.rank:
            self._adapter = lora.add(model, options.lora, source.base, options.is_reward, options.seed, options.freeze)
        elif source.adapter:
            rounding = RoundingLoss(options.dtype) if base is None and options.dtype != torch.float32 else None
            model = StoredAdapter(model, source, options.is_reward).merge(rounding)
            if rounding:
                rounding.report("To keep it all, set --precision fp32.")
        if not options.lora.rank:
            _freeze(model, options, source)
        for name, module in model.named_modules():
            if isinstance(module, nn.Dropout) and not (options.dropout or ("lora_" in name and options.lora.dropout)):
                module.p = 0.0
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        self.model = model

    def _load(self) -> Any:
        options, source = self._options, self._source
        kind = load.model_class(source, options.is_reward, options.mtp_layers)
        config = for_training(source.config, options.dropout)
        if not self._stored:
            return load.from_random(kind, config, options.seed)
        return load.from_stored(kind, config, source, self._stored, options.base_dtype, options.seed)

    def _new_stops(self, stop_ids: list[int]) -> list[int]:
        return [stop for stop in stop_ids if stop not in self._source.stop_ids()]

    def warn_of_unlearnable(self, stop_ids: list[int]) -> None:
        if not self._adapter:
            return
        if idle := lora.without_gradient(self.model, self._source.with_media):
            name, reason = next(iter(idle.items()))
            path = hf_compat.strip_peft_wrappers(name).partition(".lora_")[0]
            if len(idle) == sum(x.requires_grad for x in self.model.parameters()):
                raise SkyliftError(
                    f"the adapter has only layers that cannot learn, such as {path}: {reason}. "
                    "Name others in --lora.targets."
                )
            warn(f"the adapter on {path} and the like will not learn: {reason}. Leave it out of --lora.targets.")
        # A base model has never been taught to say the end-of-turn token, and a frozen head leaves it so.
        new = [] if self._options.is_reward else self._new_stops(stop_ids)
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
        return export.export_dtypes(self.model, self._stored, self._export_dtype()) | exact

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
        tensors = ((name, fetch(name, dtype)) for name, dtype in self.exported(integers).items())
        with export.writing(folder):
            if self._adapter:
                export.save_adapter(folder, self._adapter, source, dict(tensors), self._frozen)
            else:
                self._export_whole(folder, tensors, ranks, integers)
            export.save_companions(folder, source, None if self._options.is_reward else stop_ids)
        export.name_left_out(folder, source)
        if self._adapter and source.overrides:
            warn("an adapter has no config of its own: outside Skylift, apply --model-config to its model again.")

    def _export_whole(self, folder: Path, tensors: Tensors, ranks: int, integers: str) -> None:
        source = self._source
        dtype = self._export_dtype()
        scheme = low_precision.integer_scheme(self.model, integers) if integers != "none" else None
        export.save_config(
            folder,
            self.model,
            mtp.with_mtp_layer_count(self.model, source, self._stored),
            dtype,
            self._options.is_reward,
            scheme,
        )
        share = sum(x.numel() for x in self.model.parameters()) * dtype.itemsize // ranks
        export.save_shards(folder, self.on_disk(tensors, integers), share if ranks > 1 else None)

    def on_disk(self, tensors: Tensors, integers: str = "none") -> Tensors:
        """The tensors that `exported` lists, in the names and shapes of the model's files."""
        dtype, named = self._export_dtype(), mtp.as_published(self.model, tensors, self._stored)
        pack = partial(low_precision.packed, kind=integers, dtype=dtype) if integers != "none" else None
        return export.disk_tensors(self.model, named, self._source, self._stored, dtype, self._to_round(integers), pack)

    def disk_shapes(self) -> Tensors:
        """`on_disk` without the values."""
        state, wanted = self.model.state_dict(), self.exported("none").items()
        return self.on_disk((name, torch.empty(state[name].shape, dtype=kind, device="meta")) for name, kind in wanted)

    def explain_export(self, stop_ids: list[int]) -> None:
        if self._adapter and self._source.base_vocab_size:
            size = self._source.text_config.vocab_size
            say(f"Outside Skylift, call resize_token_embeddings({size}) on the model before loading this adapter.")
        if self._adapter and self._options.is_reward:
            needs = f"num_labels=1, pad_token_id={self._source.tokenizer.pad_token_id}"
            say(f"An adapter has no config of its own: load this one in transformers with {needs}.")
        elif self._adapter and self._new_stops(stop_ids):
            say(
                "transformers takes an adapter's generation config from its base model, which does not stop at the "
                f"end of a turn. Pass eos_token_id={stop_ids} to generate()."
            )

    def _export_dtype(self) -> torch.dtype:
        if self._options.export_dtype != "auto":
            return DTYPES[self._options.export_dtype]
        published = self._source.config.dtype
        return published if self._options.precision != "fp32" and published in DTYPES.values() else torch.float32
