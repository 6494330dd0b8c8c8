"""Turning the --parallel options into a layout, or explaining why that is impossible and suggesting others."""

from dataclasses import dataclass, replace
from itertools import product
from math import log2
from typing import Any

from skylift.config import ParallelConfig
from skylift.config.rules import SPLIT_BACKWARD
from skylift.distributed import stage_plan, tensor_plans
from skylift.distributed.layout import Layout
from skylift.distributed.tensor_plans import Unsupported
from skylift.errors import SkyliftError
from skylift.models import structure, support
from skylift.models.media_encoders import deepstack_layers
from skylift.models.support import ModelCapabilities
from skylift.ops import experts as expert_ops
from skylift.torch_compat import is_older_than

SIZES = ("tp", "pp", "cp", "ep", "replicas")


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


@dataclass(frozen=True)
class LayoutRules:
    """Which layouts a model allows. A meta model is enough."""

    model: Any
    capabilities: ModelCapabilities
    is_reward: bool  # whether it has a reward or value head in place of the vocabulary head

    def layout(self, options: ParallelConfig, ranks: int, suggest: bool = True) -> Layout:
        if problem := self._problem(options, ranks):
            if not suggest:
                raise SkyliftError(problem)
            needed = options.tp * options.pp * options.cp * options.replicas
            needed *= next(n for n in range(1, options.ep + 1) if n * options.tp * options.cp % options.ep == 0)
            fixes = [] if self._problem(options, needed) else [f"--nproc {needed}"]
            fixes += self._nearest(options, ranks)
            raise SkyliftError(f"{problem}. The nearest possible layouts: {'; '.join(fixes)}.")
        shards = ranks // (options.tp * options.pp * options.cp * options.replicas)
        ulysses = {"ulysses": options.cp, "ring": 1}.get(options.cp_mode) or self._hybrid_ulysses_size(options)
        return Layout(options.pp, options.replicas, shards, options.cp // ulysses, ulysses, options.tp, options.ep)

    def why_not_generator(self, ranks: int) -> str | None:
        """What keeps a model that only generates from being divided over `ranks`, with its experts if it has any."""
        try:
            self._check_tp(options := ParallelConfig(tp=ranks, ep=ranks))
            if structure.expert_modules(self.model):
                self._check_ep(options)
        except Unsupported as reason:
            return str(reason)
        return None

    def _hybrid_ulysses_size(self, options: ParallelConfig) -> int:
        """The largest Ulysses size that repeats no KV head. The ring takes the rest of --parallel.cp."""
        config = self.model.config.get_text_config()
        heads = (
            getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", 1)
        ) // options.tp
        choices = divisors(options.cp)[1:-1]
        return max([size for size in choices if heads % size == 0], default=choices[0])

    def _problem(self, options: ParallelConfig, ranks: int) -> str | None:
        fixed = {name: getattr(options, name) for name in ("tp", "pp", "cp", "replicas")}
        used, count = options.tp * options.pp * options.cp * options.replicas, f"{ranks} process{'es' * (ranks > 1)}"
        if ranks % used:
            flags = " times ".join(f"--parallel.{name} {size}" for name, size in fixed.items() if size > 1)
            return f"{flags} does not divide the {count} of this job"
        if (within := ranks // options.pp // options.replicas) % options.ep:
            return f"--parallel.ep {options.ep} does not divide {within}, the ranks in one stage of one replica"
        if options.cp_mode == "hybrid" and len(divisors(options.cp)) < 3:
            return "--parallel.cp-mode hybrid needs a --parallel.cp that is a product of two sizes, such as 4"
        checks = {"tp": self._check_tp, "pp": self._check_pp, "cp": self._check_cp, "ep": self._check_ep}
        for axis, check in checks.items():
            try:
                if (size := getattr(options, axis)) > 1:
                    check(options)
            except Unsupported as reason:
                family = self.model.config.model_type
                return f"--parallel.{axis} {size} cannot be used with this {family} model: {reason}"
        return None

    def _nearest(self, options: ParallelConfig, ranks: int) -> list[str]:
        """The flags of up to three possible layouts that use the same axes, those with the closest sizes first."""
        asked = [getattr(options, name) for name in SIZES]
        candidates = product(*(divisors(ranks) if size > 1 else [1] for size in asked))
        found = []
        for sizes in sorted(candidates, key=lambda x: sum(abs(log2(a / b)) for a, b in zip(x, asked, strict=True))):
            changes: dict[str, Any] = dict(zip(SIZES, sizes, strict=True))
            other = replace(options, **changes, pp_layers=())
            mode = "ulysses" if options.cp_mode == "hybrid" and len(divisors(other.cp)) < 3 else options.cp_mode
            if not self._problem(replace(other, cp_mode=mode), ranks):
                words = [f"--parallel.{name} {size}" for name, size in zip(SIZES, sizes, strict=True) if size > 1]
                words += [f"--parallel.cp-mode {mode}"] if other.cp > 1 and options.cp_mode != "ulysses" else []
                found.append(" ".join(words) or "no --parallel sizes")
            if len(found) == 3:
                break
        return found

    def _check_body(self) -> None:
        """Check that hidden states can be replaced where they enter and leave a block, as tp and pp both need."""
        config, blocks = self.model.config.get_text_config(), structure.block_list(self.model)[1]
        if self.capabilities.custom_head:
            raise Unsupported(self.capabilities.no_packing_reason)
        if self.capabilities.no_packing_reason and support.rope_limit(config) < float("inf"):
            raise Unsupported("its RoPE changes with the length of the sequence")
        if not any(child is blocks for child in structure.body(self.model).children()):
            raise Unsupported("its body has no plain list of layers")

    def _check_tp(self, options: ParallelConfig) -> None:
        self._check_body()
        tensor_plans.plans(self.model, options.tp)

    def _check_pp(self, options: ParallelConfig) -> None:
        if is_older_than(2, 9):  # torch 2.7 waits only for the last of a batch of sends and receives, and may hang.
            raise Unsupported("pipelines need torch 2.9")
        config, body = self.model.config.get_text_config(), structure.body(self.model)
        if structure.family(self.model) not in support.KNOWN:
            weighted = [name for name, child in body.named_children() if list(child.parameters())]
            if len(weighted) != 3 or not set(weighted) <= set(config.base_model_pp_plan or ()):
                raise Unsupported("transformers has no pipeline plan that covers all of its body")
            if getattr(config, "is_heterogeneous", False) or getattr(config, "num_kv_shared_layers", 0):
                raise Unsupported("its layers pass more than hidden states to each other")
        self._check_body()
        if len(stage_plan.layers(self.model, options, self.is_reward)[0]) <= (early := deepstack_layers(self.model)):
            raise Unsupported(f"its first stage needs over {early} layers, to which image features are added")
        if options.pp_schedule in SPLIT_BACKWARD and is_older_than(2, 13):
            raise Unsupported(f"the {options.pp_schedule} schedule needs torch 2.13")

    def _check_cp(self, _: ParallelConfig) -> None:
        if self.capabilities.no_packing_reason:
            raise Unsupported(self.capabilities.no_packing_reason)

    def _check_ep(self, options: ParallelConfig) -> None:
        modules = structure.expert_modules(self.model)
        if not modules:
            raise Unsupported("it has no stack of experts")
        if not all(map(expert_ops.is_gated_mlp, modules)):
            raise Unsupported("its experts are not plain gated MLPs")
        if options.ep > (fewest := min(len(module.down_proj) for module in modules)):
            raise Unsupported(f"it has only {fewest} experts")
