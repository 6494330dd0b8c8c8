"""The starting value of any region of any weight, for a rank that never builds the whole model, and for a reference.

The values are those that one process gets: stored ones, those of an adapter, and random ones drawn by name.
"""

import copy
import re
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from skylift.errors import SkyliftError
from skylift.models import hf_compat, load, lora, mtp, structure, vocabulary
from skylift.models.model_with_adapter import cast_weights
from skylift.models.options import ModelOptions
from skylift.models.overrides import for_training
from skylift.models.source import ModelSource
from skylift.models.stored_adapter import StoredAdapter
from skylift.models.stored_names import StoredModel
from skylift.models.weights import StoredWeights
from skylift.ops import nf4, packed
from skylift.region import Region, even_spans


class InitialWeights:
    def __init__(self, options: ModelOptions, source: ModelSource, stored: StoredWeights, dtype: torch.dtype) -> None:
        self._seed, self._source, self._is_reward, self._dtype = options.seed, source, options.is_reward, dtype
        self._is_nf4 = options.quant.base == "nf4"
        self._resized: set[str] = set()  # the tensors that are stored with another vocabulary size
        if source.in_memory:
            self._model = model = source.in_memory.separate_copy("meta", options.dropout)
            cast_weights(model, dtype)
            self._files: Any = source.in_memory
            self._stored_names = {name: name for name in source.in_memory.state}
        else:
            kind = load.model_class(source, self._is_reward, options.mtp_layers)
            model_config = load.config_for_class(kind, for_training(source.config, options.dropout))
            load.dequantisation_options(source, stored)
            self._model = model = load.build_meta_model(kind, model_config, dtype)
            self._files = StoredModel(model, stored)
            self._stored_names = self._find_stored_names() if stored else {}
        if stored:
            missing = model.state_dict().keys() - self._stored_names.keys()
            load.check_missing(missing - mtp.absent_layer_tensors(model, missing), source)
        self._drawn: tuple[str | None, dict[str, torch.Tensor]] = None, {}
        self._adapted: Any = self.meta_model() if source.adapter else None
        self._merges = bool(source.adapter and not options.lora.rank)
        self._from_adapter: dict[str, torch.Tensor] = {}
        self._lora_init: Any = None
        if source.adapter:
            adapter = StoredAdapter(self._adapted, source, self._is_reward)
            self._from_adapter, self._lora_init = (
                adapter.tensors,
                adapter.wrapper.peft_config["default"].init_lora_weights,
            )
        # A merged model has the modules that the adapter saves whole under their plain names.
        whole = (name for name in self._from_adapter if self._merges and ".modules_to_save." in name)
        self._saved_whole = {hf_compat.strip_peft_wrappers(name): name for name in whole}

    def meta_model(self) -> Any:
        """A new copy of the model, with no memory behind its tensors and no adapter."""
        return copy.deepcopy(self._model)

    def _find_stored_names(self) -> dict[str, str]:
        """For each tensor that is stored, the name under which it is. A tie ends if its two tensors differ."""
        found: dict[str, str] = {}
        tied: dict[int, list[str]] = {}
        state = self._model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            tied.setdefault(id(tensor), []).append(name)
            if name in self._files:
                shape = self._files.shape(name)
                if shape[:1] == (self._source.base_vocab_size,) and len(tensor) == self._source.text_config.vocab_size:
                    shape = (len(tensor), *shape[1:])
                    self._resized.add(name)
                load.check_shape(name, shape, tensor.shape, self._source)
        for names in tied.values():
            stored = [name for name in names if name in self._files]
            found |= dict.fromkeys(names, stored[0]) if stored else {}
            for name in stored[1:]:
                if self._differ(stored[0], name, self._files.shape(name)):
                    path, _, leaf = name.rpartition(".")
                    setattr(self._model.get_submodule(path), leaf, nn.Parameter(torch.empty_like(state[name])))
                    found[name] = name
        return found

    def _differ(self, first: str, second: str, shape: tuple[int, ...]) -> bool:
        chunks = (Region.whole(shape).narrowed(0, [rows]) for rows in even_spans(shape[0], min(shape[0], 16)))
        return any(not torch.equal(self._files.read(first, chunk), self._files.read(second, chunk)) for chunk in chunks)

    def read(self, name: str, region: Region) -> torch.Tensor:
        """`name` is as in the model under training, with whatever peft has added to it."""
        path, _, leaf = name.rpartition(".")
        if leaf in packed.PARTS:
            return self._packed(path if len(region.shape) == 3 else f"{path}.weight", region, leaf)
        if name in self._saved_whole:
            return self._unmerged(self._saved_whole[name], region)
        if self._merges and (layer := hf_compat.mergeable_layer(self._adapted.get_submodule(path))):
            path = next(full for full, x in self._adapted.get_submodule(path).named_modules(prefix=path) if x is layer)
            layer = copy.deepcopy(layer).to_empty(device="cpu")
            for inner, tensor in layer.named_parameters():
                tensor.data.copy_(self._unmerged(f"{path}.{inner}", Region.whole(tensor.shape)))
            while hasattr(layer, "base_layer"):
                layer.merge()
                layer = layer.base_layer
            return region.take(getattr(layer, leaf).detach())
        return self._unmerged(name, region)

    def _packed(self, name: str, region: Region, part: str) -> torch.Tensor:
        """A region of one part of a packed weight. No layout divides its rows."""
        plain = hf_compat.strip_peft_wrappers(name)
        if not self._is_nf4:
            return self._files.read(self._stored_names[plain], region, part)
        shape = tuple(self._model.get_parameter(plain).shape)
        rows = self._unmerged(name, Region(shape, (*region.spans[:-1], (range(shape[-1]),))))
        return nf4.quantise(rows.to(self._dtype))[part]

    def integer_format(self, name: str) -> packed.IntegerFormat | None:
        return self._files.integer_format(self._stored_names[name]) if name in self._stored_names else None

    @torch.no_grad()
    def fill(self, model: Any) -> None:
        """Give a whole meta model its values in host memory, a tensor at a time."""
        for name, parameter in model.named_parameters():
            load.materialise(parameter, torch.device("cpu"))
            parameter.copy_(self.read(name, Region.whole(parameter.shape)))
        self.fill_buffers(model, torch.device("cpu"))

    def fill_buffers(self, model: Any, device: torch.device) -> None:
        for name, value in self.buffers(model).items():
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, value.to(device))

    def before_merging(self, name: str) -> torch.Tensor | None:
        """The full model's own value of a tensor that merging the adapter changes."""
        if name not in self._stored_names:
            return None
        if name in self._saved_whole or hf_compat.mergeable_layer(self._adapted.get_submodule(name.rpartition(".")[0])):
            return self._base(name, Region.whole(attrgetter(name)(self._model).shape))
        return None

    def _unmerged(self, name: str, region: Region) -> torch.Tensor:
        if name in self._from_adapter:
            return region.take(self._from_adapter[name])
        if lora.MAGNITUDE in name:
            path = hf_compat.strip_peft_wrappers(name.partition(lora.MAGNITUDE)[0])
            layer = self._model.get_submodule(path)
            weight = self._base(f"{path}.weight", Region.whole(layer.weight.shape))
            return region.take(lora.initial_magnitude(layer, weight.to(self._dtype)))
        if ".lora_" in name:
            return region.take(lora.initial_value(name, region.shape, self._seed))
        plain = hf_compat.strip_peft_wrappers(name)
        if hf_compat.starts_from_weight(self._lora_init) and name.endswith(".base_layer.weight"):
            layer = self._adapted.get_submodule(name.removesuffix(".base_layer.weight"))
            if getattr(layer, "lora_A", None):  # An embedding has its factors elsewhere, and keeps its weight.
                layer = copy.deepcopy(layer).to_empty(device="cpu")
                layer.base_layer.weight.data.copy_(self._base(plain, Region.whole(region.shape)))
                hf_compat.subtract_initial_adapter(layer, self._lora_init)
                return region.take(layer.base_layer.weight.detach())
        return self._base(plain, region)

    def _base(self, name: str, region: Region) -> torch.Tensor:
        if name not in self._stored_names:
            return region.take(self._draw(name))
        if (stored := self._stored_names[name]) in self._resized:
            table = self._files.read(stored, Region.whole(self._files.shape(stored)))
            return region.take(vocabulary.resized(table.to(self._dtype), region.shape[0]))
        return self._files.read(stored, region)

    def _draw(self, name: str) -> torch.Tensor:
        """A family's rule may span modules, so a whole block is drawn at a time, or all that lies outside them."""
        path, blocks = structure.block_list(self._model)
        prefix = match.group() if (match := re.match(rf"{re.escape(path)}\.\d+\.", name)) else ""
        if self._drawn[0] != prefix:
            self._drawn = None, {}
            part = self._model.get_submodule(prefix[:-1])
            part = copy.deepcopy(part, {} if prefix else {id(blocks): nn.ModuleList()})
            for tensor in [*part.parameters(), *part.buffers()]:
                load.materialise(tensor, torch.device("cpu"))
            load.initialise(part, self._seed, prefix=prefix, owner=structure.body(self._model))
            self._drawn = prefix, {prefix + inner: tensor for inner, tensor in part.state_dict().items()}
        return self._drawn[1][name]

    def buffers(self, model: Any) -> dict[str, torch.Tensor]:
        """Every buffer of `model`. The meta device forgets those that are not stored, such as RoPE's frequencies."""
        if self._source.in_memory:
            own = self._source.in_memory.model.get_buffer
            return {
                x: own(hf_compat.strip_peft_wrappers(x)).clone() for x, _ in model.named_buffers(remove_duplicate=False)
            }
        blank = self.meta_model()
        for buffer in blank.buffers():
            load.materialise(buffer, torch.device("cpu"))
            buffer.fill_(torch.nan if buffer.is_floating_point() else 0)
        computed = dict(blank.named_buffers(remove_duplicate=False))
        load.initialise(blank, self._seed, only=set(computed))
        self._drawn = None, {}
        result = {}
        for name, buffer in model.named_buffers(remove_duplicate=False):
            plain = hf_compat.strip_peft_wrappers(name)
            whole = Region.whole(buffer.shape)
            if (saved := self._saved_whole.get(name, name)) in self._from_adapter:
                value = self._from_adapter[saved]
            elif plain in self._stored_names:
                value = self._files.read(self._stored_names[plain], whole)
            elif ".trainable_tokens_" in name:  # peft keeps the rows that it replaces only to undo a merge.
                value = torch.zeros(buffer.shape)
            else:
                value = blank.get_buffer(plain)
            if value.isnan().any():
                raise SkyliftError(f"transformers cannot compute {plain} again, so this model cannot be sharded.")
            result[name] = value.to(buffer.dtype, copy=True)
        return result
