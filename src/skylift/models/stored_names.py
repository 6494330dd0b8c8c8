"""Reading a shard of a model's tensor from a checkpoint that names or stacks it differently, by transformers' rules."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from skylift.models import hf_compat, mtp
from skylift.models.weights import StoredWeights
from skylift.ops.packed import IntegerFormat
from skylift.region import Region


@dataclass
class _Conversion:
    """How one of the model's tensors is made from stored ones. Without a `converter` it is only renamed."""

    target: str
    converter: Any = None
    sources: dict[str | None, list[str]] = field(default_factory=dict)  # stored names, by the converter's pattern

    @property
    def stacks_experts(self) -> bool:
        """Whether expert e of the result comes only from each pattern's e-th tensor, and so can be read alone."""
        first, *rest = self.converter.operations
        stacks = type(first) is hf_compat.MergeModulelist and first.dim == 0
        return stacks and all(type(step) is hf_compat.Concatenate and step.dim > 0 for step in rest)


class StoredModel:
    def __init__(self, model: Any, stored: StoredWeights) -> None:
        """`model` may be a meta model. The conversions that an export has to undo are recorded on it."""
        self._model, self._stored = model, stored
        self._by_name: dict[str, _Conversion] = {}
        mapping = hf_compat.get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, hf_compat.WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, hf_compat.WeightConverter)]
        state = model.state_dict()

        def add(name: str, key: str) -> None:
            target, pattern = hf_compat.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if target not in state and key in state:
                target, pattern = key, None
            if target in state:
                converter = next((x for x in converters if pattern in x.source_patterns), None)
                conversion = self._by_name.setdefault(target, _Conversion(target, converter))
                conversion.sources.setdefault(pattern, []).append(name)
                for sibling in converter.target_patterns[1:] if converter else ():
                    self._by_name[target.replace(converter.target_patterns[0], sibling)] = conversion  # type: ignore[union-attr]

        names = sorted(stored.plain_names(), key=hf_compat.dot_natural_key)
        apart = mtp.names_in_model(model, names)
        for name in (name for name in names if name not in apart):
            add(name, name)
        if stored:
            hf_compat.set_weight_conversions(model, [entry for entry in mapping if entry.was_used()])
        for name, key in apart.items():  # Their experts may be stored in another way than those of the model.
            add(name, key)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def shape(self, name: str) -> tuple[int, ...]:
        conversion = self._by_name[name]
        if not conversion.converter:
            return self._stored.shape(conversion.sources[None][0])
        if conversion.stacks_experts:
            first = self._converted(name, self._meta_tensor, [0])
            return min(map(len, conversion.sources.values())), *first.shape[1:]
        return tuple(self._converted(name, self._meta_tensor).shape)

    def integer_format(self, name: str) -> IntegerFormat | None:
        """The form in which `read` can give this weight packed, if there is one."""
        conversion, integers = self._by_name.get(name), self._stored.integers
        if not conversion or (conversion.converter and not conversion.stacks_experts):
            return None
        keys = [key for keys in conversion.sources.values() for key in keys]
        if not all(key in integers for key in keys):
            return None
        # The experts of one layer are taken to be alike. Reading would fail on one that is not.
        formats = {integers.format(keys[0]) for keys in conversion.sources.values()}
        return formats.pop() if len(formats) == 1 else None

    def read(self, name: str, region: Region, part: str | None = None) -> torch.Tensor:
        """With `part`, a region of that part of the packed weight."""
        conversion, read = (
            self._by_name[name],
            partial(self._stored.integers.part, part=part) if part else self._stored.read,
        )
        if not conversion.converter:
            key = conversion.sources[None][0]
            return region.take(read(key)) if part else self._stored.read(key, region)
        if not conversion.stacks_experts:
            return region.take(self._converted(name, self._stored.read))
        experts = [expert for span in region.spans[0] for expert in span]
        selected = Region((len(experts), *region.shape[1:]), ((range(len(experts)),), *region.spans[1:]))
        return selected.take(self._converted(name, read, experts))

    def _meta_tensor(self, key: str) -> torch.Tensor:
        return torch.empty(self._stored.shape(key), device="meta")

    def _converted(self, name: str, read: Any, experts: list[int] | None = None) -> torch.Tensor:
        conversion = self._by_name[name]
        converter = copy.deepcopy(conversion.converter)
        for pattern, keys in conversion.sources.items():
            for key in keys if experts is None else [keys[expert] for expert in experts]:
                converter.add_tensor(conversion.target, key, pattern, read(key))
        result = converter.convert(conversion.target, model=self._model, config=self._model.config)[name]
        return result[0] if isinstance(result, list) else result
