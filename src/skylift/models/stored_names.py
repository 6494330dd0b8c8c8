"""Reading a region of a model's tensor from files that name and stack it differently, by transformers' own mapping."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from skylift.models.weights import StoredWeights
from skylift.region import Region


@dataclass
class _Recipe:
    target: str
    converter: Any = None
    sources: dict[str | None, list[str]] = field(default_factory=dict)  # stored names, by the converter's pattern

    @property
    def stacks_experts(self) -> bool:
        """Whether entry e of the first dim comes from the e-th tensor of each pattern, and from nothing else."""
        first, *rest = self.converter.operations
        stacks = type(first) is loading.MergeModulelist and first.dim == 0
        return stacks and all(type(step) is loading.Concatenate and step.dim > 0 for step in rest)


class StoredModel:
    def __init__(self, model: Any, stored: StoredWeights) -> None:
        """`model` may be on the meta device. It learns which conversions an export has to undo."""
        self._model, self._stored = model, stored
        self._recipes: dict[str, _Recipe] = {}
        mapping, wanted, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
        renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
        for name in sorted(stored.plain_names(), key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
            if target not in wanted and name in wanted:
                target, pattern = name, None
            if target in wanted:
                converter = next((x for x in converters if pattern in x.source_patterns), None)
                recipe = self._recipes.setdefault(target, _Recipe(target, converter))
                recipe.sources.setdefault(pattern, []).append(name)
                for sibling in converter.target_patterns[1:] if converter else ():
                    self._recipes[target.replace(converter.target_patterns[0], sibling)] = recipe  # type: ignore[union-attr]
        if stored:
            model._weight_conversions = [entry for entry in mapping if entry.was_used()]

    def __contains__(self, name: str) -> bool:
        return name in self._recipes

    def shape(self, name: str) -> tuple[int, ...]:
        recipe = self._recipes[name]
        if not recipe.converter:
            return self._stored.shape(recipe.sources[None][0])
        if recipe.stacks_experts:
            first = self._converted(name, lambda key: torch.empty(self._stored.shape(key), device="meta"), [0])
            return min(map(len, recipe.sources.values())), *first.shape[1:]
        return tuple(self._converted(name, lambda key: torch.empty(self._stored.shape(key), device="meta")).shape)

    def read(self, name: str, region: Region) -> torch.Tensor:
        recipe = self._recipes[name]
        if not recipe.converter:
            return self._stored.read(recipe.sources[None][0], region)
        if not recipe.stacks_experts:
            return region.take(self._converted(name, self._stored.read))
        experts = [expert for span in region.spans[0] for expert in span]
        within = Region((len(experts), *region.shape[1:]), ((range(len(experts)),), *region.spans[1:]))
        return within.take(self._converted(name, self._stored.read, experts))

    def _converted(self, name: str, read: Any, experts: list[int] | None = None) -> torch.Tensor:
        recipe = self._recipes[name]
        converter = copy.deepcopy(recipe.converter)
        for pattern, keys in recipe.sources.items():
            for key in keys if experts is None else [keys[expert] for expert in experts]:
                converter.add_tensor(recipe.target, key, pattern, read(key))
        result = converter.convert(recipe.target, model=self._model, config=self._model.config)[name]
        return result[0] if isinstance(result, list) else result
